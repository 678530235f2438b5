"""What the pictures share."""

from typing import Any

import torch
from torch import Tensor

from ..data.arrays import as_tensor


def subplots(rows: int, columns: int, size: tuple[float, float]) -> tuple[Any, Any]:
    """A figure and its (rows, columns) axes."""
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False)
    for panel in axes.flat:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def literal(text: Any) -> str:
    """A user's name, which Matplotlib is not to read as mathematics."""
    return str(text).replace("$", r"\$")


def on_cpu(data: Any, name: str) -> Tensor:
    data = data.detach().cpu() if isinstance(data, Tensor) else data
    values = as_tensor(data, torch.empty(0, device="cpu"), name)
    if not values.numel():
        raise ValueError(f"{name} is empty (shape {tuple(values.shape)}). Pass at least one row.")
    return values
