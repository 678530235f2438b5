"""Positive phases: where the data's half of the likelihood gradient gets its samples."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.machine import Machine
from ..layers import Layer
from ..sampling.completion import completed


class Samples(NamedTuple):
    """What a phase averages over: visible values, and for each row the expected hidden statistic."""

    v: Tensor
    h: Tensor


class PositivePhase:
    r"""For complete rows, the hidden units' means under $p(h \mid v)$ are exact and need no sampling."""

    def complete(self, machine: Machine, v: Tensor, observed: Tensor | None = None) -> Tensor:
        """The rows with a value in every unit."""
        return v

    def sample(self, machine: Machine, v: Tensor, observed: Tensor | None = None) -> Samples:
        """`observed` has hidden values, or NaN. Those that are known take the place of their means."""
        v = self.complete(machine, v, observed)
        h = machine.hidden.mean(machine.hidden_field(v))
        if observed is not None:
            h = torch.where(machine.hidden.per_row(observed.isnan()), h, machine.hidden.statistic(observed))
        return Samples(v, h)


@dataclass(frozen=True)
class RowsWithGaps(PositivePhase):
    """Missing units are drawn given the rest of their row, by short chains that begin at draws from `start`."""

    start: Layer

    def complete(self, machine: Machine, v: Tensor, observed: Tensor | None = None) -> Tensor:
        return completed(machine, v, observed, self.start)
