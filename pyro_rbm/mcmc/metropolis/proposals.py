r"""Proposals for one block of units, from the slope of the log density.

Where the log density is linear in a discrete block, or a separable quadratic in a Gaussian one, the proposal
is the block's exact conditional and is always accepted. Elsewhere it is a guess, and nothing rests on it.
"""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor, distributions

from ...layers.binary import Spin
from .target import IMPOSSIBLE, BlockTarget, Point, agree

_TARGET_ACCEPTANCE = 0.6
_MOST_STEPS = 16  # proposals for one block in one sweep
_MOST_BATCHES = 128  # vectorised runs of the model in one calibration
_TRIALS = 4


class Move(ABC):
    """How one block moves.

    Attributes:
        size: The fraction of a full redraw that one proposal attempts.
        exact: Whether the proposal has been the exact conditional at every state tried.
    """

    def __init__(self, landscape: BlockTarget, index: int, like: Tensor) -> None:
        self.landscape, self.index, self.block = landscape, index, landscape.blocks[index]
        self.rows, self.units = like.shape[1:]
        self.free = None if self.block.free is None else self.block.to_rows(self.block.free, landscape.dims)
        self.size, self.exact = 1.0, False

    @abstractmethod
    def propose(self, point: Point) -> tuple[Point, Tensor]:
        """A new point, and the log of the reverse proposal's probability over this one's."""

    @abstractmethod
    def scatter(self, x: Tensor, few: bool) -> Tensor:
        """A symmetric proposal that ignores the density, for about two units or for all."""

    @abstractmethod
    def predict(self, point: Point, x: Tensor) -> Tensor:
        """The change in log density that the proposal expects of the value `x`."""

    @abstractmethod
    def measure(self, point: Point) -> None:
        """Learn what the slope misses of each unit's own effect, at the state of one chain."""

    @property
    @abstractmethod
    def steps(self) -> int:
        """The proposals in one sweep."""

    def chosen(self, like: Tensor, fraction: float) -> Tensor:
        if fraction >= 1:
            return torch.ones((), dtype=torch.bool, device=like.device) if self.free is None else self.free
        chosen = torch.rand(len(like), self.rows, self.units, device=like.device) < fraction
        return chosen if self.free is None else chosen & self.free

    def is_exact(self, point: Point) -> bool:
        x = self.scatter(point.blocks[self.index], few=False)
        after = self.landscape.moved(point, self.index, x).log_density
        return bool(after.min() > IMPOSSIBLE / 2) and agree(after, point.log_density + self.predict(point, x))

    def calibrate(self, point: Point) -> None:
        count = len(point.log_density)
        trials = point.take(torch.randint(count, (_TRIALS,), device=point.log_density.device))
        self.exact = self.is_exact(trials)
        if not self.exact:
            self.measure(trials.take(trials.log_density.sum(1).argmax()[None]))
            self.exact = self.is_exact(trials)

    def adapt(self, acceptance: float, gain: float) -> None:
        self.exact &= acceptance > 0.98
        self.size = min(max(self.size * math.exp(gain * (acceptance - _TARGET_ACCEPTANCE)), self.smallest), 1)

    @property
    def smallest(self) -> float:
        return 1 / self.units

    def batches(self, point: Point, runs: int) -> list[tuple[Tensor, Point]]:
        """Units to measure, each with a copy of the one chain in `point`. A huge block gets a sample."""
        order = torch.randperm(self.units, device=point.log_density.device)
        pieces = order.split(self.landscape.batch)[: max(_MOST_BATCHES // max(runs, 1), 1)]
        return [(units, point.take(torch.zeros_like(units))) for units in pieces]


def _filled(table: Tensor) -> Tensor:
    """Units that were not measured get the mean of their row's."""
    return torch.where(table.isnan(), table.nanmean(-1, keepdim=True), table)


class LevelMove(Move):
    """Redraws a random subset of discrete units, each from the softmax of its levels' scores."""

    def __init__(self, landscape: BlockTarget, index: int, like: Tensor) -> None:
        super().__init__(landscape, index, like)
        family = self.block.family
        if isinstance(family, distributions.OneHotCategorical):
            self.codes = torch.eye(family.event_shape[0]).to(like)  # the value at each level
        elif isinstance(family, distributions.Categorical):
            self.codes = torch.arange(family.param_shape[-1]).to(like)[:, None]
        else:
            self.codes = like.new_tensor([[-1.0 if isinstance(family, Spin) else 0.0], [1.0]])
        count, width = self.codes.shape
        self.units //= width
        self.free = None if self.free is None else self.free[:, ::width]
        own = self.block.levels or (count,)
        self.counts = torch.tensor(own, device=like.device).repeat(self.units // len(own))
        self.padding = torch.arange(count, device=like.device)[:, None, None] >= self.counts
        self.residual: Tensor | None = None  # (level now, level proposed, row, unit)

    @property
    def steps(self) -> int:
        return min(round(1 / self.size), _MOST_STEPS)

    def level(self, x: Tensor) -> Tensor:
        if self.codes.shape[1] > 1:
            return x.unflatten(-1, (self.units, -1)).argmax(-1)
        return (x > 0).long() if len(self.codes) == 2 else x.long()

    def value(self, level: Tensor) -> Tensor:
        return self.codes[level].flatten(-2)

    def linear_scores(self, point: Point) -> Tensor:
        """Each level's log density up to a constant, to first order, with shape (chain, level, row, unit)."""
        slope = point.slopes[self.index]
        if self.codes.shape[1] > 1:
            scores = slope.unflatten(-1, (self.units, -1)).movedim(-1, 1)
        else:
            scores = slope[:, None] * self.codes[:, :, None]
        if self.index in point.logits:
            scores = scores + point.logits[self.index].unflatten(-1, (self.units, -1)).movedim(-1, 1)
        return scores.clamp(min=IMPOSSIBLE)

    def log_proposal(self, point: Point, level: Tensor) -> Tensor:
        scores = self.linear_scores(point)
        if self.residual is not None:
            scores = scores + self.residual.gather(0, level[:, None].expand_as(scores))
        scores = scores.masked_fill(self.padding, -torch.inf)
        return scores - scores.logsumexp(1, keepdim=True)

    def propose(self, point: Point) -> tuple[Point, Tensor]:
        old = self.level(point.blocks[self.index])
        forward, chosen = self.log_proposal(point, old), self.chosen(old, self.size)
        cumulative = forward.exp().cumsum(1)
        threshold = (1 - torch.rand_like(cumulative[:, :1])) * cumulative[:, -1:]
        new = torch.where(chosen, (cumulative < threshold).sum(1), old)
        proposed = self.landscape.moved(point, self.index, self.value(new))
        ratio = _at(self.log_proposal(proposed, new), old) - _at(forward, new)
        return proposed, torch.where(chosen, ratio, 0.0).sum(-1, dtype=torch.float64)

    def scatter(self, x: Tensor, few: bool) -> Tensor:
        old = self.level(x)
        new = (torch.rand(old.shape, device=x.device) * self.counts).long() % self.counts
        return self.value(torch.where(self.chosen(x, 3 / self.units if few else 1), new, old))

    def predict(self, point: Point, x: Tensor) -> Tensor:
        old = self.level(point.blocks[self.index])
        scores = self.log_proposal(point, old)
        return (_at(scores, self.level(x)) - _at(scores, old)).sum(-1, dtype=torch.float64)

    def measure(self, point: Point) -> None:
        # Terms with one entry for each unit, such as a noisy copy, may show every unit's effect at once.
        seen = []
        for k in range(len(self.codes) if self.codes.shape[1] == 1 else 0):
            x = self.value((self.counts - 1).clamp(max=k).expand(1, self.rows, -1))
            entries, slope = self.landscape.entrywise(point, self.index, x)
            seen.append((entries, slope * self.codes[:, :, None]))
        if seen:
            self.residual = _missed(*map(torch.stack, zip(*seen))).to(self.codes)
            if self.is_exact(point):
                return
        count = len(self.codes)
        table = self.codes.new_full((count, count, self.rows, self.units), torch.nan)
        for units, copies in self.batches(point, count - 1):
            table[..., units] = _missed(*self._each_level(copies, units)).to(table)
        self.residual = _filled(table)

    def _each_level(self, copies: Point, units: Tensor) -> tuple[Tensor, Tensor]:
        """The log density and linear scores with one unit of each copy at each of its levels in turn."""
        levels, chains = self.level(copies.blocks[self.index]), torch.arange(len(units)).to(units)
        now, counts = levels[chains, :, units], self.counts[units, None]
        densities, scores = [], []
        for shift in range(len(self.codes)):
            levels[chains, :, units] = (now + shift) % counts
            moved = self.landscape.moved(copies, self.index, self.value(levels)) if shift else copies
            densities.append(moved.log_density.T)
            scores.append(self.linear_scores(moved)[chains, :, :, units].movedim(0, -1))
        shifts = ((torch.arange(len(self.codes)).to(now)[:, None, None] - now) % counts).mT
        return torch.stack(densities).gather(0, shifts), torch.stack(scores).take_along_dim(
            shifts[:, None], 0
        )


def _missed(density: Tensor, scores: Tensor) -> Tensor:
    """What linear scores of shape (level now, level proposed, ...) miss of a log density by level."""
    missed = density[None] - density[:, None] - (scores - scores.diagonal().movedim(-1, 0)[:, None])
    return torch.where(missed.abs() < -IMPOSSIBLE / 2, missed, 0)  # a level may be forbidden only here


def _at(scores: Tensor, level: Tensor) -> Tensor:
    return scores.gather(1, level[:, None])[:, 0]


class GaussianMove(Move):
    r"""Moves real units towards the peak of a parabola: $x' \sim N(x + a g / \kappa,\ a (2 - a) / \kappa)$.

    Here $g$ is the slope, $\kappa$ the measured curvature and $a$ the `size`. This leaves the parabola's own
    Gaussian invariant for every $a$, draws from it at $a = 1$, and is a Langevin step for small $a$.
    """

    def __init__(self, landscape: BlockTarget, index: int, like: Tensor) -> None:
        super().__init__(landscape, index, like)
        self.precision = self.block.to_rows(self.block.family.scale.detach().to(like), landscape.dims) ** -2
        self.floor = self.precision / 10

    @property
    def steps(self) -> int:
        return min(round(self.size**-0.5), _MOST_STEPS)

    @property
    def smallest(self) -> float:
        return 1e-6

    def _mean(self, point: Point) -> Tensor:
        return point.blocks[self.index] + self.size * point.slopes[self.index] / self.precision

    def propose(self, point: Point) -> tuple[Point, Tensor]:
        old = point.blocks[self.index]
        scale = (self.size * (2 - self.size) / self.precision).sqrt()
        noise, chosen = torch.randn_like(old), self.chosen(old, 1)
        proposed = self.landscape.moved(
            point, self.index, torch.where(chosen, self._mean(point) + scale * noise, old)
        )
        ratio = (noise.square() - ((old - self._mean(proposed)) / scale).square()) / 2
        return proposed, torch.where(chosen, ratio, 0.0).sum(-1, dtype=torch.float64)

    def scatter(self, x: Tensor, few: bool) -> Tensor:
        step = torch.randn_like(x) * self.precision.rsqrt()
        if few:  # strides of every length, since the curvature here may be far from the measured one
            step = step * torch.randn_like(x[..., :1]).mul(1.5).exp()
        return torch.where(self.chosen(x, 2 / self.units if few else 1), x + step, x)

    def predict(self, point: Point, x: Tensor) -> Tensor:
        step = x - point.blocks[self.index]
        return (step * (point.slopes[self.index] - self.precision * step / 2)).sum(-1, dtype=torch.float64)

    def _keep(self, curvature: Tensor) -> None:
        self.precision = torch.where(curvature > 0, torch.maximum(curvature, self.floor), self.precision)

    def measure(self, point: Point) -> None:
        # If the units do not interact, one step of all of them shows every curvature.
        before, stride = self.precision, self.precision.rsqrt()
        moved = self.landscape.moved(point, self.index, point.blocks[self.index] + stride)
        self._keep((point.slopes[self.index] - moved.slopes[self.index])[0] / stride)
        if self.is_exact(point):
            return
        self.precision, curvature = before, torch.full_like(before, torch.nan)
        for units, copies in self.batches(point, 2):
            chains, slopes = torch.arange(len(units)).to(units), []
            for sign in (-1, 1):
                x = copies.blocks[self.index].clone()
                x[chains, :, units] += sign * stride.T[units]
                slopes.append(
                    self.landscape.moved(copies, self.index, x).slopes[self.index][chains, :, units]
                )
            curvature[:, units] = (slopes[0] - slopes[1]).T / (2 * stride[:, units])
        self._keep(_filled(curvature))


def moves_for(landscape: BlockTarget, blocks: list[Tensor]) -> list[Move]:
    return [
        (GaussianMove if isinstance(block.family, distributions.Normal) else LevelMove)(landscape, i, like)
        for i, (block, like) in enumerate(zip(landscape.blocks, blocks))
    ]
