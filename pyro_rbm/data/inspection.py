"""What a data set needs of a model: which kind of unit, and how much precision."""

from typing import Any

import torch
from torch import Tensor

from .rows import CHUNK, Rows

_SMALLEST_RANGE = 0.05  # a Bernoulli unit barely feels a column that varies less than this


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
    low, high = _extremes(rows.overview())
    ranges = (high - low)[high > low] if (high > low).any() else high[high > 0]
    return not len(ranges) or bool(ranges.median() >= _SMALLEST_RANGE)


def _extremes(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's least and greatest value, leaving out NaN."""
    return rows.nan_to_num(torch.inf).amin(0), rows.nan_to_num(-torch.inf).amax(0)
