"""Float32 accuracy from float16 tensor cores: a number is held as two float16 limbs.

A weight is `unit * (high + low)`, where `unit` is the power of two that brings the largest weight to the
top of float16's range. A discrete statistic is exact in one limb. Any other is
`gain * (4096 * coarse + fine)`, which spans 2**27 with an error of 2**-24 near zero.
`gain` is 1 unless continuous statistics pass 2**21.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

COARSE = tl.constexpr(4096.0)


class PackedWeight(NamedTuple):
    """The weight in limbs. In a kernel's tuple arguments, every number is a `tl.constexpr`."""

    limbs: Any  # (padded visible, 2 * padded hidden) float16: high, then low, and zero in the padding
    peak: Any  # () the largest absolute weight
    columns: Any  # padded hidden


class Statistics(NamedTuple):
    """A layer's statistics in limbs. Padding holds finite numbers, which meet only zero weights."""

    limbs: Any  # (chains, pitch) float16: fine, then coarse if there is room for it
    gain: Any  # () or None
    width: Any
    padded: Any
    pitch: Any
    wide: Any  # whether the coarse limb is in use


@triton.jit
def tile(chains: tensor, PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Any:
    """This program's rows, which of them exist, and its first column.

    The grid has one axis, since the others end at 65,535. Rows past the end repeat the last, so that
    loads need no mask. They are 64-bit, and so is every offset made from them.
    """
    program = tl.program_id(0)
    rows = (program // (PADDED // COLUMNS)).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return tl.minimum(rows, chains - 1), rows < chains, program % (PADDED // COLUMNS) * COLUMNS


@triton.jit
def unit(weight: PackedWeight) -> tensor:
    power = tl.maximum(tl.load(weight.peak), 2.0**-100).to(tl.int32, bitcast=True) & 0x7F800000
    return power.to(tl.float32, bitcast=True) * 2.0**-14


@triton.jit
def split(state: Statistics, x: tensor) -> Any:
    if state.gain is not None:
        x = x * (1.0 / tl.load(state.gain))
    coarse = (x * (1.0 / COARSE)).to(tl.float16)
    return coarse, (x - coarse.to(tl.float32) * COARSE).to(tl.float16)


@triton.jit
def with_gain(state: Statistics, x: tensor) -> tensor:
    if state.gain is not None:
        x = x * tl.load(state.gain)
    return x


@triton.jit
def read(state: Statistics, rows: tensor, columns: tensor) -> tensor:
    at = state.limbs + rows * state.pitch + columns
    x = tl.load(at).to(tl.float32)
    if state.wide:
        x = with_gain(state, tl.load(at + state.padded).to(tl.float32) * COARSE + x)
    return x


@triton.jit
def write(state: Statistics, rows: tensor, columns: tensor, x: tensor, mask: tensor) -> None:
    at = state.limbs + rows * state.pitch + columns
    if state.wide:
        coarse, fine = split(state, x)
        tl.store(at, fine, mask)
        tl.store(at + state.padded, coarse, mask)
    else:
        tl.store(at, x.to(tl.float16), mask)


@triton.jit
def _accumulate(
    total: tensor, xs: tensor, ws: tensor, LENGTH: tl.constexpr, STRIDE: tl.constexpr, DEPTH: tl.constexpr
) -> tensor:
    """Add the product of one limb of the statistics with one limb of the weight.

    The loop must hold a single `tl.dot`: Triton 3.6 and 3.7 miscompile two that share a sum, for sm_100.
    """
    for _ in range(LENGTH // DEPTH):
        total = tl.dot(tl.load(xs), tl.load(ws), total)
        xs += DEPTH
        ws += DEPTH * STRIDE
    return total


@triton.jit
def product(
    source: Statistics,
    weight: PackedWeight,
    rows: tensor,
    columns: tensor,
    UP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tensor:
    """The field of `source` on some columns of the other layer: the hidden one if UP."""
    inner = tl.arange(0, DEPTH)
    ALONG: tl.constexpr = 2 * weight.columns if UP else 1
    ACROSS: tl.constexpr = 1 if UP else 2 * weight.columns
    xs = source.limbs + rows[:, None] * source.pitch + inner[None, :]
    ws = weight.limbs + columns.to(tl.int64)[None, :] * ACROSS + inner.to(tl.int64)[:, None] * ALONG
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    # The low limb comes first: tensor cores truncate their sums, so a large sum would swallow its small terms.
    leading = xs + source.padded if source.wide else xs
    total = _accumulate(total, leading, ws + weight.columns, source.padded, ALONG, DEPTH)
    total = _accumulate(total, leading, ws, source.padded, ALONG, DEPTH)
    if source.wide:  # fine times low is below float32's rounding, which leaves three products
        total = with_gain(source, _accumulate(total * COARSE, xs, ws, source.padded, ALONG, DEPTH))
    return total * unit(weight)


@triton.jit
def pack_weight(
    matrix: tensor,
    weight: PackedWeight,
    padded_height: tensor,
    height: tensor,
    width: tensor,
    row_stride: tensor,
    column_stride: tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, _, first = tile(padded_height, weight.columns, ROWS, COLUMNS)
    rows, columns = rows[:, None], (first + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    inside = (rows < height) & (columns < width)
    w = tl.load(matrix + rows * row_stride + columns * column_stride, inside, 0.0) * (1.0 / unit(weight))
    high = w.to(tl.float16)
    at = weight.limbs + rows * (2 * weight.columns) + columns
    tl.store(at, high)
    tl.store(at + weight.columns, (w - high.to(tl.float32)).to(tl.float16))


@triton.jit(do_not_specialize=["chains"])
def pack_state(
    statistics: tensor, state: Statistics, chains: tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    rows, live, first = tile(chains, state.padded, ROWS, COLUMNS)
    rows, columns = rows[:, None], (first + tl.arange(0, COLUMNS))[None, :]
    x = tl.load(statistics + rows * state.width + columns, columns < state.width, 0.0)
    write(state, rows, columns, x, live[:, None])
