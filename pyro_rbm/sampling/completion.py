"""A quick draw of missing units, for training. `imputation` has the careful one."""

import torch
from torch import Tensor

from .. import backends
from ..backends import Clamp
from ..core.machine import Machine
from ..layers import Layer

_SWEEPS = 10


def completed(machine: Machine, v: Tensor, h: Tensor | None = None, start: Layer | None = None) -> Tensor:
    """The rows `v` with their missing units drawn given the rest, and given what is not NaN in `h`.

    The chains begin at draws from the layer `start`, which is best fitted to the data.
    """
    known, layer = ~v.isnan(), start or machine.visible
    noise = layer.draw(v.new_zeros(len(v), layer.width))
    clamp = Clamp(known, None if h is None else ~h.isnan())
    chains = backends.start(
        machine, torch.where(known, v, noise), None if h is None else h.nan_to_num(), clamp
    )
    chains.run(_SWEEPS)
    return chains.state()[0]


def filled(machine: Machine, v: Tensor) -> Tensor:
    """`completed`, after a look for whether anything is missing, which waits for a GPU."""
    return completed(machine, v) if v.sum().isnan() else v
