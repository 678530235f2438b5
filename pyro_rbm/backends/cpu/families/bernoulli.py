"""Bits, which are 1 with probability sigmoid(x)."""

import math
from typing import Any

from ..launch import inline
from ..simd import absolute, exp2, fma, full_like, maximum, parameter, select

_LOG2_E = 1 / math.log(2)


@inline
def decay_of(x: Any) -> Any:
    """exp(-|x|), held above the subnormal numbers."""
    return exp2(maximum(absolute(x) * -_LOG2_E, -100.0))


@inline
def is_on(x: Any, uniform: Any) -> Any:
    """Whether a unit with log odds x is on.

    The uniform is tested against the less likely outcome's probability, e / (1 + e). Uniforms are finest
    near zero, so rare events keep their odds down to 2^-32 and saturated units never flip by rounding.
    """
    decay = decay_of(x)
    return (fma(uniform, decay, uniform) < decay) ^ (x > 0.0)


@inline
def draw(x: Any, uniform: Any, spare: Any, parameters: Any) -> Any:
    return select(is_on(x, uniform), full_like(x, 1), 0.0)


@inline
def log_normalizer(field: Any, parameters: Any) -> Any:
    """log(1 + exp(x)) = max(x, 0) + log(1 + exp(-|x|))."""
    x = parameter(parameters, 0) + field
    return maximum(x, 0.0), decay_of(x) + 1.0
