"""The kernel for small models: one launch runs every sweep, with the weights and the chains on chip."""

import triton
import triton.language as tl
from triton.language import tensor

from .draws import Conditional, Schedule, draw, due, keep, rates, table
from .limbs import COARSE, PackedWeight, Statistics, read, split, tile, unit, with_gain, write


@triton.jit
def _by_limbs(x: tensor, high: tensor, low: tensor) -> tensor:
    return tl.fma(tl.dot(x, low), 1.0, tl.dot(x, high))  # Triton would chain the two through a plain `+`


@triton.jit
def _product(state: Statistics, x: tensor, high: tensor, low: tensor, WIDE: tl.constexpr) -> tensor:
    """The limbs' products have sums of their own, for the reason that `limbs._accumulate` gives."""
    if WIDE:
        coarse, fine = split(state, x)
        total = with_gain(state, tl.fma(_by_limbs(coarse, high, low), COARSE, tl.dot(fine, high)))
    else:
        total = _by_limbs(x.to(tl.float16), high, low)
    return total


@triton.jit
def _finish(
    layer: Conditional, old: tensor, new: tensor, scores: tensor, rows: tensor, columns: tensor
) -> tensor:
    """Pick the categories, and put back what is clamped."""
    if layer.spans is not None:
        for span in range(layer.span_count):
            begin, end = tl.load(layer.spans + 2 * span), tl.load(layer.spans + 2 * span + 1)
            inside = (columns >= begin) & (columns < end)
            top = tl.max(tl.where(inside, scores, float("-inf")), 1)[:, None]
            winner = tl.min(tl.where(inside & (scores == top), columns, layer.width), 1)[:, None]
            new = tl.where(columns == winner, 1.0, new)
    if layer.clamp is not None:
        new = tl.where(table(layer, layer.clamp, layer.clamp_stride, rows, columns) != 0, old, new)
    return new


@triton.jit(do_not_specialize=["chains", "every", "sweeps"])
def resident_sweeps(
    visible: Statistics,
    hidden: Statistics,
    weight: PackedWeight,
    visible_layer: Conditional,
    hidden_layer: Conditional,
    schedule: Schedule,
    visible_tape: Statistics,
    hidden_tape: Statistics,
    chains: tensor,
    every: tensor,
    sweeps: tensor,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """WIDE says whether visible draws need two limbs. The start always has two, as it may be grey."""
    rows, live, first = tile(chains, 1, ROWS, 1)
    down, mask = rows[:, None], live[:, None]
    vs, hs = tl.arange(0, visible.padded)[None, :], tl.arange(0, hidden.padded)[None, :]
    ws = weight.limbs + tl.arange(0, visible.padded)[:, None] * (2 * hidden.padded) + hs
    high, low, scale = tl.load(ws), tl.load(ws + hidden.padded), unit(weight)
    v = read(visible, down, vs)
    h = tl.zeros((ROWS, hidden.padded), tl.float32) if hidden_layer.clamp is None else read(hidden, down, hs)
    up = _product(visible, v, high, low, True) * scale
    offset = tl.zeros_like(sweeps)
    while offset < sweeps:  # Triton 3.6's interpreter cannot take a range of run-time length
        new_h, scores_h = draw(hidden_layer, schedule, up, rows, first, chains, offset, 1)
        h = _finish(hidden_layer, h, new_h, scores_h, down, hs)
        field = _product(hidden, h, tl.trans(high), tl.trans(low), hidden.wide) * scale
        new_v, scores_v = draw(visible_layer, schedule, field, rows, first, chains, offset, 0)
        v = _finish(visible_layer, v, new_v, scores_v, down, vs)

        recorded, number = due(schedule, offset, every)
        if recorded:
            keep(visible_tape, number * chains + down, vs, v, mask)
            keep(hidden_tape, number * chains + down, hs, h, mask)
            if schedule.slopes is not None:
                slope = tl.sum(rates(visible_layer, field, down, vs, False) * v, 1)
                slope += tl.sum(rates(hidden_layer, up, down, hs, True) * h, 1)
                tl.store(schedule.slopes + number * chains + rows, slope, live)
        up = _product(visible, v, high, low, WIDE) * scale
        offset += 1
    write(visible, down, vs, v, mask)
    write(hidden, down, hs, h, mask)
