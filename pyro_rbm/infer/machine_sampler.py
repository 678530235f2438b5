"""Chains of a model whose posterior is one RBM, run on a back end."""

from collections.abc import Collection
from functools import cached_property

import torch
from torch import Tensor

from .. import backends
from ..backends import Base, Clamp, Record
from ..machine import Machine
from ..sampling.series import Watch
from .sampler import Draws, Sampler, Target


def tiled(target: Target, count: int, copies: int = 1) -> tuple[Machine, Clamp]:
    """The machine and masks for `count` chains of the model, laid out as (chain, row, copy)."""

    def tile(tensor: Tensor) -> Tensor:
        if tensor.shape[:-1].numel() == 1:
            return tensor.reshape(-1)
        return tensor.reshape(target.rows, -1).repeat_interleave(copies, 0).repeat(count, 1)

    machine = target.machine.detach()
    return (
        Machine(machine.visible.map(tile), machine.hidden.map(tile), machine.weight),
        Clamp(*(None if mask is None else tile(mask) for mask in target.clamp)),
    )


def series_of(target: Target, watch: Watch, recorded: dict[str, Tensor]) -> dict[str, Tensor]:
    """The model's series from those of its rows: energies add up, and the others are averaged."""
    series = {}
    for name, values in watch.series(recorded).items():
        is_energy = name in watch.energies
        if target.rows > 1:
            by_row = values.unflatten(0, (-1, target.rows))
            values = by_row.sum(1) if is_energy else by_row.mean(1)
        series[name] = values * target.temperature if is_energy and target.temperature != 1 else values
    return series


class MachineSampler(Sampler):
    """Block Gibbs chains of a `Target`. One chain of the model is `target.rows` chains of the machine.

    `advance(1, keep=())`, which is the step of Pyro's own drivers, records nothing.

    Args:
        starts: The visible site and perhaps the hidden one, each of shape (chain, *site shape).
        sweeps: The sweeps between two draws.
        copies: How many machine chains to run for each row, for tempering.
        base: The base model of the tempering path.
    """

    def __init__(
        self,
        target: Target,
        starts: dict[str, Tensor],
        sweeps: int,
        copies: int = 1,
        base: Base | None = None,
    ) -> None:
        self.target, self.sweeps = target, sweeps
        self.count, *self.plates, _ = starts[target.visible].shape
        self.sides = {"visible": target.visible} | ({"hidden": target.hidden} if target.hidden else {})
        machine, clamp = tiled(target, self.count, copies)
        given = starts[target.visible], starts.get(target.hidden or "")
        states = []
        for layer, start, mask, values in zip(
            (machine.visible, machine.hidden), given, target.clamp, target.values
        ):
            shape = (self.count, target.rows, layer.size)
            if start is None:
                start = layer.from_levels(machine.weight.new_zeros(shape))
            state = start.to(machine.weight).reshape(shape)
            if mask is not None and values is not None:
                state = torch.where(mask, values.to(state), state)
            states.append(state.flatten(0, 1).repeat_interleave(copies, 0))
        self.chains = backends.start(machine, states[0], states[1], clamp, base)

    @cached_property
    def watch(self) -> Watch:
        return Watch(self.target.machine.detach(), self.target.clamp)

    def run(self, draws: int, record: Record | None, warmup: bool) -> dict[str, Tensor]:
        """Make the draws, and return what was recorded with shape (chain × row, draw, ...)."""
        return self.chains.run(draws * self.sweeps, record=record)

    def advance(self, draws: int, keep: Collection[str], warmup: bool) -> Draws:
        if draws == 1 and not keep:
            self.run(1, None, warmup)
            return Draws()
        kept = {side: name for side, name in self.sides.items() if name in keep}
        recorded = self.run(
            draws, self.watch.record(self.sweeps, "visible" in kept, "hidden" in kept), warmup
        )
        sites = {
            name: recorded[side].unflatten(0, (self.count, *self.plates)).movedim(-2, 1)
            for side, name in kept.items()
        }
        return Draws(sites, series_of(self.target, self.watch, recorded))

    def layers(self) -> tuple[Tensor, Tensor]:
        """The current (v, h), each of shape (chain × row, units)."""
        return self.chains.state()

    def state(self) -> dict[str, Tensor]:
        return {
            name: values.reshape(self.count, *self.plates, -1)
            for name, values in zip(self.sides.values(), self.layers())
        }
