"""One sample site of a model, with Pyro's wrappers taken off."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor, distributions

from ..layers import Layer
from ..layers.mixed import Concatenated
from ..models.distribution import RBMDistribution


class Unwrapped(NamedTuple):
    """A site's distribution. `scale` and `mask` line up with the shape of `base.log_prob`."""

    base: Any
    summed: int  # how many of the base's batch dimensions belong to the site's event
    scale: Tensor | float
    mask: Tensor | None
    given: tuple[RBMDistribution, Tensor] | None  # (rbm, v) if this is `rbm.hidden_given(v)`

    def weighted(self, log_prob: Tensor) -> Tensor:
        if isinstance(self.scale, Tensor) or self.scale != 1:
            log_prob = log_prob * self.scale
        return log_prob if self.mask is None else torch.where(self.mask, log_prob, 0.0)


def unwrap(msg: Any) -> Unwrapped:
    fn, summed, given = msg["fn"], 0, None
    masks = [(msg["mask"], 0)]
    while True:
        given = given or getattr(fn, "_rbm_given", None)
        if type(fn) in (dist.Independent, distributions.Independent):
            summed += fn.reinterpreted_batch_ndims
        elif type(fn) is dist.MaskedDistribution:
            masks.append((fn._mask, summed))
        else:
            break
        fn = fn.base_dist
    mask = None
    for own, depth in masks:
        if own is not None and own is not True:
            aligned = torch.tensor(False) if own is False else own[(..., *[None] * (summed - depth))]
            mask = aligned if mask is None else mask & aligned
    scale = msg["scale"]
    return Unwrapped(
        fn, summed, scale[(..., *[None] * summed)] if torch.is_tensor(scale) else scale, mask, given
    )


@dataclass(eq=False)
class Node:
    """A site, as one run of the model showed it.

    Attributes:
        value: Of the site's full shape, with a draw wherever it is not observed.
        free: Which entries are not observed: all (True), none (False), or a mask of the value's shape.
        parents: The sites whose values may enter its log density, observed ones too.
        plates: The dimension of each vectorised plate around it, by name.
        layer: Its units, if it is a layer of an RBM.
        hidden_of: The RBM site whose hidden layer it is.
        evidence_for: The site on whose units it is declared to be evidence, and what it says of each.
        bounded_by: The sites that its support depends on.
        stand_in: What the model got from the site, or None if that is computed from other sites.
    """

    name: str
    fn: Unwrapped
    value: Tensor
    free: Tensor | bool
    parents: frozenset[str]
    plates: dict[str, int]
    weighted: bool  # by a scale or a mask
    layer: Layer | None = None
    hidden_of: str | None = None
    evidence_for: tuple[str, Tensor] | None = None
    bounded_by: frozenset[str] = frozenset()
    stand_in: Tensor | None = None

    def clamped(self, values: Tensor) -> Tensor:
        """A copy of `values`, which may have leading dimensions, with the observed entries put back."""
        return torch.where(torch.as_tensor(self.free, device=values.device), values, self.value)

    @property
    def is_latent(self) -> bool:
        return self.free is not False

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
        return self.layer is None and not (
            self.fn.base.support.is_discrete or isinstance(self.fn.base, Concatenated)
        )

    @property
    def event_dim(self) -> int:
        return self.fn.summed + len(self.fn.base.event_shape)


def refusal(name: str, why: str) -> ValueError:
    """The error for a site that cannot be handled rightly."""
    return ValueError(f"Site {name!r} {why}")
