"""The weight and its transpose, laid out in tiles of columns."""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from .launch import inline, inner, kernel, launch, team, workers_for
from .products import TILE, aligned, transpose
from .simd import LANES, load, nonzero_bits, store

_REMEMBERED = 2**25  # weights in the largest matrix that is kept between calls
_last: tuple[Any, Any] | None = None


@inline
def _differs(weight: Any, row: int, columns: int, tiles: Any) -> bool:
    bits = 0
    for column in range(0, columns - LANES + 1, LANES):
        kept = load(tiles, (column // TILE * tiles.shape[1] + row) * TILE + column % TILE)
        bits |= nonzero_bits(load(weight, row * columns + column) - kept)
    for column in range(columns - columns % LANES, columns):
        bits |= weight[row * columns + column] != tiles[column // TILE, row, column % TILE]
    return bits != 0


@inner
def pack_band(weight: Any, band: int, up: Any, down: Any) -> None:
    """Copy TILE rows of the flat weight into both sets of tiles."""
    rows, columns = up.shape[1], down.shape[1]
    top, height = band * TILE, min(TILE, rows - band * TILE)
    for tile in range(len(up)):
        left, width = tile * TILE, min(TILE, columns - tile * TILE)
        at, to = (tile * rows + top) * TILE, (band * columns + left) * TILE
        for i in range(height):
            source, target = weight[(top + i) * columns + left :], up[tile, top + i]
            for j in range(0, width - LANES + 1, LANES):
                store(target, j, load(source, j))
            for j in range(width - width % LANES, width):
                target[j] = source[j]
        transpose(up, at, TILE, down, to, TILE, height, width)


@kernel
def _pack(worker: int, workers: int, weight: Any, up: Any, down: Any, differs: Any) -> None:
    """Fill `up` and `down`; or, if `differs` has a place for each worker, only compare `up` with the weight."""
    for band in range(len(down) * worker // workers, len(down) * (worker + 1) // workers):
        if not len(differs):
            pack_band(weight, band, up, down)
            continue
        for row in range(band * TILE, min((band + 1) * TILE, up.shape[1])):
            if _differs(weight, row, down.shape[1], up):
                differs[worker] = True
                return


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
    array, (rows, columns) = weight.contiguous().numpy().ravel(), weight.shape
    workers, last = workers_for(-(-rows // TILE), 2 * weight.numel()), _last
    if last and last[0].dtype == array.dtype and (last[0].shape[1], last[1].shape[1]) == weight.shape:
        differs = np.zeros(workers, bool)
        launch(_pack, _pack_together, workers, array, *last, differs)
        if not differs.any():
            return last
    _last = last = None  # frees its memory for the new tiles
    tiles = new_tiles(weight.dtype, rows, columns), new_tiles(weight.dtype, columns, rows)
    launch(_pack, _pack_together, workers, array, *tiles, np.zeros(0, bool))
    _last = tiles if weight.numel() <= _REMEMBERED else None
    return tiles


def new_tiles(dtype: torch.dtype, rows: int, columns: int) -> Any:
    """With zeros past the last column."""
    tiles = aligned(dtype, -(-columns // TILE), rows, TILE)
    tiles[-1, :, (columns - 1) % TILE + 1 :] = 0
    return tiles
