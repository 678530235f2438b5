"""Shield a computation from the torch modes that its caller happens to be in."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from .private import swap_jit_state


@contextmanager
def ordinary_torch(default_device: bool = False) -> Iterator[None]:
    """Compute in the model's own precision, on ordinary tensors. It also serves as a decorator.

    `autocast` would round the fields to 16 bits, which changes the law that is sampled. Tensors that are made under
    `inference_mode` could not be trained or cached for later.

    Args:
        default_device: Whether to keep the caller's default device, as a user's own Pyro model needs. Our own
            code names the model's device, and means the CPU wherever it names none.
    """
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        if not default_device and torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


@contextmanager
def untraced() -> Iterator[None]:
    """Hide a block from the JIT's tracer."""
    state = swap_jit_state(None)
    try:
        yield
    finally:
        swap_jit_state(state)
