"""The proposal for a block of real units."""

import torch
from torch import Tensor

from ...tracing.site import select
from .posterior import BlockPosterior, State
from .proposals import MOST_REPEATS, Proposal, mean_for_unfitted


class GaussianProposal(Proposal):
    r"""Approximates each unit's log density by a parabola, and moves towards its peak:

    $$x' \sim N\big(x + a g / \kappa,\ a (2 - a) / \kappa\big).$$

    Here $g$ is the gradient, $\kappa$ the `precision` that `fit` measures, and $a$ the `step_size`. This leaves the
    parabola's own Gaussian invariant for every $a$, draws from it at $a = 1$, and is a Langevin step for small $a$.
    """

    smallest_step = 1e-6

    def __init__(self, posterior: BlockPosterior, index: int, x: Tensor) -> None:
        super().__init__(posterior, index, x)
        self.precision = self.block.to_rows(self.block.family.scale.detach().to(x), posterior.plates) ** -2
        self.least_precision = self.precision / 10  # a flat stretch of the density must not throw a unit far

    @property
    def repeats(self) -> int:
        return min(round(self.step_size**-0.5), MOST_REPEATS)

    def propose(self, state: State) -> tuple[State, Tensor]:
        old = state.blocks[self.index]
        scale = (self.step_size * (2 - self.step_size) / self.precision).sqrt()
        noise, movable = torch.randn_like(old), self.subset(old)
        proposed = self.moved(state, select(movable, self._mean(state) + scale * noise, old))
        hastings = (noise.square() - ((old - self._mean(proposed)) / scale).square()) / 2
        return proposed, select(movable, hastings, 0.0).sum(-1, dtype=torch.float64)

    def _mean(self, state: State) -> Tensor:
        return state.blocks[self.index] + self.step_size * state.gradients[self.index] / self.precision

    def random_walk(self, x: Tensor, local: bool) -> Tensor:
        step = torch.randn_like(x) * self.precision.rsqrt()
        if local:  # strides of every length, since the curvature here may be far from the measured one
            step = step * torch.randn_like(x[..., :1]).mul(1.5).exp()
        return select(self.subset(x, 2 / self.units if local else 1), x + step, x)

    def predicted_change(self, state: State, x: Tensor) -> Tensor:
        step = x - state.blocks[self.index]
        return (step * (state.gradients[self.index] - self.precision * step / 2)).sum(-1, dtype=torch.float64)

    def fit(self, state: State) -> None:
        """Take finite differences of the gradient: in all units at once, and if they interact, one at a time."""
        before, stride = self.precision, self.precision.rsqrt()
        moved = self.moved(state, state.blocks[self.index] + stride)
        self._set_precision((state.gradients[self.index] - moved.gradients[self.index])[0] / stride)
        if self.is_exact(state):
            return
        self.precision, curvature = before, torch.full_like(before, torch.nan)
        for units, copies in self.unit_batches(state, 2):
            copy, gradients = torch.arange(len(units), device=units.device), []
            for sign in (-1, 1):
                x = copies.blocks[self.index].clone()
                x[copy, :, units] += sign * stride.T[units]
                gradients.append(self.moved(copies, x).gradients[self.index][copy, :, units])
            curvature[:, units] = (gradients[0] - gradients[1]).T / (2 * stride[:, units])
        self._set_precision(mean_for_unfitted(curvature))

    def _set_precision(self, curvature: Tensor) -> None:
        self.precision = torch.where(curvature > 0, curvature.maximum(self.least_precision), self.precision)
