r"""Weighted draws from a model with far-apart modes, by annealed importance sampling in each region.

A run from region $k$'s base model has a weight $w$ whose mean, over the runs that end in $k$, is that region's
part of the partition function:

$$Z_k = \mathbb E\big[w\, 1(v \in k)\big], \qquad Z = \sum_k Z_k.$$

That holds however the regions were chosen. Poor ones only make the weights uneven, which shows.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..backends import Base
from ..core.machine import Machine
from .annealing import anneal_from
from .regions import Regions, count_moves

OUTSIDE = -1e4  # stands for log 0, in the weight of a run that leaves its region, and keeps the sums finite
_FEWEST_RUNS = 4  # in a region


@dataclass(frozen=True, eq=False)
class WeightedDraws:
    """The ends of annealing runs.

    Attributes:
        v: The visible states.
        labels: The region that each run was made for.
        log_weights: In float64. The weights add up to an unbiased estimate of Z.
        spread: The standard deviation of the log weights within a region. The draws are good if it is about 1.
        moves: (regions, regions) how many runs were made for each region and ended in each.
    """

    v: Tensor
    labels: Tensor
    log_weights: Tensor
    spread: float
    moves: Tensor

    @property
    def log_partition(self) -> float:
        return float(self.log_weights.logsumexp(0))

    @property
    def weights(self) -> Tensor:
        """Normalised to add up to one."""
        return self.log_weights.softmax(0).to(self.v.dtype)

    @property
    def error(self) -> float:
        """The standard error of `log_partition`, from the weights' variance within each region."""
        weights, counts = self.log_weights.softmax(0), torch.bincount(self.labels)
        means = torch.zeros_like(counts).double().index_add_(0, self.labels, weights) / counts.clamp(min=1)
        return float((weights - means[self.labels]).norm()) if self.spread else 0.0

    @property
    def effective(self) -> float:
        """The number of independent draws that these are worth."""
        return float(1 / self.log_weights.softmax(0).square().sum())


def systematic(probabilities: Tensor, count: int) -> Tensor:
    """`count` indices, among which each comes as often as its probability says, to within one."""
    cumulative = probabilities.double().cumsum(0)
    points = (torch.arange(count).to(cumulative) + torch.rand_like(cumulative[0])) / count
    return torch.searchsorted(cumulative, points * cumulative[-1], right=True).clamp(max=len(cumulative) - 1)


def share_out(importance: Tensor, runs: int, fewest: int = _FEWEST_RUNS) -> Tensor:
    """A region's number for each of about `runs` runs, in order, and in proportion to `importance`."""
    return torch.repeat_interleave((runs * importance / importance.sum()).round().long().clamp(min=fewest))


def anneal_regions(
    machine: Machine,
    regions: Regions,
    labels: Tensor,
    betas: Tensor,
    advance: Callable[[int], object] = lambda sweeps: None,
    pieces: int = 1,
) -> tuple[WeightedDraws, Tensor]:
    """One run for each entry of `labels`, and the (runs, pieces) parts of their log weights along the way."""
    base = Base(*(fields[labels] if len(fields) > 1 else fields[0] for fields in regions.bases(machine)))
    chains, parts = anneal_from(machine, base, len(labels), betas, advance=advance, pieces=pieces)
    v, own, counts = chains.state()[0], parts.sum(1), torch.bincount(labels)
    reached = regions.of(machine, v)
    log_weights = own - counts.double().log()[labels] + OUTSIDE * (reached != labels)
    deviations = own - (regions.totals(labels, own) / counts)[labels]
    spread = math.sqrt(float(deviations.square().sum()) / (len(labels) - len(counts)))
    return WeightedDraws(v, labels, log_weights, spread, count_moves(labels, reached, len(counts))), parts


def weighted_draws(
    machine: Machine, regions: Regions, runs: int, sweeps: int, pilot: WeightedDraws | None = None
) -> WeightedDraws:
    """About `runs` draws of `sweeps` sweeps each.

    A region's importance is its share of the members, plus its probability by any `pilot` draws. It gets runs in
    proportion to the root of that, so that small regions are weighed well too.
    """
    importance = regions.totals(regions.labels) + (
        regions.totals(pilot.labels, pilot.weights) if pilot else 0
    )
    return anneal_regions(
        machine, regions, share_out(importance.sqrt(), runs), torch.linspace(0, 1, sweeps + 1)
    )[0]
