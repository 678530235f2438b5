"""Where chains begin."""

import torch
from torch import Tensor

from .. import backends
from ..backends import Base
from ..machine import Machine
from .annealing import anneal, base_from, draw_base, no_base

FAMILIES = ("noise", "off", "on", "annealed")
_ANNEALING_SWEEPS = 100


def _noise(machine: Machine, count: int) -> Tensor:
    """Uniform over discrete units. Others are drawn given uniformly random hidden units."""
    layer, device = machine.visible, machine.weight.device
    if layer.levels:
        levels = torch.tensor(layer.levels, device=device)
        return layer.from_levels((torch.rand(count, layer.size, device=device) * levels).long() % levels)
    hidden = machine.hidden
    field = -hidden.natural if hidden.levels else torch.zeros_like(hidden.bias)
    return layer.draw(machine.visible_field(hidden.draw(field.expand(count, -1))))


def _extreme(machine: Machine, count: int, on: bool) -> Tensor:
    """Every discrete unit at its first or last level. Others are drawn given such hidden units."""
    layer = machine.visible if machine.visible.levels else machine.hidden
    if layer.levels is None:
        return machine.visible.draw(machine.weight.new_full((count, machine.visible.width), 2.0 * on - 1))
    top = torch.tensor(layer.levels, device=machine.weight.device) - 1
    state = layer.from_levels((top * on).expand(count, -1))
    return state if layer is machine.visible else machine.visible.draw(machine.visible_field(state))


def dispersed(machine: Machine, count: int, data: Tensor | None = None) -> Tensor:
    """`count` visible states from several families in turn: noise, all off, all on, annealed, and data.

    If the machine's layers have a row for each chain, `count` is the number of those rows.
    """
    machine = machine.detach()
    families = len(FAMILIES) + (data is not None)
    v = _noise(machine, count)
    v[1::families] = _extreme(machine, count, on=False)[1::families]
    v[2::families] = _extreme(machine, count, on=True)[2::families]
    if count > 3:
        members = _members(machine, slice(3, None, families))
        v[3::families] = annealed(members, no_base(machine), len(v[3::families]), _ANNEALING_SWEEPS)
    if data is not None:
        v[4::families] = data[torch.randint(len(data), (len(v[4::families]),), device=data.device)]
    return v


def _members(machine: Machine, chains: slice) -> Machine:
    visible, hidden = (
        layer.map(lambda p: p[chains] if p.ndim > 1 and len(p) > 1 else p)
        for layer in (machine.visible, machine.hidden)
    )
    return Machine(visible, hidden, machine.weight)


def annealed(machine: Machine, base: Base, count: int, sweeps: int) -> Tensor:
    """Visible states that began as draws from the base model and were cooled to the model."""
    chains, _ = anneal(machine, base, draw_base(machine, base, count), torch.linspace(0, 1, sweeps + 1))
    return chains.state()[0]


def base_for(machine: Machine, count: int = 64, sweeps: int = 200) -> Base:
    """A base model fitted to a machine with shared layers, through short runs from dispersed starts."""
    return base_from(machine, settled(machine, dispersed(machine, count), sweeps))


def settled(machine: Machine, v: Tensor, sweeps: int) -> Tensor:
    """Where chains that start at `v` are after `sweeps` sweeps."""
    chains = backends.start(machine, v)
    chains.run(sweeps)
    return chains.state()[0]
