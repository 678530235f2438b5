"""A base model for tempering, under which separated modes keep their weights on the way up the ladder."""

import torch
from torch import Tensor

from ..backends import Base, Chains
from .annealing import base_from
from .starts import of_chains

_SETTLING, _SNAPSHOTS, _BETWEEN = 200, 8, 12  # sweeps, states of each chain, and sweeps between them
_DIRECTIONS = 6


def balanced_base(chains: Chains, rows: int = 1) -> Base:
    r"""Fields of shape (rows, width), from plain chains at dispersed starts that are laid out as (copy, row).

    Along the path, a mode's log weight changes at the rate of its mean slope,
    $t(v)^\top W t(h) - a^\top t$. If the modes' slopes differ by many nats, each rung holds only one of
    them, and no state of another gets through. So after matching the units' means, $a$ takes in the
    regression of the slope on the few directions in which the chains lie apart.
    """
    machine, snapshots = chains.machine, []
    chains.run(_SETTLING)
    statistics = machine.weight.new_zeros(chains.count, sum(machine.weights.shape))
    squares, couplings = torch.zeros_like(statistics), torch.zeros_like(statistics[:, 0])
    for _ in range(_SNAPSHOTS):
        chains.run(_BETWEEN)
        v, h = chains.state()
        t_h = machine.hidden.statistic(h)
        both = torch.cat([machine.visible.statistic(v), t_h], 1)
        statistics += both / _SNAPSHOTS
        squares += both.square() / _SNAPSHOTS
        couplings += (chains.hidden_field() * t_h).sum(1) / _SNAPSHOTS
        snapshots.append(v.unflatten(0, (-1, rows)))
    matched = base_from(of_chains(machine, torch.arange(rows, device=v.device)), torch.cat(snapshots))

    def by_row(x: Tensor) -> Tensor:
        return x.unflatten(0, (-1, rows)).transpose(0, 1)

    fields, means = torch.cat(matched, 1), by_row(statistics).mean(1, keepdim=True)
    apart = by_row(statistics) - means  # (rows, copies, width)
    slopes = by_row(couplings)[..., None] - apart @ fields[..., None]
    scatter, loadings = torch.linalg.eigh(apart @ apart.mT)
    scatter, loadings = scatter[:, -_DIRECTIONS:], loadings[..., -_DIRECTIONS:]
    # A direction along which chains differ less than one unit does is noise.
    noise = apart.shape[1] * (by_row(squares).mean(1) - means[:, 0].square()).amax(1, keepdim=True)
    gain = torch.where(scatter > noise.clamp(min=1e-3), 1 / scatter, 0)[..., None]
    centred = slopes - slopes.mean(1, keepdim=True)
    fields = fields + (apart.mT @ (loadings @ (gain * (loadings.mT @ centred))))[..., 0]
    return Base(*fields.split(list(machine.weights.shape), 1))
