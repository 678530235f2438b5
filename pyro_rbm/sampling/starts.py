"""Where chains begin."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .. import backends
from ..backends import Base
from ..core.machine import Machine
from .annealing import anneal, draw_base, no_base
from .series import singular_vectors

_ANNEALING_SWEEPS = 100
_POLES = 6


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


def _poles(machine: Machine, count: int) -> Tensor:
    """Far out along random mixtures of the weight's leading singular vectors, where separated modes lie."""
    side = machine if machine.visible.levels else machine.transposed()
    layer = side.visible
    if layer.levels is None:
        return _noise(machine, count)
    vectors = singular_vectors(side.weight, _POLES)
    mixture = vectors.new_empty(count, len(vectors)).normal_() ** 3  # one vector tends to dominate
    direction = torch.nn.functional.normalize(mixture, dim=1) @ vectors
    state = layer.draw(10 * layer.width**0.5 * direction - layer.natural)
    return state if side is machine else machine.visible.draw(machine.visible_field(state))


def from_rows(data: Tensor, count: int) -> Tensor:
    return data[torch.randint(len(data), (count,), device=data.device)]


def dispersed(machine: Machine, count: int, data: Tensor | None = None) -> Tensor:
    """`count` visible states from several families: noise, all off, all on, annealed, poles, and data.

    The first states take one family each, beginning with data. The rest choose theirs at random. If the
    machine's layers have a row for each chain, `count` is the number of those rows.
    """
    machine = machine.detach()
    families: list[tuple[float, Callable[[Machine, int], Tensor]]] = [
        (4, _noise),
        (1, partial(_extreme, on=False)),
        (1, partial(_extreme, on=True)),
        (4, lambda members, size: annealed(members, no_base(machine), size, _ANNEALING_SWEEPS)),
        (6, _poles),
    ]
    if data is not None:
        families.insert(0, (8, lambda members, size: from_rows(data, size).to(machine.weight)))
    shares = torch.tensor([share for share, _ in families], dtype=torch.float32, device="cpu")
    chosen = torch.multinomial(shares, count, replacement=True)
    chosen[: len(families)] = torch.arange(len(families), device="cpu")[:count]
    v = machine.weight.new_empty(count, machine.visible.size)
    for number, (_, family) in enumerate(families[:count]):
        chains = (chosen == number).nonzero()[:, 0].to(v.device)
        v[chains] = family(of_chains(machine, chains), len(chains))
    return v


def rows_for(tensor: Tensor, chains: Tensor) -> Tensor:
    """These chains' rows of a parameter or mask, unless all chains share it."""
    return tensor[chains] if tensor.ndim > 1 and len(tensor) > 1 else tensor


def of_chains(machine: Machine, chains: Tensor) -> Machine:
    """The machine of these chains."""
    pick = partial(rows_for, chains=chains)
    return Machine(machine.visible.map(pick), machine.hidden.map(pick), machine.weights)


def annealed(machine: Machine, base: Base, count: int, sweeps: int) -> Tensor:
    """Visible states that began as draws from the base model and were cooled to the model."""
    chains, _ = anneal(machine, base, draw_base(machine, base, count), torch.linspace(0, 1, sweeps + 1))
    return chains.state()[0]


def settled(machine: Machine, v: Tensor, sweeps: int) -> Tensor:
    """Where chains that start at `v` are after `sweeps` sweeps."""
    chains = backends.start(machine, v)
    chains.run(sweeps)
    return chains.state()[0]
