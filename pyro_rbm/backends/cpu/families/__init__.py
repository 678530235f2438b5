"""The unit families of the CPU kernels. Each is one file here, named after its `Layer.kernel`.

A family's functions work on a vector of rows, and read its k-th parameter with `parameter(parameters, k)`:

- `draw(x, uniform, spare, parameters)` gives new statistics, where x is the first parameter plus the field.
  `spare` is a second uniform if the file sets `UNIFORMS = 2`.
- `log_normalizer(field, parameters)` gives (term, factor), for A(field) = term + log(factor). The factor lies in
  [1, 2], so that one logarithm serves the product of many.
- `energy(statistic, parameters)` is needed only if the energy is not minus the first parameter times the statistic.

Categorical units span several rows, so they have loops of their own.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch

from ...units import Units, load_families
from ..launch import inline
from ..products import empty, padded
from ..simd import LANES, dot, full_like, load, log, select, store, total
from . import bernoulli, categorical

FAMILIES = load_families(__name__, __path__)  # a family's kind is its place here
BERNOULLI, CATEGORICAL = map(list(FAMILIES).index, ("bernoulli", "categorical"))
_OWN_ENERGY = sum(hasattr(file, "energy") << kind for kind, file in enumerate(FAMILIES.values()))
TWO_UNIFORMS = sum((getattr(file, "UNIFORMS", 1) == 2) << kind for kind, file in enumerate(FAMILIES.values()))
_FACTORS = 64  # vectors of factors in one logarithm: more would be quicker, but 2^128 overflows a float32


class RowFamilies(NamedTuple):
    kinds: Any  # (padded width,) in the model's dtype, to compare in vectors; -1 in the padding
    spans: Any  # as in `Units`
    present: int  # bit k says that some row is of kind k


@lru_cache(maxsize=64)
def row_families(units: Units, dtype: torch.dtype) -> RowFamilies:
    present = [list(FAMILIES).index(name) for name in units.families]
    kinds = empty(dtype, padded(len(units.kinds)))
    kinds[:] = -1
    kinds[: len(units.kinds)] = units.kinds.choose(present)
    return RowFamilies(kinds, units.spans, sum(1 << kind for kind in present))


@inline
def has(present: int, kind: int) -> bool:
    return bool(present >> kind & 1)


@inline
def _pairs_where(mask: Any, these: Any, others: Any) -> Any:
    return select(mask, these[0], others[0]), select(mask, these[1], others[1])


def _by_family(name: str, where: Any) -> Any:
    """A function `(present, kinds, default, arguments)` that gives each lane its own family's function `name`."""

    @inline
    def nothing(present: int, kinds: Any, default: Any, arguments: Any) -> Any:
        return default

    def extended(earlier: Any, kind: int, function: Any) -> Any:
        @inline
        def call(present: int, kinds: Any, default: Any, arguments: Any) -> Any:
            result = earlier(present, kinds, default, arguments)
            return where(kinds == kind, function(*arguments), result) if has(present, kind) else result

        return call

    dispatch = nothing
    for kind, file in enumerate(FAMILIES.values()):
        if hasattr(file, name):
            dispatch = extended(dispatch, kind, getattr(file, name))
    return dispatch


draw = _by_family("draw", select)
_energy = _by_family("energy", select)
_log_normalizer = _by_family("log_normalizer", _pairs_where)


@inline
def energy(families: Any, table: Any, state: Any) -> float:
    """e(x) of one chain, from a table with a row for each parameter, and its statistic."""
    if not families.present & _OWN_ENERGY:
        return -dot(state, table[0])
    sums = full_like(load(state, 0), 0)
    for j in range(0, len(state), LANES):
        t, kinds = load(state, j), load(families.kinds, j)
        sums = sums + _energy(families.present, kinds, t * load(table[0], j) * -1.0, (t, (table, j)))
    return total(sums)


@inline
def log_normalizer(families: Any, table: Any, field: Any, scratch: Any) -> float:
    """A(field) of one chain. Unless all units are bits, `scratch` needs two rows, a vector longer than `field`."""
    sums = zero = full_like(load(field, 0), 0)
    for start in range(0, len(field), _FACTORS * LANES):
        factors = one = full_like(sums, 1)
        for j in range(start, min(start + _FACTORS * LANES, len(field)), LANES):
            f, kinds = load(field, j), load(families.kinds, j)
            if (
                families.present == 1 << BERNOULLI
            ):  # the commonest layer is spared the tests for other families
                own = bernoulli.log_normalizer(f, (table, j))
                term, factor = _pairs_where(kinds == BERNOULLI, own, (zero, one))
            else:
                term, factor = _log_normalizer(families.present, kinds, (zero, one), (f, (table, j)))
                store(scratch[0], j, load(table[0], j) + f)
            sums, factors = sums + term, factors * factor
        sums = sums + log(factors)
    result = total(sums)
    if has(families.present, CATEGORICAL):
        result += categorical.log_sum_exps(families.spans, scratch[0], scratch[1])
    return result
