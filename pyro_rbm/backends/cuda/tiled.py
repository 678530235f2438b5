"""Kernels for models of any size: a launch redraws one layer, and a program does one tile of it."""

import triton
import triton.language as tl
from triton.language import tensor

from .draws import Conditional, Schedule, draw, due, keep, rates, table
from .limbs import PackedWeight, Statistics, product, read, tile, write


@triton.jit(do_not_specialize=["chains", "every", "offset"])
def half_sweep(
    source: Statistics,
    weight: PackedWeight,
    target: Statistics,
    layer: Conditional,
    schedule: Schedule,
    tape: Statistics,
    scratch: tensor,
    chains: tensor,
    every: tensor,
    offset: tensor,
    UP: tl.constexpr,
    SLOT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Product, bias, random numbers and draw. Categorical rows leave their scores in `scratch` for `pick`."""
    rows, live, first = tile(chains, target.padded, ROWS, COLUMNS)
    columns = first + tl.arange(0, COLUMNS)
    field = product(source, weight, rows, columns, UP, DEPTH)
    new, scores = draw(layer, schedule, field, rows, first, chains, offset, UP)
    down, across, mask = rows[:, None], columns[None, :], live[:, None]
    if layer.clamp is not None:
        held = table(layer, layer.clamp, layer.clamp_stride, down, across) != 0
        new = tl.where(held, read(target, down, across), new)
    write(target, down, across, new, mask)
    if scratch is not None:
        tl.store(scratch + down * (2 * target.padded) + across, scores, mask)

    recorded, number = due(schedule, offset, every)
    if recorded:
        keep(tape, number * chains + down, across, new, mask)
        if schedule.slopes is not None:
            rate = rates(layer, field, down, across, UP)
            slot = number * schedule.slots + SLOT + first // COLUMNS
            tl.store(schedule.slopes + slot * chains + rows, tl.sum(rate * new, 1), live)
            if scratch is not None:
                tl.store(scratch + down * (2 * target.padded) + target.padded + across, rate, mask)


@triton.jit(do_not_specialize=["chains", "every", "offset"])
def pick(
    target: Statistics,
    layer: Conditional,
    schedule: Schedule,
    tape: Statistics,
    scratch: tensor,
    chains: tensor,
    every: tensor,
    offset: tensor,
    SLOT: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    CATEGORIES: tl.constexpr,
    MOST: tl.constexpr,
) -> None:
    """Switch on the best row of each categorical unit, whose rows may lie in several tiles of the product."""
    rows, live, first = tile(chains, (layer.span_count + UNITS - 1) // UNITS * UNITS, ROWS, UNITS)
    units = (first + tl.arange(0, UNITS))[None, :]
    begin = tl.load(layer.spans + 2 * units, units < layer.span_count, 0)
    end = tl.load(layer.spans + 2 * units + 1, units < layer.span_count, 0)
    down = rows[:, None]
    line = scratch + down * (2 * target.padded)
    best = tl.full((ROWS, UNITS), float("-inf"), tl.float32)
    winner = tl.zeros((ROWS, UNITS), tl.int32) + begin
    for start in range(0, MOST, CATEGORIES):
        columns = begin[:, :, None] + start + tl.arange(0, CATEGORIES)[None, None, :]
        scores = tl.load(line[:, :, None] + columns, columns < end[:, :, None], float("-inf"))
        top = tl.max(scores, 2)
        leader = tl.min(tl.where(scores == top[:, :, None], columns, target.padded), 2)
        winner, best = tl.where(top > best, leader, winner), tl.maximum(top, best)

    mask = live[:, None] & (units < layer.span_count)
    if layer.clamp is not None:
        mask = mask & (table(layer, layer.clamp, layer.clamp_stride, down, begin) == 0)
    one = tl.full((ROWS, UNITS), 1.0, tl.float32)
    write(target, down, winner, one, mask)
    recorded, number = due(schedule, offset, every)
    if recorded:
        keep(tape, number * chains + down, winner, one, mask)
        if schedule.slopes is not None:
            rate = tl.load(line + target.padded + winner, mask, 0.0)
            slot = number * schedule.slots + SLOT + first // UNITS
            tl.store(schedule.slopes + slot * chains + rows, tl.sum(rate, 1), live)


@triton.jit(do_not_specialize=["chains"])
def hidden_field(
    source: Statistics,
    weight: PackedWeight,
    out: tensor,
    chains: tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows, live, first = tile(chains, weight.columns, ROWS, COLUMNS)
    columns = first + tl.arange(0, COLUMNS)
    field = product(source, weight, rows, columns, True, DEPTH)
    across = columns[None, :]
    tl.store(out + rows[:, None] * WIDTH + across, field, live[:, None] & (across < WIDTH))
