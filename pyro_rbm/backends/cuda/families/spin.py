"""Spins, which are +1 with probability sigmoid(2x), and otherwise -1."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .bernoulli import is_on, softplus


@triton.jit
def draw(x: tensor, u: tensor, parameters: tl.tuple) -> tensor:
    return tl.where(is_on(2.0 * x, u), 1.0, -1.0)


@triton.jit
def log_normalizer(field: tensor, parameters: tl.tuple) -> tensor:
    x = parameters[0] + field
    return softplus(2.0 * x) - x


def expected(x: Tensor, u: Tensor, parameters: tuple[Tensor, ...]) -> Tensor:
    return 2 * (u < (2 * x).sigmoid()).to(x) - 1
