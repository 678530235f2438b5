"""The sweep kernel.

Few units of a trained RBM change in one sweep, so each chain keeps its fields and adds only the weight rows
of the units that changed. It recomputes them when that is less work, and every `_REFRESH` sweeps, which
bounds the rounding error however long it runs. Each choice depends on the chain alone, and each uniform on
(seed, step, chain, unit) alone, so the draws do not depend on the number of threads.
"""

from typing import Any, NamedTuple

import numpy as np

from . import families, lanes
from .families import BERNOULLI, CATEGORICAL, TWO_UNIFORMS, bernoulli, categorical, has
from .launch import Worker, inline, inner, kernel, own, share, view
from .philox import GROUP, fill_uniform
from .products import blocks, choose_terms, multiply, multiply_afresh, own_lists
from .simd import LANES, copy, dot, fma, load, nonzeros, select, store, transpose

_REFRESH = 128  # sweeps: fewer would leave less rounding error, and cost more whole products
_NOISE = 32 * GROUP  # uniforms drawn ahead, which stay in the first-level cache
# The rows of `coefficients`: the BASE field, 1 where a unit is FREE to change, and the parameters from NATURAL on.
BASE, FREE, NATURAL = range(3)
ENERGY, FREE_ENERGY, SLOPE, PROBES = range(4)  # the columns of `Stretch.series`


class LayerArrays(NamedTuple):
    """One layer of every chain. Rows are padded with zeros to whole vectors."""

    state: Any  # (chains, padded) the statistic
    field: Any  # (chains, padded) from the other layer
    coefficients: Any  # (1 or chains, NATURAL + parameters, padded)
    weight: Any  # the tiles that turn this layer's state into the other's field
    kinds: Any  # these three are a `RowFamilies`
    spans: Any
    present: int
    probes: Any  # (count, padded)
    kept_bytes: Any  # (chains, draws, width), or empty: where to keep the statistic
    kept_reals: Any
    table: Any  # `weight` in the form that `lanes` reads, or empty if that does not suit the model


class Stretch(NamedTuple):
    """The sweeps of one launch, and what it records."""

    seed: int
    step: int  # sweeps made so far
    sweeps: int
    every: int
    betas: Any  # (1 or sweeps, 1 or chains)
    series: Any  # (chains, draws, PROBES + probes), or empty
    energies: bool
    slope: bool


def scratch_shape(width: int, in_lanes: bool) -> tuple[int, int]:
    """One worker's scratch space: the vectors of `_in_lanes`, or the five rows of `_redraw`."""
    return (6 * width + 1, LANES) if in_lanes else (5, 2 * width + 2 * GROUP + _NOISE + LANES)


@view
def _entry(array: Any, index: int) -> Any:
    """`array[index]`, where a length of one stands for any length."""
    return array[index if len(array) > 1 else 0]


@inline
def _logits(table: Any, field: Any, j: int, beta: Any) -> Any:
    return fma(load(field, j), beta, fma(load(table[BASE], j), 1 - beta, load(table[NATURAL], j)))


@inline
def _redraw(layer: Any, run: Any, sweep: int, half: int, chains: Any, scratch: Any, terms: Any) -> None:
    """Draw this layer for `chains`, a start and a stop, and choose the terms that update the other layer's fields."""
    present, width = layer.present, layer.state.shape[1]
    change, logits, weights, one_hot, noise = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4]
    needed = 2 * width if present & TWO_UNIFORMS else width
    age, drawn_from, drawn_to = run.step + sweep, 0, 0
    refresh = age % _REFRESH == 0 and (age > 0 or half == 0)  # the hidden layer's fields start fresh

    for chain in range(*chains):
        if (chain + 1) * needed > drawn_to * GROUP:
            ahead = min(chain * needed + max(needed, _NOISE), chains[1] * needed)
            drawn_from, drawn_to = chain * needed // GROUP, (ahead + GROUP - 1) // GROUP
            fill_uniform(noise, drawn_from, drawn_to, run.seed, 2 * age + half)
        uniforms, beta = noise[chain * needed - drawn_from * GROUP :], _entry(_entry(run.betas, sweep), chain)
        state, field, table = layer.state[chain], layer.field[chain], _entry(layer.coefficients, chain)

        if has(present, CATEGORICAL):
            for j in range(0, width, LANES):
                store(logits, j, _logits(table, field, j, beta))
            categorical.draw_one_hot(layer.spans, logits, uniforms, weights, one_hot)
        changed = active = 0
        for j in range(0, width, LANES):
            x, old = _logits(table, field, j, beta), load(state, j)
            arguments = x, load(uniforms, j), load(uniforms, width + j), (table[NATURAL:], j)
            if present == 1 << BERNOULLI:  # the commonest layer is spared the tests for other families
                new = bernoulli.draw(*arguments)
            else:
                new = families.draw(present, load(layer.kinds, j), load(one_hot, j), arguments)
            new = select(load(table[FREE], j) > 0.0, new, old)
            store(state, j, new)
            store(change, j, new - old)
            changed, active = changed + nonzeros(new - old), active + nonzeros(new)

        add = changed < active and not refresh
        values, count = (change[:width], changed) if add else (state, active)
        choose_terms(terms, chain - chains[0], values, count, layer.weight.shape[1], add)


@inline
def _record_layer(layer: Any, run: Any, chains: Any, draw: int, column: int) -> None:
    for chain in range(*chains):
        state = layer.state[chain]
        if layer.kept_bytes.size:
            copy(state, layer.kept_bytes[chain, draw], layer.kept_bytes.shape[2])
        if layer.kept_reals.size:
            copy(state, layer.kept_reals[chain, draw], layer.kept_reals.shape[2])
        for probe in range(len(layer.probes)):
            run.series[chain, draw, column + probe] = dot(state, layer.probes[probe])
        if run.slope:
            run.series[chain, draw, SLOPE] -= dot(state, _entry(layer.coefficients, chain)[BASE])


@inner
def _record(visible: Any, hidden: Any, run: Any, chains: Any, draw: int, scratch: Any) -> None:
    if run.energies or run.slope:
        for chain in range(*chains):
            h, field, out = hidden.state[chain], hidden.field[chain], run.series[chain, draw]
            out[SLOPE] = coupling = dot(h, field)
            if run.energies:
                of_v, of_h = _entry(visible.coefficients, chain), _entry(hidden.coefficients, chain)
                e_v = families.energy(visible, of_v[NATURAL:], visible.state[chain])
                out[ENERGY] = e_v + families.energy(hidden, of_h[NATURAL:], h) - coupling
                out[FREE_ENERGY] = e_v - families.log_normalizer(hidden, of_h[NATURAL:], field, scratch)
    _record_layer(visible, run, chains, draw, PROBES)
    _record_layer(hidden, run, chains, draw, PROBES + len(visible.probes))


@inner
def _in_rows(visible: Any, hidden: Any, run: Any, chains: Any, scratch: Any, terms: Any) -> None:
    block = slice(chains[0], chains[1])
    for sweep in range(run.sweeps):
        for half in range(2):
            layer, other = (visible, hidden) if half else (hidden, visible)
            _redraw(layer, run, sweep, half, chains, scratch, terms)
            multiply(terms, layer.state[block], layer.weight, other.field[block])
        if run.series.size and (sweep + 1) % run.every == 0:
            _record(visible, hidden, run, chains, sweep // run.every, scratch)


@inner
def _in_lanes(visible: Any, hidden: Any, run: Any, chains: Any, scratch: Any) -> None:
    """As `_in_rows`, for up to LANES chains, which are transposed back only to be recorded and at the end."""
    first, count, size = chains[0], chains[1] - chains[0], len(scratch) // 6
    noise, numbers, beta = scratch, scratch[size:].view(np.int32), scratch[6 * size]
    v, field_v = scratch[2 * size :], scratch[3 * size :]
    h, field_h = scratch[4 * size :], scratch[5 * size :]
    transpose(hidden.field[first:], 0, field_h, count, hidden.field.shape[1])
    for sweep in range(run.sweeps):
        if sweep < len(run.betas):
            for chain in range(*chains):
                beta[chain - first] = _entry(run.betas[sweep], chain)
        for half in range(2):
            layer, state = (visible, v) if half else (hidden, h)
            field, other_field = (field_v, field_h) if half else (field_h, field_v)
            key = first // LANES, run.seed, 2 * (run.step + sweep) + half
            lanes.draw(layer, field, state, numbers, noise, load(beta, 0), key)
            lanes.propagate(layer.table, numbers, other_field)
        recorded = run.series.size and (sweep + 1) % run.every == 0
        if recorded or sweep + 1 == run.sweeps:
            transpose(v, 0, visible.state[first:], visible.state.shape[1], count)
            transpose(h, 0, hidden.state[first:], hidden.state.shape[1], count)
            transpose(field_h, 0, hidden.field[first:], hidden.field.shape[1], count)
        if recorded:
            _record(visible, hidden, run, chains, sweep // run.every, scratch)


@kernel
def advance(
    worker: Worker, visible: Any, hidden: Any, run: Any, offset: int, count: int, scratch: Any, lists: Any
) -> None:
    """Run this worker's share of `count` chains through a stretch. They start at `offset`, a multiple of LANES."""
    (start, stop, step), terms = blocks(worker, count), own_lists(lists, worker)
    if visible.table.size:
        start, stop = share(worker, (count + LANES - 1) // LANES)
        start, stop, step = start * LANES, min(stop * LANES, count), LANES
    for first in range(offset + start, offset + stop, step):
        last = min(first + step, offset + stop)
        if run.step == 0:
            multiply_afresh(terms, visible.state[first:last], visible.weight, hidden.field[first:last])
        if visible.table.size:
            _in_lanes(visible, hidden, run, (first, last), own(scratch, worker))
        else:
            _in_rows(visible, hidden, run, (first, last), own(scratch, worker), terms)
