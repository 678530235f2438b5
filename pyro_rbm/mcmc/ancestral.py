"""Directed sites below the chains' own, drawn by a forward pass from each state."""

from collections.abc import Collection

from .._util.modes import ordinary_torch
from ..tracing.graph import ModelGraph
from ..tracing.replay import forward_pass
from ..tracing.site import Values
from .sampler import Draws, Sampler, Site


class AncestralSampler(Sampler):
    """Adds `sites`, on which nothing observed depends, to the draws of `count` chains.

    Args:
        chains: The sampler of the other latent sites, or None if the model has no others.
        parents: Those of its sites that the forward pass needs.
    """

    def __init__(
        self,
        chains: Sampler | None,
        count: int,
        graph: ModelGraph,
        sites: dict[str, Site],
        parents: list[str],
    ) -> None:
        self.chains, self.count, self.sites, self.parents = chains, count, sites, parents
        self.draw = ordinary_torch(default_device=True)(forward_pass(graph, sites))

    def advance(self, draws: int, keep: Collection[str], warmup: bool) -> Draws:
        wanted = self.sites.keys() & keep
        needed = {*keep, *self.parents} - wanted if wanted else keep
        result = self.chains.advance(draws, needed, warmup) if self.chains else Draws()
        if wanted:
            drawn = self.draw(
                {name: result.sites[name].flatten(0, 1) for name in self.parents}, self.count * draws
            )
            for name in wanted:
                result.sites[name] = (
                    drawn[name].to(self.sites[name].storage).unflatten(0, (self.count, draws))
                )
            result.sites = {name: result.sites[name] for name in keep}
        return result

    def state(self) -> Values:
        state = self.chains.state() if self.chains else {}
        return state | self.draw({name: state[name] for name in self.parents}, self.count)
