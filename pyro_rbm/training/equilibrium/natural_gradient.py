r"""Natural gradient steps, solved among the rows of a batch.

Every weight pulls on the probability of a mode at once, so a plain gradient step that is small for each weight can
move a mode's probability by many nats. A natural gradient measures a step by what it does to the distribution:

$$\Delta = (J^\top C J + \lambda M^{-1})^{-1} J^\top s = M J^\top (J M J^\top + \lambda C^{-1})^{-1} C^{-1} s.$$

Row $n$ of $J$ is the gradient of $-F(v_n)$. The signed weights $s$ are positive for the data and negative for the
chains, so $J^\top s$ is the usual positive phase minus negative phase. With the rows' weights $C$, the matrix
$J^\top C J$ is the Fisher information, and $M$ whitens both layers. The second form needs one equation for each
row, rather than for each parameter. Momentum passes through the same solve, so it builds up only in directions
that hardly change the batch's probabilities (Goldshlager, Abrahamsen and Lin 2024).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...core.weights import Weights
from ..centring import Tensors
from .spectrum import Spectrum

_MOMENTUM = 0.9
_DAMPING = (
    0.5  # of a typical row's own curvature: less learns faster, but favours typical rows over rare ones
)
_LEAST_DAMPING = 1.0  # with less, noise drives the units of a small model into saturation


class Jacobian(NamedTuple):
    """The gradient of each row's $-F(v)$ in centred coordinates. That in the weights is the outer product of the two.

    Attributes:
        weights: Their form.
        parts: (rows, ...) for `"visible"` and `"hidden"`, the centred statistics, and for any other parameter.
    """

    weights: Weights
    parts: Tensors

    def times(self, step: Tensors) -> Tensor:
        """(rows,) the change in $-F$ that a small step would make."""
        change = self.parts["visible"].new_zeros(len(self.parts["visible"]))
        for name, x in step.items():
            if name == "weight":
                change += (self.weights.replace(x).upward(self.parts["visible"]) * self.parts["hidden"]).sum(
                    1
                )
            else:
                change += self.parts[name] @ x
        return change


class NaturalGradient:
    """The state of the steps.

    Attributes:
        velocity: The last step, at a rate of one.
        gain: What the solve does to a direction that the batch does not constrain, which is about one over
            the damping. The prior's gradient is multiplied by it, to stay in balance with the data's.
        coverage: The share of all rows that a batch holds. What the solve does to rows that recur in every batch,
            it does to the prior as well, and then the gain is just one over the damping.
    """

    def __init__(self, tensors: Tensors, coverage: float) -> None:
        self.coverage = coverage
        self.velocity = {name: torch.zeros_like(x) for name, x in tensors.items()}
        self.gain = next(iter(tensors.values())).new_zeros(())

    def halt(self) -> None:
        """Drop the momentum, and anything that is not finite."""
        for x in (*self.velocity.values(), self.gain):
            x.zero_()

    def step(
        self, jacobian: Jacobian, signs: Tensor, curvature: Tensor, prior: Tensors, metric: "Metric"
    ) -> Tensors:
        """The next velocity, from $s$, the diagonal of $C$, and the log prior's gradient times $M$."""
        velocity, parts = self.velocity, jacobian.parts
        whitened = {name: metric.whiten(name, x) for name, x in parts.items()}
        grams = {name: whitened[name] @ x.T for name, x in parts.items()}
        grams["weight"] = grams["visible"] * grams["hidden"]
        gram = sum((grams[name] for name in velocity), torch.zeros_like(grams["weight"]))
        damping = (_DAMPING * gram.diagonal().median() / len(gram)).clamp(min=_LEAST_DAMPING)
        gram.diagonal().mul_(1 + 1e-5).add_(damping / curvature)  # the factor outweighs the rounding

        for name, x in velocity.items():
            x.mul_(_MOMENTUM)
            if name in prior:
                x.addcmul_(prior[name], self.gain)
        wanted, probe = signs / curvature - jacobian.times(velocity), torch.randn_like(signs).sign()
        right = torch.stack([wanted, torch.ones_like(signs), probe], 1)
        solved, constant, probed = torch.cholesky_solve(right, torch.linalg.cholesky_ex(gram).L).T
        solved = solved - constant * (solved.sum() / constant.sum())  # a shift of all rows' F changes nothing
        self.gain.lerp_((probed @ probe).lerp(1 / damping, self.coverage), 0.1)

        for name, x in velocity.items():
            if name == "weight":
                x += jacobian.weights.gradient(whitened["visible"], whitened["hidden"] * solved[:, None])
            else:
                x += solved @ whitened[name]
        return velocity


class Metric(NamedTuple):
    """$M$: each layer's whitening, which is gentler the stronger the weight decay."""

    visible: Spectrum
    hidden: Spectrum
    weight_decay: float

    def whiten(self, name: str, rows: Tensor) -> Tensor:
        """Rows of one part of a Jacobian, times $M$. Scales and the like are measured by the rows' own spread."""
        if name in ("visible", "hidden"):
            return getattr(self, name).whiten(rows, self.weight_decay)
        return rows / (rows.var(0) + 1)
