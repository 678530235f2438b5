"""What a kernel does with a tile of fields: temper them, draw the units, and record the result."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from .limbs import Statistics, write
from .noise import gumbel, uniform, words


class Conditional(NamedTuple):
    """All that defines a layer's draw. A `_stride` leads from chain to chain, and is 0 for a shared table."""

    parameters: Any  # a table for each of the `kernel_parameters`
    parameters_stride: Any
    base: Any  # or None
    base_stride: Any
    clamp: Any  # a byte for each row of the statistic, or None
    clamp_stride: Any
    kinds: Any  # (padded,) as in `Units`, or None if there is one family
    draws: Any  # the `draw` function of each kind
    spans: Any  # as in `Units`, or None
    span_count: Any
    width: Any


class Schedule(NamedTuple):
    """What changes from sweep to sweep. It is all on the device, so a replayed graph moves on."""

    clock: Any  # (3,) int64: the seed, the sweeps so far, and the sweeps so far in this stretch
    betas: Any  # (sweeps or 1, chains or 1), or None
    per_sweep: Any
    per_chain: Any
    slopes: Any  # (draws, slots, chains) terms that add up to the slope, or None
    slots: Any


@triton.jit
def table(layer: Conditional, values: tensor, STRIDE: tl.constexpr, rows: tensor, columns: tensor) -> tensor:
    """A tile of one of the layer's tables, or one row if all chains share it. Zero for a missing table."""
    if values is None:
        result = tl.zeros(columns.shape, tl.float32)
    elif STRIDE:
        result = tl.load(values + rows * STRIDE + columns, columns < layer.width, 0)
    else:
        result = tl.load(values + columns, columns < layer.width, 0)
    return result


@triton.jit
def parameter_tiles(layer: Conditional, rows: tensor, columns: tensor) -> Any:
    return [table(layer, values, layer.parameters_stride, rows, columns) for values in layer.parameters]


@triton.jit
def draw(
    layer: Conditional,
    schedule: Schedule,
    field: tensor,
    rows: tensor,
    first: tensor,
    chains: tensor,
    offset: tensor,
    LAYER: tl.constexpr,
) -> Any:
    """New statistics, which are zero in categorical rows, and Gumbel scores, whose largest picks a category."""
    columns = (first + tl.arange(0, field.shape[1]))[None, :]
    x = field
    if schedule.betas is not None:
        at = schedule.betas
        if schedule.per_sweep:
            at += (tl.load(schedule.clock + 2) + offset) * (chains if schedule.per_chain else 1)
        beta = tl.load(at + rows)[:, None] if schedule.per_chain else tl.load(at)
        x = beta * field + (1.0 - beta) * table(layer, layer.base, layer.base_stride, rows[:, None], columns)
    parameters = parameter_tiles(layer, rows[:, None], columns)
    x += parameters[0]

    seed, sweep = tl.load(schedule.clock), tl.load(schedule.clock + 1) + offset
    u = uniform(words(seed, sweep, rows, first, LAYER, field.shape[1]))
    new = layer.draws[0](x, u, parameters)
    for kind in tl.static_range(1, len(layer.draws)):
        new = tl.where(tl.load(layer.kinds + columns) == kind, layer.draws[kind](x, u, parameters), new)
    if len(layer.parameters) > 1:  # the padding's parameters are zero, which may leave no finite draw
        new = tl.where(columns < layer.width, new, 0.0)
    return new, x if layer.spans is None else x + gumbel(u)


@triton.jit
def rates(layer: Conditional, field: tensor, rows: tensor, columns: tensor, UP: tl.constexpr) -> tensor:
    """What each statistic adds to the slope. The coupling is counted with the visible layer, drawn last."""
    base = table(layer, layer.base, layer.base_stride, rows, columns)
    return (tl.zeros_like(field) if UP else field) - base


@triton.jit
def due(schedule: Schedule, offset: tensor, every: tensor) -> Any:
    """Whether this sweep is recorded, and as which draw of the stretch."""
    done = (tl.load(schedule.clock + 2) + offset + 1).to(tl.int32)
    return done % every == 0, (done // every - 1).to(tl.int64)


@triton.jit
def keep(tape: Statistics, rows: tensor, columns: tensor, x: tensor, mask: tensor) -> None:
    """Write statistics to a tape, unless it is blank. It has a row for each (draw, chain)."""
    if tape.limbs is not None:  # Triton 3.6 cannot compare a tuple with None
        write(tape, rows, columns, x, mask)
