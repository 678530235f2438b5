"""Confirm what tracing suggests, by replaying the model at other values.

Tracing cannot see every way of reading a tensor, and an edge that it misses would drop a likelihood. So the model
is run at probes: values chosen to reach the corners of each site's support, where a rare dependence would show.
Any finding that a probe contradicts gives way to the general one, which is slower and always right.
"""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributions import biject_to, constraints

from .._util.randomness import seeded
from ..layers import Layer
from .dependence import RANDOM
from .evidence import DECLARATION, evidence_terms
from .graph import ModelGraph
from .replay import StructureChanged, privately, replay
from .site import TracedSite, Values, draw_like, families, refusal, unit_family, unwrap
from .tracer import COMPUTED_WITH_NAN

Messages = dict[str, Any]

_STRATA = 8  # probes that take each entry through its range: more find rarer values, and each costs replays
_FEW_SITES = 16  # the most that are varied one at a time, at a cost that grows as their number squared


@torch.no_grad()
def confirmed(graph: ModelGraph, names: Collection[str]) -> ModelGraph:
    """`graph`, corrected wherever other values of the sites `names` show it to be wrong."""
    varied = [site for name, site in graph.sites.items() if name in names and not site.is_factor]
    if not varied:
        return graph
    with privately(), seeded(0, varied[0].value.device):
        try:
            while unseen := _unseen_parents(graph, [graph.sites[site.name] for site in varied]):
                graph = graph.with_escaped(unseen)
        except StructureChanged:
            return graph.with_escaped([site.name for site in varied])
    return graph


def _unseen_parents(graph: ModelGraph, varied: list[TracedSite]) -> set[str]:
    """The sites that change the density of a site that is not their child. Other findings are mended in place."""
    sites, groups, found = graph.sites.values(), _groups(graph, varied), set[str]()
    traced = _run(graph, {})
    for site in _changed(sites, traced, _run(graph, {})):  # by NumPy's random numbers, say
        site.parents |= {RANDOM}
    for probe in _probes(varied):
        try:
            probed = _run(graph, probe)
            for site in sites:
                _recheck(graph, site, traced, probed)
            for group, unrelated in groups:
                # `_recheck` has compared the whole likelihood of any site that is still evidence.
                unrelated = [site for site in unrelated if site.evidence_for is None]
                others = {name: value for name, value in probe.items() if name not in group}
                if unrelated and group - found and _changed(unrelated, probed, _run(graph, others)):
                    found |= group
        except StructureChanged:
            raise
        except (ArithmeticError, LookupError, RuntimeError, ValueError):
            continue  # the model has no density at this probe, such as one with a singular covariance
    for site in sites:
        if site.computed and site.is_latent:
            raise refusal(site.name, COMPUTED_WITH_NAN)
    return found


def _groups(graph: ModelGraph, varied: list[TracedSite]) -> list[tuple[set[str], list[TracedSite]]]:
    """Sites to vary together, each with the later sites that are thought not to depend on them.

    A large model is split only into the kinds of site that samplers and losses treat differently.
    """
    kinds: dict[Any, list[str]] = {}
    for site in varied:
        role = site.is_latent, site.unobserved is True, site.name in graph.ancestral
        kind = *role, bool(graph.children(site.name)), site.is_continuous, site.is_rbm, not site.hidden_of
        kinds.setdefault(site.name if len(varied) <= _FEW_SITES else kind, []).append(site.name)
    groups, order = [], list(graph.sites.values())
    for members in kinds.values():
        later = order[order.index(graph.sites[members[0]]) + 1 :]
        groups.append((set(members), [site for site in later if site.parents.isdisjoint(members)]))
    return groups


def _run(graph: ModelGraph, values: Values) -> Messages:
    """A replay with the same subsample and dropout as every other."""
    with seeded(0, next(iter(graph.sites.values())).value.device):
        return replay(graph, values)


def _changed(sites: Collection[TracedSite], first: Messages, second: Messages) -> list[TracedSite]:
    """The sites whose densities differ between two runs, at the first run's value."""

    def density(site: TracedSite, msg: Any) -> Any:
        fn, value = unwrap(msg), first[site.name]["value"]
        law = [*fn.base.machine.tensors().values()] if site.is_rbm else fn.base.log_prob(value)
        return [law, fn.scale, fn.mask, msg["obs"]]

    return [s for s in sites if not _equal(density(s, first[s.name]), density(s, second[s.name]))]


def _recheck(graph: ModelGraph, site: TracedSite, traced: Messages, probed: Messages) -> None:
    """Withdraw any shortcut for this site that does not hold at a probe."""
    msg, before = probed[site.name], traced[site.name]
    fn = unwrap(msg)
    site.weighted |= fn.is_weighted
    if RANDOM not in site.parents:
        site.computed |= not _equal(msg["obs"], before["obs"])
        if not _equal(fn.bounds, unwrap(before).bounds):
            site.bounded_by |= site.parents & graph.sites.keys()
    if site.hidden_of and not _is_conditional(fn.given, probed[site.hidden_of]):
        site.hidden_of = None
    if site.evidence_for:
        declared, layer = msg["infer"].get(DECLARATION), graph.sites[site.evidence_for].layer
        if not (
            declared
            and layer
            and _equal(declared[1], probed[site.evidence_for]["value"])
            and _equal(evidence_terms(declared[0], declared[1], layer, fn, msg["value"]), site.terms)
        ):
            site.evidence_for = None


def _is_conditional(given: Any, visible: Any) -> bool:
    """Whether a site's `given` is the RBM and the value of the message `visible`."""
    if not (given and _equal(given[1], visible["value"])):
        return False
    machine, own = given[0].machine, unwrap(visible).base.machine
    return machine is own or machine.fingerprint() == own.fingerprint()


def _equal(first: Any, second: Any) -> bool:
    """Whether two numbers, arrays or lists of them are the same, NaN included."""
    if first is second or first is None or second is None:
        return first is second
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_equal, first, second))
    a, b = (x if isinstance(x, Tensor) else torch.tensor(x, device="cpu") for x in (first, second))
    return a.shape == b.shape and (a.equal(b) or bool(((a == b) | (a.isnan() & b.isnan())).all()))


def _probes(sites: list[TracedSite]) -> Iterator[Values]:
    """Values with all entries lowest, all highest, nearly all so, and then in each stratum of their ranges."""
    noise = [torch.rand(site.value.shape, device=site.value.device) for site in sites]
    corners = [(torch.zeros_like, 30), (torch.ones_like, 30), (lambda u: u**8, 5), (lambda u: 1 - u**8, 5)]
    strata = [(lambda u, k=k: (u + k / _STRATA).frac_(), 2 ** (k - 4)) for k in range(_STRATA)]
    for position, reach in (*corners, *strata):
        yield {site.name: _site_value(site, position(u), reach) for site, u in zip(sites, noise)}


def _site_value(site: TracedSite, position: Tensor, reach: float) -> Tensor:
    if site.layer is None:
        parts = families(site.fn.base)
        positions = position.split(site.fn.base.sizes, -1) if len(parts) > 1 else [position]
        pieces = [_family_value(part, own, reach) for part, own in zip(parts, positions)]
    else:
        positions = position.split([part.size for part in site.layer.parts], -1)
        pieces = [_layer_value(part, own, reach) for part, own in zip(site.layer.parts, positions)]
    value = (pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)).to(site.value.dtype)
    return site.clamped(value) if site.is_latent else value


def _layer_value(layer: Layer, position: Tensor, reach: float) -> Tensor:
    """`position` is overwritten, since fresh memory is most of a large probe's cost."""
    if layer.levels is None:
        return _family_value(unit_family(layer), position, reach)
    counts = position.new_tensor(layer.levels)
    return layer.from_levels(position.mul_(counts).clamp_(max=counts - 1).int())


def _level(position: Tensor, count: Any) -> Tensor:
    return (position * count).clamp(max=count - 1).long()


def _family_value(fn: Any, position: Tensor, reach: float) -> Tensor:
    """The value at `position`, from 0 to 1, in a support that is cut off at `reach` if it has no end."""
    support = fn.support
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
        return draw_like(fn, position)
