"""Rows of units, shown as small pictures."""

import math
from typing import Any

import numpy as np
import torch
from pyro.infer import MCMC
from torch import Tensor

from .._util.checks import positive_count
from .._util.modes import ordinary_torch
from ..diagnostics.canvas import on_cpu, subplots
from ..diagnostics.runs import run_of
from ..models.distribution import RBMDistribution
from ..models.rbm import RBM, machine_of

Shape = tuple[int, int]
_MOST_TILES = 4096
_GAP = "#9db7d5"  # between tiles: neither black nor white, so that a blank tile can be seen


def _tile_shape(units: int, shape: Shape | None) -> Shape:
    if shape is None:
        height = max(k for k in range(1, math.isqrt(units) + 1) if units % k == 0)
        return height, units // height
    if len(shape) != 2 or math.prod(shape) != units:
        raise ValueError(f"shape={shape} is not a (height, width) that holds the {units} units of a row.")
    return shape


def _mosaic(rows: Tensor, shape: Shape | None, columns: int | None, **style: Any) -> tuple[Any, Any, int]:
    """A figure and axes with all tiles in one image, which is quick to draw, and the pixels from tile to tile."""
    if len(rows) > _MOST_TILES:
        raise ValueError(f"{len(rows):,} pictures are too many to see. Pass at most {_MOST_TILES:,}.")
    height, width = _tile_shape(rows.shape[1], shape)
    columns = math.ceil(len(rows) ** 0.5) if columns is None else positive_count(columns, "columns")
    columns = min(columns, len(rows))
    lines = -(-len(rows) // columns)
    tiles = np.full((lines * columns, height + 1, width + 1), np.nan, np.float32)
    tiles[: len(rows), :height, :width] = rows.reshape(-1, height, width).numpy()
    image = np.block([list(line) for line in np.split(tiles, lines)])[:-1, :-1]
    high, wide = image.shape
    inches = min(0.8 * max(columns, lines), 10) / max(high, wide)
    figure, [[panel]] = subplots(1, 1, (inches * wide + 0.6, inches * high + 0.6))
    panel.imshow(image, interpolation="nearest", **style)
    panel.set(xticks=[], yticks=[], facecolor=_GAP, xlim=(-1.5, wide + 0.5), ylim=(high + 0.5, -1.5))
    panel.spines[:].set_visible(False)
    return figure, panel, width + 1


@ordinary_torch()
def samples(v: Any, shape: Shape | None = None, columns: int | None = None) -> Any:
    """A grid with a picture for each row of `v`.

    >>> import torch
    >>> samples(torch.rand(6, 64), columns=3).axes[0].images[0].get_size()
    (17, 26)

    Args:
        v: Shape (..., units).
        shape: A picture's (height, width). By default, as square as the units allow.
        columns: Pictures in a line. By default the grid is square.
    """
    rows = on_cpu(v, "v")
    return _mosaic(rows.reshape(-1, rows.shape[-1]), shape, columns, cmap="gray")[0]


@ordinary_torch()
def filters(
    model: RBM | RBMDistribution, shape: Shape | None = None, count: int = 64, columns: int | None = None
) -> Any:
    """The weights of the `count` most strongly coupled hidden units: red positive, blue negative.

    Each is scaled to its own largest weight. `shape` and `columns` are as for `samples`.
    """
    weights = on_cpu(machine_of(model).weights.matrix(), "weight").T
    strongest = weights[weights.norm(dim=1).argsort(descending=True)[: positive_count(count, "count")]]
    scaled = strongest / strongest.abs().amax(1, keepdim=True).clamp(min=1e-30)
    return _mosaic(scaled, shape, columns, cmap="RdBu_r", vmin=-1, vmax=1)[0]


def film_strip(
    draws: Any, shape: Shape | None = None, chains: int = 4, frames: int = 12, site: str | None = None
) -> Any:
    """A line of evenly spaced frames for each of a few chains.

    Args:
        draws: An MCMC run, with its warm-up, or an array of (draw, units) or (chain, draw, units).
        shape: As for `samples`.
        site: The site of a run to show. By default, the visible one.
    """
    if isinstance(draws, MCMC):
        run = run_of(draws)
        site = site or (run.kernel.target.visible if run.kernel and run.kernel.target else "v")
        if site not in run.names("sites"):
            raise ValueError(
                f"The run kept {run.names('sites')}, and not {site!r}. Pass one of them as site=."
            )
        first = run.first("sites", site)
        pieces = list(run.pieces("sites", site, first))
        label, offset, step = "sweep", run.dropped + first + 1, run.sweeps
    else:
        values = on_cpu(draws, "draws")
        if values.ndim not in (2, 3):
            raise ValueError(
                f"draws has shape {tuple(values.shape)}. Pass (draw, units) or (chain, draw, units)."
            )
        pieces, label, offset, step = [values if values.ndim == 3 else values[None]], "draw", 0, 1
    stride = max(len(pieces[0]) // positive_count(chains, "chains"), 1)  # neighbours may share a start
    film = torch.cat([piece[::stride][:chains] for piece in pieces], 1).flatten(2)
    frames = min(positive_count(frames, "frames"), film.shape[1])
    times = np.linspace(0, film.shape[1] - 1, frames).round().astype(int).tolist()
    figure, panel, pitch = _mosaic(on_cpu(film[:, times], "draws").flatten(0, 1), shape, frames, cmap="gray")
    panel.set_xticks((np.arange(frames) + 0.5) * pitch - 1, [f"{(t + offset) * step:,}" for t in times])
    panel.set(xlabel=label, ylabel="chain")
    return figure
