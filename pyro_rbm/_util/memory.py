"""Refuse a request that cannot fit, before any memory is taken."""

import torch


def require_memory(size: float, device: torch.device, what: str, remedy: str) -> None:
    """Raise `MemoryError` unless `size` bytes are free on `device`."""
    if size < 2**28:
        return
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
    else:
        import psutil

        free = psutil.virtual_memory().available
    if size > free:
        raise MemoryError(
            f"{what} would take {size / 2**30:,.1f} GiB, and {free / 2**30:,.1f} GiB are free on {device}. {remedy}"
        )
