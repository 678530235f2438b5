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

from . import simd
from .launch import Worker, inline, inner, kernel, launch, own, pieces, share, workers_for
from .simd import LANES, fma, full_like, load, load_wide, lowest_bit, nonzero_bits, nonzeros, store

TILE = 4 * LANES
BLOCK = 32  # rows that share a pass over the matrix
_DENSE_ABOVE = 0.4  # the share of terms at which four rows at once beat skipping the zeros
_ALWAYS_DENSE = 32  # rows so short that finding their zeros costs more than multiplying them
_FEATURES = numba.config.CPU_FEATURES
HAS_AVX512 = "+avx512f" in (get_host_cpu_features().flatten() if _FEATURES is None else _FEATURES)

# The columns of `TermLists.rows`. A row adds COUNT listed terms to its old sums if ADD is set, and to zero
# otherwise. A COUNT of -1 marks a dense row, and the first entries of the DENSE column list those rows.
COUNT, ADD, DENSE = range(3)


class TermLists(NamedTuple):
    """For each row of a worker's block, whether it is dense, or else a list of its non-zero terms."""

    rows: Any  # (workers, BLOCK, 3) int32
    position: Any  # (workers, BLOCK, length) int32: the matrix row of each term
    factor: Any  # (workers, BLOCK, length)


def new_term_lists(workers: int, length: int, dtype: Any) -> TermLists:
    shape = (workers, BLOCK, length | 1)  # an odd stride spreads the lists over the cache's sets
    rows = np.empty((workers, BLOCK, 3), np.int32)
    return TermLists(rows, np.empty(shape, np.int32), np.empty(shape, dtype))


@inline
def own_lists(lists: Any, worker: Worker) -> TermLists:
    """One worker's part, which is what the functions below take as `terms`."""
    return TermLists(own(lists.rows, worker), own(lists.position, worker), own(lists.factor, worker))


@inline
def _list_terms(terms: Any, row: int, values: Any) -> None:
    count = 0
    for start in range(0, len(values), 64):
        bits = 0
        for shift in range(0, min(64, len(values) - start), LANES):
            bits |= nonzero_bits(load(values, start + shift)) << shift
        while bits:
            position = start + lowest_bit(bits)
            terms.position[row, np.uintp(count)] = position
            terms.factor[row, np.uintp(count)] = values[np.uintp(position)]
            count += 1
            bits &= bits - 1
    terms.rows[row, COUNT] = count


@inline
def choose_terms(terms: Any, row: int, values: Any, count: int, length: int, add: bool) -> None:
    """List the `count` non-zero `values`, unless they are so many of the `length` that the row is dense."""
    terms.rows[row, COUNT], terms.rows[row, ADD] = -1, add
    if length > _ALWAYS_DENSE and count <= _DENSE_ABOVE * length:
        _list_terms(terms, row, values)


def _columns_by(read: Any) -> tuple[Any, Any]:
    """The sparse and the dense loop over as many columns as `read` loads, from `matrix[at]` to `out[0, to]`."""

    @inline
    def sparse(terms: Any, matrix: Any, at: int, out: Any, to: int) -> None:
        for row in range(len(out)):
            count, add = terms.rows[row, COUNT], terms.rows[row, ADD]
            if count > 0 or (count == 0 and not add):
                sums = read(out[row], to) if add else full_like(read(matrix, at), 0)
                for term in range(np.uintp(count)):
                    weights = read(matrix, at + terms.position[row, term] * matrix.shape[2])
                    sums = fma(weights, terms.factor[row, term], sums)
                store(out[row], to, sums)

    @inline
    def dense(terms: Any, count: int, values: Any, matrix: Any, at: int, out: Any, to: int) -> None:
        for i in range(0, count, 4):  # a last, short group repeats its last row
            r0, r1 = terms.rows[i, DENSE], terms.rows[min(i + 1, count - 1), DENSE]
            r2, r3 = terms.rows[min(i + 2, count - 1), DENSE], terms.rows[min(i + 3, count - 1), DENSE]
            x0, x1, x2, x3 = values[r0], values[r1], values[r2], values[r3]
            s0 = s1 = s2 = s3 = full_like(read(matrix, at), 0)
            for term in range(np.uintp(matrix.shape[1])):
                weights = read(matrix, at + np.intp(term) * matrix.shape[2])
                s0, s1 = fma(weights, x0[term], s0), fma(weights, x1[term], s1)
                s2, s3 = fma(weights, x2[term], s2), fma(weights, x3[term], s3)
            store(out[r0], to, s0)
            store(out[r1], to, s1)
            store(out[r2], to, s2)
            store(out[r3], to, s3)

    return sparse, dense


_sparse, _dense = _columns_by(load)
_sparse_wide, _dense_wide = _columns_by(load_wide)


@inner
def multiply(terms: Any, values: Any, matrix: Any, out: Any) -> None:
    """Write `values @ matrix` to `out`, for a block of padded rows whose terms have been chosen.

    `matrix` is (tiles, length, TILE) from `pack`, or a plain matrix as (1, length, columns).
    """
    length, (rows, columns), dense = matrix.shape[1], out.shape, 0
    for i in range(rows):
        terms.rows[dense, DENSE] = i
        dense += terms.rows[i, COUNT] < 0
    if dense == 1 and length > _ALWAYS_DENSE:  # the dense loop would do this row four times
        alone = terms.rows[0, DENSE]
        _list_terms(terms, alone, values[alone])
        terms.rows[alone, ADD], dense = 0, 0

    column = 0
    while column < columns:
        span = TILE if column + TILE <= columns else LANES
        column = min(column, columns - LANES)  # an unpadded matrix's last vector overlaps the one before
        at = column if len(matrix) == 1 else column // TILE * length * TILE + column % TILE
        if dense < rows and span == TILE:
            _sparse_wide(terms, matrix, at, out, column)
        elif dense < rows:
            _sparse(terms, matrix, at, out, column)
        if HAS_AVX512 and span == TILE and matrix.itemsize == 4:  # four rows of a tile fit in registers
            _dense_wide(terms, dense, values, matrix, at, out, column)
        else:
            for part in range(0, span, LANES):
                _dense(terms, dense, values, matrix, at + part, out, column + part)
        column += span


@inner
def multiply_afresh(terms: Any, values: Any, matrix: Any, out: Any) -> None:
    """`multiply`, with no use of what `out` held."""
    for row in range(len(out)):
        count = 0
        for j in range(0, values.shape[1], LANES):
            count += nonzeros(load(values[row], j))
        choose_terms(terms, row, values[row], count, matrix.shape[1], False)
    multiply(terms, values, matrix, out)


@inline
def blocks(worker: Worker, count: int) -> tuple[int, int, int]:
    """The start, stop and step of even blocks that cover this worker's share of `count` rows."""
    start, stop = share(worker, count)
    passes = max((stop - start + BLOCK - 1) // BLOCK, 1)
    return start, stop, max((stop - start + 4 * passes - 1) // (4 * passes) * 4, 4)


def padded(width: int) -> int:
    whole = -(-width // LANES) * LANES
    return whole + LANES if whole % TILE == TILE - LANES else whole  # one tile is quicker than three vectors


def zeros(dtype: torch.dtype, *shape: int) -> Any:
    """A NumPy array that starts on a cache line, as torch's memory does."""
    return torch.zeros(shape, dtype=dtype, device="cpu").numpy()


def empty(dtype: torch.dtype, *shape: int) -> Any:
    return torch.empty(shape, dtype=dtype, device="cpu").numpy()


@kernel
def _product(worker: Worker, rows: Any, flipped: bool, matrix: Any, out: Any, space: Any, lists: Any) -> None:
    (start, stop, step), block, length = blocks(worker, len(out)), own(space, worker), matrix.shape[1]
    block[:, length:] = 0
    for first in range(start, stop, step):
        count = min(step, stop - first)
        if flipped:
            simd.transpose(rows, first, block, length, count)
        else:
            for i in range(count):
                simd.copy(rows[first + i], block[i], length)
        multiply_afresh(own_lists(lists, worker), block, matrix, out[first : first + count])


def product(rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows @ matrix` for a matrix of at least LANES columns, skipping the zeros of sparse rows."""
    flipped, array = not rows.is_contiguous(), matrix.contiguous().numpy()[None]
    source = (rows.T if flipped else rows).contiguous().numpy()
    out, length = matrix.new_empty(len(rows), matrix.shape[1]), padded(len(matrix))
    workers = workers_for(len(rows) // 4, len(rows) * matrix.numel() / 8)
    scratch = empty(matrix.dtype, workers, BLOCK, length), new_term_lists(workers, length, source.dtype)
    for part in pieces(len(rows), matrix.numel(), BLOCK):
        block = np.ascontiguousarray(source[:, part]) if flipped else source[part]
        launch(_product, workers, block, flipped, array, out.numpy()[part], *scratch)
    return out
