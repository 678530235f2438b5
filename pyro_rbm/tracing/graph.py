"""A model as a directed graph of its sample sites."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from .dependence import RANDOM
from .site import TracedSite, refusal


@dataclass(eq=False)
class ModelGraph:
    """A model's sites, in the order in which it makes them.

    Attributes:
        call: Runs the model on its arguments.
        escaped: The sites whose values leave torch, as in an `if`. Each is a parent of all later sites.
        subsampled: The plates that draw a random subsample.
        has_inference_tensors: Whether the model computes with tensors from `torch.inference_mode`.
    """

    call: Callable[[], Any]
    sites: dict[str, TracedSite]
    escaped: frozenset[str]
    subsampled: list[str]
    has_inference_tensors: bool

    def children(self, name: str) -> list[TracedSite]:
        return [site for site in self.sites.values() if name in site.parents]

    def hidden_site(self, name: str) -> TracedSite | None:
        """The site of an RBM site's hidden layer, if the model has one."""
        return next((site for site in self.sites.values() if site.hidden_of == name), None)

    @cached_property
    def latent(self) -> frozenset[str]:
        return frozenset(name for name, site in self.sites.items() if site.is_latent)

    @cached_property
    def float_dtype(self) -> torch.dtype:
        """The precision in which the model computes."""
        floats = (site.value.dtype for site in self.sites.values() if site.value.is_floating_point())
        return next(floats, torch.get_default_dtype())

    @cached_property
    def ancestral(self) -> frozenset[str]:
        """The latent sites that sum out of the others' posterior, so that ancestral sampling draws them exactly.

        These have nothing observed below them. The missing entries of a leaf count too, if its entries are
        independent. An RBM site never does, as it cannot be drawn in one step.
        """
        drawn: set[str] = set()
        for name, site in reversed(self.sites.items()):
            if not site.is_latent or site.is_rbm or name in self.escaped:
                continue
            children = self.children(name)
            if site.unobserved is True:
                # A weighted density does not sum to one. But the masked entries of a real site can only be padding.
                normalised = not site.weighted or not (site.fn.base.support.is_discrete or site.fn.is_scaled)
                if normalised and all(child.name in drawn and child.unobserved is True for child in children):
                    drawn.add(name)
            elif not children and site.has_separate_entries:
                drawn.add(name)
        return frozenset(drawn)

    def markov_blanket(self, names: Collection[str]) -> list[TracedSite]:
        """The sites whose log densities add up to that of `names` given the rest, ancestral sites summed out."""
        return [
            site
            for name, site in self.sites.items()
            if (name in names or not site.parents.isdisjoint(names))
            and not (name in self.ancestral and site.unobserved is True)
        ]

    @cached_property
    def posterior_sites(self) -> list[TracedSite]:
        """The sites whose log densities add up to that of the posterior which the chains must sample."""
        return self.markov_blanket(self.latent - self.ancestral)

    def with_escaped(self, names: Collection[str]) -> "ModelGraph":
        """The graph in which each of these sites is a parent of all that come after it."""
        sites: dict[str, TracedSite] = {}
        for name, site in self.sites.items():
            sites[name] = replace(site, parents=site.parents | (sites.keys() & names))
        return replace(self, sites=sites, escaped=self.escaped.union(names))

    def check_repeatable(self) -> None:
        """Raise unless the model has the same density at every call."""
        for name in self.subsampled:
            raise refusal(name, "draws a random subsample, but MCMC needs all the data. Drop subsample_size.")
        for site in self.posterior_sites:
            if RANDOM in site.parents:
                raise refusal(
                    site.name,
                    "depends on random numbers that are not a sample site, so its density changes from call to "
                    "call. Draw them with pyro.sample or outside the model, and put modules in eval() mode.",
                )
