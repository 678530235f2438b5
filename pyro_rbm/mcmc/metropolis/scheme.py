"""How a kernel starts and moves a model whose posterior is not one RBM."""

from collections.abc import Collection

import torch

from ...tracing.graph import ModelGraph
from ...tracing.replay import forward_pass
from ...tracing.site import Values
from .chains import MetropolisChains, merge_coupled_rows, proposals_for
from .density import check_normalised
from .discrete import DiscreteProposal
from .posterior import BlockPosterior

_ESCAPE_SWEEPS = 200  # the most that chains get to leave impossible starts


class MetropolisScheme:
    """Metropolis-within-Gibbs for the sites `names`, while some other kernel moves those in `given`."""

    def __init__(self, graph: ModelGraph, names: list[str], given: Collection[str] = ()) -> None:
        check_normalised(graph)
        self.graph, self.names, self.given, self.posterior = graph, names, given, BlockPosterior(graph, names)
        traced = {name: graph.sites[name].value[None] for name in (*names, *given)}
        merge_coupled_rows(self.posterior, traced, {name: traced[name] for name in given})

    def starts(self, count: int, given: Values | None = None) -> Values:
        """Draws from the prior. In three chains of every four, the discrete units get noise, all off or all on."""
        given, posterior = given or {}, self.posterior
        blocks = posterior.split(forward_pass(self.graph, self.names)(given, count))
        options = [
            [x, own.random_walk(x, local=False), own.all_at(x, 0), own.all_at(x, own.levels)]
            if isinstance(own, DiscreteProposal)
            else [x] * 4
            for own, x in zip(proposals_for(posterior, blocks), blocks)
        ]
        # A row whose own option is impossible takes the next one that is possible.
        possible = torch.stack([posterior.at(list(option), given).is_possible for option in zip(*options)])
        chain = torch.arange(count, device=possible.device)
        distance = (torch.arange(4, device=chain.device)[:, None] - chain) % 4
        pick = (distance[..., None] + 4 * ~possible).argmin(0)[None, ..., None]
        values = posterior.join([torch.stack(option).take_along_dim(pick, 0)[0] for option in options])
        return {name: values[name] for name in self.names}

    def chains(self, values: Values) -> MetropolisChains:
        """Calibrated chains at `values`, or at the first possible states that they reach from there."""
        chains = MetropolisChains(self.posterior, values, {name: values[name] for name in self.given})
        chains.calibrate()
        for proposal in chains.proposals * _ESCAPE_SWEEPS:
            if chains.state.is_possible.all():
                break
            chains.update(proposal, warmup=False)
        return chains
