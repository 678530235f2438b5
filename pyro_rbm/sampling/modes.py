r"""Search a model for its modes, and bound their masses.

A mode here is a local maximum of the mean-field bound. For independent units $q$, whose fields are $f$ and whose
mean statistics are $m$,

$$\log Z \ge A(f_v) - f_v^\top m_v + A(f_h) - f_h^\top m_h + m_v^\top W m_h.$$

Setting $f_h = W^\top m_v$ and $f_v = W m_h$ in turn never lowers the bound. That is block Gibbs with each draw
replaced by its mean, so it serves every unit family.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .. import backends
from ..core.machine import Machine

NEGLIGIBLE = 1e-3  # the probability, in all, of the modes that chains need not visit
_KEPT = 32  # modes; more would find further traps, and cost in proportion
_SCREENING_STEPS, _STEPS = 3, 16  # of ascent, for every candidate and for those that are kept
_ROUNDS = 4  # of local search, each of which can switch one more pattern on or off
_SAME, _FAR = 1.0, 20.0  # divergences in nats, below which two modes are one and above which all are as far
_WORK = 2**23  # weights times the units that are tried in each way; a small model tries them all
_HELD = 2**20  # weights that are screened at once
_SWEEPS = 16  # in which a chain settles in a mode, and then as many that weigh it


class MeanFields(NamedTuple):
    """Distributions of independent units, one in each row. Fields and means hold the visible entries first."""

    fields: Tensor
    means: Tensor
    bound: Tensor  # the mean-field bound, which is at most the log of the unnormalised mass near the mode

    def take(self, rows: Tensor | slice) -> "MeanFields":
        return MeanFields(*(x[rows] for x in self))

    def divergence(self, other: "MeanFields") -> Tensor:
        r"""The symmetrised Kullback-Leibler divergence $(f - f')^\top (m - m')$ of every pair of rows."""
        f, g = self.fields - other.fields[0], other.fields - other.fields[0]  # centred, for precision
        m, n = self.means - other.means[0], other.means - other.means[0]
        return (f * m).sum(1, keepdim=True) + (g * n).sum(1) - f @ n.T - m @ g.T


class Modes(NamedTuple):
    """What the search found.

    Attributes:
        fields: (modes, visible width) the visible fields of the modes that may matter: the heaviest, and then
            those that are heavy and far from the earlier ones.
        traps: Modes that hold a chain although their probability is `NEGLIGIBLE`.
    """

    fields: Tensor
    traps: MeanFields

    def trapped(self, machine: Machine, v: Tensor) -> Tensor:
        """Which of these visible states lead into one of the traps."""
        return (ascend(machine, machine.visible.statistic(v), _STEPS).divergence(self.traps) < _SAME).any(1)


def ascend(machine: Machine, m_v: Tensor, steps: int) -> MeanFields:
    """Raise the mean-field bound from each row of visible means."""
    visible, hidden, weights = machine.visible, machine.hidden, machine.weights
    for _ in range(steps):
        m_h = hidden.mean(f_h := weights.upward(m_v))
        m_v = visible.mean(f_v := weights.downward(m_h))
    bound = visible.log_normalizer(f_v) + hidden.log_normalizer(f_h) - (f_h * m_h).sum(1)
    return MeanFields(torch.cat([f_v, f_h], 1), torch.cat([m_v, m_h], 1), bound)


def _distinct(found: MeanFields) -> MeanFields:
    """Up to `_KEPT` different modes, chosen greedily for their mass and their distance from those before."""
    found = found.take(found.bound.isfinite())  # unbounded units can overflow
    if not len(found.bound):
        return found
    apart, bound = found.divergence(found).fill_diagonal_(0).cpu(), found.bound.cpu()
    nearest, chosen = torch.full_like(bound, _FAR), list[int]()
    while len(chosen) < _KEPT and (nearest > _SAME).any():
        chosen.append(int((bound + nearest).masked_fill(~(nearest > _SAME), -math.inf).argmax()))
        nearest = nearest.minimum(apart[chosen[-1]])
    return found.take(torch.tensor(chosen, device="cpu"))


def _switched(machine: Machine, f_v: Tensor, f_h: Tensor) -> Tensor:
    """Visible means with the pattern of a single hidden unit added to the field `f_v`, or taken from it.

    Each pattern is tried at about its own strength, and at a strength that saturates the visible units, which
    also rouses any other units that share it. The units that respond most to their own patterns are kept.
    """
    visible, hidden, patterns = machine.visible, machine.hidden, machine.weights.matrix().T
    m_v, m_h = visible.mean(f_v), hidden.mean(f_h)
    saturating = 8 * visible.width**0.5 / patterns.norm(dim=1, keepdim=True).clamp(min=1e-6)
    own, count = torch.full_like(saturating, 1.5), min(max(_WORK // patterns.numel(), 8), 32, len(patterns))
    stride, means = max(_HELD // visible.width, 1), []
    for gain in (own, -own, saturating, -saturating):
        parts = zip(patterns.split(stride), gain.split(stride))
        feedback = torch.cat([((visible.mean(f_v + g * w) - m_v) * w).sum(1) for w, g in parts])
        units = (feedback * (hidden.mean(f_h + feedback) - m_h)).nan_to_num(0).topk(count).indices
        means.append(visible.mean(f_v + gain[units] * patterns[units]))
    return torch.cat(means)


def _neighbours(machine: Machine, fields: Tensor) -> Tensor:
    """Visible means that differ from the mode with these `fields` by the pattern of one unit of either layer."""
    f_v, f_h = fields.split(list(machine.weights.shape))
    from_visible = machine.weights.downward(_switched(machine.transposed(), f_h, f_v))
    return torch.cat([_switched(machine, f_v, f_h), machine.visible.mean(from_visible)])


def _upper_bounds(machine: Machine, f_v: Tensor) -> Tensor:
    r"""For the region $B$ that holds a chain from each mode, $\log Z_B \le E_B[-F(v) - \log q(v)]$.

    The gap is the divergence of $q$ from the model within $B$. So the bound is tight for a narrow mode, and it is
    huge if the chain leaves for a heavier one. The largest term stands in for the mean, to err on the safe side.
    """
    visible, terms = machine.visible, []
    chains = backends.start(machine, visible.draw(f_v))
    chains.run(_SWEEPS)
    for _ in range(_SWEEPS // 4):
        chains.run(4)
        t_v = visible.statistic(chains.state()[0])
        terms.append(machine.hidden.log_normalizer(machine.weights.upward(t_v)) - (f_v * t_v).sum(1))
    return torch.stack(terms).amax(0) + visible.log_normalizer(f_v)


def find_modes(machine: Machine, v: Tensor) -> Modes:
    """Ascend from the visible states `v`, and then from the best mode's neighbours until none is better."""
    width = machine.visible.width
    found, finished = _distinct(ascend(machine, machine.visible.statistic(v), _STEPS)), False
    if not len(found.bound):
        return Modes(found.fields[:, :width], found)
    for _ in range(_ROUNDS):
        best = found.bound[0]
        screened = _distinct(ascend(machine, _neighbours(machine, found.fields[0]), _SCREENING_STEPS))
        found = _distinct(ascend(machine, torch.cat([found.means, screened.means])[:, :width], _STEPS))
        if finished := bool(found.bound[0] < best + 1):
            break
    upper = _upper_bounds(machine, found.fields[:, :width]).maximum(found.bound)
    light = upper < found.bound[0] + math.log(NEGLIGIBLE / len(upper))
    # While the search is still climbing, chains in lighter modes are the evidence that the model does not mix.
    return Modes(found.fields[~light, :width], found.take(light & finished))
