"""Independent draws from a model that is too large to enumerate."""

from torch import Tensor

from ..machine import Machine
from .starts import dispersed, settled


def gibbs_draws(machine: Machine, count: int, sweeps: int | None = None, progress: bool = False) -> Tensor:
    """The ends of `count` chains from dispersed starts: after `sweeps` sweeps, or once they pass the burn-in test."""
    return settled(machine, dispersed(machine, count), 1000 if sweeps is None else sweeps)
