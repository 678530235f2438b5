"""Confirm what tracing suggests, by replaying the model at other values.

Tracing cannot see every way of reading a tensor, and an edge that it misses would drop a likelihood. So the model
is run at probes: values chosen to reach the corners of each site's support, where a rare dependence would show.
Any finding that a probe contradicts gives way to the general one, which is slower and always right.
"""

from collections.abc import Collection, Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.distributions import biject_to, constraints

from .._util.randomness import seeded
from .dependence import RANDOM
from .evidence import DECLARATION, evidence_terms
from .graph import ModelGraph
from .replay import StructureChanged, privately, replay
from .site import TracedSite, Values, families, refusal, unwrap
from .tracer import COMPUTED_WITH_NAN

Messages = dict[str, Any]

_STRATA = 8  # probes that take each entry through its range: more find rarer values, and each costs replays
_FEW_SITES = (
    16  # up to this many are varied one at a time, at a cost that grows as the square of their number
)


@torch.no_grad()
def confirmed(graph: ModelGraph, names: Collection[str]) -> ModelGraph:
    """`graph`, corrected wherever other values of the sites `names` show it to be wrong."""
    names = [name for name in graph.sites if name in names and not graph.sites[name].is_factor]
    if not names:
        return graph
    with privately(), seeded(0, graph.sites[names[0]].value.device):
        while True:
            try:
                escaped = _unseen_parents(graph, names)
            except StructureChanged:
                return graph.with_escaped(names)
            graph = graph.with_escaped(escaped)
            if not escaped:
                return graph


def _unseen_parents(graph: ModelGraph, names: list[str]) -> set[str]:
    """The sites that change the density of a site that is not their child. Other findings are mended in place."""
    sites, groups, found = graph.sites, _groups(graph, names), set[str]()
    traced = _run(graph, {})
    for name in _changed(sites.values(), traced, _run(graph, {})):  # by NumPy's random numbers, say
        sites[name].parents |= {RANDOM}
    for probe in _probes([sites[name] for name in names]):
        try:
            probed = _run(graph, probe)
            for site in sites.values():
                _recheck(graph, site, traced, probed)
            for group, unrelated in groups:
                others = {name: value for name, value in probe.items() if name not in group}
                if group - found and _changed(unrelated, probed, _run(graph, others)):
                    found |= group
        except StructureChanged:
            raise
        except (ArithmeticError, LookupError, RuntimeError, ValueError):
            continue  # the model has no density at this probe, such as one with a singular covariance
    for site in sites.values():
        if site.computed and site.is_latent:
            raise refusal(site.name, COMPUTED_WITH_NAN)
    return found


def _groups(graph: ModelGraph, names: list[str]) -> list[tuple[set[str], list[TracedSite]]]:
    """Sites to vary together, each with the later sites that are thought not to depend on them.

    A large model is split only into the kinds of site that samplers and losses treat differently.
    """

    def kind(name: str) -> Any:
        site = graph.sites[name]
        role = site.is_latent, site.unobserved is True, name in graph.ancestral, bool(graph.children(name))
        return (
            name if len(names) <= _FEW_SITES else (*role, site.is_continuous, site.is_rbm, not site.hidden_of)
        )

    groups, order = [], list(graph.sites)
    for _, alike in groupby(sorted(names, key=kind), kind):
        members = list(alike)
        later = [graph.sites[name] for name in order[order.index(members[0]) + 1 :]]
        if unrelated := [site for site in later if site.parents.isdisjoint(members)]:
            groups.append((set(members), unrelated))
    return groups


def _run(graph: ModelGraph, values: Values) -> Messages:
    """A replay with the same subsample and dropout as every other."""
    with seeded(0, next(iter(graph.sites.values())).value.device):
        return replay(graph, values)


def _changed(sites: Collection[TracedSite], first: Messages, second: Messages) -> list[str]:
    """The sites whose densities differ between two runs, at the first run's value."""

    def density(site: TracedSite, msg: Any) -> Any:
        fn, value = unwrap(msg), first[site.name]["value"]
        law = [*fn.base.machine.tensors().values()] if site.is_rbm else fn.base.log_prob(value)
        return [law, fn.scale, fn.mask, msg["obs"]]

    return [s.name for s in sites if not _equal(density(s, first[s.name]), density(s, second[s.name]))]


def _recheck(graph: ModelGraph, site: TracedSite, traced: Messages, probed: Messages) -> None:
    """Withdraw any shortcut for this site that does not hold at a probe."""
    msg, before = probed[site.name], traced[site.name]
    fn = unwrap(msg)
    site.weighted |= fn.is_weighted
    if RANDOM not in site.parents:
        site.computed |= not _equal(msg["obs"], before["obs"])
        if not _equal(fn.bounds, unwrap(before).bounds):
            site.bounded_by |= site.parents & graph.sites.keys()
    if site.hidden_of:
        visible = probed[site.hidden_of]
        machine = unwrap(visible).base.machine
        if not (
            fn.given
            and _equal(fn.given[1], visible["value"])
            and (fn.given[0].machine is machine or fn.given[0].machine.fingerprint() == machine.fingerprint())
        ):
            site.hidden_of = None
    if site.evidence_for:
        (subject, terms), declared = site.evidence_for, msg["infer"].get(DECLARATION)
        layer = graph.sites[subject].layer
        if not (
            declared
            and layer
            and _equal(declared[1], probed[subject]["value"])
            and _equal(evidence_terms(declared[0], declared[1], layer, fn, msg["value"]), terms)
        ):
            site.evidence_for = None


def _equal(first: Any, second: Any) -> bool:
    """Whether two numbers, arrays or lists of them are the same, NaN included."""
    if first is second or first is None or second is None:
        return first is second
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_equal, first, second))
    a, b = (x if isinstance(x, Tensor) else torch.tensor(x, device="cpu") for x in (first, second))
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())


def _probes(sites: list[TracedSite]) -> Iterator[Values]:
    """Values with all entries lowest, all highest, nearly all so, and then in each stratum of their ranges."""
    noise = [torch.rand(site.value.shape, device=site.value.device) for site in sites]
    corners = [(lambda u: 0 * u, 30), (lambda u: 0 * u + 1, 30), (lambda u: u**8, 5), (lambda u: 1 - u**8, 5)]
    strata = [(lambda u, k=k: (u + k / _STRATA) % 1, 2 ** (k - 4)) for k in range(_STRATA)]
    for position, reach in (*corners, *strata):
        yield {site.name: _site_value(site, position(u), reach) for site, u in zip(sites, noise)}


def _site_value(site: TracedSite, position: Tensor, reach: float) -> Tensor:
    if site.layer is None:
        parts = families(site.fn.base)
        positions = position.split(site.fn.base.sizes, -1) if len(parts) > 1 else [position]
        pieces = [_family_value(part, own, reach) for part, own in zip(parts, positions)]
    else:
        pieces = []
        for layer, own in zip(site.layer.parts, position.split([part.size for part in site.layer.parts], -1)):
            if layer.levels:
                pieces.append(layer.from_levels(_level(own, own.new_tensor(layer.levels))))
            else:
                (family,) = families(layer.conditional(torch.zeros_like(layer.bias)))
                pieces.append(_family_value(family, own, reach))
    value = (pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)).to(site.value.dtype)
    return site.clamped(value) if site.is_latent else value


def _level(position: Tensor, count: Any) -> Tensor:
    return (position * count).clamp(max=count - 1).long()


def _family_value(fn: Any, position: Tensor, reach: float) -> Tensor:
    """The value at `position`, from 0 to 1, in a support that is cut off at `reach` if it has no end."""
    support, batch = fn.support, position.shape[: position.ndim - len(fn.event_shape)]
    try:
        if isinstance(support, constraints.integer_interval):
            return support.lower_bound + _level(position, support.upper_bound - support.lower_bound + 1)
        if fn.has_enumerate_support:
            levels = fn.enumerate_support(expand=False).reshape(-1, *fn.event_shape)
            return levels[_level(position[..., 0] if fn.event_shape else position, len(levels))]
        if support is constraints.nonnegative_integer:
            return (position * reach**2).round()
        transform = biject_to(support)
        count = torch.Size(transform.inverse_shape(position.shape))
        return transform(reach * (2 * position.flatten()[: count.numel()].view(count) - 1))
    except NotImplementedError:  # a support that torch can neither list nor map onto
        return fn.expand(batch).sample()
