"""Chains on the CPU: the arrays that the sweep kernel works on, and their translation to tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._util.randomness import new_seed
from ...layers import Layer
from ..base import NOTHING, Chains, Record
from ..units import omitted_log_normalizer, parameter_table, units
from . import lanes, sweep
from .families import row_families
from .launch import launch, pieces, workers_for
from .packing import pack
from .products import empty, new_term_lists, zeros
from .simd import LANES
from .sweep import BASE, ENERGY, FREE, FREE_ENERGY, NATURAL, PROBES, SLOPE, LayerArrays

_NO_BYTES = np.empty((0, 0, 0), np.int8)


class _HostLayer:
    """Builds the `arrays` of one layer of many chains, and reads values back from them."""

    def __init__(
        self, layer: Layer, count: int, start: Tensor | None, clamp: Tensor | None, base: Any, tiles: Any
    ) -> None:
        self.layer, self.clamp, width = layer, clamp, layer.width
        self.clamped_values = None if clamp is None or start is None else start.clone()
        parameters, dtype = parameter_table(layer).numpy(), layer.bias.dtype
        families = row_families(units(layer), dtype)
        state, field = empty(dtype, 2, count, len(families.kinds))
        state[:, :width] = 0 if start is None else layer.statistic(start).numpy()
        state[:, width:] = 0
        rows = len(parameters) if parameters.ndim == 3 else 1
        for given in (clamp, base):
            rows = rows if given is None or given.ndim == 1 else max(rows, len(given))
        coefficients = zeros(dtype, rows, NATURAL + parameters.shape[-2], len(families.kinds))
        coefficients[:, NATURAL:, :width] = parameters
        coefficients[:, FREE, :width] = 1 if clamp is None else ~layer.per_row(clamp).numpy()
        if base is not None:
            coefficients[:, BASE, :width] = base.numpy()
        self.is_plain = rows == 1 and clamp is None
        blank = np.empty((0, 0, 0), state.dtype)
        unused = state[:0], _NO_BYTES, blank, blank[None]
        self.arrays = LayerArrays(state, field, coefficients, tiles, *families, *unused)

    def replace(self, **arrays: Any) -> None:
        self.arrays = self.arrays._replace(**arrays)

    def recording(self, draws: int, keep: bool, probes: Tensor | None) -> LayerArrays:
        """The arrays, with room for so many draws if they are to be kept, and with these probes."""
        arrays, width = self.arrays, self.layer.width
        if keep and self.layer.levels:
            arrays = arrays._replace(kept_bytes=np.empty((len(arrays.state), draws, width), np.int8))
        elif keep:
            arrays = arrays._replace(
                kept_reals=np.empty((len(arrays.state), draws, width), arrays.state.dtype)
            )
        if probes is not None:
            arrays = arrays._replace(probes=zeros(probes.dtype, len(probes), len(arrays.kinds)))
            arrays.probes[:, :width] = probes.numpy()
        return arrays

    def values(self, statistic: Tensor) -> Tensor:
        """From shape (..., chains, width). Clamped units get their own values back, free of rounding."""
        values = self.layer.value(statistic)
        if self.clamp is None or self.clamped_values is None:
            return values
        return torch.where(self.clamp, self.clamped_values, values)

    def current(self) -> Tensor:
        return self.values(torch.from_numpy(self.arrays.state[:, : self.layer.width].copy()))

    def kept(self, arrays: LayerArrays) -> Tensor:
        layer = self.layer
        statistic = torch.from_numpy(arrays.kept_bytes if layer.levels else arrays.kept_reals)
        if layer.storage and len(layer.parts) == 1 and not len(arrays.spans):
            return statistic.view(layer.storage)  # bits and spins are their own statistic
        values = self.values(statistic.to(layer.bias.dtype).transpose(0, 1)).transpose(0, 1)
        return values.to(layer.storage or values.dtype)


class NumbaChains(Chains):
    """Chains that the compiled kernel of `sweep` advances."""

    name = "numba"
    _FEWEST_IN_LANES = 8  # fewer chains leave too many lanes idle

    def _place(self, v: Tensor, h: Tensor | None) -> None:
        machine, clamp = self.machine, self.clamp
        (up, down), (base_v, base_h) = pack(machine.weight), self.base or (None, None)
        self._visible = _HostLayer(machine.visible, self.count, v, clamp.visible, base_v, up)
        self._hidden = _HostLayer(machine.hidden, self.count, h, clamp.hidden, base_h, down)
        plain = self._visible.is_plain and self._hidden.is_plain
        self._in_lanes = plain and self.count >= self._FEWEST_IN_LANES and lanes.suits(machine)
        if self._in_lanes:
            quads_v, quads_h = (-(-width // 4) for width in machine.weights.shape)
            self._visible.replace(table=empty(machine.weight.dtype, quads_h, quads_v, 4, LANES))
            self._hidden.replace(table=empty(machine.weight.dtype, quads_v, quads_h, 4, LANES))
        self._fill_tables()
        self._seed, self._step, self._one = new_seed(), 0, np.ones((1, 1), up.dtype)
        self._scratch: dict[int, tuple[Any, Any]] = {}

    def _fill_tables(self) -> None:
        for layer in (self._visible, self._hidden) if self._in_lanes else ():
            lanes.fill_table(layer.arrays.weight, layer.arrays.table, lanes.BITS)

    def _run(self, sweeps: int, betas: Tensor | None, record: Record | None) -> dict[str, Tensor]:
        weight, dtype = self.machine.weight, self._one.dtype
        visible, hidden, draws = self._visible.arrays, self._hidden.arrays, 0
        if record:
            draws, probes = sweeps // record.every, record.probes or (None, None)
            visible = self._visible.recording(draws, record.visible, probes[0])
            hidden = self._hidden.recording(draws, record.hidden, probes[1])
        record = record or NOTHING
        series = np.empty((self.count, draws, PROBES + len(visible.probes) + len(hidden.probes)), dtype)
        schedule = self._one if betas is None else np.ascontiguousarray(betas.numpy(), dtype)
        run = sweep.Stretch(
            self._seed, self._step, sweeps, record.every, schedule, series, record.energies, record.slope
        )
        workers = workers_for(self.count, self.count * (sweeps + 1) * (weight.numel() / 4 + 500))
        if workers not in self._scratch:
            width = max(len(visible.kinds), len(hidden.kinds))
            scratch = zeros(weight.dtype, workers, *sweep.scratch_shape(width, self._in_lanes))
            self._scratch[workers] = scratch, new_term_lists(workers, width, dtype)
        # `Chains.run` keeps a stretch short, unless one sweep of all the chains is already too long.
        for part in pieces(self.count, max(sweeps, 1) * self.sweep_cost, LANES * workers):
            chains = part.start, part.stop - part.start
            launch(sweep.advance, workers, visible, hidden, run, *chains, *self._scratch[workers])
        self._step += sweeps

        kept = {}
        if record.visible:
            kept["visible"] = self._visible.kept(visible)
        if record.hidden:
            kept["hidden"] = self._hidden.kept(hidden)
        if record.energies:
            constant = omitted_log_normalizer(self.machine.hidden)
            kept["energy"] = torch.from_numpy(series[..., ENERGY])
            kept["free_energy"] = torch.from_numpy(series[..., FREE_ENERGY]) - constant[..., None]
        if record.slope:
            kept["slope"] = torch.from_numpy(series[..., SLOPE])
        if record.probes:
            kept["probes"] = torch.from_numpy(series[..., PROBES:])
        return kept

    def state(self) -> tuple[Tensor, Tensor]:
        return self._visible.current(), self._hidden.current()

    def hidden_field(self) -> Tensor:
        if self._step == 0:
            self.run(0)
        return torch.from_numpy(self._hidden.arrays.field[:, : self.machine.hidden.width].copy())
