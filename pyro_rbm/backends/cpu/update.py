"""The kernel of a training update, for Bernoulli hidden units.

`Trainer.step` passes over the weight a dozen times. Here a band of its rows gets its gradient, takes its step
and is packed for the next sweep while it is in cache. No sum's order depends on the number of threads.
"""

from typing import Any, NamedTuple

import numba
import numpy as np

from .families import sigmoid
from .launch import cached, inline, inner, kernel, team
from .packing import pack_band
from .products import BLOCK, TILE, blocks, dot, multiply_afresh, transpose
from .simd import LANES, fma, full_like, load, load_wide, store, total
from .sweep import NATURAL

BETAS, EPSILON = (0.9, 0.999), 1e-8  # Adam's
DATA_FIELDS, HIDDEN_LAYER, WEIGHT, HIDDEN_BIAS, DONE = range(5)  # the phases, each of which needs the last
OFFSET, GRADIENT, SHIFT = range(3)  # the rows of `Work.hidden`


class Rule(NamedTuple):
    """How a gradient becomes a step."""

    rate: float
    adam_steps: float = 0.0  # Adam's updates so far, this one included, or 0 for a plain gradient step
    weight_decay: float = 0.0
    sparsity: float = 0.0
    sparsity_cost: float = 0.0
    offset_rate: float = 0.0


class Coordinates(NamedTuple):
    """The flat arrays of `Centred`, and Adam's running first and second moments of their gradients."""

    weight: Any
    weight_first: Any
    weight_second: Any
    visible: Any
    visible_first: Any
    visible_second: Any
    hidden: Any
    hidden_first: Any
    hidden_second: Any
    visible_offset: Any
    hidden_offset: Any
    visible_anchor: Any  # the visible bias when `visible` and the weight are zero


class Work(NamedTuple):
    """A batch has the chains' rows first, and then the data's."""

    chains: int
    statistic: Any  # (rows, padded visible)
    field: Any  # (rows, padded hidden)
    signs: Any  # (padded rows,) each row's weight in the data's mean minus the chains' mean
    signed: Any  # (tiles, rows, TILE) the offset less the hidden mean, times the sign
    hidden: Any  # (3, tiles × TILE)
    bands: Any  # (bands, tiles × TILE) each band's part of the field that the visible offset causes
    columns: Any  # (workers × BLOCK, padded rows) columns of `statistic`
    products: Any  # (workers × BLOCK, padded hidden)
    scratch: Any  # (workers, BLOCK × padded hidden + 2 × TILE)
    scales: Any  # (visible,) for the gradient of each log scale, if the statistic is value / scale; or empty


@inner
def _descend(value: Any, first: Any, second: Any, at: int, gradient: Any, decay: float, rule: Any) -> None:
    real, stop = value.dtype.type, at + len(gradient)
    value, first, second, shrink = value[at:stop], first[at:stop], second[at:stop], real(decay)
    if not rule.adam_steps:
        for i in range(np.uintp(len(gradient))):
            value[i] -= real(rule.rate) * (gradient[i] + shrink * value[i])
        return
    rate = real(rule.rate / (1 - BETAS[0] ** rule.adam_steps))
    gain = real((1 - BETAS[1] ** rule.adam_steps) ** -0.5)
    for i in range(np.uintp(len(gradient))):
        slope = gradient[i] + shrink * value[i]
        mean = first[i] + real(1 - BETAS[0]) * (slope - first[i])
        square = second[i] + real(1 - BETAS[1]) * (slope * slope - second[i])
        first[i], second[i] = mean, square
        value[i] -= rate * mean / (np.sqrt(square) * gain + real(EPSILON))


@cached
def descend(value: Any, first: Any, second: Any, gradient: Any, rule: Any) -> None:
    """Step a parameter that the kernel only finds the gradient of."""
    _descend(value, first, second, 0, gradient, 0.0, rule)


@inner
def _hidden_layer(start: int, stop: int, bias: Any, model: Any, work: Any, rule: Any) -> None:
    """For these hidden units: fill `work.signed`, step their biases and move their offsets."""
    (rows, width), own = work.field.shape, work.hidden
    units = range(start, min(stop, len(model.hidden)))
    for j in units:
        own[OFFSET, j] = model.hidden_offset[j]
    for j in range(start, stop, LANES):
        at = j // TILE * rows * TILE + j % TILE
        activity = gradient = full_like(load(bias, j), 0)
        for row in range(rows):
            mean = sigmoid(load(work.field, row * width + j) + load(bias, j))
            store(work.signed, at + row * TILE, mean)
            if row >= work.chains:
                activity = fma(mean, work.signs[row], activity)
        offset = load(own[OFFSET], j)
        pulled = fma(activity - rule.sparsity, rule.sparsity_cost, offset)
        for row in range(rows):
            centre = pulled if row >= work.chains else offset
            signed = (centre - load(work.signed, at + row * TILE)) * work.signs[row]
            store(work.signed, at + row * TILE, signed)
            gradient = gradient + signed
        store(own[GRADIENT], j, gradient)
        store(own[SHIFT], j, (activity - offset) * rule.offset_rate)
    for j in units:
        model.hidden_offset[j] += own[SHIFT, j]
    slopes = own[GRADIENT, start : start + len(units)]
    _descend(model.hidden, model.hidden_first, model.hidden_second, start, slopes, 0.0, rule)


@inline
def _scale_gradient(unit: int, row: int, up: Any, work: Any) -> float:
    """Minus the signed sum of t², and of t times the weights' field. It leaves out the bias's field."""
    sums, columns, products = full_like(load(work.signs, 0), 0), work.columns[row], work.products[row]
    for j in range(0, len(columns), LANES):
        sums = fma(load(columns, j) * load(columns, j), load(work.signs, j), sums)
    for j in range(0, len(products), LANES):
        sums = fma(load(up[j // TILE, unit], j % TILE), load(products, j), sums)
    return -total(sums)


@inner
def _visible_block(
    top: int, count: int, up: Any, model: Any, work: Any, rule: Any, plan: Any, worker: int
) -> None:
    """Step the weights and biases of up to BLOCK visible units."""
    (rows, stride), length, width = work.statistic.shape, work.columns.shape[1], len(model.hidden)
    mine, slopes = worker * BLOCK, work.scratch[worker]
    transpose(work.statistic, top, stride, work.columns, mine * length, length, rows, count)
    multiply_afresh(plan, worker, work.columns, mine, count, work.signed, work.products, mine)
    for i in range(count):
        slopes[i] = -dot(work.columns, (mine + i) * length, work.signs, 0, length)
        if len(work.scales):
            work.scales[top + i] = (
                _scale_gradient(top + i, mine + i, up, work) - model.visible[top + i] * slopes[i]
            )
    _descend(model.visible, model.visible_first, model.visible_second, top, slopes[:count], 0.0, rule)
    for i in range(count):  # the offset comes off here, since it would make sparse rows dense
        for j in range(0, width, LANES):
            product = load(work.products[mine + i], j)
            centred = fma(load(work.hidden[GRADIENT], j), -model.visible_offset[top + i], product)
            store(slopes, i * width + j, centred)
    at, slopes = top * width, slopes[: count * width]
    _descend(model.weight, model.weight_first, model.weight_second, at, slopes, rule.weight_decay, rule)


@inline
def _weighed(tile: Any, factors: Any, start: int, stop: int) -> Any:
    """The sum of these rows of a tile, each times its factor."""
    sums = full_like(load_wide(tile, 0), 0)
    for row in range(np.uintp(start), np.uintp(stop)):
        sums = fma(load_wide(tile, row * np.uintp(TILE)), factors[row], sums)
    return sums


@inner
def _band(band: int, sides: Any, model: Any, work: Any, rule: Any, plan: Any, worker: int) -> None:
    """Update TILE visible units, and write their weights and biases where the sweep reads them."""
    (up, down, bias), width, scratch = sides, len(model.hidden), work.scratch[worker]
    top, bottom = band * TILE, min((band + 1) * TILE, len(model.visible))
    for first in range(top, bottom if work.chains else top, BLOCK):
        _visible_block(first, min(BLOCK, bottom - first), up, model, work, rule, plan, worker)
    pack_band(model.weight, band, up, down)
    store(scratch, 0, _weighed(down[band], work.hidden[SHIFT], 0, width))
    store(scratch, TILE, _weighed(down[band], model.hidden_offset, 0, width))
    for i in range(top, bottom):
        model.visible[i] += scratch[i - top]
        bias[i] = model.visible_anchor[i] + (model.visible[i] - scratch[TILE + i - top])
    for tile in range(len(up)):
        store(work.bands[band], tile * TILE, _weighed(up[tile], model.visible_offset, top, bottom))


@kernel
def update(
    worker: int,
    workers: int,
    phase: int,
    stop: int,
    up: Any,
    down: Any,
    visible_setting: Any,
    hidden_setting: Any,
    model: Any,
    work: Any,
    rule: Any,
    plan: Any,
) -> None:
    """Run the phases up to `stop`. With no chains in `work`, the last two only publish the coordinates."""
    hidden_bias = hidden_setting[0, NATURAL]
    if phase <= DATA_FIELDS < stop:
        start, end, step = blocks(worker, workers, len(work.field) - work.chains)
        for first in range(work.chains + start, work.chains + end, step):
            count = min(step, work.chains + end - first)
            multiply_afresh(plan, worker, work.statistic, first, count, up, work.field, first)
    if phase <= HIDDEN_LAYER < stop:
        vectors = (len(model.hidden) + LANES - 1) // LANES
        start, end = vectors * worker // workers * LANES, vectors * (worker + 1) // workers * LANES
        _hidden_layer(start, end, hidden_bias, model, work, rule)
    if phase <= WEIGHT < stop:
        for band in range(worker, len(down), workers):
            _band(band, (up, down, visible_setting[0, NATURAL]), model, work, rule, plan, worker)
    if phase <= HIDDEN_BIAS < stop and worker == 0:
        for j in range(len(model.hidden)):
            hidden_bias[j] = model.hidden[j]
            for band in range(len(down)):
                hidden_bias[j] -= work.bands[band, j]


@team
def update_together(
    workers: int,
    first: int,
    stop: int,
    up: Any,
    down: Any,
    visible: Any,
    hidden: Any,
    model: Any,
    work: Any,
    rule: Any,
    plan: Any,
) -> None:
    for phase in range(first, stop):
        for worker in numba.prange(workers):
            update(
                np.intp(worker), workers, phase, phase + 1, up, down, visible, hidden, model, work, rule, plan
            )
