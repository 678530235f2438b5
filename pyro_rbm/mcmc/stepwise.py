"""Keep the draws of chains that Python moves one sweep at a time."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from .._util.modes import ordinary_torch
from ..tracing.site import Values
from .sampler import Draws, Sampler, Site


class StepwiseChains(Protocol):
    def sweep(self, warmup: bool) -> Values:
        """Make one sweep, and return its statistics for each chain."""

    def energy(self) -> Tensor:
        """Each chain's negative log density, up to a constant."""

    def values(self) -> Values:
        """The sites, and any auxiliary variables, with shape (chain, ...)."""


@dataclass
class StepwiseSampler(Sampler):
    """Draws `sites` every `sweeps` sweeps. Its one series is the `"energy"`."""

    chains: StepwiseChains
    sites: dict[str, Site]
    sweeps: int

    @ordinary_torch(default_device=True)
    @torch.no_grad()
    def advance(self, draws: int, keep: Collection[str], warmup: bool) -> Draws:
        sites, series, stats = [], [], []
        for _ in range(draws):
            sweeps = stack([self.chains.sweep(warmup) for _ in range(self.sweeps)])
            stats.append({n: x.mean(0) if x.is_floating_point() else x.any(0) for n, x in sweeps.items()})
            values = self.chains.values()
            sites.append({name: values[name].to(self.sites[name].storage) for name in keep})
            series.append({"energy": self.chains.energy()})
        return Draws(stack(sites, 1), stack(series, 1), stack(stats, 1))

    def state(self) -> Values:
        return {name: x for name, x in self.chains.values().items() if name in self.sites}


def stack(parts: list[Values], dim: int = 0) -> Values:
    return {name: torch.stack([part[name] for part in parts], dim) for name in parts[0]}
