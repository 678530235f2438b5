r"""Block Gibbs sampling. The compiled back ends make this same sweep, faster.

No two units of one layer are joined, so given the other layer they are independent, and a whole layer can be
drawn at once:

$$h \sim p(h \mid v), \qquad v \sim p(v \mid h).$$

Each draw leaves $p(v, h)$ as it is, so a chain that repeats the pair converges to $p(v, h)$.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..layers import Layer
from .machine import Machine


class Clamp(NamedTuple):
    """Which units keep their starting values: boolean masks of shape (units,) or (chains, units)."""

    visible: Tensor | None = None
    hidden: Tensor | None = None


NO_CLAMP = Clamp()


class Base(NamedTuple):
    r"""The fields $a$ that stand in for the coupling at $\beta = 0$, each of shape (width,) or (chains, width).

    Annealing and tempering walk the path
    $\log f_\beta = -e(v) - e(h) + \beta\, t(v)^\top W t(h) + (1 - \beta)\, a^\top t$, from independent
    units to the model. Only the fields change along it, so it serves every unit family.
    """

    visible: Tensor
    hidden: Tensor


def sweep(
    machine: Machine,
    v: Tensor,
    h: Tensor,
    clamp: Clamp = NO_CLAMP,
    beta: Tensor | None = None,
    base: Base | None = None,
) -> tuple[Tensor, Tensor]:
    """Draw h given v, then v given h. Without `beta` the target is the model itself."""
    base_v, base_h = base or (None, None)
    h = _draw(machine.hidden, _tempered(machine.hidden_field(v), beta, base_h), clamp.hidden, h)
    v = _draw(machine.visible, _tempered(machine.visible_field(h), beta, base_v), clamp.visible, v)
    return v, h


def _tempered(field: Tensor, beta: Tensor | None, base: Tensor | None) -> Tensor:
    if beta is None:
        return field
    return beta * field if base is None else beta * field + (1 - beta) * base


def _draw(layer: Layer, field: Tensor, clamped: Tensor | None, old: Tensor) -> Tensor:
    new = layer.draw(field)
    return new if clamped is None else torch.where(clamped, old, new)
