"""One sample site of a model, with Pyro's wrappers taken off its distribution."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from pyro.poutine.util import site_is_subsample
from torch import Tensor, distributions

from .._util.private import is_deterministic, mask_of
from ..data.arrays import as_tensor
from ..layers import Layer
from ..layers.mixed import Concatenated
from ..models.distribution import RBMDistribution

Values = dict[str, Tensor]  # by the name of the site


class SiteDistribution(NamedTuple):
    """The distribution inside `to_event` and `mask`, with the scale and mask that Pyro would apply to it.

    Attributes:
        summed: How many of the base's batch dimensions `to_event` made part of the site's event.
        scale: Lined up, like `mask`, with the shape of `base.log_prob`.
        given: (rbm, v) if this is `rbm.hidden_given(v)`.
    """

    base: Any
    summed: int
    scale: Tensor | float
    mask: Tensor | bool
    given: tuple[RBMDistribution, Tensor] | None

    def weighted(self, log_prob: Tensor) -> Tensor:
        """`log_prob`, scaled and masked."""
        if isinstance(self.scale, Tensor) or self.scale != 1:
            log_prob = log_prob * self.scale
        return select(self.mask, log_prob, 0.0)

    @property
    def is_scaled(self) -> bool:
        return not _all_true(self.scale == 1)

    @property
    def is_weighted(self) -> bool:
        return self.is_scaled or not _all_true(self.mask)

    @property
    def bounds(self) -> list[Any]:
        """The parameters of the support, such as the ends of an interval."""
        support = self.base.support
        while hasattr(support, "base_constraint"):
            support = support.base_constraint
        return [value for value in vars(support).values() if isinstance(value, Tensor | float | int)]


def unwrap(msg: Any) -> SiteDistribution:
    """The distribution of one of Pyro's sample messages."""
    fn, summed, given = msg["fn"], 0, None
    masks = [(True if msg["mask"] is None else msg["mask"], 0)]
    while True:
        given = given or getattr(fn, "_rbm_given", None)
        if type(fn) in (dist.Independent, distributions.Independent):
            summed += fn.reinterpreted_batch_ndims
        elif type(fn) is dist.MaskedDistribution:
            masks.append((mask_of(fn), summed))
        else:
            break
        fn = fn.base_dist

    def aligned(weight: Any, depth: int) -> Any:
        return weight[(..., *[None] * (summed - depth))] if isinstance(weight, Tensor) else weight

    mask: Any = True
    for own, depth in masks:
        mask = mask & aligned(own, depth)
    return SiteDistribution(fn, summed, aligned(msg["scale"], 0), mask, given)


@dataclass(eq=False)
class TracedSite:
    """A sample site, as a run of the model showed it.

    Attributes:
        value: Of the site's full shape, with a draw wherever it is not observed.
        unobserved: Which entries are latent: all (True), none (False), or a mask of the value's shape.
        parents: The sites whose values may enter its log density, observed ones too.
        plates: The dimension of each vectorised plate around it, by name.
        weighted: Whether a scale or a mask may change its log density.
        computed: Whether it is observed at a value that is computed from other sites.
        bounded_by: The sites that its support depends on.
        layer: Its units, if it is a layer of an RBM.
        hidden_of: The RBM site whose hidden layer it is.
        evidence_for: The site on whose units it is declared to be evidence.
        terms: In that case, its `evidence_terms`.
    """

    name: str
    fn: SiteDistribution
    value: Tensor
    unobserved: Tensor | bool
    parents: frozenset[str]
    plates: dict[str, int]
    weighted: bool
    computed: bool
    bounded_by: frozenset[str]
    layer: Layer | None = None
    hidden_of: str | None = None
    evidence_for: str | None = None
    terms: Any = None

    def clamped(self, values: Tensor) -> Tensor:
        """`values`, which may have leading dimensions, with the observed entries put back."""
        return select(self.unobserved, values, self.value)

    def observed_at(self, obs: Any) -> Tensor:
        """What the model gets back from this site, if it is wholly observed and given `obs`."""
        if not isinstance(obs, Tensor):
            obs = as_tensor(obs, self.value.double(), "obs").expand(self.value.shape)
        elif obs.shape[-1:] != self.value.shape[-1:]:
            obs = obs.expand(self.value.shape)
        dtype = obs.dtype if obs.dtype == torch.long else self.value.dtype
        return obs.to(self.value.device, dtype, copy=True)

    @property
    def is_latent(self) -> bool:
        return self.unobserved is not False

    @property
    def is_rbm(self) -> bool:
        return isinstance(self.fn.base, RBMDistribution)

    @property
    def is_factor(self) -> bool:
        return isinstance(self.fn.base, dist.Unit)

    @property
    def has_separate_entries(self) -> bool:
        return not self.fn.base.event_shape or isinstance(self.fn.base, Concatenated)

    @property
    def is_continuous(self) -> bool:
        """Whether this is an ordinary site of real values. An RBM's layers are not."""
        base = self.fn.base
        return self.layer is None and not (base.support.is_discrete or isinstance(base, Concatenated))

    @property
    def event_dim(self) -> int:
        return self.fn.summed + len(self.fn.base.event_shape)


def families(fn: Any) -> list[Any]:
    """The distributions that stand side by side in `fn`, each over single units."""
    while isinstance(fn, distributions.Independent):
        fn = fn.base_dist
    if isinstance(fn, Concatenated):
        return [family for part in fn.parts for family in families(part)]
    return [fn]


def unit_family(layer: Layer) -> Any:
    """The distribution of each unit of an unmixed layer, with no field from the other layer."""
    (family,) = families(layer.conditional(torch.zeros_like(layer.bias)))
    return family


def draw_like(fn: Any, value: Tensor) -> Tensor:
    return fn.expand(value.shape[: value.ndim - len(fn.event_shape)]).sample()


def select(mask: Tensor | bool, inside: Tensor, outside: Tensor | float) -> Tensor:
    """`torch.where`, for a mask that may be a plain bool."""
    if mask is True:
        return inside
    return torch.where(inside.new_zeros((), dtype=torch.bool) if mask is False else mask, inside, outside)


def _all_true(mask: Tensor | bool) -> bool:
    return bool(mask.all()) if isinstance(mask, Tensor) else bool(mask)


def is_bookkeeping(msg: Any) -> bool:
    """Whether a sample message is a plate's indices or a `pyro.deterministic`."""
    return site_is_subsample(msg) or is_deterministic(msg)


def refusal(name: str, why: str) -> ValueError:
    """The error for a site that cannot be handled rightly."""
    return ValueError(f"Site {name!r} {why}")
