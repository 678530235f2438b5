"""Chains of a model whose posterior is one RBM, run on a back end."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from .. import backends
from .._util.modes import ordinary_torch
from ..backends import Chains, Clamp
from ..core.machine import Machine
from ..sampling.series import MonitoredSeries
from .sampler import Draws, Sampler, Target


def tiled(target: Target, count: int) -> tuple[Machine, Clamp]:
    """The machine and masks for `count` chains of the model, laid out as (chain, row)."""

    def tile(tensor: Tensor) -> Tensor:
        return tensor if tensor.ndim == 1 else tensor.repeat(count, 1)

    visible, hidden = target.machine.visible.map(tile), target.machine.hidden.map(tile)
    clamp = Clamp(*(None if mask is None else tile(mask) for mask in target.clamp))
    return replace(target.machine, visible=visible, hidden=hidden), clamp


def series_of(target: Target, monitored: MonitoredSeries, recorded: dict[str, Tensor]) -> dict[str, Tensor]:
    """The model's series from those of its rows: energies add up, and the others are averaged."""
    series = {}
    for name, values in monitored.series(recorded).items():
        is_energy = name in monitored.energies
        if target.rows > 1:
            by_row = values.unflatten(0, (-1, target.rows))
            values = by_row.sum(1) if is_energy else by_row.mean(1)
        series[name] = values * target.temperature if is_energy and target.temperature != 1 else values
    return series


class MachineSampler(Sampler):
    """Block Gibbs chains of a `Target`. One chain of the model is `target.rows` chains of the machine.

    Args:
        starts: The visible site and perhaps the hidden one, each of shape (chain, *site shape).
        sweeps: The sweeps between two draws.
    """

    def __init__(self, target: Target, starts: dict[str, Tensor], sweeps: int) -> None:
        self.target, self.sweeps = target, sweeps
        self.count, *self.plates, _ = starts[target.visible].shape
        self.sides = {"visible": target.visible} | ({"hidden": target.hidden} if target.hidden else {})
        machine, clamp = tiled(target, self.count)
        v, h = self._state(0, starts[target.visible]), self._state(1, starts.get(target.hidden or ""))
        self.chains = self.start(machine, v, h, clamp)

    def _state(self, side: int, start: Tensor | None) -> Tensor:
        """(chain × row, units) of the visible (0) or hidden (1) layer, with the observed values in place."""
        machine, mask, values = self.target.machine, self.target.clamp[side], self.target.values[side]
        layer, shape = (machine.visible, machine.hidden)[side], (self.count, self.target.rows)
        if start is None:
            start = layer.from_levels(machine.weight.new_zeros(*shape, layer.size, dtype=torch.long))
        state = start.to(machine.weight).reshape(*shape, layer.size)
        if mask is not None and values is not None:
            state = values.to(state).where(mask, state)
        return state.flatten(0, 1)

    def start(self, machine: Machine, v: Tensor, h: Tensor, clamp: Clamp) -> Chains:
        return backends.start(machine, v, h, clamp)

    @cached_property
    def monitored(self) -> MonitoredSeries:
        return MonitoredSeries(self.target.machine, self.target.clamp)

    @ordinary_torch()
    def advance(self, draws: int, keep: Collection[str], warmup: bool) -> Draws:
        kept = {side: name for side, name in self.sides.items() if name in keep}
        record = self.monitored.record(self.sweeps, "visible" in kept, "hidden" in kept)
        recorded = self.chains.run(draws * self.sweeps, record=record)
        sites = {
            name: recorded[side].unflatten(0, (self.count, *self.plates)).movedim(-2, 1)
            for side, name in kept.items()
        }
        return Draws(sites, series_of(self.target, self.monitored, recorded), self.stats(recorded))

    def stats(self, recorded: dict[str, Tensor]) -> dict[str, Tensor]:
        """What a subclass has to say about its own working, with shape (chain, draw, ...)."""
        return {}

    def state(self) -> dict[str, Tensor]:
        layers = zip(self.sides.values(), self.chains.state())
        return {name: values.reshape(self.count, *self.plates, -1) for name, values in layers}
