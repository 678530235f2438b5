"""A quick draw of missing units, for training. `imputation` has the careful one."""

import torch
from torch import Tensor

from .. import backends
from ..backends import Clamp
from ..core.machine import Machine
from ..layers import Layer

_SWEEPS = 10


def with_noise(layer: Layer, v: Tensor) -> Tensor:
    """The values `v` with each NaN replaced by a draw of that unit at zero field: a start for clamped chains."""
    return torch.where(v.isnan(), layer.draw(v.new_zeros(*v.shape[:-1], layer.width)), v)


def completed(machine: Machine, v: Tensor, h: Tensor | None = None, start: Layer | None = None) -> Tensor:
    """The rows `v` with their missing units drawn given the rest, and given what is not NaN in `h`.

    The chains begin at draws from the layer `start`, which is best fitted to the data.
    """
    clamp = Clamp(~v.isnan(), None if h is None else ~h.isnan())
    v, h = with_noise(start or machine.visible, v), None if h is None else h.nan_to_num()
    chains = backends.start(machine, v, h, clamp)
    chains.run(_SWEEPS)
    return chains.state()[0]


def filled(machine: Machine, v: Tensor) -> Tensor:
    """`completed`, after a look for whether anything is missing, which waits for a GPU."""
    return completed(machine, v) if v.sum().isnan() else v
