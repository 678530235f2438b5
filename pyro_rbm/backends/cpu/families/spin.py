"""Spins, which are +1 with probability sigmoid(2x), and otherwise -1."""

from typing import Any

from ..launch import inline
from ..simd import absolute, full_like, parameter, select
from .bernoulli import decay_of, is_on


@inline
def draw(x: Any, uniform: Any, spare: Any, parameters: Any) -> Any:
    return select(is_on(x + x, uniform), full_like(x, 1), -1.0)


@inline
def log_normalizer(field: Any, parameters: Any) -> Any:
    """log(2 cosh x) = |x| + log(1 + exp(-2|x|))."""
    x = parameter(parameters, 0) + field
    return absolute(x), decay_of(x + x) + 1.0
