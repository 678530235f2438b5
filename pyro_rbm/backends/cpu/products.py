"""Rows times a matrix, for a block of rows of which some are sparse and some dense.

The matrix is read one tile of columns at a time, so that a tile stays in cache for the whole block and a
row's sums stay in registers. Both paths add terms in the order of the matrix's rows, so from a zero start
they agree to the bit, and how rows are grouped into blocks changes nothing.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from llvmlite.binding import get_host_cpu_features
from torch import Tensor

from .launch import inline, inner, kernel, launch, pieces, team, workers_for
from .simd import (
    LANES,
    count_bits,
    fma,
    full_like,
    load,
    load_wide,
    lowest_bit,
    nonzero_bits,
    store,
    total,
    transpose_square,
)

TILE = 4 * LANES
BLOCK = 32  # rows that share a pass over the matrix
_DENSE_ABOVE = 0.4  # the share of terms at which four rows at once beat skipping the zeros
_ALWAYS_DENSE = 32  # rows so short that finding their zeros costs more than multiplying them
_FEATURES = numba.config.CPU_FEATURES
HAS_AVX512 = "+avx512f" in (get_host_cpu_features().flatten() if _FEATURES is None else _FEATURES)

# The columns of a block's plan. A row adds COUNT listed terms to its old sums if ADD is set, and to zero
# otherwise. A COUNT of -1 marks a dense row, and the first entries of the DENSE column list those rows.
COUNT, ADD, DENSE = range(3)


class Plan(NamedTuple):
    """For each row of a worker's block, whether it is dense, or else a list of its non-zero terms."""

    rows: Any  # (workers, BLOCK, 3) int32
    index: Any  # (workers, BLOCK, length) int32: the matrix row of each term
    factor: Any  # (workers, BLOCK, length)


def new_plan(workers: int, length: int, dtype: Any) -> Plan:
    shape = (workers, BLOCK, length | 1)  # an odd stride spreads the lists over the cache's sets
    return Plan(np.empty((workers, BLOCK, 3), np.int32), np.empty(shape, np.int32), np.empty(shape, dtype))


@inline
def is_dense(terms: int, length: int) -> bool:
    return length <= _ALWAYS_DENSE or terms > _DENSE_ABOVE * length


@inline
def list_terms(plan: Any, worker: int, row: int, values: Any, at: int, length: int) -> None:
    """List the non-zero entries of `values[at : at + length]`, where `length` is a multiple of LANES."""
    count = 0
    for start in range(0, length, 64):
        bits = 0
        for shift in range(0, min(64, length - start), LANES):
            bits |= nonzero_bits(load(values, at + start + shift)) << shift
        while bits:
            position = start + lowest_bit(bits)
            plan.index[worker, row, np.uintp(count)] = position
            plan.factor[worker, row, np.uintp(count)] = values.flat[np.uintp(at + position)]
            count += 1
            bits &= bits - 1
    plan.rows[worker, row, COUNT] = count


@inline
def count_terms(values: Any, at: int, length: int) -> int:
    count = 0
    for j in range(at, at + length, LANES):
        count += count_bits(nonzero_bits(load(values, j)))
    return count


@inline
def dot(left: Any, left_at: int, right: Any, right_at: int, width: int) -> float:
    even = odd = full_like(load(left, left_at), 0)
    for j in range(0, width, LANES):
        even, odd = odd, fma(load(left, left_at + j), load(right, right_at + j), even)
    return total(even + odd)


def _columns_by(read: Any) -> tuple[Any, Any]:
    """The sparse and the dense loop over as many columns as `read` loads."""

    @inline
    def sparse(
        plan: Any, worker: int, rows: int, matrix: Any, at: int, stride: int, out: Any, to: int
    ) -> None:
        for row in range(rows):
            count = plan.rows[worker, row, COUNT]
            if count > 0 or (count == 0 and not plan.rows[worker, row, ADD]):
                place = to + row * out.shape[-1]
                sums = read(out, place) if plan.rows[worker, row, ADD] else full_like(read(out, place), 0)
                for term in range(np.uintp(count)):
                    weights = read(matrix, at + plan.index[worker, row, term] * stride)
                    sums = fma(weights, plan.factor[worker, row, term], sums)
                store(out, place, sums)

    @inline
    def dense(
        plan: Any,
        worker: int,
        count: int,
        values: Any,
        first: int,
        length: int,
        matrix: Any,
        at: int,
        stride: int,
        out: Any,
        to: int,
    ) -> None:
        for i in range(0, count, 4):  # a last, short group repeats its last row
            r0, r1 = plan.rows[worker, i, DENSE], plan.rows[worker, min(i + 1, count - 1), DENSE]
            r2, r3 = (
                plan.rows[worker, min(i + 2, count - 1), DENSE],
                plan.rows[worker, min(i + 3, count - 1), DENSE],
            )
            x0, x1, x2, x3 = values[first + r0], values[first + r1], values[first + r2], values[first + r3]
            s0 = s1 = s2 = s3 = full_like(read(matrix, at), 0)
            for term in range(np.uintp(length)):
                weights = read(matrix, at + np.intp(term) * stride)
                s0, s1 = fma(weights, x0[term], s0), fma(weights, x1[term], s1)
                s2, s3 = fma(weights, x2[term], s2), fma(weights, x3[term], s3)
            store(out, to + r0 * out.shape[-1], s0)
            store(out, to + r1 * out.shape[-1], s1)
            store(out, to + r2 * out.shape[-1], s2)
            store(out, to + r3 * out.shape[-1], s3)

    return sparse, dense


_sparse, _dense = _columns_by(load)
_sparse_wide, _dense_wide = _columns_by(load_wide)


@inner
def multiply(
    plan: Any, worker: int, values: Any, first: int, rows: int, matrix: Any, out: Any, row: int
) -> None:
    """Carry out a block's plan for `values[first : first + rows]`, into `out[row : row + rows]`.

    `matrix` is (tiles, length, TILE) from `pack`, or a plain matrix as (1, length, columns).
    """
    length, stride, columns = matrix.shape[1], matrix.shape[2], out.shape[1]
    dense = 0
    for i in range(rows):
        plan.rows[worker, dense, DENSE] = i
        dense += plan.rows[worker, i, COUNT] < 0
    if dense == 1 and length > _ALWAYS_DENSE:
        alone = plan.rows[worker, 0, DENSE]
        list_terms(plan, worker, alone, values, (first + alone) * values.shape[1], values.shape[1])
        plan.rows[worker, alone, ADD], dense = 0, 0

    column = 0
    while column < columns:
        span = TILE if column + TILE <= columns else LANES
        column = min(column, columns - LANES)  # an unpadded matrix's last vector overlaps the one before
        at = column if len(matrix) == 1 else column // TILE * length * TILE + column % TILE
        to = row * columns + column
        if dense < rows and span == TILE:
            _sparse_wide(plan, worker, rows, matrix, at, stride, out, to)
        elif dense < rows:
            _sparse(plan, worker, rows, matrix, at, stride, out, to)
        if HAS_AVX512 and span == TILE and matrix.itemsize == 4:  # four rows of a tile fit in registers
            _dense_wide(plan, worker, dense, values, first, length, matrix, at, stride, out, to)
        else:
            for part in range(0, span, LANES):
                _dense(plan, worker, dense, values, first, length, matrix, at + part, stride, out, to + part)
        column += span


@inner
def multiply_afresh(
    plan: Any, worker: int, values: Any, first: int, rows: int, matrix: Any, out: Any, row: int
) -> None:
    """`multiply`, with each row planned as its whole product."""
    padded = values.shape[1]
    for i in range(rows):
        plan.rows[worker, i, COUNT], plan.rows[worker, i, ADD] = -1, 0
        if not is_dense(count_terms(values, (first + i) * padded, padded), matrix.shape[1]):
            list_terms(plan, worker, i, values, (first + i) * padded, padded)
    multiply(plan, worker, values, first, rows, matrix, out, row)


@inline
def blocks(worker: int, workers: int, count: int) -> tuple[int, int, int]:
    """The start, stop and step of even blocks that cover this worker's share of `count` rows."""
    start, stop = count * worker // workers, count * (worker + 1) // workers
    passes = max((stop - start + BLOCK - 1) // BLOCK, 1)
    return start, stop, max((stop - start + 4 * passes - 1) // (4 * passes) * 4, 4)


@inner
def transpose(
    source: Any, at: int, stride: int, target: Any, to: int, step: int, rows: int, columns: int
) -> None:
    """As `transpose_square`, for any `rows` × `columns`."""
    if min(rows, columns) < LANES:
        for i in range(rows):
            for j in range(columns):
                target.flat[to + j * step + i] = source.flat[at + i * stride + j]
        return
    for top in range(0, rows, LANES):
        for left in range(0, columns, LANES):
            i, j = min(top, rows - LANES), min(left, columns - LANES)  # the last squares overlap those before
            transpose_square(source, at + i * stride + j, stride, target, to + j * step + i, step)


def padded(width: int) -> int:
    whole = -(-width // LANES) * LANES
    return whole + LANES if whole % TILE == TILE - LANES else whole  # one tile is quicker than three vectors


def zeros(dtype: torch.dtype, *shape: int) -> Any:
    return torch.zeros(shape, dtype=dtype, device="cpu").numpy()


def aligned(dtype: torch.dtype, *shape: int) -> Any:
    return torch.empty(shape, dtype=dtype, device="cpu").numpy()


@kernel
def _product(
    worker: int, workers: int, rows: Any, transposed: bool, matrix: Any, out: Any, copy: Any, plan: Any
) -> None:
    start, stop, step = blocks(worker, workers, len(out))
    length, mine = matrix.shape[1], worker * BLOCK
    for first in range(start, stop, step):
        count = min(step, stop - first)
        if transposed:
            transpose(rows, first, rows.shape[1], copy, mine * copy.shape[1], copy.shape[1], length, count)
        for i in range(count):
            target = copy[mine + i]
            if not transposed:
                source = rows[first + i]
                for j in range(np.uintp(length)):
                    target[j] = source[j]
            for k in range(length, len(target)):
                target[k] = 0
        multiply_afresh(plan, worker, copy, mine, count, matrix, out, first)


@team
def _product_together(
    workers: int, rows: Any, transposed: bool, matrix: Any, out: Any, copy: Any, plan: Any
) -> None:
    for worker in numba.prange(workers):
        _product(np.intp(worker), workers, rows, transposed, matrix, out, copy, plan)


def product(rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows @ matrix` for a matrix of at least LANES columns, skipping the zeros of sparse rows."""
    transposed, array = not rows.is_contiguous(), matrix.contiguous().numpy()[None]
    source = (rows.T if transposed else rows).contiguous().numpy()
    out, length = matrix.new_empty(len(rows), matrix.shape[1]), padded(len(matrix))
    workers = workers_for(len(rows) // 4, len(rows) * matrix.numel() / 8)
    scratch = aligned(matrix.dtype, workers * BLOCK, length), new_plan(workers, length, source.dtype)
    for part in pieces(len(rows), matrix.numel(), BLOCK):
        block = np.ascontiguousarray(source[:, part]) if transposed else source[part]
        launch(_product, _product_together, workers, block, transposed, array, out.numpy()[part], *scratch)
    return out
