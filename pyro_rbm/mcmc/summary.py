"""Pyro's summary table, computed a few units at a time from draws that are stored as bytes."""

from itertools import product

import numpy as np
import torch
from pyro.ops.stats import split_gelman_rubin
from torch import Tensor

from ..sampling.convergence import FEWEST_DRAWS, effective_sample_size, standardized
from .result import Group, MCMCResult

_HELD = 2**22  # draws of units that are turned into floats at once


def _location(values: Tensor, prob: float) -> dict[str, Tensor]:
    """Moments and the narrowest interval of (draws, units)."""
    ordered = values.T.contiguous().cpu().numpy().copy()
    ordered.sort()  # NumPy's sort is many times faster than torch's
    count, inside = len(values), min(int(prob * len(values)), len(values) - 1)
    low, units = (ordered[:, inside:] - ordered[:, : count - inside]).argmin(1), np.arange(len(ordered))
    return {
        "mean": values.mean(0),
        "std": values.std(0, correction=min(count - 1, 1)),
        "median": torch.from_numpy(ordered[:, (count - 1) // 2]),
        f"{50 * (1 - prob):.1f}%": torch.from_numpy(ordered[units, low]),
        f"{50 * (1 + prob):.1f}%": torch.from_numpy(ordered[units, low + inside]),
    }


def _mixing(values: Tensor) -> dict[str, Tensor]:
    n_eff = effective_sample_size(values)
    r_hat = split_gelman_rubin(standardized(values)) if values.shape[1] >= FEWEST_DRAWS else n_eff
    return {"n_eff": n_eff, "r_hat": r_hat.where(n_eff.isfinite(), n_eff)}


def statistics(run: MCMCResult, group: Group, name: str, prob: float | None = None) -> dict[str, Tensor]:
    """`n_eff` and `r_hat` of each unit after warm-up, and with `prob` its mean, spread and interval too."""
    pieces = list(run.pieces(group, name, run.warmup))
    shape, stride = pieces[0].shape[2:], max(_HELD // (run.chains * (run.length - run.warmup)), 1)
    pieces = [piece.reshape(*piece.shape[:2], -1) for piece in pieces]
    parts = []
    for first in range(0, shape.numel(), stride):
        values = torch.cat([piece[..., first : first + stride] for piece in pieces], 1)
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        parts.append(({} if prob is None else _location(values.flatten(0, 1), prob)) | _mixing(values))
    return {column: torch.cat([part[column] for part in parts]).view(shape) for column in parts[0]}


def print_summary(run: MCMCResult, prob: float) -> None:
    if not 0 < prob < 1:
        raise ValueError(f"prob must lie between 0 and 1, not {prob!r}.")
    variables: list[tuple[Group, str]] = [("sites", name) for name in run.names("sites")]
    variables[:0] = [("series", name) for name in run.names("series") if name not in run.names("sites")]
    rows = []
    for group, name in variables:
        table = statistics(run, group, name, prob)
        numbers = torch.stack([column.cpu().double().flatten() for column in table.values()], 1).tolist()
        for index, row in zip(product(*map(range, table["mean"].shape)), numbers):
            rows.append((name + (f"[{','.join(map(str, index))}]" if index else ""), row))
    width = max(10, *(len(label) for label, _ in rows))
    lines = [" " * width + "".join(f" {column:>9}" for column in table)]
    lines += [f"{label:>{width}}" + "".join(f" {number:>9.2f}" for number in row) for label, row in rows]
    print("\n" + "\n".join(lines) + "\n")
