"""The draws and log-normalisers of the built-in unit families, on vectors of rows."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from ...layers import GaussianLayer, Layer
from ..units import BERNOULLI, CATEGORICAL, GAUSSIAN, SPIN, Units, units
from .launch import inline, inner
from .products import aligned, padded
from .simd import (
    LANES,
    absolute,
    exp2,
    fma,
    full_like,
    lane_numbers,
    largest,
    load,
    log,
    maximum,
    select,
    sin_pi,
    sqrt,
    store,
    total,
)

PADDING = -1
_LOG2_E = 1 / math.log(2)


class Family(NamedTuple):
    kinds: Any  # (padded width,) in the model's dtype, to compare in vectors
    spans: Any  # as in `Units`
    present: int  # bit k says that some row is of kind k


def family(layer: Layer) -> Family:
    return _family(_Same(units(layer)), layer.bias.dtype)


class _Same:
    """A cache key that compares by identity."""

    def __init__(self, units: Units) -> None:
        self.units = units

    def __hash__(self) -> int:
        return id(self.units)

    def __eq__(self, other: Any) -> bool:
        return self.units is other.units


@lru_cache(maxsize=64)
def _family(key: _Same, dtype: torch.dtype) -> Family:
    kinds = aligned(dtype, padded(len(key.units.kinds)))
    kinds[:] = PADDING
    kinds[: len(key.units.kinds)] = key.units.kinds
    return Family(kinds, key.units.spans, sum(1 << int(kind) for kind in np.unique(key.units.kinds)))


def gaussian_constant(layer: Layer) -> Any:
    """The part of the log-normaliser that does not depend on the field, which `log_normalizer` leaves out."""
    parts = [part for part in layer.parts if isinstance(part, GaussianLayer)]
    return sum(part.log_normalizer(torch.zeros_like(part.bias)) for part in parts)


@inline
def has(present: int, kind: int) -> bool:
    return bool(present >> kind & 1)


@inline
def decay_of(x: Any) -> Any:
    """exp(-|x|), held above the subnormal numbers."""
    return exp2(maximum(absolute(x) * -_LOG2_E, -100.0))


@inline
def sigmoid(x: Any) -> Any:
    """It stays above 2^-40, since products of less would be subnormal numbers, which are slow."""
    decay = decay_of(x)
    return select(x > 0.0, full_like(x, 1), maximum(decay, 2.0**-40)) / (decay + 1)


@inline
def draw_bit(x: Any, uniform: Any) -> Any:
    """Whether a unit with log odds x is on.

    The uniform is tested against the less likely outcome's probability, e / (1 + e). Uniforms are finest
    near zero, so rare events keep their odds down to 2^-32 and saturated units never flip by rounding.
    """
    decay = decay_of(x)
    return (fma(uniform, decay, uniform) < decay) ^ (x > 0.0)


@inline
def draw_normal(radius: Any, angle: Any) -> Any:
    """Box and Muller's transform of two uniforms."""
    return sqrt(maximum(log(radius) * -2.0, 0.0)) * sin_pi(angle - 0.5)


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
def draw_categories(spans: Any, row: Any, logits: int, uniforms: int, weights: int, out: int) -> None:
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


@inline
def log_normalizer(family: Any, natural: Any, natural_at: int, field: Any, at: int, row: Any) -> float:
    """A(field) less `gaussian_constant`. `row` is scratch space of twice the padded width plus two vectors.

    softplus(x) is max(x, 0) + log(1 + exp(-|x|)), and the logs are taken of products of many such factors.
    """
    kinds, present = family.kinds, family.present
    sums = full_like(load(kinds, 0), 0)
    for start in range(0, len(kinds), 64 * LANES):
        factors = full_like(sums, 1)
        for j in range(start, min(start + 64 * LANES, len(kinds)), LANES):
            kind, bias, f = load(kinds, j), load(natural, natural_at + j), load(field, at + j)
            x = bias + f
            if has(present, BERNOULLI):
                sums = select(kind == BERNOULLI, sums + maximum(x, 0.0), sums)
                factors = select(kind == BERNOULLI, fma(factors, decay_of(x), factors), factors)
            if present == 1 << BERNOULLI:
                continue
            if has(present, SPIN):
                sums = select(kind == SPIN, sums + absolute(x), sums)
                factors = select(kind == SPIN, fma(factors, decay_of(x + x), factors), factors)
            sums = select(kind == GAUSSIAN, fma(f, fma(f, 0.5, bias), sums), sums)
            store(row, j, x)
        sums = sums + log(factors)
    result = total(sums)
    if has(present, CATEGORICAL):
        result += _categorical_log_normalizer(family.spans, row, len(kinds) + LANES)
    return result


@inner
def _categorical_log_normalizer(spans: Any, row: Any, weights: int) -> float:
    result, product = 0.0, 1.0
    for unit in range(len(spans)):
        peak, mass = _exponentiate(row, spans[unit, 0], spans[unit, 1] - spans[unit, 0], weights)
        result, product = result + peak, product * mass
        if product > 1e250:
            result, product = result + np.log(product), 1.0
    return row.dtype.type(result + np.log(product))
