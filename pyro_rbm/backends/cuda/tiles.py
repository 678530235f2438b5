"""How the work is cut up. No choice here changes a random number.

`extras` counts what a draw holds in registers beyond a plain one: see `DeviceLayer.extras`.
"""

from typing import NamedTuple

Options = dict[str, int]

FUSED: Options = {"enable_fp_fusion": True}  # Triton warns unless it is told, as its default is changing

_FULL = 128  # programs that about fill a large GPU
_RESIDENT_WEIGHTS = 128 * 64
_RESIDENT_EXTRAS = 10
_RESIDENT_SPANS = 16  # the resident kernel goes through categorical units one by one


def ceil_div(total: int, size: int) -> int:
    return -(-total // size)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def padded(width: int) -> int:
    """A width that tiles divide, so that the product needs no masks."""
    return max(power_of_two(width), 16) if width <= 64 else ceil_div(width, 64) * 64


def grid(rows: int, columns: int, height: int, width: int) -> tuple[int]:
    """A program for each tile of `height` × `width`."""
    return (ceil_div(rows, height) * ceil_div(columns, width),)


class Tile(NamedTuple):
    """One program's share of a product, named as the kernels take it."""

    ROWS: int
    COLUMNS: int
    DEPTH: int
    num_warps: int
    num_stages: int
    maxnreg: int = 255  # without it, ptxas spills a few registers to fit more programs

    def within(self, inner: int, columns: int) -> "Tile":
        return self._replace(COLUMNS=min(self.COLUMNS, columns), DEPTH=min(self.DEPTH, inner))


# For a long product, whose draw hardly counts.
_LONG = Tile(128, 128, 64, 8, 3)
# Two such programs fit a Hopper multiprocessor, so one can draw while the other multiplies.
_LARGE = Tile(128, 64, 64, 8, 3)
# Few chains wait on latency instead: they take many narrow programs with many loads in flight.
_SMALLER = (Tile(64, 32, 64, 4, 4), Tile(64, 16, 64, 4, 6), Tile(16, 16, 64, 2, 8))


def product_tile(chains: int, inner: int, columns: int, extras: int = 0) -> Tile:
    """The largest tile that fills the GPU and spills no register. The widths are padded ones."""
    long = not extras and inner >= 2048 and columns % _LONG.COLUMNS == 0
    for tile in (_LONG,) * long + (_LARGE,) * (extras <= 2) + _SMALLER:
        tile = tile.within(inner, columns)
        if chains > tile.ROWS // 2 and grid(chains, columns, tile.ROWS, tile.COLUMNS)[0] >= _FULL:
            break
    return tile


def pick_tile(units: int, most: int) -> Options:
    """The shape of a program of `pick`, for `units` categorical units of up to `most` categories."""
    categories = min(power_of_two(most), 64)
    across = min(64 // categories, power_of_two(units))
    return {"ROWS": 16, "UNITS": across, "CATEGORIES": categories, "MOST": most}


def fits_on_chip(visible: int, hidden: int, spans: int, extras: int) -> bool:
    """Whether one program of the resident kernel can hold the model."""
    small = max(visible, hidden) <= 128 and visible * hidden <= _RESIDENT_WEIGHTS // (2 if extras > 4 else 1)
    return small and spans <= _RESIDENT_SPANS and extras <= _RESIDENT_EXTRAS


def resident_tile(chains: int, visible: int, hidden: int, extras: int) -> Options:
    """Many chains take tall programs, as far as registers allow. Few spread a row over many warps."""
    if chains >= 64 * _FULL and (visible + hidden) * (2 + extras) <= 128:
        return {"ROWS": 64, "num_warps": 4}  # a warp owns whole chains, and waits for no other
    return {"ROWS": 16, "num_warps": min(max(visible, hidden) // 8, 8)}
