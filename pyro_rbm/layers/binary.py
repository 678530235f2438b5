"""Two-state units: bits and spins."""

from typing import Any, Self

import pyro.distributions as dist
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import softplus

from .base import Layer

_LINEAR = 40.0  # softplus(x) equals x to float64 accuracy above this; torch's default of 20 does not


def _logit(probability: Tensor, prior: float) -> Tensor:
    return (probability * (1 - prior) + prior / 2).logit(eps=1e-7)


class BernoulliLayer(Layer):
    r"""Units in $\{0, 1\}$, with $p(x_i = 1 \mid f) = \sigma(b_i + f_i)$.

    >>> BernoulliLayer(2).mean(torch.tensor([0.0, 60.0]))
    tensor([0.5000, 1.0000])
    """

    kernel = "bernoulli"
    storage = torch.uint8

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.levels = (2,) * self.size

    def conditional(self, field: Tensor) -> TorchDistribution:
        return dist.Bernoulli(logits=self.bias + field).to_event(1)

    def log_normalizer(self, field: Tensor) -> Tensor:
        return softplus(self.bias + field, threshold=_LINEAR).sum(-1)

    def mean(self, field: Tensor) -> Tensor:
        return (self.bias + field).sigmoid()

    def draw(self, field: Tensor) -> Tensor:
        probability = self.mean(field)
        return (1 - torch.rand_like(probability)).le_(probability)  # (0, 1]: never draws the impossible

    def contains(self, x: Tensor, soft: bool = False) -> Tensor:
        x = x if x.is_floating_point() else x.float()
        excess = x.clamp(0, 1) - x if soft else torch.addcmul(x, x, x, value=-1)
        return ~excess.bool()  # several times faster than comparisons

    def expects(self, unit: int) -> str:
        return (
            "0 or 1. Grey levels in [0, 1] train a BernoulliLayer as probabilities but have no likelihood: "
            "threshold them to score them. Divide pixels of 0 to 255 by 255, or use a GaussianLayer"
        )

    def matching(self, mean: Tensor, variance: Tensor | None = None, prior: float = 0.0) -> Self:
        return self.replace(bias=_logit(mean, prior))


class _Signs(constraints.Constraint):
    is_discrete = True

    def check(self, value: Tensor) -> Tensor:
        return value.abs() == 1


class Spin(TorchDistribution):
    """A sign with p(s) proportional to exp(field * s)."""

    arg_constraints = {"field": constraints.real}
    support = _Signs()

    def __init__(self, field: Tensor, validate_args: bool | None = None) -> None:
        self.field = field
        super().__init__(field.shape, validate_args=validate_args)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Spin":
        return Spin(self.field.expand(batch_shape))

    @property
    def mean(self) -> Tensor:
        return self.field.tanh()

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return 2 * dist.Bernoulli(logits=2 * self.field.detach()).sample(sample_shape) - 1

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        return -softplus(-2 * self.field * value, threshold=_LINEAR)


class SpinLayer(Layer):
    r"""Units in $\{-1, +1\}$, with $p(x_i = 1 \mid f) = \sigma\big(2 (b_i + f_i)\big)$.

    >>> SpinLayer(2).mean(torch.tensor([0.0, -60.0]))
    tensor([ 0., -1.])
    """

    kernel = "spin"
    storage = torch.int8

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.levels = (2,) * self.size

    def conditional(self, field: Tensor) -> TorchDistribution:
        return Spin(self.bias + field).to_event(1)

    def log_normalizer(self, field: Tensor) -> Tensor:
        total = self.bias + field
        return (softplus(2 * total, threshold=_LINEAR) - total).sum(-1)

    def mean(self, field: Tensor) -> Tensor:
        return (self.bias + field).tanh()

    def draw(self, field: Tensor) -> Tensor:
        probability = (2 * (self.bias + field)).sigmoid()
        return 2 * (1 - torch.rand_like(probability)).le_(probability) - 1

    def from_levels(self, index: Tensor) -> Tensor:
        return 2 * index.to(self.bias.dtype) - 1

    def contains(self, x: Tensor, soft: bool = False) -> Tensor:
        return x.abs() == 1

    def expects(self, unit: int) -> str:
        return "-1 or +1. Convert bits with 2 * x - 1, or use a BernoulliLayer"

    def matching(self, mean: Tensor, variance: Tensor | None = None, prior: float = 0.0) -> Self:
        return self.replace(bias=_logit((mean + 1) / 2, prior) / 2)
