"""Directed sites below the chains' own, drawn by a forward pass from each state."""

from collections.abc import Collection

from torch import Tensor

from ..tracing.graph import ModelGraph
from ..tracing.replay import forward_pass
from .sampler import Draws, Sampler, Site


class AncestralSampler(Sampler):
    """Adds the sites `names`, on which nothing observed depends, to the draws of `chains`."""

    def __init__(
        self, chains: Sampler, count: int, reading: ModelGraph, names: Collection[str], sites: dict[str, Site]
    ) -> None:
        self.chains, self.count, self.names, self.sites = chains, count, names, sites
        parents = frozenset[str]().union(*(reading.nodes[name].parents for name in names))
        self.parents = [name for name in sites if name in parents and name not in names]
        self.draw = forward_pass(reading, [name for name in sites if name in names])

    def advance(self, draws: int, keep: Collection[str], warmup: bool) -> Draws:
        wanted = [name for name in keep if name in self.names]
        if not wanted:
            return self.chains.advance(draws, keep, warmup)
        result = self.chains.advance(draws, {*keep, *self.parents}.difference(self.names), warmup)
        given = {name: result.sites[name].flatten(0, 1) for name in self.parents}
        drawn = self.draw(given, self.count * draws)
        for name in wanted:
            result.sites[name] = drawn[name].to(self.sites[name].storage).unflatten(0, (self.count, draws))
        result.sites = {name: result.sites[name] for name in keep}
        return result

    def state(self) -> dict[str, Tensor]:
        state = self.chains.state()
        drawn = self.draw({name: state[name] for name in self.parents}, self.count)
        return state | {name: value.to(self.sites[name].dtype) for name, value in drawn.items()}
