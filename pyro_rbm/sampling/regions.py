"""Split the state space between several base models, for modes that one path cannot reach."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..backends import Base
from ..core.machine import Machine
from .annealing import anneal, base_from, base_log_partition, draw_base, robust_spread

_CHAINS = 32  # for each region of `resampled_draws`


@dataclass(frozen=True, eq=False)
class Region:
    """A soft part of the visible states, and the base model that annealing reaches it from.

    The shares of all regions sum to one at every state. So an importance weight times the share at the chain's
    end is unbiased for that region's part of any sum, wherever the chains of the other regions go.

    Attributes:
        base: Fitted to `members`.
        members: Some visible states in it.
        borders: For each split that made it, the linear function of t(v) that is the log odds of this side.
    """

    base: Base
    members: Tensor
    borders: tuple[tuple[Tensor, Tensor], ...] = ()

    def log_share(self, machine: Machine, v: Tensor) -> Tensor:
        total = v.new_zeros(v.shape[:-1])
        for normal, offset in self.borders:
            total += logsigmoid(machine.visible.statistic(v) @ normal + offset)
        return total

    def split(self, machine: Machine, odd_one: Tensor | None = None) -> list["Region"]:
        """Two regions, by 2-means from the mean and `odd_one` or the farthest member; or itself, if that fails."""
        points = machine.visible.statistic(self.members)
        mean = points.mean(0)
        far = (
            points[(points - mean).norm(dim=1).argmax()]
            if odd_one is None
            else machine.visible.statistic(odd_one)
        )
        # A step towards a lone point in many dimensions divides the members; the point itself would stay alone.
        centres = torch.stack([far, mean] if odd_one is not None else [mean + (far - mean) / 100, mean])
        for _ in range(6):
            near = torch.cdist(points, centres).argmin(1) == 0
            if near.all() or not near.any():
                return [self]
            centres = torch.stack([points[near].mean(0), points[~near].mean(0)])
        sides = self.members[near], self.members[~near]
        first, second = (base_from(machine, members) for members in sides)
        normal = first.visible - second.visible
        offset = machine.visible.log_normalizer(second.visible) - machine.visible.log_normalizer(
            first.visible
        )
        return [
            Region(first, sides[0], (*self.borders, (normal, offset))),
            Region(second, sides[1], (*self.borders, (-normal, -offset))),
        ]


class Resampled(NamedTuple):
    v: Tensor
    spread: float  # of the log weights within a cluster: the draws are good if it is about 1
    surplus: float  # the log of the largest ratio of a cluster's share of `current` to its probability


def resampled_draws(machine: Machine, data: Tensor, current: Tensor, sweeps: int) -> Resampled:
    """As many draws of v as `current` has rows, by annealing from four clusters of the data and resampling."""
    regions = [Region(base_from(machine, data), data)]
    for _ in range(2):
        regions = [half for region in regions for half in region.split(machine)]
    ends, log_weights, spreads = [], [], []
    for region in regions:
        start = draw_base(machine, region.base, _CHAINS)
        chains, own = anneal(machine, region.base, start, torch.linspace(0, 1, sweeps + 1).sqrt())
        ends.append(chains.state()[0])
        log_weights.append(
            own + base_log_partition(machine, region.base) + region.log_share(machine, ends[-1])
        )
        spreads.append(robust_spread(own))
    masses = torch.stack(log_weights).logsumexp(1).log_softmax(0)
    occupied = torch.stack([region.log_share(machine, current).exp().mean() for region in regions]).log()
    cumulative = torch.cat(log_weights).softmax(0).cumsum(0)
    points = (torch.arange(len(current)).to(cumulative) + torch.rand(()).item()) / len(current)
    chosen = torch.searchsorted(cumulative, points).clamp(max=len(cumulative) - 1)
    return Resampled(torch.cat(ends)[chosen], sum(spreads) / len(spreads), float((occupied - masses).max()))
