"""Real-valued units."""

import math
from collections.abc import Sequence
from typing import Self

import pyro.distributions as dist
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

from .base import Layer

_SMALLEST_SCALE = 0.02  # of the data's: a column with few distinct values would drive its scale to zero
_CONSTANT_SCALE = 0.1  # of a constant column's value, at most: with the floor, its draws are within 1%
_CONSTANT_STEPS = 1e4  # of the dtype at that value, at least: with fewer, the fields are lost to rounding


class GaussianLayer(Layer):
    r"""Real units with energy $\sum_i (x_i - b_i)^2 / 2\tau_i^2$ and statistic $x / \tau$.

    Given a field, $x \sim \mathrm{Normal}(b + \tau f, \tau^2)$.

    >>> GaussianLayer(2, scale=3.0).conditional(torch.tensor([0.0, 1.0])).mean
    tensor([0., 3.])

    Args:
        size: The number of units.
        scale: $\tau$, for all units or for each.
        learn_scale: Whether training sets the scale. If so, `fit` starts it from the data's spread.
    """

    continuous = quadratic = True
    kernel = "gaussian"

    def __init__(
        self, size: int, scale: float | Sequence[float] | Tensor = 1.0, learn_scale: bool = True
    ) -> None:
        super().__init__(size)
        scale = torch.as_tensor(scale, dtype=self.bias.dtype)
        if scale.shape not in ((), (self.size,)) or not (scale.isfinite() & (scale > 0)).all():
            raise ValueError(f"scale must be one positive number or {self.size} of them, not {scale}.")
        self.parameters["log_scale"] = scale.log().expand(self.size).clone()
        self.fixed = frozenset() if learn_scale else frozenset({"log_scale"})

    @property
    def scale(self) -> Tensor:
        return self.parameters["log_scale"].exp()

    @property
    def natural(self) -> Tensor:
        return self.bias / self.scale

    def with_natural(self, natural: Tensor) -> Self:
        return self.replace(bias=natural * self.scale)

    def statistic(self, x: Tensor) -> Tensor:
        return x / self.scale

    def value(self, statistic: Tensor) -> Tensor:
        return statistic * self.scale

    def energy(self, x: Tensor) -> Tensor:
        return ((x - self.bias) / self.scale).square().sum(-1) / 2

    def conditional(self, field: Tensor) -> TorchDistribution:
        return dist.Normal(self.bias + self.scale * field, self.scale).to_event(1)

    def log_normalizer(self, field: Tensor) -> Tensor:
        per_unit = field * (self.natural + field / 2) + self.parameters["log_scale"]
        return per_unit.sum(-1) + self.size * math.log(2 * math.pi) / 2

    def mean(self, field: Tensor) -> Tensor:
        return self.natural + field

    def draw(self, field: Tensor) -> Tensor:
        mean = self.mean(field)
        return self.value(mean + torch.randn_like(mean))

    def contains(self, x: Tensor, soft: bool = False) -> Tensor:
        return x.isfinite()

    def expects(self, unit: int) -> str:
        return "a finite number"

    def matching(self, mean: Tensor, variance: Tensor | None = None, prior: float = 0.0) -> Self:
        layer = self.with_natural(mean)
        if variance is None or self.fixed:
            return layer
        # A constant column has no spread to offer, and keeps its scale unless that is far from its magnitude.
        size, step = mean.abs(), torch.finfo(mean.dtype).eps * mean.abs()
        kept = torch.ones_like(size).clamp(_CONSTANT_STEPS * step, _CONSTANT_SCALE * size)
        change = torch.where(variance > step.square(), variance.sqrt(), kept.where(size > 0, 1.0)).log()
        return layer.replace(log_scale=self.parameters["log_scale"] + change)

    def floors(self) -> dict[str, Tensor]:
        return {"log_scale": self.parameters["log_scale"] + math.log(_SMALLEST_SCALE)}

    def tempered(self, temperature: float) -> tuple[Self, Tensor]:
        layer = self.replace(log_scale=self.parameters["log_scale"] + math.log(temperature) / 2)
        return layer, self.bias.new_full((self.width,), math.sqrt(temperature))
