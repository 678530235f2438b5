"""The kernel of a training update, for Bernoulli hidden units.

`Trainer.step` passes over the weight a dozen times. Here a band of its rows gets its gradient, takes its step
and is packed for the next sweep while it is in cache. No sum's order depends on the number of threads.
"""

from typing import Any, NamedTuple

import numpy as np

from .families.bernoulli import decay_of
from .launch import Worker, in_phase, inline, inner, kernel, share
from .packing import pack_band
from .products import BLOCK, TILE, blocks, multiply_afresh, own_lists
from .simd import LANES, dot, fma, full_like, load, load_wide, maximum, select, store, total, transpose

BETAS, EPSILON = (0.9, 0.999), 1e-8  # Adam's
DATA_FIELDS, HIDDEN_LAYER, WEIGHT, HIDDEN_BIAS, PHASES = range(5)  # each phase needs the one before
OFFSET, GRADIENT, SHIFT = range(3)  # the rows of `Workspace.hidden`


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
    up: Any  # these four are the tiles and the plain biases that the sweep reads
    down: Any
    visible_bias: Any
    hidden_bias: Any


class Workspace(NamedTuple):
    """A batch has the chains' rows first, and then the data's."""

    chains: int
    statistic: Any  # (rows, padded visible)
    field: Any  # (rows, padded hidden)
    signs: Any  # (padded rows,) each row's weight in the data's mean minus the chains' mean
    signed: Any  # (tiles, rows, TILE) the offset less the hidden mean, times the sign
    hidden: Any  # (3, tiles × TILE)
    bands: Any  # (bands, tiles × TILE) each band's part of the field that the visible offset causes
    columns: Any  # (workers, BLOCK, padded rows) columns of `statistic`
    products: Any  # (workers, BLOCK, padded hidden)
    scratch: Any  # (workers, BLOCK × padded hidden + 2 × TILE)
    scales: Any  # (visible,) for the gradient of each log scale, if the statistic is value / scale; or empty


@kernel
def descend(value: Any, first: Any, second: Any, at: int, gradient: Any, decay: float, rule: Any) -> None:
    """Step the entries of `value` from `at` on, and update their moments."""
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


@inline
def _sigmoid(x: Any) -> Any:
    """1 / (1 + exp(-x)), held above 2^-40, since products of less would be subnormal numbers, which are slow."""
    decay = decay_of(x)
    return select(x > 0.0, full_like(x, 1), maximum(decay, 2.0**-40)) / (decay + 1)


@inner
def _hidden_layer(start: int, stop: int, model: Any, work: Any, rule: Any) -> None:
    """For these hidden units: fill `work.signed`, step their biases and move their offsets."""
    (rows, width), own, bias = work.field.shape, work.hidden, model.hidden_bias
    units = range(start, min(stop, len(model.hidden)))
    for j in units:
        own[OFFSET, j] = model.hidden_offset[j]
    for j in range(start, stop, LANES):
        at = j // TILE * rows * TILE + j % TILE
        activity = gradient = full_like(load(bias, j), 0)
        for row in range(rows):
            mean = _sigmoid(load(work.field, row * width + j) + load(bias, j))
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
    descend(model.hidden, model.hidden_first, model.hidden_second, start, slopes, 0.0, rule)


@inline
def _scale_gradient(unit: int, columns: Any, products: Any, up: Any, signs: Any) -> float:
    """Minus the signed sum of t², and of t times the weights' field. It leaves out the bias's field."""
    sums = full_like(load(signs, 0), 0)
    for j in range(0, len(columns), LANES):
        sums = fma(load(columns, j) * load(columns, j), load(signs, j), sums)
    for j in range(0, len(products), LANES):
        sums = fma(load(up[j // TILE, unit], j % TILE), load(products, j), sums)
    return -total(sums)


@inner
def _visible_block(top: int, count: int, model: Any, work: Any, rule: Any, terms: Any, worker: int) -> None:
    """Step the weights and biases of up to BLOCK visible units."""
    columns, products, slopes = work.columns[worker], work.products[worker], work.scratch[worker]
    width = len(model.hidden)
    transpose(work.statistic, top, columns, len(work.statistic), count)
    multiply_afresh(terms, columns, work.signed, products[:count])
    for i in range(count):
        slopes[i] = -dot(columns[i], work.signs)
        if len(work.scales):
            own = _scale_gradient(top + i, columns[i], products[i], model.up, work.signs)
            work.scales[top + i] = own - model.visible[top + i] * slopes[i]
    descend(model.visible, model.visible_first, model.visible_second, top, slopes[:count], 0.0, rule)
    for i in range(count):  # the offset comes off here, since it would make sparse rows dense
        for j in range(0, width, LANES):
            gradient = load(work.hidden[GRADIENT], j)
            store(slopes, i * width + j, fma(gradient, -model.visible_offset[top + i], load(products[i], j)))
    at, slopes = top * width, slopes[: count * width]
    descend(model.weight, model.weight_first, model.weight_second, at, slopes, rule.weight_decay, rule)


@inline
def _weighed(tile: Any, factors: Any, start: int, stop: int) -> Any:
    """The sum of these rows of a tile, each times its factor."""
    sums = full_like(load_wide(tile, 0), 0)
    for row in range(np.uintp(start), np.uintp(stop)):
        sums = fma(load_wide(tile, row * np.uintp(TILE)), factors[row], sums)
    return sums


@inner
def _band(band: int, model: Any, work: Any, rule: Any, terms: Any, worker: int) -> None:
    """Update TILE visible units, and write their weights and biases where the sweep reads them."""
    up, down, width, scratch = model.up, model.down, len(model.hidden), work.scratch[worker]
    top, bottom = band * TILE, min((band + 1) * TILE, len(model.visible))
    for first in range(top, bottom if work.chains else top, BLOCK):
        _visible_block(first, min(BLOCK, bottom - first), model, work, rule, terms, worker)
    pack_band(model.weight, band, up, down)
    store(scratch, 0, _weighed(down[band], work.hidden[SHIFT], 0, width))
    store(scratch, TILE, _weighed(down[band], model.hidden_offset, 0, width))
    for i in range(top, bottom):
        model.visible[i] += scratch[i - top]
        model.visible_bias[i] = model.visible_anchor[i] + (model.visible[i] - scratch[TILE + i - top])
    for tile in range(len(up)):
        store(work.bands[band], tile * TILE, _weighed(up[tile], model.visible_offset, top, bottom))


@kernel
def update(worker: Worker, model: Any, work: Any, rule: Any, lists: Any) -> None:
    """With no rows in `work` and a rate of zero, it only writes the weights and biases that the sweep reads."""
    (number, workers, _), terms = worker, own_lists(lists, worker)
    data, fields = work.statistic[work.chains :], work.field[work.chains :]
    if in_phase(worker, DATA_FIELDS):
        start, stop, step = blocks(worker, len(data))
        for first in range(start, stop, step):
            multiply_afresh(terms, data[first:], model.up, fields[first : min(first + step, stop)])
    if in_phase(worker, HIDDEN_LAYER):
        start, stop = share(worker, (len(model.hidden) + LANES - 1) // LANES)
        _hidden_layer(start * LANES, stop * LANES, model, work, rule)
    if in_phase(worker, WEIGHT):
        for band in range(number, len(model.down), workers):
            _band(band, model, work, rule, terms, number)
    if in_phase(worker, HIDDEN_BIAS) and number == 0:
        for j in range(len(model.hidden)):
            model.hidden_bias[j] = model.hidden[j]
            for band in range(len(model.down)):
                model.hidden_bias[j] -= work.bands[band, j]
