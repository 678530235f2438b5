"""Persistent chains with importance weights, which stand for the model even when they cannot cross between modes."""

from dataclasses import dataclass

from torch import Tensor

from ...core.machine import Machine
from ...sampling.importance import WeightedDraws, systematic
from ...sampling.regions import Regions

_RESERVE = 0.02  # the least share of the chains in a region, which would otherwise grow heavy unseen
_UNEVEN = 0.6  # the effective share of the chains below which they are resampled
_LIGHTEST = -60.0  # a log weight that float32 can still exponentiate


@dataclass
class WeightedChains:
    """Chains in every region, each weighing its region's probability over its region's number of chains.

    Attributes:
        v: Their states.
        log_weights: Normalised.
        regions: Those of the last survey, or None while the chains are plain and weigh the same.
        machine: The model at that survey, in whose units the regions are drawn.
        shares: The data's share of each region.
    """

    v: Tensor
    log_weights: Tensor
    regions: Regions | None = None
    machine: Machine | None = None
    shares: Tensor | None = None

    @staticmethod
    def plain(v: Tensor) -> "WeightedChains":
        return WeightedChains(v, v.new_zeros(len(v)).log_softmax(0))

    @staticmethod
    def resampled(
        machine: Machine, regions: Regions, shares: Tensor, draws: WeightedDraws, count: int
    ) -> "WeightedChains":
        """`count` chains from the draws of a survey."""
        labels = regions.of(machine, draws.v)
        log_weights = draws.log_weights.log_softmax(0).clamp(min=_LIGHTEST).to(shares)
        stayed = labels == draws.labels
        chains = WeightedChains(draws.v[stayed], log_weights[stayed], regions, machine, shares)
        chains.resample(labels[stayed], count, always=True)
        return chains

    def follow(self, changes: Tensor) -> Tensor:
        r"""Update the weights after a step that changed each chain's $-F$ by `changes`, and return their regions.

        A region's $\log Z_k$ has changed by about the mean of `changes` there, less half their variance, since the
        chains have already moved to the new model. Differences within a region are left to the sweeps.
        """
        assert self.regions
        assert self.machine
        regions, weights = self.regions, self.log_weights.exp()
        labels = regions.of(self.machine, self.v)
        within = weights / regions.totals(labels, weights)[labels]
        mean = regions.totals(labels, within * changes)[labels]
        variance = regions.totals(labels, within * (changes - mean).square())[labels]
        self.log_weights = (self.log_weights + mean - variance / 2).log_softmax(0).clamp(min=_LIGHTEST)
        return labels

    def resample(self, labels: Tensor, count: int, always: bool = False) -> None:
        """Give each region its due number of chains, if a few have come to hold most of some region's weight."""
        assert self.regions
        assert self.shares is not None
        weights = self.log_weights.exp()
        masses = self.regions.totals(labels, weights)
        chances = (
            weights / masses[labels] * (masses + self.shares + 2 * min(_RESERVE, 0.25 / len(masses)))[labels]
        )
        chances /= chances.sum()
        if always or chances.square().sum() * _UNEVEN * count > 1:
            chosen = systematic(chances, count)
            self.v = self.v[chosen]
            self.log_weights = (self.log_weights - chances.log())[chosen].log_softmax(0).clamp(min=_LIGHTEST)
