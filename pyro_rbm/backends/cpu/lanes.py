"""The steps of a sweep for small binary models, with a chain in each vector lane.

Their layers are too short to fill vectors, and too many of their units flip for sparse updates to pay. Here
four units' states are a number from 0 to 15, which picks their summed weights out of a register.
"""

from typing import Any

import numpy as np

from ...core.machine import Machine
from .families.bernoulli import is_on
from .launch import inline, inner, kernel
from .philox import GROUP, fill_uniform
from .products import HAS_AVX512, TILE
from .simd import LANES, fma, full_like, load, lookup, select, store

_MOST_WEIGHTS = 2**15  # whose tables fit in the second-level cache
BITS = (np.arange(LANES) >> np.arange(4)[:, None] & 1).astype(np.float32)  # bit k of each lane's number


def suits(machine: Machine) -> bool:
    layers = machine.visible, machine.hidden
    return (
        HAS_AVX512
        and machine.weight.numel() <= _MOST_WEIGHTS
        and machine.weight.element_size() == 4
        and all(layer.kernel == "bernoulli" for layer in layers)
    )


@kernel
def fill_table(tiles: Any, table: Any, bits: Any) -> None:
    """table[p, q, k, n] is the field on unit 4p + k from units 4q to 4q + 3 in the states that n's bits give."""
    for unit in range(4 * len(table)):
        column = tiles[unit // TILE, :, unit % TILE]
        for q in range(table.shape[1]):
            sums = full_like(load(bits, 0), 0)
            for bit in range(min(4, len(column) - 4 * q)):
                sums = fma(load(bits, bit * LANES), column[np.uintp(4 * q + bit)], sums)
            store(table, (unit // 4 * table.shape[1] + q) * GROUP + unit % 4 * LANES, sums)


@inner
def draw(
    setting: Any,
    quads: int,
    row: Any,
    fields: int,
    states: int,
    numbers: int,
    noise: int,
    beta: Any,
    key: Any,
) -> None:
    """Draw `quads` fours of units for one vector of chains. The integers are places in `row`.

    `setting` holds the base field, the mask of real units and the bias. `key` is (first group, seed, step).
    """
    fill_uniform(row, noise, key[0], key[0] + quads, key[1], key[2])
    rest, base, real, bias = full_like(beta, 1) - beta, setting[0], setting[1], setting[2]
    for quad in range(quads):
        number = full_like(beta, 0)
        for k in range(4):
            unit, at = np.uintp(4 * quad + k), quad * GROUP + k * LANES
            x = fma(load(row, fields + at), beta, fma(rest, base[unit], bias[unit]))
            bit = select(is_on(x, load(row, noise + at)), full_like(x, real[unit]), 0.0)
            store(row, states + at, bit)
            number = fma(bit, 1 << k, number)
        store(row.view(np.int32), numbers + quad * LANES, number)


@inline
def _four(table: Any, at: int, number: Any, sums: Any) -> Any:
    return (
        sums[0] + lookup(load(table, at), number),
        sums[1] + lookup(load(table, at + LANES), number),
        sums[2] + lookup(load(table, at + 2 * LANES), number),
        sums[3] + lookup(load(table, at + 3 * LANES), number),
    )


@inner
def propagate(table: Any, row: Any, numbers: int, fields: int) -> None:
    """Write the other layer's fields."""
    integers, zero = row.view(np.int32), full_like(load(row, fields), 0)
    for p in range(len(table)):
        sums = zero, zero, zero, zero
        for q in range(table.shape[1]):
            sums = _four(table, (p * table.shape[1] + q) * GROUP, load(integers, numbers + q * LANES), sums)
        for k in range(4):
            store(row, fields + p * GROUP + k * LANES, sums[k])
