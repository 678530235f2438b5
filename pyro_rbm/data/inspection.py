"""What a data set needs of a model: which kind of unit, and how much precision."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..layers import Layer
from .arrays import describe
from .rows import CHUNK, Rows

_SMALLEST_RANGE = 0.05  # a Bernoulli unit barely feels a column that varies less than this
# How many of a dtype's steps a column must span. With fewer, rounding in the fields competes with the signal.
_AMPLE_STEPS = 2**15  # below this a new model takes float64, which costs speed
_FEWEST_STEPS = 2**10  # below this a model refuses the data


def are_probabilities(data: Any, slack: float = 0.0) -> bool:
    """Whether a matrix holds bits or grey levels, for Bernoulli units, rather than measurements.

    It does if it lies in [0, 1], give or take `slack`, and its typical column uses a fair part of that range.

    >>> are_probabilities([[0.0, 0.9], [1.0, 0.2]]), are_probabilities([[1e-6, 3e-4], [2e-6, 5e-4]])
    (True, False)
    """
    rows = Rows.of_numbers(data)
    step = max(CHUNK // rows.layer.size, 1)
    for start in range(0, len(rows), step):
        piece = rows.source[start : start + step]
        if (piece < -slack).max() or (piece > 1 + slack).max():
            return False
    low, high = extremes(rows.overview())
    ranges = (high - low)[high > low] if (high > low).any() else high[high > 0]
    return not len(ranges) or bool(ranges.median() >= _SMALLEST_RANGE)


def extremes(rows: Tensor) -> Tensor:
    """Two rows: each column's least and greatest value. NaN is left out, unless a column has nothing else."""
    ends = torch.stack([rows.nan_to_num(torch.inf).amin(0), rows.nan_to_num(-torch.inf).amax(0)])
    return ends.masked_fill(ends.isinf(), torch.nan)


def _unresolved(rows: Tensor, dtype: torch.dtype, steps: float) -> Tensor:
    """Which columns span fewer than `steps` neighbouring numbers of `dtype`, or come as near to overflow if squared."""
    limits, (low, high) = torch.finfo(dtype), extremes(rows)
    span, size = high - low, torch.maximum(low.abs(), high.abs())
    extreme = (size * steps > limits.max**0.5) | (span < steps * limits.tiny**0.5)
    return (span > 0) & ((span < steps * limits.eps * size) | extreme)


def needs_float64(rows: Tensor) -> bool:
    """Whether float32 would cost these measurements precision, because of a large offset or extreme units.

    >>> needs_float64(torch.tensor([[51.5001], [51.5002]])), needs_float64(torch.tensor([[1e-6], [2e-6]]))
    (True, False)
    """
    return bool(_unresolved(rows.double(), torch.float32, _AMPLE_STEPS).any())


def require_resolved(rows: Rows, trained: Callable[[], Layer | None]) -> None:
    """Raise if the model's dtype would blur a column of real numbers.

    `trained` gives the model's visible layer, or None if its scales mean nothing yet. Rows that are merely close
    to each other, by the measure of a trained model, are not refused.
    """
    layer, dtype = rows.layer, rows.layer.bias.dtype
    real = [part.continuous for part in layer.parts for _ in range(part.size)]
    if not any(real) or rows.source.shape[1] != layer.size:
        return
    values = rows.overview()
    steps = _FEWEST_STEPS if torch.finfo(dtype).bits > 16 else 1  # 16 bits are coarse by the user's choice
    blurred = _unresolved(values, dtype, steps) & values.new_tensor(real).bool()
    if blurred.any() and (visible := trained()) is not None:
        # In the statistic's units the model's own spread is one, and a few of those stand in for the span.
        visible = visible.map(lambda tensor: tensor.detach().cpu().double())
        far = visible.statistic(values).nan_to_num().abs().amax(0) * steps * torch.finfo(dtype).eps > 4
        units = visible.per_row(torch.arange(layer.size, device="cpu"))
        blurred &= torch.zeros_like(blurred).index_fill(0, units[far], True)
    if blurred.any():
        unit = int(blurred.nonzero()[0])
        low, high = extremes(values)[:, unit].tolist()
        remedy = "Subtract" if dtype == torch.float64 else "Convert the model with .double(), or subtract"
        raise ValueError(
            f"{rows.name} has values from {low!r} to {high!r} in {describe(unit, rows.columns)}, which a {dtype} model "
            f"cannot resolve. {remedy} that column's offset and divide by its spread."
        )
