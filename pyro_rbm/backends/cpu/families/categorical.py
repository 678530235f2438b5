"""One-hot units, drawn by the softmax of x over each unit's rows."""

from typing import Any

import numpy as np

from ..launch import inline, inner
from ..simd import LANES, full_like, lane_numbers, largest, load, maximum, select, store, total
from .bernoulli import decay_of


@inline
def _exponentiate(x: Any, start: int, count: int, weights: Any) -> tuple[float, float]:
    """Write exp(x - max x) of one unit's categories to `weights`, and return the maximum and the sum."""
    top = full_like(load(x, start), -np.inf)
    for j in range(0, count, LANES):
        top = maximum(select(lane_numbers(top) < count - j, load(x, start + j), top), top)
    peak, sums = largest(top), full_like(top, 0)
    for j in range(0, count, LANES):
        own = select(lane_numbers(top) < count - j, decay_of(load(x, start + j) - peak), 0.0)
        store(weights, j, own)
        sums = sums + own
    return peak, total(sums)


@inner
def draw_one_hot(spans: Any, x: Any, uniforms: Any, weights: Any, out: Any) -> None:
    """Write a one-hot draw for each categorical unit to `out`. `weights` is scratch space."""
    for unit in range(len(spans)):
        start, count = spans[unit, 0], spans[unit, 1] - spans[unit, 0]
        _, mass = _exponentiate(x, start, count, weights)
        # Just short of the sum, so that rounding cannot carry the search past the last likely category.
        rest, chosen = uniforms[start] * mass * (1 - 4 * np.finfo(x.dtype).eps), 0
        for k in range(np.uintp(count - 1)):
            rest -= weights[k]
            chosen += rest >= 0
        for j in range(0, count, LANES):
            zero = full_like(load(out, 0), 0)
            store(out, start + j, select(lane_numbers(zero) == chosen - j, zero + 1.0, zero))


@inner
def log_sum_exps(spans: Any, x: Any, weights: Any) -> float:
    """The units' summed log-normalisers. `weights` is scratch space."""
    result, product = 0.0, 1.0
    for unit in range(len(spans)):
        peak, mass = _exponentiate(x, spans[unit, 0], spans[unit, 1] - spans[unit, 0], weights)
        result, product = result + peak, product * mass
        if product > 1e250:
            result, product = result + np.log(product), 1.0
    return x.dtype.type(result + np.log(product))
