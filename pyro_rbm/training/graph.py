"""A whole training update as one CUDA graph."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backends.cuda.graphs import aside, capture

Inputs = tuple[Tensor | None, ...]

_WARM_UPS = 3  # eager updates, which compile the kernels and make the optimiser's and cuBLAS's buffers


@dataclass
class _Recording:
    inputs: Inputs
    calls: int = 0
    graph: torch.cuda.CUDAGraph | None = None


def graphed(step: Callable[[Any], object]) -> Callable[[Sequence[Tensor | None]], None]:
    """`step`, replayed from a CUDA graph after the first few calls with each shape of batch.

    Every call makes exactly one update. A replay runs no Python, so `step` must keep all that it changes
    in tensors that it updates in place, must read no value on the host, and returns nothing.

    Args:
        step: Takes a tuple, plain or named, of CUDA tensors and Nones, with at least one tensor.
    """
    recordings: dict[Hashable, _Recording] = {}

    def call(batch: Sequence[Tensor | None]) -> None:
        key = tuple(None if x is None else (x.shape, x.dtype) for x in batch)
        if key not in recordings:
            buffers = (None if x is None else x.new_empty(x.shape) for x in batch)
            recordings[key] = _Recording(getattr(batch, "_make", tuple)(buffers))
        recording = recordings[key]
        # Warm-ups use the buffers too: Triton compiles anew for a pointer that is aligned differently.
        pairs = [
            (buffer, x) for buffer, x in zip(recording.inputs, batch) if buffer is not None and x is not None
        ]
        for buffer, x in pairs:
            buffer.copy_(x.detach())
        device = pairs[0][0].device
        recording.calls += 1
        if recording.calls <= _WARM_UPS:
            with aside(device):
                step(recording.inputs)
            return
        if recording.graph is None:
            recording.graph = capture(partial(step, recording.inputs), device)
        recording.graph.replay()  # capturing made no update

    return call
