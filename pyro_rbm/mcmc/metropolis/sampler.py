"""Keep the draws of chains that move one sweep at a time."""

from abc import abstractmethod
from collections.abc import Collection

import torch
from torch import Tensor

from ..._util.modes import ordinary_torch
from ...tracing.site import Values
from ..sampler import Draws, Sampler, Site
from .chains import MetropolisChains


class StepwiseSampler(Sampler):
    """Chains that Python moves one sweep at a time. Their series is the `"energy"`."""

    sites: dict[str, Site]
    sweeps: int

    @abstractmethod
    def sweep(self, warmup: bool) -> Values:
        """Make one sweep, and return its statistics for each chain."""

    @abstractmethod
    def energy(self) -> Tensor:
        """Each chain's negative log density, up to a constant."""

    @ordinary_torch(default_device=True)
    @torch.no_grad()
    def advance(self, draws: int, keep: Collection[str], warmup: bool) -> Draws:
        result = Draws()
        for draw in range(draws):
            sweeps = [self.sweep(warmup) for _ in range(self.sweeps)]
            state = self.state()
            for kept, values in (
                (result.sites, {name: state[name].to(self.sites[name].storage) for name in keep}),
                (result.series, {"energy": self.energy()}),
                (result.stats, {name: _combined([sweep[name] for sweep in sweeps]) for name in sweeps[0]}),
            ):
                for name, value in values.items():
                    if draw == 0:
                        kept[name] = value.new_empty(len(value), draws, *value.shape[1:])
                    kept[name][:, draw] = value
        return result


def _combined(sweeps: list[Tensor]) -> Tensor:
    return torch.stack(sweeps).mean(0) if sweeps[0].is_floating_point() else torch.stack(sweeps).any(0)


class MetropolisSampler(StepwiseSampler):
    """Records the `"acceptance_rate"` of the proposals that follow the gradient."""

    def __init__(self, chains: MetropolisChains, sites: dict[str, Site], sweeps: int) -> None:
        self.chains, self.sites, self.sweeps = chains, sites, sweeps

    def sweep(self, warmup: bool) -> Values:
        rate = self.chains.sweep(warmup)
        if not warmup:
            self.chains.check_possible()
        return {"acceptance_rate": rate}

    def energy(self) -> Tensor:
        return -self.chains.state.log_density.sum(1)

    def state(self) -> Values:
        values = self.chains.values()
        return {name: values[name] for name in self.sites}
