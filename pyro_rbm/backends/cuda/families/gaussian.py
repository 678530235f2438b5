"""Gaussian units, whose statistic is x plus a standard normal."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor


@triton.jit
def normal(u: tensor) -> tensor:
    """The normal quantile, by Giles's polynomials for erfinv. Unlike Box-Muller, it takes one word."""
    w = -tl.log(4.0 * u * (1.0 - u))
    x = w - 2.5
    centre = (((2.81022636e-08 * x + 3.43273939e-07) * x - 3.5233877e-06) * x - 4.39150654e-06) * x
    centre = ((((centre + 2.1858087e-04) * x - 1.25372503e-03) * x - 4.17768164e-03) * x + 0.246640727) * x
    x = tl.sqrt(tl.abs(w)) - 3.0
    tail = (((-2.00214257e-04 * x + 1.00950558e-04) * x + 1.34934322e-03) * x - 3.67342844e-03) * x
    tail = ((((tail + 5.73950773e-03) * x - 7.6224613e-03) * x + 9.43887047e-03) * x + 1.00167406) * x
    return 1.4142135623730951 * (2.0 * u - 1.0) * tl.where(w < 5.0, centre + 1.50140941, tail + 2.83297682)


@triton.jit
def draw(x: tensor, u: tensor, parameters: tl.tuple) -> tensor:
    return x + normal(u)


@triton.jit
def log_normalizer(field: tensor, parameters: tl.tuple) -> tensor:
    return field * (parameters[0] + 0.5 * field)


@triton.jit
def energy(statistic: tensor, parameters: tl.tuple) -> tensor:
    distance = statistic - parameters[0]
    return 0.5 * distance * distance


def expected(x: Tensor, u: Tensor, parameters: tuple[Tensor, ...]) -> Tensor:
    return x + torch.special.ndtri(u)
