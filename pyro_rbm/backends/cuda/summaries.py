"""Energies and probes of recorded states, in one pass over each layer's tape.

`VectorizedMCMC` asks for them at every draw, and in plain torch they would move more memory than the sweep.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from ..base import Record
from ..units import omitted_log_normalizer
from . import tiles
from .draws import Conditional, parameter_tiles
from .families import FAMILIES
from .layers import DeviceLayer
from .limbs import PackedWeight, Statistics, product, read, tile

_TILE = tiles.Tile(64, 64, 64, 8, 3)
_MOST_PROBES = 16  # more are a matrix product


@triton.jit
def _linear_energy(statistic: tensor, parameters: tl.tuple) -> tensor:
    return -parameters[0] * statistic


@triton.jit
def _by_family(
    layer: Conditional, functions: tl.tuple, columns: tensor, x: tensor, parameters: tl.tuple
) -> tensor:
    result = functions[0](x, parameters)
    for kind in tl.static_range(1, len(functions)):
        result = tl.where(tl.load(layer.kinds + columns) == kind, functions[kind](x, parameters), result)
    return result


@triton.jit(do_not_specialize=["chains", "total"])
def summary_terms(
    tape: Statistics,
    layer: Conditional,
    source: Statistics,
    weight: PackedWeight,
    probes: tensor,
    out: tensor,
    chains: tensor,
    total: tensor,
    energies: tl.tuple,
    log_normalizers: tl.tuple,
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
    t, parameters = read(tape, down, across), parameter_tiles(layer, down % chains, across)
    energy = _by_family(layer, energies, across, t, parameters)
    free = energy
    if HIDDEN:
        energy -= field * t
        free = -_by_family(layer, log_normalizers, across, field, parameters)

    at = out + (first // COLUMNS).to(tl.int64) * (2 + PROBES) * total + rows
    tl.store(at, tl.sum(tl.where(across < layer.width, energy, 0.0), 1), live)
    at += total
    tl.store(at, tl.sum(tl.where(across < layer.width, free, 0.0), 1), live)
    for probe in range(PROBES):
        at += total
        along = tl.load(probes + probe * layer.width + across, across < layer.width, 0.0)
        tl.store(at, tl.sum(t * along, 1), live)


def can_summarize(hidden: DeviceLayer, record: Record) -> bool:
    return not len(hidden.units.spans) and all(len(probes) <= _MOST_PROBES for probes in record.probes or ())


def _sums(
    layer: DeviceLayer, tape: Statistics, source: Statistics, weight: PackedWeight, probes: Tensor | None
) -> Tensor:
    """One layer's part of the energy, the free energy and its probes, of shape (draws, chains, 2 + probes)."""
    (draws, chains, _), count = tape.limbs.shape, 0 if probes is None else len(probes)
    shape = _TILE.within(source.padded.value, layer.padded)
    out = tape.limbs.new_empty(layer.padded // shape.COLUMNS, 2 + count, draws, chains, dtype=torch.float32)
    files, hidden = [FAMILIES[name] for name in layer.units.families], tape is not source
    summary_terms[tiles.grid(draws * chains, layer.padded, shape.ROWS, shape.COLUMNS)](
        *(tape, layer.conditional, source, weight),
        out if probes is None or not count else probes.to(out.dtype).contiguous(),  # unread if there are none
        *(out, chains, draws * chains),
        tuple(getattr(file, "energy", _linear_energy) for file in files),
        tuple(file.log_normalizer for file in files) if hidden else None,
        *(hidden, count),
        **shape._asdict(),
        **tiles.FUSED,
    )
    return out.sum(0).movedim(0, -1)


def summarize(
    visible: DeviceLayer,
    hidden: DeviceLayer,
    v: Statistics,
    h: Statistics,
    weight: PackedWeight,
    record: Record,
) -> dict[str, Tensor]:
    """The energies and probes of `reference.observe`, from the tapes `v` and `h`."""
    probes = record.probes or (None, None)
    of_v, of_h = _sums(visible, v, v, weight, probes[0]), _sums(hidden, h, v, weight, probes[1])
    seen = {}
    if record.energies:
        seen["energy"], free_energy = (of_v[..., :2] + of_h[..., :2]).unbind(-1)
        seen["free_energy"] = free_energy - omitted_log_normalizer(hidden.layer)
    if record.probes:
        seen["probes"] = torch.cat([of_v[..., 2:], of_h[..., 2:]], -1)
    return seen
