"""One-hot units, drawn by the softmax of x over each unit's rows."""

from typing import Any

import numpy as np

from ..launch import inline, inner
from ..simd import LANES, full_like, lane_numbers, largest, load, maximum, select, store, total
from .bernoulli import decay_of


@inline
def _exponentiate(row: Any, at: int, count: int, out: int) -> tuple[float, float]:
    """Write exp(x - max x) of one unit's categories from `out` on, and return the maximum and the sum."""
    top = full_like(load(row, at), -np.inf)
    for j in range(0, count, LANES):
        top = maximum(select(lane_numbers(top) < count - j, load(row, at + j), top), top)
    peak, sums = largest(top), full_like(top, 0)
    for j in range(0, count, LANES):
        weights = select(lane_numbers(top) < count - j, decay_of(load(row, at + j) - peak), 0.0)
        store(row, out + j, weights)
        sums = sums + weights
    return peak, total(sums)


@inner
def draw_one_hot(spans: Any, row: Any, logits: int, uniforms: int, weights: int, out: int) -> None:
    """Write a one-hot draw for each categorical unit. The last four arguments are places in `row`."""
    for unit in range(len(spans)):
        start, count = spans[unit, 0], spans[unit, 1] - spans[unit, 0]
        _, mass = _exponentiate(row, logits + start, count, weights)
        # Just short of the sum, so that rounding cannot carry the search past the last likely category.
        rest, chosen = row[uniforms + start] * mass * (1 - 4 * np.finfo(row.dtype).eps), 0
        for k in range(np.uintp(count - 1)):
            rest -= row[np.uintp(weights) + k]
            chosen += rest >= 0
        for j in range(0, count, LANES):
            zero = full_like(load(row, out), 0)
            store(row, out + start + j, select(lane_numbers(zero) == chosen - j, zero + 1.0, zero))


@inner
def log_sum_exps(spans: Any, row: Any, weights: int) -> float:
    """The units' summed log-normalisers, for x at the start of `row`, with scratch space from `weights` on."""
    result, product = 0.0, 1.0
    for unit in range(len(spans)):
        peak, mass = _exponentiate(row, spans[unit, 0], spans[unit, 1] - spans[unit, 0], weights)
        result, product = result + peak, product * mass
        if product > 1e250:
            result, product = result + np.log(product), 1.0
    return row.dtype.type(result + np.log(product))
