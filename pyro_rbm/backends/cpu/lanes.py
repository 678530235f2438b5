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
    small = machine.weight.numel() <= _MOST_WEIGHTS and machine.weight.itemsize == 4
    return HAS_AVX512 and small and machine.visible.kernel == machine.hidden.kernel == "bernoulli"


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


@inline
def draw(layer: Any, fields: Any, states: Any, numbers: Any, noise: Any, beta: Any, key: Any) -> None:
    """Draw a layer for one vector of chains, and write the number that each four of its units spell.

    The arrays have a vector for each unit. `key` is (which vector of chains this is, seed, step).
    """
    quads, (vector, seed, step), own = layer.table.shape[1], key, layer.coefficients[0]
    fill_uniform(noise, vector * quads, (vector + 1) * quads, seed, step)
    rest, base, real, bias = full_like(beta, 1) - beta, own[0], own[1], own[2]
    for quad in range(quads):
        number = full_like(beta, 0)
        for k in range(4):
            unit, at = np.uintp(4 * quad + k), quad * GROUP + k * LANES
            x = fma(load(fields, at), beta, fma(rest, base[unit], bias[unit]))
            bit = select(is_on(x, load(noise, at)), full_like(x, real[unit]), 0.0)
            store(states, at, bit)
            number = fma(bit, 1 << k, number)
        store(numbers, quad * LANES, number)


@inner
def propagate(table: Any, numbers: Any, fields: Any) -> None:
    """Write the other layer's fields."""
    for p in range(len(table)):
        a = b = c = d = full_like(load(fields, 0), 0)
        for q in range(table.shape[1]):
            at, number = (p * table.shape[1] + q) * GROUP, load(numbers, q * LANES)
            a = a + lookup(load(table, at), number)
            b = b + lookup(load(table, at + LANES), number)
            c = c + lookup(load(table, at + 2 * LANES), number)
            d = d + lookup(load(table, at + 3 * LANES), number)
        sums = a, b, c, d
        for k in range(4):
            store(fields, p * GROUP + k * LANES, sums[k])
