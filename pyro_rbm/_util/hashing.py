"""Recognise tensors by their content."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor


def digest(tensors: Mapping[str, Tensor], text: str = "") -> str:
    """The SHA-256 of `text` and of each tensor's name, dtype, shape and bytes, in the order of the names."""
    state = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        state.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        hollow = tensor.is_meta and type(tensor.detach()) is Tensor  # a subclass may keep values elsewhere
        if tensor.numel() and not hollow:
            state.update(tensor.detach().cpu().contiguous().unsqueeze(-1).view(torch.uint8).numpy().data)
    return state.hexdigest()
