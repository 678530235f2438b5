"""The sweep kernel.

Few units of a trained RBM change in one sweep, so each chain keeps its fields and adds only the weight rows
of the units that changed. It recomputes them when that is less work, and every `_REFRESH` sweeps, which
bounds the rounding error however long it runs. Each choice depends on the chain alone, and each uniform on
(seed, step, chain, unit) alone, so the draws do not depend on the number of threads.
"""

from typing import Any, NamedTuple

import numba
import numpy as np

from . import families, lanes
from .families import BERNOULLI, CATEGORICAL, TWO_UNIFORMS, bernoulli, categorical, has
from .launch import inline, inner, kernel, team
from .philox import GROUP, fill_uniform
from .products import ADD, COUNT, blocks, dot, is_dense, list_terms, multiply, multiply_afresh, transpose
from .simd import LANES, count_bits, fma, load, nonzero_bits, select, store

_REFRESH = 128  # sweeps: fewer would leave less rounding error, and cost more whole products
_NOISE = 32 * GROUP  # uniforms drawn ahead, which stay in the first-level cache
# The rows of a `setting`: the BASE field, 1 where a unit is FREE to change, and the parameters from NATURAL on.
BASE, FREE, NATURAL = range(3)
ENERGY, FREE_ENERGY, SLOPE, PROBES = range(4)  # the columns of `Stretch.series`


class LayerArrays(NamedTuple):
    """One layer of every chain. Rows are padded with zeros to whole vectors."""

    state: Any  # (chains, padded) the statistic
    field: Any  # (chains, padded) from the other layer
    setting: Any  # (1 or chains, NATURAL + parameters, padded)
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

    start: int  # the first chain, a multiple of LANES
    stop: int
    seed: int
    step: int  # sweeps made so far
    sweeps: int
    every: int
    betas: Any  # (1 or sweeps, 1 or chains)
    series: Any  # (chains, draws, PROBES + probes), or empty
    energies: bool
    slope: bool


def scratch_size(width: int, in_lanes: bool) -> int:
    """One worker's scratch space: four rows, then the uniforms; or six rows of vectors."""
    if in_lanes:
        return 6 * LANES * width + LANES
    return 4 * (width + LANES) + 2 * width + 2 * GROUP + _NOISE


@inline
def _setting_at(side: Any, chain: int) -> int:
    return chain * side.setting.shape[1] * side.state.shape[1] if len(side.setting) > 1 else 0


@inline
def _logits(side: Any, chain: int, j: int, beta: Any) -> Any:
    width, at = side.state.shape[1], _setting_at(side, chain) + j
    rest = fma(load(side.setting, at + BASE * width), 1 - beta, load(side.setting, at + NATURAL * width))
    return fma(load(side.field, chain * width + j), beta, rest)


@inner
def _redraw(
    side: Any, run: Any, sweep: int, half: int, first: int, count: int, row: Any, plan: Any, worker: int
) -> None:
    """Draw this layer for a block of chains, and plan the update of the other layer's fields."""
    state, present, length = side.state, side.present, side.weight.shape[1]
    width = state.shape[1]
    part = width + LANES  # of the scratch row
    change, logits, weights, one_hot, noise = 0, part, 2 * part, 3 * part, 4 * part
    needed = 2 * width if present & TWO_UNIFORMS else width
    age, drawn_from, drawn_to = run.step + sweep, 0, 0
    refresh = age % _REFRESH == 0 and (age > 0 or half == 0)  # the hidden layer's fields start fresh
    betas = run.betas[sweep if len(run.betas) > 1 else 0]

    for chain in range(first, first + count):
        if (chain + 1) * needed > drawn_to * GROUP:
            drawn_from = chain * needed // GROUP
            drawn_to = (
                min(chain * needed + max(needed, _NOISE), (first + count) * needed) + GROUP - 1
            ) // GROUP
            fill_uniform(row, noise, drawn_from, drawn_to, run.seed, 2 * (run.step + sweep) + half)
        uniforms = noise + chain * needed - drawn_from * GROUP
        beta, at = betas[chain if len(betas) > 1 else 0], _setting_at(side, chain)

        if has(present, CATEGORICAL):
            for j in range(0, width, LANES):
                store(row, logits + j, _logits(side, chain, j, beta))
            categorical.draw_one_hot(side.spans, row, logits, uniforms, weights, one_hot)
        changed = active = 0
        for j in range(0, width, LANES):
            x, old = _logits(side, chain, j, beta), load(state, chain * width + j)
            parameters = side.setting, at + NATURAL * width + j, width
            arguments = x, load(row, uniforms + j), load(row, uniforms + width + j), parameters
            if present == 1 << BERNOULLI:  # the commonest layer is spared the tests for other families
                new = bernoulli.draw(*arguments)
            else:
                new = families.draw(present, load(side.kinds, j), load(row, one_hot + j), arguments)
            new = select(load(side.setting, at + FREE * width + j) > 0.0, new, old)
            store(state, chain * width + j, new)
            store(row, change + j, new - old)
            changed += count_bits(nonzero_bits(new - old))
            active += count_bits(nonzero_bits(new))

        i, adds = chain - first, changed < active and not refresh
        plan.rows[worker, i, COUNT], plan.rows[worker, i, ADD] = -1, adds
        if is_dense(changed if adds else active, length):
            continue
        if adds:
            list_terms(plan, worker, i, row, change, width)
        else:
            list_terms(plan, worker, i, state, chain * width, width)


@inline
def _energy(side: Any, chain: int) -> float:
    width = side.state.shape[1]
    at = _setting_at(side, chain) + NATURAL * width
    return families.energy(side, side.setting, at, side.state, chain * width)


@inline
def _keep(state: Any, chain: int, kept: Any, draw: int) -> None:
    width = kept.shape[2]
    at, whole = (chain * kept.shape[1] + draw) * width, width - width % LANES
    for j in range(0, whole, LANES):
        store(kept, at + j, load(state, chain * state.shape[1] + j))
    for j in range(whole, width):
        kept[chain, draw, j] = state[chain, j]


@inner
def _record_side(side: Any, run: Any, first: int, count: int, draw: int, column: int) -> None:
    width = side.state.shape[1]
    for chain in range(first, first + count):
        if side.kept_bytes.size:
            _keep(side.state, chain, side.kept_bytes, draw)
        if side.kept_reals.size:
            _keep(side.state, chain, side.kept_reals, draw)
        for probe in range(len(side.probes)):
            run.series[chain, draw, column + probe] = dot(
                side.state, chain * width, side.probes, probe * width, width
            )
        if run.slope:
            base = _setting_at(side, chain) + BASE * width
            run.series[chain, draw, SLOPE] -= dot(side.state, chain * width, side.setting, base, width)


@inner
def _record(visible: Any, hidden: Any, run: Any, first: int, count: int, draw: int, row: Any) -> None:
    width = hidden.state.shape[1]
    for chain in range(first, first + count if run.energies or run.slope else first):
        coupling = dot(hidden.state, chain * width, hidden.field, chain * width, width)
        run.series[chain, draw, SLOPE] = coupling
        if run.energies:
            own, at = _energy(visible, chain), _setting_at(hidden, chain) + NATURAL * width
            summed_out = families.log_normalizer(hidden, hidden.setting, at, hidden.field, chain * width, row)
            run.series[chain, draw, ENERGY] = own + _energy(hidden, chain) - coupling
            run.series[chain, draw, FREE_ENERGY] = own - summed_out
    _record_side(visible, run, first, count, draw, PROBES)
    _record_side(hidden, run, first, count, draw, PROBES + len(visible.probes))


@inner
def _in_rows(
    visible: Any, hidden: Any, run: Any, first: int, count: int, row: Any, plan: Any, worker: int
) -> None:
    for sweep in range(run.sweeps):
        for half in range(2):
            side, other = (visible, hidden) if half else (hidden, visible)
            _redraw(side, run, sweep, half, first, count, row, plan, worker)
            multiply(plan, worker, side.state, first, count, side.weight, other.field, first)
        if run.every and (sweep + 1) % run.every == 0:
            _record(visible, hidden, run, first, count, sweep // run.every, row)


@inner
def _in_lanes(visible: Any, hidden: Any, run: Any, first: int, count: int, row: Any) -> None:
    """As `_in_rows`, for up to LANES chains, which are transposed back only to be recorded and at the end."""
    size, width_v, width_h = len(row) // (6 * LANES) * LANES, visible.state.shape[1], hidden.state.shape[1]
    noise, numbers, field_v, field_h = 0, size, 2 * size, 3 * size
    state_v, state_h, beta = 4 * size, 5 * size, 6 * size
    quads_v, quads_h = visible.table.shape[1], hidden.table.shape[1]
    transpose(hidden.field, first * width_h, width_h, row, field_h, LANES, count, width_h)
    for sweep in range(run.sweeps):
        if sweep < len(run.betas):
            for lane in range(count):
                row[beta + lane] = run.betas[sweep, first + lane if run.betas.shape[1] > 1 else 0]
        step, betas = 2 * (run.step + sweep), load(row, beta)
        key = first // LANES * quads_h, run.seed, step
        lanes.draw(hidden.setting[0], quads_h, row, field_h, state_h, numbers, noise, betas, key)
        lanes.propagate(hidden.table, row, numbers, field_v)
        key = first // LANES * quads_v, run.seed, step + 1
        lanes.draw(visible.setting[0], quads_v, row, field_v, state_v, numbers, noise, betas, key)
        lanes.propagate(visible.table, row, numbers, field_h)
        recorded = run.every and (sweep + 1) % run.every == 0
        if recorded or sweep + 1 == run.sweeps:
            transpose(row, state_v, LANES, visible.state, first * width_v, width_v, width_v, count)
            transpose(row, state_h, LANES, hidden.state, first * width_h, width_h, width_h, count)
            transpose(row, field_h, LANES, hidden.field, first * width_h, width_h, width_h, count)
        if recorded:
            _record(visible, hidden, run, first, count, sweep // run.every, row)


@kernel
def advance(worker: int, workers: int, visible: Any, hidden: Any, run: Any, scratch: Any, plan: Any) -> None:
    """Run this worker's share of the chains through a stretch of sweeps."""
    chains = run.stop - run.start
    start, stop, step = blocks(worker, workers, chains)
    if visible.table.size:
        vectors, step = (chains + LANES - 1) // LANES, LANES
        start = vectors * worker // workers * LANES
        stop = min(vectors * (worker + 1) // workers * LANES, chains)
    for first in range(run.start + start, run.start + stop, step):
        count = min(step, run.start + stop - first)
        if run.step == 0:
            multiply_afresh(plan, worker, visible.state, first, count, visible.weight, hidden.field, first)
        if visible.table.size:
            _in_lanes(visible, hidden, run, first, count, scratch[worker])
        else:
            _in_rows(visible, hidden, run, first, count, scratch[worker], plan, worker)


@team
def advance_together(workers: int, visible: Any, hidden: Any, run: Any, scratch: Any, plan: Any) -> None:
    for worker in numba.prange(workers):
        advance(np.intp(worker), workers, visible, hidden, run, scratch, plan)
