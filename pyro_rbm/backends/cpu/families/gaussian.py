"""Gaussian units, whose statistic is x plus a standard normal."""

from typing import Any

from ..launch import inline
from ..simd import fma, full_like, log, maximum, parameter, sin_pi, sqrt

UNIFORMS = 2


@inline
def draw(x: Any, uniform: Any, spare: Any, parameters: Any) -> Any:
    """By Box and Muller's transform."""
    return x + sqrt(maximum(log(uniform) * -2.0, 0.0)) * sin_pi(spare - 0.5)


@inline
def log_normalizer(field: Any, parameters: Any) -> Any:
    return field * fma(field, 0.5, parameter(parameters, 0)), full_like(field, 1)


@inline
def energy(statistic: Any, parameters: Any) -> Any:
    distance = statistic - parameter(parameters, 0)
    return distance * distance * 0.5
