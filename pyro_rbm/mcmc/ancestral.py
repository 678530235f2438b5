"""Directed sites below the chains' own, drawn by a forward pass from each state."""

from collections.abc import Collection
from dataclasses import dataclass

from .._util.modes import ordinary_torch
from ..tracing.graph import ModelGraph
from ..tracing.replay import forward_pass
from ..tracing.site import Values
from .sampler import Draws, Sampler, Site


@dataclass
class AncestralSampler(Sampler):
    """Adds `sites`, on which nothing observed depends, to the draws of `count` chains.

    Attributes:
        chains: The sampler of the other latent sites, or None if the model has no others.
        parents: Those of its sites that the forward pass needs.
    """

    chains: Sampler | None
    count: int
    graph: ModelGraph
    sites: dict[str, Site]
    parents: list[str]

    def __post_init__(self) -> None:
        self.draw = ordinary_torch(default_device=True)(forward_pass(self.graph, self.sites))

    def advance(self, draws: int, keep: Collection[str], warmup: bool) -> Draws:
        wanted = self.sites.keys() & keep
        needed = {*keep, *self.parents} - wanted if wanted else keep
        result = self.chains.advance(draws, needed, warmup) if self.chains else Draws()
        if wanted:
            parents = {name: result.sites[name].flatten(0, 1) for name in self.parents}
            for name, x in self.draw(parents, self.count * draws).items():
                result.sites[name] = x.to(self.sites[name].storage).unflatten(0, (self.count, draws))
            result.sites = {name: result.sites[name] for name in keep}
        return result

    def state(self) -> Values:
        state = self.chains.state() if self.chains else {}
        return state | self.draw({name: state[name] for name in self.parents}, self.count)
