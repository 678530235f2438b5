"""How a kernel starts and moves a model whose posterior is not one RBM."""

from collections.abc import Collection

import torch
from torch import Tensor

from ...tracing.graph import ModelGraph
from ...tracing.replay import forward_pass
from ...tracing.site import Values
from ..sampler import Sampler, Site
from .chains import MetropolisChains, merge_coupled_rows, proposals_for
from .checks import check_normalised
from .discrete import DiscreteProposal
from .posterior import BlockPosterior
from .sampler import MetropolisSampler

_ESCAPE_SWEEPS = 200  # the most that chains get to leave impossible starts


class MetropolisScheme:
    """Metropolis-within-Gibbs for `sites`, except those in `given`, which some other kernel moves."""

    def __init__(self, graph: ModelGraph, sites: dict[str, Site], given: Collection[str] = ()) -> None:
        check_normalised(graph)
        self.graph, self.sites = graph, sites
        self.names = [name for name in sites if name not in given]
        self.posterior = BlockPosterior(graph, self.names)
        traced = {name: graph.sites[name].value[None] for name in (*sites, *given)}
        merge_coupled_rows(self.posterior, traced, {name: traced[name] for name in given})

    def starts(self, count: int, data: Tensor | None, given: Values | None = None) -> Values:
        """Dispersed values for `count` chains. With `data`, every fifth chain has rows of it in its RBM site."""
        given = given or {}
        values = self._dispersed(forward_pass(self.graph, self.names)(given, count), given)
        if data is not None:
            site = next(
                (self.graph.sites[name] for name in self.names if self.graph.sites[name].is_rbm), None
            )
            if site is None:
                raise ValueError(
                    "Chains start at data only in a latent RBM site. Pass initial_params instead."
                )
            own = values[site.name][4::5]
            own.copy_(
                site.clamped(data[torch.randint(len(data), own.shape[:-1], device=data.device)].to(own))
            )
        return {name: values[name] for name in self.names}

    def _dispersed(self, values: Values, given: Values) -> Values:
        """Of every four chains, one keeps its discrete units, and the others get noise, all off and all on."""
        posterior, blocks = self.posterior, self.posterior.split(values)
        options = [
            [
                x,
                proposal.random_walk(x, local=False),
                proposal.all_at(x, 0),
                proposal.all_at(x, proposal.levels),
            ]
            if isinstance(proposal, DiscreteProposal)
            else [x] * 4
            for proposal, x in zip(proposals_for(posterior, blocks), blocks)
        ]
        # A row whose own option is impossible takes the next one that is possible.
        possible = torch.stack([posterior.at(list(option), given).is_possible for option in zip(*options)])
        chain = torch.arange(len(blocks[0]), device=possible.device)
        distance = (torch.arange(4, device=chain.device)[:, None] - chain) % 4
        pick = (distance[..., None] + 4 * ~possible).argmin(0)[None, ..., None]
        return posterior.join([torch.stack(option).take_along_dim(pick, 0)[0] for option in options])

    def chains(self, values: Values, given: Values) -> MetropolisChains:
        """Calibrated chains at `values`, or at the first possible states that they reach from there."""
        chains = MetropolisChains(self.posterior, values, given)
        chains.calibrate()
        while not chains.state.is_possible.all() and chains.sweeps < _ESCAPE_SWEEPS:
            chains.sweep(warmup=False)
        return chains

    def sampler(self, values: Values, sweeps: int) -> Sampler:
        return MetropolisSampler(self.chains(values, {}), self.sites, sweeps)
