"""Divide the visible states into regions that a Gibbs chain rarely leaves.

Within such a region a chain mixes well. What it cannot tell is how the regions' probabilities compare, and that is
left to annealing, which reaches each region from a base model of its own.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ..backends import Base
from ..core.machine import Machine
from .annealing import base_matching, mean_statistics
from .clusters import k_means, nearest
from .modes import ascend
from .starts import from_rows, settled

_SETTLING = 8  # sweeps in which a state falls into a mode
# The shares of their chains that fine and coarse regions keep over `_LAG` sweeps.
_SLOWLY_LEFT, _RARELY_LEFT, _LAG = 0.55, 0.88, 12
_CELLS = (32, 64, 128)  # the clusters that regions are made of; more are used if most prove to be modes
_FURTHER_CELLS = 32  # for modes that hold none of the known states
_LIGHTER = 3.0  # nats of mean-field bound below its region's states, past which a candidate is no member
_NEGLIGIBLE = 15.0  # nats of mean-field bound below the known states, past which such a mode is ignored


@dataclass(frozen=True, eq=False)
class Regions:
    """A partition of the visible states. A state lies in the cell with the nearest centre, and cells form regions.

    Attributes:
        centres: (cells, visible width) in the units of the visible statistic.
        owners: (cells,) the region of each cell.
        members: Some visible states, at least one in each region.
        labels: The region of each member.
        moves: (regions, regions) how many of some chains went from each region to each in a few sweeps.
    """

    centres: Tensor
    owners: Tensor
    members: Tensor
    labels: Tensor
    moves: Tensor

    @staticmethod
    def whole(machine: Machine, v: Tensor) -> "Regions":
        """A single region, whose members are one sweep away from the rows `v`."""
        labels = torch.zeros(len(v), dtype=torch.long, device=v.device)
        return Regions(
            v.new_zeros(1, machine.visible.width),
            labels[:1],
            settled(machine, v, 1),
            labels,
            labels.new_ones(1, 1),
        )

    def __len__(self) -> int:
        return int(self.owners.max()) + 1

    def to(self, device: torch.device | str) -> Self:
        return type(self)(**{name: x.to(device) for name, x in vars(self).items()})

    def of(self, machine: Machine, v: Tensor) -> Tensor:
        """The region of each row."""
        return self.owners[nearest(machine.visible.statistic(v), self.centres)]

    def totals(self, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        """(regions,) the sum of the weights with each label. By default they are equal and add up to one."""
        weights = self.centres.new_full(labels.shape, 1 / len(labels)) if weights is None else weights
        return weights.new_zeros(len(self)).index_add_(0, labels, weights)

    def bases(self, machine: Machine) -> Base:
        """For each region, independent units with the means of its members."""
        average = one_hot(self.labels).T.to(self.centres)
        average /= average.sum(1, keepdim=True)
        return base_matching(machine, *(average @ x for x in mean_statistics(machine, self.members)))

    def merged(self, staying: float = _RARELY_LEFT, moves: Tensor | None = None) -> "Regions":
        """Join regions until each keeps the share `staying` of its chains, by its own count of moves or another."""
        groups = _groups(self.moves if moves is None else moves, staying)
        return Regions(
            self.centres, groups[self.owners], self.members, groups[self.labels], _pooled(self.moves, groups)
        )

    def pick(self, labels: Tensor) -> Tensor:
        """A member of each of these regions, which are in order. None is repeated until all have been used."""
        sizes, shuffled = torch.bincount(self.labels), torch.randperm(len(self.labels), device=labels.device)
        by_region, turn = (
            shuffled[self.labels[shuffled].argsort(stable=True)],
            torch.arange(len(labels)).to(labels),
        )
        return self.members[by_region[(sizes.cumsum(0) - sizes)[labels] + turn % sizes[labels]]]


def recombined(machine: Machine, v: Tensor, count: int) -> Tensor:
    """Starts for a search: states whose hidden units mix those of two rows of `v`, or of one row and noise.

    Training that sees only the data's modes can leave a heavy mode at just such a mixture.
    """
    hidden = machine.hidden
    first, second = (hidden.draw(machine.hidden_field(from_rows(v, count))) for _ in range(2))
    noise = hidden.draw(-hidden.natural.expand(count, -1)) if hidden.levels else second
    second = torch.where(torch.rand_like(first[:, :1]) < 0.5, second, noise)
    mixed = torch.where(torch.rand_like(first) < torch.rand_like(first[:, :1]), first, second)
    return machine.visible.draw(machine.visible_field(mixed))


def find_regions(machine: Machine, known: Tensor, candidates: Tensor | None = None) -> Regions:
    """Cluster some states, and merge the clusters between which chains move freely.

    These regions suit short annealing runs. Longer runs would leave them, and need them `merged` further.

    Args:
        known: States that every region of the result must cover, such as rows of the data.
        candidates: States that may lead to further modes. Those that could matter get regions too.
    """
    count, width = len(known), machine.visible.width
    v = settled(machine, known if candidates is None else torch.cat([known, candidates]), _SETTLING)
    found = ascend(machine, machine.visible.statistic(v), 1)
    means, bound = found.means[:, :width], found.bound.nan_to_num(-torch.inf, -torch.inf)
    matters = bound > bound[:count].quantile(0.2) - _NEGLIGIBLE
    matters[:count] = True
    v, means, bound = v[matters], means[matters], bound[matters]
    later = settled(machine, v, _LAG)
    for cells in _CELLS:
        centres = _with_outliers(k_means(means[:count], cells), means, bound, count)
        before, after = (nearest(machine.visible.statistic(x), centres) for x in (v, later))
        moves = count_moves(before, after, len(centres))
        owners = _groups(moves, _SLOWLY_LEFT)
        if owners.max() < 0.6 * cells:
            break
    # A candidate that sits in a lighter mode than its region's own would only blur the base model.
    labels = owners[after]
    level = bound.new_full((len(centres),), -torch.inf).scatter_reduce_(0, labels, bound, "amax")
    level.scatter_reduce_(0, labels[:count], bound[:count], "mean", include_self=False)
    typical = bound >= level[labels] - _LIGHTER
    typical[:count] = True
    used = torch.isin(owners, labels)
    renumbered = owners[used].unique(return_inverse=True)[1]
    labels = renumbered[(used.cumsum(0) - 1)[after[typical]]]
    return Regions(
        centres[used], renumbered, later[typical], labels, _pooled(moves[used][:, used], renumbered)
    )


def _with_outliers(centres: Tensor, means: Tensor, bound: Tensor, known: int) -> Tensor:
    """Add the heaviest of the candidates that are further from every centre than the known states are."""
    origin = centres.mean(0)
    means = means - origin
    distance = torch.cdist(means, centres - origin).amin(1)
    reach, chosen = distance[:known].quantile(0.95) + 0.1, list[int]()
    distance[:known] = 0
    while len(chosen) < _FURTHER_CELLS and (distance > reach).any():
        chosen.append(int(bound.masked_fill(distance <= reach, -torch.inf).argmax()))
        distance = distance.minimum((means - means[chosen[-1]]).norm(dim=1))
    return torch.cat([centres, means[chosen] + origin])


def count_moves(before: Tensor, after: Tensor, size: int) -> Tensor:
    """(size, size) the number of chains with each pair of labels."""
    return torch.bincount(before * size + after, minlength=size**2).view(size, size)


def _pooled(moves: Tensor, groups: Tensor) -> Tensor:
    members = one_hot(groups).float()
    return (members.T @ moves.float() @ members).long()


def _groups(counts: Tensor, staying: float) -> Tensor:
    """A label for each row: the leakiest group joins the one that it leaks into, until all keep their chains."""
    moves, groups = counts.cpu().numpy().copy(), np.arange(len(counts))
    while True:
        started, stayed = moves.sum(1), moves.diagonal()
        source = np.argmin(np.where(started > 0, stayed / np.maximum(started, 1), 1))
        if stayed[source] >= staying * started[source]:
            return torch.from_numpy(np.unique(groups, return_inverse=True)[1]).to(counts.device)
        target = np.argmax(np.where(np.arange(len(moves)) == source, 0, moves[source]))
        moves[target] += moves[source]
        moves[:, target] += moves[:, source]
        moves[source] = moves[:, source] = 0
        groups[groups == source] = target
