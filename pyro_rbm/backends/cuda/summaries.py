"""Energies and probes of recorded states, in one pass over each layer's tape.

`VectorizedMCMC` asks for them at every draw, and in plain torch they would move more memory than the sweep.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .. import units
from ..base import Record
from . import tiles
from .draws import GAUSSIAN, SPIN, Law, choose, table
from .limbs import State, Weight, product, read, tile
from .sides import Side

_TILE = tiles.Tile(64, 64, 64, 8, 3)
_MOST_PROBES = 16  # more are a matrix product


@triton.jit
def _softplus(x: tensor) -> tensor:
    return tl.maximum(x, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(x)))


@triton.jit(do_not_specialize=["chains", "total"])
def summary_terms(
    tape: State,
    law: Law,
    source: State,
    weight: Weight,
    probes: tensor,
    out: tensor,
    chains: tensor,
    total: tensor,
    HIDDEN: tl.constexpr,
    PROBES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A tile's share of the energy, the free energy and each probe. `source` is the visible tape."""
    rows, live, first = tile(total, tape.padded, ROWS, COLUMNS)
    columns = first + tl.arange(0, COLUMNS)
    if HIDDEN:
        field = product(source, weight, rows, columns, True, DEPTH)
    down, across = rows[:, None], columns[None, :]
    t, natural = read(tape, down, across), table(law, law.natural, law.natural_stride, down % chains, across)
    energy = -natural * t
    if (law.families >> GAUSSIAN) & 1:
        energy = choose(law, across, GAUSSIAN, 0.5 * (t - natural) * (t - natural), energy)
    free = energy
    if HIDDEN:
        energy -= field * t
        x = natural + field
        free = -_softplus(x)
        if (law.families >> SPIN) & 1:
            free = choose(law, across, SPIN, x - _softplus(2.0 * x), free)

    at = out + (first // COLUMNS).to(tl.int64) * (2 + PROBES) * total + rows
    tl.store(at, tl.sum(tl.where(across < law.width, energy, 0.0), 1), live)
    at += total
    tl.store(at, tl.sum(tl.where(across < law.width, free, 0.0), 1), live)
    for probe in range(PROBES):
        at += total
        tl.store(
            at, tl.sum(t * tl.load(probes + probe * law.width + across, across < law.width, 0.0), 1), live
        )


def can_summarize(hidden: Side, record: Record) -> bool:
    binary = not hidden.law.families.value & (1 << units.GAUSSIAN | 1 << units.CATEGORICAL)
    return binary and all(len(probes) <= _MOST_PROBES for probes in record.probes or ())


def _sums(side: Side, tape: State, source: State, weight: Weight, probes: Tensor | None) -> Tensor:
    """(draws, chains, 2 + probes)"""
    (draws, chains, _), count = tape.limbs.shape, 0 if probes is None else len(probes)
    shape = _TILE.within(source.padded.value, side.padded)
    out = tape.limbs.new_empty(side.padded // shape.COLUMNS, 2 + count, draws, chains, dtype=torch.float32)
    summary_terms[tiles.grid(draws * chains, side.padded, shape.ROWS, shape.COLUMNS)](
        *(tape, side.law, source, weight),
        out if probes is None or not count else probes.to(out.dtype).contiguous(),  # unread if there are none
        *(out, chains, draws * chains, tape is not source, count),
        **shape._asdict(),
        **tiles.FUSED,
    )
    return out.sum(0).movedim(0, -1)


def summarize(
    sides: tuple[Side, Side], tapes: tuple[State, State], weight: Weight, record: Record
) -> dict[str, Tensor]:
    """The energies and probes of `reference.observe`."""
    probes = record.probes or (None, None)
    visible = _sums(sides[0], tapes[0], tapes[0], weight, probes[0])
    hidden = _sums(sides[1], tapes[1], tapes[0], weight, probes[1])
    seen = dict(zip(("energy", "free_energy"), (visible[..., :2] + hidden[..., :2]).unbind(-1)))
    seen = seen if record.energies else {}
    if record.probes:
        seen["probes"] = torch.cat([visible[..., 2:], hidden[..., 2:]], -1)
    return seen
