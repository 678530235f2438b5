"""Exactly how a small model's Gibbs chain mixes."""

import math
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._util.checks import positive_count
from .._util.memory import require_memory
from .._util.modes import ordinary_torch
from ..core.machine import Machine
from ..data.rows import Rows
from ..models.distribution import RBMDistribution
from ..models.rbm import RBM, machine_of
from ..partition.enumeration import all_states, state_count

MOST_PAIRS = 2**26  # of a visible and a hidden state
_MOST_SWEEPS = 2**62
# Ctrl-C is answered only between two calls of linear algebra, so each call is kept under about a second.
_DENSE_STATES, _MULTIPLY_ADDS = 1024, 2**32  # in an eigendecomposition, and in a product
_RESTARTS = 50  # of the Lanczos iteration; more would take as long as finding every eigenvalue


def _product(left: Tensor, right: Tensor) -> Tensor:
    """A square matrix product, made in blocks of rows."""
    count = len(left)
    require_memory(16 * count**2, left.device, f"A {count:,} × {count:,} matrix", "Use fewer units.")
    return torch.cat([rows @ right for rows in left.split(max(_MULTIPLY_ADDS // right.numel(), 1))])


class ExactMixing:
    r"""The Markov chain that a sweep makes of v, for a model whose every (v, h) can be listed.

    $$P(v, v') = \sum_h p(h \mid v)\, p(v' \mid h)$$

    Everything is in float64. Build one with `exact_mixing`.

    Attributes:
        states: (states, units) every v. The first unit changes fastest.
        stationary: (states,) $p(v)$.
    """

    def __init__(self, machine: Machine) -> None:
        self._machine = machine = machine.map(Tensor.double)
        self.states, h = all_states(machine.visible), all_states(machine.hidden)
        log_joint = machine.hidden_field(self.states) @ machine.hidden.statistic(h).T
        log_joint -= machine.visible.energy(self.states)[:, None] + machine.hidden.energy(h)
        self.stationary = log_joint.logsumexp(1).softmax(0)
        self._up, self._down = log_joint.softmax(1), log_joint.softmax(0).T

    @cached_property
    def transition(self) -> Tensor:
        """(states, states) $P$, whose rows sum to one."""
        return _product(self._up, self._down)

    def _half(self) -> Tensor:
        """The matrix $H$, with no more rows than columns, for which $H H^T$ has the eigenvalues of $P$."""
        half = (self._up * self._down.T).sqrt_()
        return half.T if len(half) > half.shape[1] else half

    @cached_property
    def eigenvalues(self) -> Tensor:
        """Those of $P$ that may be other than zero, from 1 downwards. All are real and non-negative.

        If both layers have thousands of states, this is one long call that cannot be interrupted.
        """
        half = self._half()
        return torch.linalg.eigvalsh(_product(half, half.T)).flip(0).clamp(0, 1)

    @cached_property
    def spectral_gap(self) -> float:
        r"""$1 - \lambda_2$. Below about $10^{-15}$ it is lost to rounding."""
        from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigsh

        if (count := min(self._up.shape)) > _DENSE_STATES:
            half = self._half().cpu().numpy()
            marginal = self.stationary if count == len(self.states) else self.stationary @ self._up
            top = marginal.sqrt().cpu().numpy()  # the eigenvector of 1
            # Without that eigenvector and shifted by one, the largest eigenvalue is 1 + λ₂.
            shifted = LinearOperator((count, count), lambda x: x + half @ (x @ half) - top * (top @ x))
            start = np.random.default_rng(0).normal(size=count)
            with suppress(ArpackNoConvergence):  # as when many modes are nearly frozen
                return float(np.clip(2 - eigsh(shifted, 1, v0=start, maxiter=_RESTARTS)[0][0], 0, 1))
        return 1 - float(self.eigenvalues[1:2].sum())

    @property
    def relaxation_time(self) -> float:
        """One over the spectral gap, in sweeps."""
        return 1 / self.spectral_gap if self.spectral_gap else math.inf

    def _law(self, start: Any) -> Tensor:
        layer = self._machine.visible
        if start is None:
            return torch.full_like(self.stationary, 1 / len(self.states))
        v = torch.cat(list(Rows(start, layer, name="start").chunks()))
        levels = torch.tensor(layer.levels, device=v.device)
        digits = sum(
            k * (v == layer.from_levels(torch.full_like(v, k))) * (k < levels)
            for k in range(int(levels.max()))
        )
        index = (digits * (levels.cumprod(0) // levels)).sum(1)
        return torch.bincount(index, minlength=len(self.states)).to(self.stationary) / len(index)

    @ordinary_torch()
    def laws(self, sweeps: int, start: Any = None) -> Tensor:
        """(sweeps + 1, states) the law of v at the start and after each sweep.

        Args:
            start: One state, or rows of states that are equally likely. By default all states are.
        """
        size = 8 * (positive_count(sweeps, "sweeps", minimum=0) + 1) * len(self.states)
        require_memory(2 * size, self.states.device, f"The laws of {sweeps:,} sweeps", "Ask for fewer.")
        laws = self.stationary.new_empty(sweeps + 1, len(self.states))
        laws[0] = self._law(start)
        for sweep in range(sweeps):
            laws[sweep + 1] = laws[sweep] @ self._up @ self._down
        return laws

    def distance(self, law: Tensor) -> Tensor:
        """The total-variation distance of (..., states) laws from $p(v)$."""
        return (law - self.stationary).abs().sum(-1) / 2

    def total_variation(self, sweeps: int, start: Any = None) -> Tensor:
        """(sweeps + 1,) the distance from $p(v)$ at the start and after each sweep. It never rises."""
        return self.distance(self.laws(sweeps, start))

    @ordinary_torch()
    def mixing_time(self, start: Any = None, distance: float = 0.05) -> float:
        """The first sweep at which the distance is below `distance`: infinity if float64 cannot find it."""
        if not 0 < distance < 1:
            raise ValueError(f"distance must lie between 0 and 1, not {distance!r}.")
        law = self._law(start)
        if self.distance(law) < distance:
            return 0
        # Bisect with the powers of the smaller layer's transition matrix.
        on_hidden = len(self._down) < len(self._up)
        law = law @ self._up if on_hidden else law
        powers = [_product(self._down, self._up) if on_hidden else self.transition]

        def far(law: Tensor) -> bool:
            return bool(self.distance(law @ self._down if on_hidden else law) >= distance)

        if not far(law):
            return 1
        while far(law @ powers[-1]):
            if 2 ** len(powers) > _MOST_SWEEPS:
                return math.inf
            square = _product(powers[-1], powers[-1])
            powers.append(square / square.sum(1, keepdim=True))
        sweeps = 1 + on_hidden
        for exponent, power in reversed(list(enumerate(powers))):
            if far(law @ power):
                law, sweeps = law @ power, sweeps + 2**exponent
        return sweeps


@ordinary_torch()
def exact_mixing(model: RBM | RBMDistribution) -> ExactMixing:
    """The exact transition matrix, spectral gap and distance to equilibrium of a small, discrete model.

    >>> from pyro_rbm import RBM
    >>> mixing = exact_mixing(RBM.from_weights([[8.0]], [-4.0], [-4.0]))
    >>> round(mixing.spectral_gap, 4), mixing.mixing_time(start=[0])
    (0.0707, 32)
    """
    machine = machine_of(model)
    if machine.batch_shape:
        raise ValueError(f"exact_mixing takes one RBM, not a batch of shape {tuple(machine.batch_shape)}.")
    if (pairs := state_count(machine.visible) * state_count(machine.hidden)) > MOST_PAIRS:
        raise ValueError(
            "exact_mixing lists every (v, h), so it needs discrete layers with at most "
            f"2^{MOST_PAIRS.bit_length() - 1} states together, and this model has {machine.visible} and "
            f"{machine.hidden}. Use coupling_bound or diagnose."
        )
    size = 32 * (pairs + sum(state_count(layer) * layer.width for layer in (machine.visible, machine.hidden)))
    remedy = "Use a smaller model, or coupling_bound."
    require_memory(size, machine.weight.device, "The table of every (v, h)", remedy)
    return ExactMixing(machine)
