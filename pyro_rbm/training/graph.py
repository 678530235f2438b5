"""A whole training update as one CUDA graph."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backends.cuda.graphs import aside, capture

_WARM_UPS = 3  # eager updates, which compile the kernels and make the optimiser's and cuBLAS's buffers


def graphed(step: Callable[[Any], object]) -> Callable[[Sequence[Tensor | None]], None]:
    """`step`, replayed from a CUDA graph after the first few calls with each shape of batch.

    Every call makes exactly one update. A replay runs no Python, so `step` must keep all that it changes
    in tensors that it updates in place, must read no value on the host, and returns nothing.

    Args:
        step: Takes a tuple, plain or named, of CUDA tensors and Nones, with at least one tensor.
    """
    calls: Counter[Hashable] = Counter()
    inputs: dict[Hashable, Any] = {}
    graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def call(batch: Sequence[Tensor | None]) -> None:
        shapes = tuple(None if x is None else (x.shape, x.dtype) for x in batch)
        if shapes not in inputs:
            buffers = (None if x is None else x.new_empty(x.shape) for x in batch)
            inputs[shapes] = getattr(batch, "_make", tuple)(buffers)
        # Warm-ups use the buffers too: Triton compiles anew for a pointer that is aligned differently.
        for buffer, x in zip(inputs[shapes], batch):
            if x is not None:
                device = buffer.copy_(x.detach()).device
        calls[shapes] += 1
        if calls[shapes] <= _WARM_UPS:
            with aside(device):
                step(inputs[shapes])
            return
        if shapes not in graphs:
            graphs[shapes] = capture(partial(step, inputs[shapes]), device)
        graphs[shapes].replay()  # capturing made no update

    return call
