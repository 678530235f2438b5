"""Bits, which are 1 with probability sigmoid(x)."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor


@triton.jit
def is_on(x: tensor, u: tensor) -> tensor:
    """u < sigmoid(x), without a division. 1 - u is exact, so the two tails are equally right."""
    return u * tl.exp2(x * -1.4426950408889634) < 1.0 - u


@triton.jit
def softplus(x: tensor) -> tensor:
    return tl.maximum(x, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(x)))


@triton.jit
def draw(x: tensor, u: tensor, parameters: tl.tuple) -> tensor:
    return is_on(x, u).to(tl.float32)


@triton.jit
def log_normalizer(field: tensor, parameters: tl.tuple) -> tensor:
    return softplus(parameters[0] + field)


def expected(x: Tensor, u: Tensor, parameters: tuple[Tensor, ...]) -> Tensor:
    return (u < x.sigmoid()).to(x)
