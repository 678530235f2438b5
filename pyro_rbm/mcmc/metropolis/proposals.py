r"""What every proposal for a block of units has in common.

A proposal approximates $\log \pi$ near the current state by a sum of one term for each unit, built from the
gradient, and draws from that approximation. For a bilinear energy the approximation is exact, so the proposal is
the block's Gibbs conditional and is always accepted. For any other model it is only an approximation: that lowers
the acceptance rate, and the Metropolis-Hastings test keeps the draws right.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from .posterior import BlockPosterior, State, agree

MOST_REPEATS = 16  # proposals for one block in one sweep: more mix better, and each costs a run of the model
_TARGET_ACCEPTANCE = 0.6  # near the optimum of 0.574 for proposals that follow the gradient
_MOST_FITTING_RUNS = 128  # runs of the model: more fit more units of a huge block, and delay the start
_TRIALS = 4  # states at which a proposal must match the density to count as exact


class Proposal(ABC):
    """The proposal for block number `index` of a posterior, whose values are like `x`.

    Attributes:
        step_size: The fraction of a full redraw that one proposal attempts.
        exact: Whether the proposal has been the Gibbs conditional at every state tried.
    """

    smallest_step: float

    def __init__(self, posterior: BlockPosterior, index: int, x: Tensor) -> None:
        self.posterior, self.index, self.block = posterior, index, posterior.blocks[index]
        self.rows, self.units = x.shape[1:]
        mask = self.block.unobserved
        self.unobserved = None if mask is None else self.block.to_rows(mask, posterior.plates)
        self.step_size, self.exact = 1.0, False

    @abstractmethod
    def propose(self, state: State) -> tuple[State, Tensor]:
        r"""A new state $x'$, and each row's Hastings ratio $\log q(x \mid x') - \log q(x' \mid x)$."""

    @abstractmethod
    def random_walk(self, x: Tensor, local: bool) -> Tensor:
        """A symmetric proposal that ignores the density. It moves about two units if `local`, and otherwise all."""

    @abstractmethod
    def predicted_change(self, state: State, x: Tensor) -> Tensor:
        """The approximation's change in each row's log density, if the block moved to `x`."""

    @abstractmethod
    def fit(self, state: State) -> None:
        """Measure the part of each unit's term that the gradient does not give, at the state of one chain."""

    @property
    @abstractmethod
    def repeats(self) -> int:
        """The proposals in one sweep, which make up for a small step size."""

    def calibrate(self, state: State) -> None:
        """Find out whether the proposal is exact, and if it is not, fit it at a probable state."""
        count = len(state.log_density)
        trials = state.take(torch.randint(count, (_TRIALS,), device=state.log_density.device))
        self.exact = self.is_exact(trials)
        if not self.exact:
            self.fit(trials.take(trials.log_density.sum(1).argmax()[None]))
            self.exact = self.is_exact(trials)

    def is_exact(self, state: State) -> bool:
        """Whether the approximation gives the true log density after a random jump of the whole block."""
        x = self.random_walk(state.blocks[self.index], local=False)
        after = self.moved(state, x)
        predicted = state.log_density + self.predicted_change(state, x)
        return bool(after.is_possible.all()) and agree(after.log_density, predicted)

    def adapt(self, acceptance: float, gain: float) -> None:
        """One Robbins-Monro update of the log step size, towards the target acceptance rate."""
        self.exact &= acceptance > 0.98
        step_size = self.step_size * math.exp(gain * (acceptance - _TARGET_ACCEPTANCE))
        self.step_size = min(max(step_size, self.smallest_step), 1)

    def moved(self, state: State, x: Tensor) -> State:
        """`state` with a new value for this block."""
        blocks = [x if i == self.index else old for i, old in enumerate(state.blocks)]
        return self.posterior.at(blocks, state.given)

    def subset(self, x: Tensor, fraction: float = 1.0) -> Any:
        """A mask for `select`, with a random `fraction` of the units that are not observed."""
        movable = True if self.unobserved is None else self.unobserved
        if fraction >= 1:
            return movable
        return (torch.rand(len(x), self.rows, self.units, device=x.device) < fraction) & movable

    def unit_batches(self, state: State, runs: int) -> list[tuple[Tensor, State]]:
        """Batches of units to fit at a cost of `runs` each, with a copy of the one chain for every unit."""
        order = torch.randperm(self.units, device=state.log_density.device)
        batches = order.split(self.posterior.over_chains.batch)[: max(_MOST_FITTING_RUNS // max(runs, 1), 1)]
        return [(units, state.take(torch.zeros_like(units))) for units in batches]


def mean_for_unfitted(table: Tensor) -> Tensor:
    """`table` with each NaN, which is a unit that `unit_batches` left out, replaced by its row's mean."""
    return torch.where(table.isnan(), table.nanmean(-1, keepdim=True), table)
