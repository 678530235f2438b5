"""How a kernel starts and moves a model whose posterior is not one RBM."""

from collections.abc import Collection

import torch
from torch import Tensor

from ...tracing.graph import ModelGraph
from ...tracing.node import refusal
from ...tracing.replay import Values, forward_pass
from ..sampler import Draws, Sampler, Site
from .sampler import MetropolisSampler, distrust_coupled_rows, settled_walk, spread_out, with_hidden
from .target import BlockTarget


def _check_normalised(reading: ModelGraph) -> None:
    """Raise if a latent parameter shapes a hand-written energy of data and hidden units, but no log Z.

    Its posterior would just follow the unnormalised density upwards, with no sign of trouble.
    """
    nodes = reading.nodes
    factors = [node for node in nodes.values() if node.is_factor]
    for factor in factors:
        tied = [node for name, node in nodes.items() if name in factor.parents]
        data = [node for node in tied if node.free is not True and node.layer is None]
        for name in reading.latent if data else ():
            node = nodes[name]
            shared_by_rows = node in tied and not data[0].plates.keys() <= node.plates.keys()
            if (
                node.is_continuous
                and node.free is True
                and (shared_by_rows or any(name in other.parents for other in tied))
                and any(other.free is True and other is not node for other in tied)
                and not any(name in f.parents and data[0].name not in f.parents for f in factors)
            ):
                raise refusal(
                    name,
                    f"is a latent parameter of the energy {factor.name!r}, whose log Z is missing from the "
                    "model. Use an RBMDistribution site, or add -log Z for each row as a factor of its own.",
                )


class Plan:
    """Metropolis-corrected block Gibbs for the latent sites, except the ancestral ones and `others`."""

    def __init__(self, reading: ModelGraph, sites: dict[str, Site], others: Collection[str] = ()) -> None:
        _check_normalised(reading)
        self.reading, self.others = reading, others
        self.sites = {name: site for name, site in sites.items() if name not in reading.ancestral}
        self.blocked = [name for name in self.sites if name not in others]
        self.landscape = BlockTarget(reading, self.blocked) if self.blocked else None
        if self.landscape is not None:
            values = {
                name: reading.nodes[name].value[None].to(site.dtype) for name, site in self.sites.items()
            }
            distrust_coupled_rows(self.landscape, with_hidden(self.landscape, values), self.context(values))

    def context(self, values: Values) -> Values:
        return {name: values[name] for name in self.others}

    def context_starts(self, count: int) -> Values:
        return {}

    def starts(self, count: int, data: Tensor | None) -> Values:
        context = self.context_starts(count)
        if self.landscape is None:
            return context
        drawn = forward_pass(self.reading, self.blocked)(context, count)
        values = {name: x.to(self.sites[name].dtype) for name, x in drawn.items()}
        values = spread_out(self.landscape, with_hidden(self.landscape, values), context)
        if data is not None:
            node = next((self.reading.nodes[n] for n in self.blocked if self.reading.nodes[n].is_rbm), None)
            if node is None:
                raise ValueError(
                    "Chains start at data only in a latent RBM site. Pass initial_params instead."
                )
            own = values[node.name][4::5]
            rows = data[torch.randint(len(data), own.shape[:-1], device=data.device)].to(own)
            own.copy_(node.clamped(rows))
        return {name: values[name] for name in self.blocked} | context

    def sampler(self, values: Values, sweeps: int) -> Sampler:
        if self.landscape is None:
            return _Nothing()
        return MetropolisSampler(settled_walk(self.landscape, values, {}), self.sites, sweeps)


class _Nothing(Sampler):
    """The chains of a model whose sites are all ancestral."""

    def advance(self, draws: int, keep: Collection[str], warmup: bool) -> Draws:
        return Draws()

    def state(self) -> Values:
        return {}
