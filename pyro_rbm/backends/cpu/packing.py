"""The weight and its transpose, laid out in tiles of columns."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .launch import Worker, inner, kernel, launch, share, workers_for
from .products import TILE, empty
from .simd import LANES, copy, load, nonzero_bits, transpose

_REMEMBERED = 2**25  # weights in the largest matrix that is kept between calls
_last: tuple[Any, Any] | None = None


@inner
def pack_band(weight: Any, band: int, up: Any, down: Any) -> None:
    """Copy TILE rows of the flat weight into both sets of tiles."""
    rows, columns = up.shape[1], down.shape[1]
    top, height = band * TILE, min(TILE, rows - band * TILE)
    for tile in range(len(up)):
        left, width = tile * TILE, min(TILE, columns - tile * TILE)
        for row in range(top, top + height):
            copy(weight[row * columns + left :], up[tile, row], width)
        transpose(up[tile, top:], 0, down[band, left:], height, width)


@kernel
def _pack(worker: Worker, weight: Any, up: Any, down: Any) -> None:
    for band in range(*share(worker, len(down))):
        pack_band(weight, band, up, down)


@kernel
def _compare(worker: Worker, weight: Any, up: Any, columns: int, differs: Any) -> None:
    for row in range(*share(worker, up.shape[1])):
        bits = 0
        for column in range(0, columns - LANES + 1, LANES):
            kept = load(up, (column // TILE * up.shape[1] + row) * TILE + column % TILE)
            bits |= nonzero_bits(load(weight, row * columns + column) - kept)
        for column in range(columns - columns % LANES, columns):
            bits |= weight[row * columns + column] != up[column // TILE, row, column % TILE]
        if bits:
            differs[0] = True
            return


def pack(weight: Tensor) -> tuple[Any, Any]:
    """Read-only tiles of W and of its transpose, each of shape (tiles, rows, TILE).

    Transposing costs several times a short run of a few chains, so the last result is kept. It is reused
    only after comparing every value, since a tensor can change without its version counter knowing.
    """
    global _last
    array, (rows, columns) = weight.contiguous().numpy().ravel(), weight.shape
    workers, last = workers_for(-(-rows // TILE), 2 * weight.numel()), _last
    if last and last[0].dtype == array.dtype and (last[0].shape[1], last[1].shape[1]) == weight.shape:
        differs = np.zeros(1, bool)
        launch(_compare, workers, array, last[0], columns, differs)
        if not differs[0]:
            return last
    _last = last = None  # frees its memory for the new tiles
    tiles = new_tiles(weight.dtype, rows, columns), new_tiles(weight.dtype, columns, rows)
    launch(_pack, workers, array, *tiles)
    _last = tiles if weight.numel() <= _REMEMBERED else None
    return tiles


def new_tiles(dtype: torch.dtype, rows: int, columns: int) -> Any:
    """With zeros past the last column."""
    tiles = empty(dtype, -(-columns // TILE), rows, TILE)
    tiles[-1, :, (columns - 1) % TILE + 1 :] = 0
    return tiles
