"""The weight and its transpose, laid out in tiles of columns."""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from .launch import inline, kernel, launch, team, workers_for
from .products import TILE, aligned, transpose
from .simd import LANES, load, nonzero_bits

_REMEMBERED = 2**25  # weights in the largest matrix that is kept between calls
_last: tuple[Any, Any] | None = None


@inline
def _differs(weight: Any, row: int, tiles: Any) -> bool:
    bits, columns = 0, weight.shape[1]
    for column in range(0, columns - LANES + 1, LANES):
        kept = load(tiles, (column // TILE * tiles.shape[1] + row) * TILE + column % TILE)
        bits |= nonzero_bits(load(weight, row * columns + column) - kept)
    for column in range(columns - columns % LANES, columns):
        bits |= weight[row, column] != tiles[column // TILE, row, column % TILE]
    return bits != 0


@kernel
def _pack(worker: int, workers: int, weight: Any, up: Any, down: Any, differs: Any) -> None:
    """Fill `up` and `down`; or, if `differs` has a place for each worker, only compare `up` with the weight."""
    rows, columns = weight.shape
    for band in range(len(down) * worker // workers, len(down) * (worker + 1) // workers):
        top, height = band * TILE, min(TILE, rows - band * TILE)
        if len(differs):
            for row in range(top, top + height):
                if _differs(weight, row, up):
                    differs[worker] = True
                    return
            continue
        for tile in range(len(up)):
            left, width = tile * TILE, min(TILE, columns - tile * TILE)
            square = up[tile, top : top + height]
            for i in range(np.uintp(height)):
                source = weight[np.uintp(top) + i, left:]
                for j in range(np.uintp(width)):
                    square[i, j] = source[j]
                for k in range(width, TILE):
                    square[i, k] = 0
            to = (band * columns + left) * TILE
            transpose(up, (tile * rows + top) * TILE, TILE, down, to, TILE, height, width)
            for j in range(left, left + width):
                for k in range(height, TILE):
                    down[band, j, k] = 0


@team
def _pack_together(workers: int, weight: Any, up: Any, down: Any, differs: Any) -> None:
    for worker in numba.prange(workers):
        _pack(np.intp(worker), workers, weight, up, down, differs)


def pack(weight: Tensor) -> tuple[Any, Any]:
    """Read-only tiles of W and of its transpose, each of shape (tiles, rows, TILE).

    Transposing costs several times a short run of a few chains, so the last result is kept. It is reused
    only after comparing every value, since a tensor can change without its version counter knowing.
    """
    global _last
    array, (rows, columns) = weight.contiguous().numpy(), weight.shape
    workers, last = workers_for(-(-rows // TILE), 2 * weight.numel()), _last
    if last is not None and (last[0].shape[1], last[1].shape[1], last[0].dtype) == (
        rows,
        columns,
        array.dtype,
    ):
        differs = np.zeros(workers, bool)
        launch(_pack, _pack_together, workers, array, *last, differs)
        if not differs.any():
            return last
    _last = last = None  # frees its memory for the new tiles
    tiles = _tiles(weight.dtype, rows, columns), _tiles(weight.dtype, columns, rows)
    launch(_pack, _pack_together, workers, array, *tiles, np.zeros(0, bool))
    _last = tiles if weight.numel() <= _REMEMBERED else None
    return tiles


def _tiles(dtype: torch.dtype, rows: int, columns: int) -> Any:
    return aligned(dtype, -(-columns // TILE), rows, TILE)
