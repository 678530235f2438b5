"""A quick draw of missing units, for training. `imputation` has the careful one."""

import torch
from torch import Tensor

from .. import backends
from ..backends import Clamp
from ..machine import Machine

_SWEEPS = 10


def completed(machine: Machine, v: Tensor) -> Tensor:
    """The rows with any missing units drawn given the rest."""
    if not v.sum().isnan():
        return v
    known, layer = ~v.isnan(), machine.visible
    noise = layer.draw(v.new_zeros(len(v), layer.width))
    chains = backends.start(machine, torch.where(known, v, noise), clamp=Clamp(known))
    chains.run(_SWEEPS)
    return chains.state()[0]
