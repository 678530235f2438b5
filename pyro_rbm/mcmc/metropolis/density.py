"""The log density of a model's sites, in a form that can be differentiated in its discrete values too."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ...layers.binary import Spin
from ...layers.mixed import Concatenated
from ...partition.exact import exact_log_partition, is_small
from ...tracing.graph import ModelGraph
from ...tracing.replay import replay
from ...tracing.site import TracedSite, Values, families, refusal, select, unwrap


def auxiliary(name: str) -> str:
    """The name of the hidden layer that a sampler adds to an RBM site, to make its energy bilinear."""
    return f"<hidden layer of> {name}"


def _log_prob(fn: Any, value: Tensor) -> Tensor:
    """`fn.log_prob`, continued between the values of a spin along a straight line, as a bit's is.

    A concatenation gets an entry for each unit.
    """
    if isinstance(fn, Spin):
        return fn.field * value - torch.logaddexp(fn.field, -fn.field)
    if isinstance(fn, Concatenated):
        pieces = zip(families(fn), value.split(fn.sizes, -1))
        return torch.cat([_log_prob(family, piece) for family, piece in pieces], -1)
    return fn.log_prob(value)


class ConditionalDensity:
    """The log density of the sites `names` given all others, up to a constant.

    Args:
        weighted: Whether to apply the sites' scales and masks.

    Attributes:
        sites: Those that have a term in it.
    """

    def __init__(self, graph: ModelGraph, names: Collection[str], weighted: bool = True) -> None:
        self.graph, self.names, self.weighted = graph, frozenset(names), weighted
        self.sites = graph.markov_blanket(names)
        for site in self.sites:
            if site.is_rbm and site.parents & self.names and not is_small(site.fn.base.machine):
                raise refusal(
                    site.name,
                    f"is an RBM whose parameters depend on {sorted(site.parents & self.names)}, and it is "
                    "too large for an exact log Z. Keep its parameters fixed, give it at most 25 units in "
                    "one layer, or learn them with SVI(..., loss=ContrastiveDivergence()).",
                )

    def __call__(self, values: Values) -> Tensor:
        """The log density at one chain's values."""
        first, *others = (term.sum(dtype=torch.float64) for term in self.terms(values)[0].values())
        return sum(others, first)

    def terms(self, values: Values) -> tuple[Values, dict[str, Any]]:
        """Each site's log density entry by entry, at one chain's values, and the messages of that run."""
        messages = replay(self.graph, values)
        return {site.name: self._term(site, messages[site.name], values) for site in self.sites}, messages

    def _term(self, site: TracedSite, msg: Any, values: Values) -> Tensor:
        fn, value = unwrap(msg), msg["value"]
        if site.is_rbm:
            machine, hidden = fn.base.machine, values.get(auxiliary(site.name))
            log_prob = -(machine.free_energy(value) if hidden is None else machine.energy(value, hidden))
            if site.parents & self.names:  # otherwise log Z is a constant
                log_prob = log_prob - exact_log_partition(machine)
            log_prob = log_prob.expand(torch.broadcast_shapes(log_prob.shape, fn.base.batch_shape))
        else:
            log_prob = _log_prob(fn.base, value)
        if site.bounded_by:
            log_prob = torch.where(fn.base.support.check(value), log_prob, -torch.inf)
        if site.name in self.graph.ancestral:  # its missing entries are summed out
            log_prob = select(site.unobserved, torch.zeros_like(log_prob), log_prob)
        if isinstance(fn.base, Concatenated):
            log_prob = log_prob.sum(-1)
        return fn.weighted(log_prob) if self.weighted else log_prob


def check_normalised(graph: ModelGraph) -> None:
    """Raise if a latent parameter shapes a hand-written energy of data and hidden units, but no log Z.

    Its posterior would just follow the unnormalised density upwards.
    """
    factors = [site for site in graph.sites.values() if site.is_factor]
    parameters = [site for site in graph.sites.values() if site.unobserved is True and site.is_continuous]
    for factor in factors:
        tied = [site for name, site in graph.sites.items() if name in factor.parents]
        data = next((site for site in tied if site.unobserved is not True and site.layer is None), None)
        if data is None:
            continue
        for site in parameters:
            is_weight = site in tied and not data.plates.keys() <= site.plates.keys()  # shared by the rows
            is_bias = any(site.name in other.parents for other in tied)
            has_hidden_units = any(other.unobserved is True and other is not site for other in tied)
            has_log_z = any(
                site.name in other.parents and data.name not in other.parents for other in factors
            )
            if (is_weight or is_bias) and has_hidden_units and not has_log_z:
                raise refusal(
                    site.name,
                    f"is a latent parameter of the energy {factor.name!r}, whose log Z is missing from the "
                    "model. Use an RBMDistribution site, or add -log Z for each row as a factor of its own.",
                )
