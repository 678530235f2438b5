"""The inner loop of enumeration: the log-normaliser at every sum of two fields."""

from typing import Any

import torch
from torch import Tensor

from ...layers import Layer
from ..base import draw_cost
from ..units import parameter_table, units
from .families import log_normalizer, row_families
from .launch import Worker, inline, kernel, launch, own, pieces, share, workers_for
from .products import empty, padded
from .simd import LANES, fma, full_like, load, log, total

_LOG_LARGEST = 700  # of a float64


@inline
def _from_odds(first: Any, second: Any, run: int) -> float:
    """The sum of log(1 + first × second), with a log for each `run` vectors of factors."""
    sums = full_like(load(first, 0), 0)
    for start in range(0, len(first), run * LANES):
        factors = full_like(sums, 1)
        for j in range(start, min(start + run * LANES, len(first)), LANES):
            factors = factors * fma(load(first, j), load(second, j), 1.0)
        sums = sums + log(factors)
    return total(sums)


@kernel
def _table(worker: Worker, families: Any, run: int, first: Any, second: Any, out: Any, scratch: Any) -> None:
    for i in range(*share(worker, len(first))):
        for j in range(len(second)):
            if run:
                out[i, j] = _from_odds(first[i, 0], second[j], run)
            else:
                out[i, j] = log_normalizer(families, first[i], second[j], own(scratch, worker))


def _safe_run(layer: Layer, first: Tensor, second: Tensor) -> int:
    """How many bits' factors 1 + exp(a) exp(b) can be multiplied without overflow, or 0 not to use them.

    They spare an exponential for each pair of fields, which pays unless there are few pairs.
    """
    if layer.kernel != "bernoulli" or min(len(first), len(second)) < 8:
        return 0
    largest = float((first.amax(0).clamp(min=0) + second.amax(0).clamp(min=0)).max()) + 1
    return int(_LOG_LARGEST / largest) if largest < _LOG_LARGEST / 2 else 0


def log_normalizers(layer: Layer, first: Tensor, second: Tensor) -> Tensor:
    """As `Chains.log_normalizers`: `first[i]` joins the bias, and `second[j]` is the field."""
    table, width = parameter_table(layer).repeat(len(first), 1, 1), padded(layer.width)
    table[:, 0] += first
    run = _safe_run(layer, table[:, 0], second)
    both = (x.double().exp() if run else x for x in (table, second))
    table, fields = (torch.nn.functional.pad(x, (0, width - layer.width)).contiguous() for x in both)
    out = table.new_empty(len(first), len(second))
    families, workers = row_families(units(layer), out.dtype), workers_for(len(first), out.numel() * width)
    scratch = empty(out.dtype, workers, 2, width + LANES)
    for rows in pieces(len(first), len(second) * (4 * width if run else draw_cost(layer)), workers):
        launch(
            _table, workers, families, run, table.numpy()[rows], fields.numpy(), out.numpy()[rows], scratch
        )
    for part, field in zip(layer.parts, first.split([part.width for part in layer.parts], -1)):
        if part.continuous:  # the kernel left out their A at `first` alone
            out += part.log_normalizer(field)[:, None]
    return out.to(first.dtype)
