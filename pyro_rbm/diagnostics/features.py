"""Data and samples as two matrices of numbers on one scale, and of bounded size."""

from typing import Any, NamedTuple

import numpy as np
import torch

from ..data.arrays import as_tensor, is_frame, is_sparse
from ..data.tables import Schema

FEWEST_ROWS = 10
_MOST_ROWS, _MOST_FEATURES, _MOST_CELLS = 50_000, 4096, 2**23  # these trade precision for time and memory


class Features(NamedTuple):
    """A label is one indicator for each of its values. Gaps are NaN.

    Each feature is centred on the data's mean. Bits and grey levels keep their scale, and any other number is
    divided by twice the data's standard deviation, so that it varies as much as a fair bit.
    """

    data: np.ndarray  # (rows, features)
    samples: np.ndarray
    centre: np.ndarray  # (features,) what was subtracted, or zero if the feature was rescaled
    names: list[str]
    columns: np.ndarray  # (features,) equal numbers for the indicators of one label


def spread_out(total: int, most: int) -> np.ndarray:
    """Up to `most` of the numbers below `total`, in order. They are always the same, and follow no period."""
    return np.sort(np.random.default_rng(0).choice(total, min(total, most), replace=False))


def _matrix(rows: Any, name: str) -> Any:
    """Something of shape (rows, columns) that can be indexed, without a copy of it all."""
    if is_sparse(rows):
        rows = rows.tocsr()
    elif not is_frame(rows):
        if not isinstance(rows, np.ndarray | torch.Tensor):
            rows = as_tensor(rows, torch.empty(0, dtype=torch.float64, device="cpu"), name)
        rows = rows.reshape(-1, rows.shape[-1]) if rows.ndim > 2 and rows.shape[-1] else rows
    if len(rows.shape) != 2 or rows.shape[0] < FEWEST_ROWS or not rows.shape[1]:
        raise ValueError(
            f"{name} has shape {tuple(rows.shape)}. Pass (rows, units), with at least {FEWEST_ROWS} rows."
        )
    return rows


def _rows(matrix: Any, width: int) -> np.ndarray:
    return spread_out(matrix.shape[0], min(_MOST_ROWS, _MOST_CELLS // min(width, _MOST_FEATURES)))


def _numbers(matrix: Any, name: str, columns: np.ndarray) -> np.ndarray:
    rows = _rows(matrix, len(columns))
    if isinstance(matrix, torch.Tensor):
        part = matrix.detach().to_dense()[tuple(torch.from_numpy(x) for x in (rows[:, None], columns))].cpu()
    else:
        part = matrix.iloc[rows, columns] if is_frame(matrix) else matrix[rows[:, None], columns]
    return as_tensor(part, torch.empty(0, dtype=torch.float64, device="cpu"), name).numpy()


def _of_frames(data: Any, samples: Any) -> tuple[list[np.ndarray], list[str], np.ndarray]:
    import pandas as pd

    if data.columns.has_duplicates or samples.columns.has_duplicates:
        raise ValueError("Columns match by name, but some name appears more than once. Rename them.")
    if absent := [name for name in data.columns if name not in samples.columns]:
        raise ValueError(f"samples lacks the columns {absent[:12]}. Rename them, or drop them from data.")
    shared = data.columns[spread_out(data.shape[1], _MOST_FEATURES)]
    parts = [frame.iloc[_rows(frame, len(shared))][shared] for frame in (data, samples)]
    declared = {name: "category" for name in shared if data[name].dtype == "category"}
    both = pd.concat(parts, ignore_index=True).astype(declared)
    schema = Schema.of(both)

    features: list[tuple[int, float, str]] = []  # a column, and the level to indicate or NaN
    for k, column in enumerate(schema.columns):
        levels = list(enumerate(column.labels))[column.kind == "binary" :]
        features += [(k, level, f"{column.name} = {label}") for level, label in levels]
        features += [(k, np.nan, str(column.name))] * (not levels)
    features = [features[k] for k in spread_out(len(features), _MOST_FEATURES)]
    columns, level, names = map(np.array, zip(*features))
    codes = [x[_rows(x, len(columns))][:, columns] for x in np.split(schema.encode(both), [len(parts[0])])]
    return [np.where(np.isnan(x + level), x, x == level) for x in codes], names.tolist(), columns


def features_of(data: Any, samples: Any) -> Features:
    """Two DataFrames are matched by column name, and anything else by position."""
    data, samples = _matrix(data, "data"), _matrix(samples, "samples")
    if is_frame(data) and is_frame(samples):
        (x, y), names, columns = _of_frames(data, samples)
    elif data.shape[1] != samples.shape[1]:
        raise ValueError(f"data has {data.shape[1]} units and samples {samples.shape[1]}. They must match.")
    else:
        columns = spread_out(data.shape[1], _MOST_FEATURES)
        x, y = _numbers(data, "data", columns), _numbers(samples, "samples", columns)
        names = [str(data.columns[k]) if is_frame(data) else f"unit {k}" for k in columns]
    for name, values in (("data", x), ("samples", y)):
        if (bad := np.isinf(values).any(0) | np.isnan(values).all(0)).any():
            raise ValueError(f"In {name}, {names[bad.argmax()]} is infinite or all gaps. Fix it, or drop it.")

    mean, spread, low, high = (f(x, axis=0) for f in (np.nanmean, np.nanstd, np.nanmin, np.nanmax))
    grey = not is_frame(data) and low.min() >= 0 and 0.5 < high.max() <= 1
    bits = grey | ((x == 0) | (x == 1) | np.isnan(x)).all(0)
    scale = np.where(bits, 1, np.where(low < high, 2 * spread, np.where(mean, abs(mean), 1)))
    x, y = (((values - mean) / scale).clip(-1e6, 1e6).astype(np.float32) for values in (x, y))
    return Features(x, y, mean * bits, names, columns)
