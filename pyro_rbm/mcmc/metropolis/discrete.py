"""The proposal for a block of binary, spin, categorical or one-hot units."""

import torch
from torch import Tensor, distributions

from ...layers.binary import Spin
from ...tracing.site import select
from .posterior import IMPOSSIBLE, BlockPosterior, State
from .proposals import MOST_REPEATS, Proposal, mean_for_unfitted


class DiscreteProposal(Proposal):
    r"""Redraws a random subset of the units, independently. Unit $i$ goes from level $j$ to level $k$ with

    $$q_i(k \mid j) \propto \exp\big(g_i^\top x_k + \ell_{ik} + r_{ijk}\big).$$

    Here $g_i$ is the gradient of the log density in the unit's value, and $x_k$ the value at level $k$. A
    categorical unit also has its own logits $\ell$. The `residual` $r$ is what those two miss of the true effect
    of changing this unit alone, as measured by `fit`. The `step_size` is the share of the units in the subset.

    Attributes:
        values: (level, width) $x_k$. The width is 1 unless the units are one-hot.
        counts: (unit,) how many levels each unit has.
        residual: (level $j$, level $k$, row, unit), or None until it is needed.
    """

    def __init__(self, posterior: BlockPosterior, index: int, x: Tensor) -> None:
        super().__init__(posterior, index, x)
        family = self.block.family
        if isinstance(family, distributions.OneHotCategorical):
            self.values = torch.eye(family.event_shape[0], dtype=x.dtype, device=x.device)
        elif isinstance(family, distributions.Categorical):
            self.values = torch.arange(family.param_shape[-1], dtype=x.dtype, device=x.device)[:, None]
        else:
            self.values = x.new_tensor([[-1.0 if isinstance(family, Spin) else 0.0], [1.0]])
        self.levels, self.width = self.values.shape
        self.units //= self.width
        self.unobserved = None if self.unobserved is None else self.unobserved[:, :: self.width]
        counts = self.block.levels or (self.levels,)
        self.counts = torch.tensor(counts, device=x.device).repeat(self.units // len(counts))
        self.padding = torch.arange(self.levels, device=x.device)[:, None, None] >= self.counts
        self.smallest_step = 1 / self.units
        self.residual: Tensor | None = None

    @property
    def repeats(self) -> int:
        return min(round(1 / self.step_size), MOST_REPEATS)

    def propose(self, state: State) -> tuple[State, Tensor]:
        old = self.level_of(state.blocks[self.index])
        forward, subset = self.log_q(state, old), self.subset(old, self.step_size)
        cumulative = forward.exp().cumsum(1)
        threshold = (1 - torch.rand_like(cumulative[:, :1])) * cumulative[:, -1:]
        new = select(subset, (cumulative < threshold).sum(1), old)
        proposed = self.moved(state, self.value_of(new))
        hastings = _at_level(self.log_q(proposed, new), old) - _at_level(forward, new)
        return proposed, select(subset, hastings, 0.0).sum(-1, dtype=torch.float64)

    def log_q(self, state: State, level: Tensor) -> Tensor:
        r"""$\log q$ of every level, for units that are now at `level`: shape (chain, level, row, unit)."""
        scores = self.linear_scores(state)
        if self.residual is not None:
            scores = scores + self.residual.gather(0, level[:, None].expand_as(scores))
        scores = scores.masked_fill(self.padding, -torch.inf)
        return scores - scores.logsumexp(1, keepdim=True)

    def linear_scores(self, state: State) -> Tensor:
        r"""$g_i^\top x_k + \ell_{ik}$, with shape (chain, level, row, unit)."""

        def by_level(x: Tensor) -> Tensor:
            return x.unflatten(-1, (self.units, -1)).movedim(-1, 1)

        gradient = state.gradients[self.index]
        scores = by_level(gradient) if self.width > 1 else gradient[:, None] * self.values[:, :, None]
        if self.index in state.logits:
            scores = scores + by_level(state.logits[self.index])
        return scores.clamp(min=IMPOSSIBLE)

    def level_of(self, x: Tensor) -> Tensor:
        if self.width > 1:
            return x.unflatten(-1, (self.units, -1)).argmax(-1)
        return (x > 0).long() if self.levels == 2 else x.long()

    def value_of(self, level: Tensor) -> Tensor:
        return self.values[level].flatten(-2)

    def all_at(self, x: Tensor, level: int) -> Tensor:
        """`x` with every unit that is not observed at this level, or at its last if it has fewer."""
        old = self.level_of(x)
        return self.value_of(select(self.subset(x), (self.counts - 1).clamp(max=level).expand_as(old), old))

    def random_walk(self, x: Tensor, local: bool) -> Tensor:
        old = self.level_of(x)
        new = (torch.rand(old.shape, device=x.device) * self.counts).long() % self.counts
        return self.value_of(select(self.subset(x, 3 / self.units if local else 1), new, old))

    def predicted_change(self, state: State, x: Tensor) -> Tensor:
        old = self.level_of(state.blocks[self.index])
        log_q = self.log_q(state, old)
        return (_at_level(log_q, self.level_of(x)) - _at_level(log_q, old)).sum(-1, dtype=torch.float64)

    def fit(self, state: State) -> None:
        if self.width == 1:
            self.residual = self._fit_all_units(state)
            if self.is_exact(state):
                return
        table = self.values.new_full((self.levels, self.levels, self.rows, self.units), torch.nan)
        for units, copies in self.unit_batches(state, self.levels - 1):
            table[..., units] = self._fit_single_units(copies, units).to(table)
        self.residual = mean_for_unfitted(table)

    def _fit_all_units(self, state: State) -> Tensor:
        """One run a level. It is enough if each unit has an observation of its own, as in a noisy copy."""
        x = state.blocks[self.index]
        runs = [self.posterior.unit_terms(state, self.index, self.all_at(x, k)) for k in range(self.levels)]
        densities, gradients = map(torch.stack, zip(*runs))
        return _residual(densities, gradients[:, None] * self.values[:, :, None]).to(self.values)

    def _fit_single_units(self, copies: State, units: Tensor) -> Tensor:
        """Copy number c of the chain takes unit `units[c]` through its levels, and holds all other units."""
        levels, copy = self.level_of(copies.blocks[self.index]), torch.arange(len(units), device=units.device)
        first, counts = levels[copy, :, units], self.counts[units, None]
        densities, scores = [], []
        for shift in range(self.levels):
            levels[copy, :, units] = (first + shift) % counts
            state = self.moved(copies, self.value_of(levels)) if shift else copies
            densities.append(state.log_density.T)
            scores.append(self.linear_scores(state)[copy, :, :, units].movedim(0, -1))
        # The runs are in order of shift, and the table is in order of level.
        run = ((torch.arange(self.levels, device=units.device)[:, None, None] - first) % counts).mT
        return _residual(
            torch.stack(densities).gather(0, run), torch.stack(scores).take_along_dim(run[:, None], 0)
        )


def _residual(log_density: Tensor, scores: Tensor) -> Tensor:
    """The true change from level j to level k, less the linear one. The shapes are (j, ...) and (j, k, ...)."""
    true = log_density[None] - log_density[:, None]
    residual = true - (scores - scores.diagonal().movedim(-1, 0)[:, None])
    return torch.where(residual.abs() < -IMPOSSIBLE / 2, residual, 0)  # a level may be forbidden only here


def _at_level(scores: Tensor, level: Tensor) -> Tensor:
    return scores.gather(1, level[:, None])[:, 0]
