"""Split the state space between several base models, for modes that one path cannot reach."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..backends import Base
from ..machine import Machine
from .annealing import base_from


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

    def split(self, machine: Machine, odd_one: Tensor) -> list["Region"]:
        """Two regions, by 2-means from the state `odd_one` and the mean. Itself, if the members do not divide."""
        points = machine.visible.statistic(self.members)
        centres = torch.stack([machine.visible.statistic(odd_one), points.mean(0)])
        for _ in range(10):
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
