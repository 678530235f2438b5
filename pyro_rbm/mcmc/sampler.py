"""The seam between a kernel, which knows how to move chains, and a driver, which keeps their draws."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..backends import NO_CLAMP, Clamp
from ..core.machine import Machine

WORKING_BYTES = 24  # that a back end and the starts need for each unit of each chain


@dataclass(frozen=True)
class Site:
    """A site whose draws a sampler hands out."""

    shape: torch.Size  # of one draw of one chain
    dtype: torch.dtype  # as users get it
    storage: torch.dtype  # as `Sampler.advance` returns it: a byte for binary units
    units: tuple[Any, ...] | None = None  # names along the last dimension, for a model of a table


@dataclass(frozen=True, eq=False)
class Target:
    """The RBM that a model's posterior is, when it is exactly one, with any evidence folded in.

    A chain of the model is `rows` chains of the machine, since the site may be in a plate. The machine's
    layers and the clamp masks are shared or have shape (rows, ...).
    """

    machine: Machine
    visible: str  # the name of the visible site
    hidden: str | None  # and of the hidden site, if the model has one
    temperature: float = 1.0  # the model's energies are this times the machine's
    rows: int = 1
    clamp: Clamp = NO_CLAMP
    values: tuple[Tensor | None, Tensor | None] = (None, None)  # (rows, units) of the clamped units

    @property
    def units(self) -> int:
        """How many units one chain of the model has."""
        return self.rows * sum(self.machine.weights.shape)


@dataclass
class Draws:
    """A stretch of draws. Every tensor has shape (chain, draw, ...)."""

    sites: dict[str, Tensor] = field(default_factory=dict)
    series: dict[str, Tensor] = field(default_factory=dict)  # scalars to diagnose, such as "free_energy"
    stats: dict[str, Tensor] = field(default_factory=dict)  # about the sampler, such as "acceptance_rate"


class Sampler(ABC):
    """Many chains of one model."""

    @abstractmethod
    def advance(self, draws: int, keep: Collection[str], warmup: bool) -> Draws:
        """Make `draws` more draws of every chain, keeping the sites in `keep`. Only warm-up may adapt."""

    @abstractmethod
    def state(self) -> dict[str, Tensor]:
        """The current value of every site, with shape (chain, ...)."""


class VectorizedKernel(ABC):
    """What `VectorizedMCMC` needs of an `MCMCKernel`, once its `setup` has been called.

    Attributes:
        sweeps: The sweeps between two draws.
        sites: The sites that are sampled.
        target: The posterior as one RBM, or None if it is not one.
    """

    sweeps: int
    sites: dict[str, Site]
    target: Target | None

    @abstractmethod
    def starts(self, count: int, data: Tensor | None = None) -> dict[str, Tensor]:
        """`count` dispersed values of every site, some of them rows of `data`, which needs a `target`."""

    @abstractmethod
    def sampler(self, starts: dict[str, Tensor]) -> Sampler:
        """Chains at `starts`, which have shape (chain, ...), are checked and copied, and may omit sites."""
