"""One-hot units. They span several rows, so the kernels switch on one row of each after the draw."""

import triton
import triton.language as tl
from triton.language import tensor


@triton.jit
def draw(x: tensor, u: tensor, parameters: tl.tuple) -> tensor:
    return tl.zeros_like(x)
