"""Chains of a model whose posterior is one RBM, run on a back end."""

from collections.abc import Collection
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
        if tensor.shape[:-1].numel() == 1:
            return tensor.reshape(-1)
        return tensor.reshape(target.rows, -1).repeat(count, 1)

    machine = target.machine.detach()
    return (
        Machine(machine.visible.map(tile), machine.hidden.map(tile), machine.weights, machine.landmarks),
        Clamp(*(None if mask is None else tile(mask) for mask in target.clamp)),
    )


def machine_states(target: Target, starts: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """(v, h) of shape (chain × row, units), with the evidence in the clamped units."""
    machine, count, states = target.machine, len(starts[target.visible]), []
    given = starts[target.visible], starts.get(target.hidden or "")
    for layer, start, mask, values in zip(
        (machine.visible, machine.hidden), given, target.clamp, target.values
    ):
        shape = (count, target.rows, layer.size)
        if start is None:
            start = layer.from_levels(machine.weight.new_zeros(shape))
        state = start.to(machine.weight).reshape(shape)
        if mask is not None and values is not None:
            state = torch.where(mask, values.to(state), state)
        states.append(state.flatten(0, 1))
    return states[0], states[1]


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
        self.chains = self.start(machine, *machine_states(target, starts), clamp)

    def start(self, machine: Machine, v: Tensor, h: Tensor, clamp: Clamp) -> Chains:
        return backends.start(machine, v, h, clamp)

    @cached_property
    def monitored(self) -> MonitoredSeries:
        return MonitoredSeries(self.target.machine.detach(), self.target.clamp)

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
        return {
            name: values.reshape(self.count, *self.plates, -1)
            for name, values in zip(self.sides.values(), self.chains.state())
        }
