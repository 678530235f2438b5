"""The two phases of contrastive divergence for an energy that is written with `pyro.factor`."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from torch.distributions import Bernoulli

from ...mcmc.metropolis.chains import MetropolisChains, merge_coupled_rows
from ...mcmc.metropolis.posterior import BlockPosterior
from ...tracing.graph import ModelGraph
from ...tracing.site import TracedSite, Values, refusal
from ...tracing.tracer import DATA_OF, trace_model

_FEWEST_SWEEPS = 10  # for latent units that one sweep cannot draw exactly: more cost time, and lessen bias
_CHECK_EVERY = 20  # steps between two checks that the rows are independent


def energy_sites(graph: ModelGraph, guided: Collection[str]) -> tuple[list[str], list[str]]:
    """The sites that factors tie together, and those factors.

    A factor of parameters, of the guide's sites or of an RBM's layers alone is a penalty, not an energy.
    """
    factors = [site for site in graph.sites.values() if site.is_factor]
    plain = [n for n, s in graph.sites.items() if s.layer is None and not s.is_factor and n not in guided]
    tied = frozenset[str]().union(*(factor.parents for factor in factors))
    for name in plain:
        if DATA_OF + name in tied and name not in tied:
            raise refusal(
                name,
                "has data that a factor reads directly, so a chain could not move it. Compute the factor "
                "from the value that pyro.sample returns.",
            )
    members = [name for name in plain if name in tied]
    factors = [factor for factor in factors if not factor.parents.isdisjoint(members)]
    if factors:
        _check_alike([*factors, *(graph.sites[name] for name in members)])
    return members, [factor.name for factor in factors]


def _check_alike(sites: list[TracedSite]) -> None:
    """Raise unless the sites weigh each row equally, so that the weight multiplies the row's likelihood."""
    weights = [s.fn.weighted(torch.ones((1,) * s.fn.summed, device=s.value.device)).squeeze() for s in sites]
    first, theirs = sites[0], weights[0]
    for site, own in zip(sites[1:], weights[1:]):
        outside = first.plates.keys() - site.plates.keys() if site.is_latent else ()
        if outside or own.shape != theirs.shape or not torch.allclose(own.double(), theirs.double()):
            raise refusal(
                site.name,
                f"is part of one energy with {first.name!r}, but their plates, scales or masks differ. Put "
                "them in the same plate with one value of the factor for each row, or add it to the guide.",
            )


class EnergyPhases:
    """Runs chains given the data and then free of it. Between steps it keeps only the proposals' step sizes.

    Args:
        members: The sites that the energy ties together.
        factors: The factors that tie them.
        escaped: The sites that probes found to be read where tracing cannot see it.
    """

    def __init__(self, members: list[str], factors: list[str], escaped: Collection[str]) -> None:
        self.members, self.names, self.escaped, self.steps = members, {*members, *factors}, escaped, 0
        self._plates: dict[str, list[int]] = {}
        self._tuning: dict[tuple[str, str], tuple[float, bool]] = {}

    @torch.no_grad()
    def __call__(self, call: Callable[[], Any], sweeps: int) -> list[Values]:
        """The values of the members in the positive phase and in the negative one."""
        graph = trace_model(call, soft=True).with_escaped(self.escaped)
        positive = self._positive(graph, sweeps)
        phases = positive, self._negative(graph, positive, sweeps)
        self.steps += 1
        return [{n: x[0].to(graph.sites[n].value.dtype) for n, x in phase.items()} for phase in phases]

    def _positive(self, graph: ModelGraph, sweeps: int) -> Values:
        """The data, and a draw of the latent members given them."""
        values = {name: graph.sites[name].value[None].to(graph.float_dtype) for name in self.members}
        if latent := [name for name in self.members if name in graph.latent]:
            chains = self._chains("positive", graph, latent, values)
            is_gibbs = len(chains.proposals) == 1 and chains.proposals[0].exact
            values |= self._run("positive", chains, 1 if is_gibbs else max(sweeps, _FEWEST_SWEEPS))
        return values

    def _negative(self, graph: ModelGraph, positive: Values, sweeps: int) -> Values:
        """Where chains of the energy alone, with every member latent, go from the positive phase."""
        sites = {
            name: replace(site, unobserved=name in self.members)
            if name in self.names
            else replace(site, parents=frozenset())
            for name, site in graph.sites.items()
        }
        start = {  # chains need bits where the data are grey levels
            name: x.bernoulli() if isinstance(sites[name].fn.base, Bernoulli) else x
            for name, x in positive.items()
        }
        chains = self._chains("negative", replace(graph, sites=sites), self.members, start)
        # The data's blocks go first, since the others were just drawn given them.
        chains.proposals.sort(key=lambda own: graph.sites[own.block.name].unobserved is True)
        return self._run("negative", chains, sweeps)

    def _chains(self, phase: str, graph: ModelGraph, names: list[str], values: Values) -> MetropolisChains:
        posterior = BlockPosterior(graph, names, weighted=False)
        if self.steps % _CHECK_EVERY == 0 or phase not in self._plates:
            merge_coupled_rows(posterior, values, {})
            self._plates[phase] = posterior.plates
        posterior.plates = self._plates[phase]
        chains = MetropolisChains(posterior, values, {})
        for proposal in chains.proposals:
            proposal.step_size, proposal.exact = self._tuning.get((phase, proposal.block.name), (1.0, True))
            if proposal.block.is_gaussian:  # its scale may be a parameter, or part of a factor
                proposal.fit(chains.state)
        return chains

    def _run(self, phase: str, chains: MetropolisChains, sweeps: int) -> Values:
        for proposal in chains.proposals * sweeps:
            chains.update(proposal, warmup=True)
        chains.check_possible()
        self._tuning |= {(phase, own.block.name): (own.step_size, own.exact) for own in chains.proposals}
        return chains.values()
