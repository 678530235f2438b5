"""Run a model once to learn its sites, and what each was computed from."""

from collections.abc import Callable
from typing import Any

import torch
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.mask_messenger import MaskMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.scale_messenger import ScaleMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import constraints

from .._util.private import active_handlers, declines_validation, write_count
from ..data.arrays import Allow, as_values
from ..models.distribution import RBMDistribution
from .dependence import RANDOM, Dependence
from .evidence import DECLARATION, Likelihood, check_declaration, evidence_terms
from .graph import ModelGraph
from .replay import privately
from .site import SiteDistribution, TracedSite, Values, draw_like, is_bookkeeping, refusal, select, unwrap

DATA_OF = "<data of> "  # prefixes the label of the tensor that was passed as a site's `obs`
_WEIGHTS = (MaskMessenger, ScaleMessenger)
COMPUTED_WITH_NAN = "is observed at a value that is computed from other sites, and holds NaN."


def trace_model(call: Callable[[], Any], soft: bool = False) -> ModelGraph:
    """The graph that one run shows, which `probes.confirmed` must check before a missing edge is relied on.

    This pays for no burn-in and no estimate of log Z.

    Args:
        call: Runs the model on its arguments.
        soft: Whether observed Bernoulli units may be grey levels.
    """
    dependence = Dependence()
    with privately(), torch.no_grad(), _Tracer(dependence, soft) as tracer, dependence.tracking():
        call()
    sites = tracer.sites
    for name in sorted(tracer.conditioned - tracer.seen):
        raise refusal(name, f"is conditioned on, but the model has no such site. It has {sorted(sites)}.")
    return ModelGraph(call, sites, dependence.escaped, tracer.subsampled, dependence.saw_inference_tensor)


def refuse_jit_tracing(what: str) -> None:
    """Raise under `torch.jit.trace`, which would record one run of the chains as a constant."""
    if torch.jit.is_tracing():
        raise RuntimeError(
            f"{what} cannot run under torch.jit.trace, which would freeze its draws. Call it uncompiled."
        )


class _Tracer(Messenger):
    """Hands the model a labelled value at each site, and sees which labels reach the later sites."""

    def __init__(self, dependence: Dependence, soft: bool) -> None:
        super().__init__()
        self.dependence, self.allow = dependence, Allow(missing=True, soft=soft)
        self.sites: dict[str, TracedSite] = {}
        self.returned: Values = {}  # the very tensors that the model got from its sites
        self.subsampled: list[str] = []
        self.seen: set[str] = set()
        self.conditioned: set[str] = set()

    def _inner_handlers(self) -> list[Messenger]:
        return active_handlers()[active_handlers().index(self) :]

    def _pyro_post_param(self, msg: Any) -> None:
        with self.dependence.paused():  # a parameter that was initialised at random just now is a constant
            if RANDOM in self.dependence.of(msg["value"]):
                msg["value"] = msg["value"].clone()

    def _pyro_sample(self, msg: Any) -> None:
        name = msg["name"]
        self.seen.add(name)
        for handler in self._inner_handlers():
            if isinstance(handler, ConditionMessenger) and isinstance(handler.data, dict):
                self.conditioned.update(handler.data)
        if site_is_subsample(msg):
            plate = msg["fn"]
            if msg["value"] is None and (plate.subsample_size or plate.size) < plate.size:
                self.subsampled.append(name)
                with self.dependence.paused():
                    msg["value"] = plate.sample()
        elif name in self.sites:
            raise refusal(name, "occurs twice. Give each site its own name, as in RBM(..., name='prior').")
        elif not is_bookkeeping(msg):
            msg["value"], msg["done"] = self._add_site(msg), True

    def _add_site(self, msg: Any) -> Tensor:
        name, fn, obs, dependence = msg["name"], unwrap(msg), msg["value"], self.dependence
        bounded_by = dependence.of(fn.bounds) & self.sites.keys()
        with dependence.paused():
            value, unobserved = self._completed(msg, fn, is_bounded=bool(bounded_by))
            has_weight = fn.mask is not True or isinstance(fn.scale, Tensor)
            has_weight |= any(isinstance(handler, _WEIGHTS) for handler in self._inner_handlers())
            weighted = fn.is_weighted or (has_weight and self._has_latent(fn.scale, fn.mask))
        is_rbm = isinstance(fn.base, RBMDistribution)
        log_prob = fn.base.machine.free_energy(value) if is_rbm else fn.base.log_prob(value)
        sources = frozenset(label for label in dependence.of(obs) if not label.startswith(DATA_OF))
        if sources and unobserved is not False:
            raise refusal(name, COMPUTED_WITH_NAN)
        parents = dependence.of(log_prob, fn.scale, fn.mask) | sources | dependence.escaped
        plates = {frame.name: frame.dim for frame in msg["cond_indep_stack"] if frame.vectorized}
        site = TracedSite(name, fn, value, unobserved, parents, plates, weighted, bool(sources), bounded_by)
        with dependence.paused():
            _check_weights(site, log_prob.shape)
            self._recognise_layer(site)
            returned = (value if site.is_latent else site.observed_at(obs)).clone()
        if DECLARATION in msg["infer"] and not (site.is_latent or site.computed):
            self._recognise_evidence(site, *msg["infer"][DECLARATION])
        dependence.mark(returned, sources | {name})
        if isinstance(obs, Tensor) and not (site.computed or site.is_factor):
            dependence.mark(obs, frozenset({DATA_OF + name}))
        self.sites[name], self.returned[name] = site, returned
        return returned

    def _completed(self, msg: Any, fn: SiteDistribution, is_bounded: bool) -> tuple[Tensor, Tensor | bool]:
        """A checked value of the site's full shape, and which entries of it were not observed."""
        name, value = msg["name"], msg["value"]
        if value is None:
            return msg["fn"]().detach().clone(), True
        rbm = fn.base if isinstance(fn.base, RBMDistribution) else None
        if layer := rbm.visible if rbm else fn.given[0].hidden if fn.given else None:
            value = as_values(value, layer, self.allow, f"The value of site {name!r}")
        value = value if isinstance(value, Tensor) else torch.as_tensor(value)
        try:
            value = value.expand(torch.broadcast_shapes(value.shape, msg["fn"].shape())).clone()
        except RuntimeError:
            shapes = tuple(msg["fn"].shape()), tuple(value.shape)
            raise refusal(name, "has shape {}, and its data {}.".format(*shapes)) from None
        missing, dtype = value.isnan(), value.dtype
        if has_gaps := bool(missing.any()):
            draw = draw_like(msg["fn"], value)
            value, dtype = torch.where(missing, draw, value), draw.dtype
        if layer is None and value.numel() and not is_bounded:
            self._check_support(name, fn, value, strict=has_gaps)
        return value.to(dtype), has_gaps and (bool(missing.all()) or missing)

    def _check_support(self, name: str, fn: SiteDistribution, value: Tensor, strict: bool) -> None:
        support = fn.base.support
        if constraints.is_dependent(support) or (declines_validation(fn.base) and not strict):
            return
        if support is constraints.boolean and self.allow.soft and not strict:
            support = constraints.unit_interval
        if select(fn.mask, ~support.check(value), False).any():
            raise refusal(name, f"is observed at values outside the support of {type(fn.base).__name__}.")

    def _has_latent(self, *tensors: Any, labels: frozenset[str] = frozenset()) -> bool:
        """Whether a latent site is among `labels`, or may have gone into these tensors."""
        labels |= self.dependence.of(tensors) | self.dependence.escaped
        return any(self.sites[name].is_latent for name in self.sites.keys() & labels)

    def _site_of(self, tensor: Tensor) -> TracedSite | None:
        """The site that returned this very tensor, unless the model has written to it since."""
        name = next((name for name, returned in self.returned.items() if returned is tensor), None)
        return None if name is None or write_count(tensor) else self.sites[name]

    def _recognise_layer(self, site: TracedSite) -> None:
        if site.is_rbm:
            site.layer = site.fn.base.machine.visible
            sources = self.sites.keys() & self.dependence.of(site.fn.base.machine.tensors())
            if not any(self.sites[name].is_latent for name in sources):
                site.fn.base.machine.check_values()
        elif site.fn.given:
            machine, visible = site.fn.given[0].machine, self._site_of(site.fn.given[1])
            site.layer = machine.hidden
            if not (visible and visible.is_rbm and visible.value.shape[:-1] == site.value.shape[:-1]):
                return
            own = visible.fn.base.machine
            is_same = machine is own or (
                not self._has_latent(machine.tensors(), own.tensors())
                and machine.fingerprint() == own.fingerprint()
            )
            if is_same and all(other.hidden_of != visible.name for other in self.sites.values()):
                site.hidden_of = visible.name

    def _recognise_evidence(self, site: TracedSite, likelihood: Likelihood, units: Tensor) -> None:
        subject = self._site_of(units)
        if subject is None or subject.layer is None:
            return
        terms = evidence_terms(likelihood, units, subject.layer, site.fn, site.value)
        # The terms hold for good only if no latent site went into them, by way of a closure or of `obs`.
        if terms is not None and not self._has_latent(terms, labels=site.parents - {subject.name}):
            with self.dependence.paused():
                check_declaration(site.name, likelihood, units, subject.layer, site.value)
            site.evidence_for, site.terms = subject.name, terms


def _check_weights(site: TracedSite, shape: torch.Size) -> None:
    for kind, weight in (("mask", site.fn.mask), ("scale", site.fn.scale)):
        own = weight.shape if isinstance(weight, Tensor) else ()
        if len(own) > len(shape) or any(a not in (1, b) for a, b in zip(own[::-1], shape[::-1])):
            batch = shape[: len(shape) - site.fn.summed]
            raise refusal(
                site.name,
                f"has a {kind} that does not fit its batch shape {tuple(batch)}, so Pyro would count it many "
                "times. Masks, obs_mask too, select whole rows. Mark missing units with NaN instead.",
            )
