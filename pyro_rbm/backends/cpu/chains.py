"""Chains on the CPU: the arrays that the sweep kernel works on, and their translation to tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._util.randomness import new_seed
from ...core.block_gibbs import NO_CLAMP, Base, Clamp
from ...core.machine import Machine
from ...core.weights import Dense
from ...layers import Layer
from ..base import Chains, Record
from ..units import missing_kernel, omitted_log_normalizer, parameter_table, units
from . import enumeration, lanes
from .families import FAMILIES, row_families
from .launch import launch, pieces, workers_for
from .packing import pack
from .products import aligned, new_plan, zeros
from .simd import LANES
from .sweep import (
    BASE,
    ENERGY,
    FREE,
    FREE_ENERGY,
    NATURAL,
    PROBES,
    SLOPE,
    LayerArrays,
    Stretch,
    advance,
    advance_together,
    scratch_size,
)
from .weights import SkippingZeros

_NO_BYTES = np.empty((0, 0, 0), np.int8)


class _Layer:
    """Builds the arrays of one layer, `side`, and reads values back from them."""

    def __init__(
        self,
        layer: Layer,
        count: int,
        values: Tensor | None,
        clamp: Tensor | None,
        base: Tensor | None,
        weight: Any,
    ) -> None:
        self.layer, self.clamp, width = layer, clamp, layer.width
        self.clamped_values = None if clamp is None or values is None else values.clone()
        parameters, dtype = parameter_table(layer).numpy(), layer.bias.dtype
        family = row_families(units(layer), dtype)
        state, field = aligned(dtype, 2, count, len(family.kinds))
        state[:, :width] = 0 if values is None else layer.statistic(values).numpy()
        state[:, width:] = 0
        rows = len(parameters) if parameters.ndim == 3 else 1
        for given in (clamp, base):
            rows = rows if given is None or given.ndim == 1 else max(rows, len(given))
        setting = zeros(dtype, rows, NATURAL + parameters.shape[-2], len(family.kinds))
        setting[:, NATURAL:, :width] = parameters
        setting[:, FREE, :width] = 1 if clamp is None else ~layer.per_row(clamp).numpy()
        if base is not None:
            setting[:, BASE, :width] = base.numpy()
        nothing = np.empty((0, 0, 0), state.dtype)
        self.side = LayerArrays(
            state, field, setting, weight, *family, state[:0], _NO_BYTES, nothing, nothing[None]
        )

    def use_lanes(self, other: Layer) -> None:
        table = aligned(self.layer.bias.dtype, -(-other.width // 4), -(-self.layer.width // 4), 4, LANES)
        self.side = self.side._replace(table=table)

    def recording(self, draws: int, keep: bool, probes: Tensor | None) -> LayerArrays:
        side = self.side
        if keep:
            kept = np.empty(
                (len(side.state), draws, self.layer.width), np.int8 if self.layer.levels else side.state.dtype
            )
            side = side._replace(kept_bytes=kept) if self.layer.levels else side._replace(kept_reals=kept)
        if probes is not None:
            rows = aligned(probes.dtype, len(probes), side.state.shape[1])
            rows[:, : self.layer.width], rows[:, self.layer.width :] = probes.numpy(), 0
            side = side._replace(probes=rows)
        return side

    def values(self, statistic: Tensor) -> Tensor:
        """From shape (..., chains, width). Clamped units get their own values back, free of rounding."""
        values = self.layer.value(statistic)
        if self.clamp is None or self.clamped_values is None:
            return values
        return torch.where(self.clamp, self.clamped_values, values)

    def current(self) -> Tensor:
        return self.values(torch.from_numpy(self.side.state[:, : self.layer.width].copy()))

    def kept(self, side: LayerArrays) -> Tensor:
        layer = self.layer
        statistic = torch.from_numpy(side.kept_bytes if layer.levels else side.kept_reals)
        if layer.storage and len(layer.parts) == 1 and not len(side.spans):
            return statistic.view(layer.storage)  # bits and spins are their own statistic
        values = self.values(statistic.to(layer.bias.dtype).transpose(0, 1)).transpose(0, 1)
        return values.to(layer.storage or values.dtype)


class NumbaChains(Chains):
    """Chains that the compiled kernel of `sweep` advances."""

    name = "numba"
    _FEWEST_IN_LANES = 8  # fewer chains leave too many lanes idle

    def __init__(
        self,
        machine: Machine,
        v: Tensor,
        h: Tensor | None = None,
        clamp: Clamp = NO_CLAMP,
        base: Base | None = None,
    ) -> None:
        super().__init__(machine, v, h, clamp, base)
        (up, down), (base_v, base_h) = pack(machine.weight), base or (None, None)
        self._visible = _Layer(machine.visible, self.count, v, clamp.visible, base_v, up)
        self._hidden = _Layer(machine.hidden, self.count, h, clamp.hidden, base_h, down)
        shared = all(
            len(layer.side.setting) == 1 and layer.clamp is None for layer in (self._visible, self._hidden)
        )
        self._in_lanes = shared and self.count >= self._FEWEST_IN_LANES and lanes.suits(machine)
        if self._in_lanes:
            self._visible.use_lanes(machine.hidden)
            self._hidden.use_lanes(machine.visible)
        self._fill_tables()
        self._seed, self._step = new_seed(), 0
        self._one = np.ones((1, 1), up.dtype)
        self._scratch: dict[int, tuple[Any, Any]] = {}

    def _fill_tables(self) -> None:
        for layer in (self._visible, self._hidden) if self._in_lanes else ():
            lanes.fill_table(layer.side.weight, layer.side.table, lanes.BITS)

    @classmethod
    def obstacle(cls, machine: Machine) -> str | None:
        if not machine.weight.is_cpu:
            return f"it runs on the CPU, and the model is on {machine.weight.device}"
        if machine.weight.dtype not in (torch.float32, torch.float64):
            return f"it computes in float32 or float64, and the model is {machine.weight.dtype}"
        return missing_kernel(machine, FAMILIES, (Dense, SkippingZeros))

    def _run(self, sweeps: int, betas: Tensor | None, record: Record | None) -> dict[str, Tensor]:
        weight, dtype = self.machine.weight, self._one.dtype
        schedule = self._one if betas is None else np.ascontiguousarray(betas.numpy(), dtype)
        visible, hidden, draws = self._visible.side, self._hidden.side, 0
        if record:
            draws, probes = sweeps // record.every, record.probes or (None, None)
            visible = self._visible.recording(draws, record.visible, probes[0])
            hidden = self._hidden.recording(draws, record.hidden, probes[1])
        series = np.empty((self.count, draws, PROBES + len(visible.probes) + len(hidden.probes)), dtype)
        every, energies, slope = (
            (record.every, record.energies, record.slope) if record else (0, False, False)
        )
        workers = workers_for(self.count, self.count * (sweeps + 1) * (weight.numel() / 4 + 500))
        if workers not in self._scratch:
            width = max(visible.state.shape[1], hidden.state.shape[1])
            scratch = zeros(weight.dtype, workers, scratch_size(width, self._in_lanes))
            self._scratch[workers] = scratch, new_plan(workers, width, dtype)
        # `run` keeps a stretch short, unless one sweep of all the chains is already too long.
        for part in pieces(self.count, max(sweeps, 1) * self.sweep_cost, LANES * workers):
            stretch = Stretch(
                part.start,
                part.stop,
                self._seed,
                self._step,
                sweeps,
                every,
                schedule,
                series,
                energies,
                slope,
            )
            launch(advance, advance_together, workers, visible, hidden, stretch, *self._scratch[workers])
        self._step += sweeps
        return self._recorded(record, visible, hidden, series) if record and draws else {}

    def _recorded(
        self, record: Record, visible: LayerArrays, hidden: LayerArrays, series: Any
    ) -> dict[str, Tensor]:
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
        return torch.from_numpy(self._hidden.side.field[:, : self.machine.hidden.width].copy())

    @classmethod
    def fused_update(cls) -> type | None:
        from .learner import Learner  # which builds on this class

        return Learner

    @staticmethod
    def accelerated(machine: Machine) -> Machine:
        return Machine(machine.visible, machine.hidden, SkippingZeros(machine.weight))

    log_normalizers = staticmethod(enumeration.log_normalizers)
