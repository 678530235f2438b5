"""Block Gibbs sampling as a Pyro MCMC kernel."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from .._util.checks import positive_count
from .._util.modes import ordinary_torch
from ..backends import choose, use_backend
from ..sampling.starts import dispersed_given, from_rows
from ..tracing.graph import ModelGraph
from ..tracing.probes import confirmed
from ..tracing.replay import forward_pass
from ..tracing.site import Values
from ..tracing.tracer import trace_model
from .ancestral import AncestralSampler
from .kernel import Kernel
from .machine_sampler import MachineSampler
from .metropolis.scheme import MetropolisScheme
from .sampler import Sampler, Site, Target
from .sites import checked_start, latent_sites
from .stepwise import StepwiseChains, StepwiseSampler
from .target import as_target


class Scheme(Protocol):
    """A way to sample a posterior that is not one RBM."""

    def starts(self, count: int) -> Values: ...

    def chains(self, values: Values) -> StepwiseChains: ...


class BlockGibbs(Kernel):
    r"""Draws whole layers in turn: $h \sim p(h \mid v)$, then $v \sim p(v \mid h)$.

    If the posterior is one RBM, the chains run on the fast back ends. That covers plates, observed and
    missing (NaN) units in either layer, declared `evidence`, and directed sites with nothing observed below
    them. Any other model of Bernoulli, categorical, one-hot, Normal and RBM sites gets layer-wise proposals
    with a Metropolis correction. A site that neither can sample is refused by name.

    >>> from pyro.infer import MCMC
    >>> from pyro_rbm import RBM
    >>> mcmc = MCMC(BlockGibbs(RBM(6, 4)), num_samples=100, warmup_steps=20, disable_progbar=True)
    >>> mcmc.run()
    >>> mcmc.get_samples()["v"].shape
    torch.Size([100, 6])

    Args:
        model: An `RBM`, a `DBN` or any Pyro model.
        sweeps: The sweeps between two draws.
        backend: `"reference"`, `"numba"` or `"triton"`, with an error if it cannot run the model. By default
            the model's device decides.

    Attributes:
        sites: After `setup`, the sites that are sampled.
        target: After `setup`, the posterior as one RBM, or None if it is not one.
    """

    def __init__(self, model: Callable[..., Any], sweeps: int = 1, backend: str | None = None) -> None:
        super().__init__(model, sweeps)
        with use_backend(backend):  # which checks the name
            self.backend = backend

    def prepare(self, call: Callable[[], Any]) -> tuple[ModelGraph, Scheme | None]:
        graph = trace_model(call)
        graph = confirmed(graph, graph.latent)
        graph.check_repeatable()
        sites, target, scheme = latent_sites(graph, self.model), as_target(graph), None
        if target is not None:
            with use_backend(self.backend):
                choose(target.machine)
        elif self.backend not in (None, "auto", "reference"):
            raise RuntimeError(
                f"The {self.backend} backend cannot run this model, since its posterior over {list(sites)} "
                "is not one RBM. Use backend='auto', or declare observations with evidence()."
            )
        elif chained := [name for name in sites if name not in graph.ancestral]:
            scheme = self.scheme(graph, chained)
        self.sites, self.target = sites, target
        return graph, scheme

    def scheme(self, graph: ModelGraph, names: list[str]) -> Scheme:
        """How to sample these sites, whose posterior is not one RBM."""
        return MetropolisScheme(graph, names)

    def machine_sampler(self, target: Target, starts: Values) -> Sampler:
        """The chains of a posterior that is one RBM, from starts that are checked and complete."""
        return MachineSampler(target, starts, self.sweeps)

    @ordinary_torch(default_device=True)
    @torch.no_grad()
    def starts(self, count: int, data: Tensor | None = None) -> Values:
        count, (graph, scheme) = positive_count(count, "The number of chains"), self.prepared
        values = scheme.starts(count) if scheme else {}
        if self.target:
            values = self._layers_at(self.target, self._dispersed(self.target, count, data))
        if ancestral := self._ancestral_sites():
            values |= forward_pass(graph, ancestral)(values, count)
        return {name: values[name].to(site.dtype) for name, site in self.sites.items()}

    @ordinary_torch(default_device=True)
    @torch.no_grad()
    def sampler(self, starts: Values) -> Sampler:
        values, (graph, scheme), ancestral = self._completed(starts), self.prepared, self._ancestral_sites()
        chains: Sampler | None = None
        chained = {name: site for name, site in self.sites.items() if name not in ancestral}
        if scheme:
            chains = StepwiseSampler(scheme.chains(values), chained, self.sweeps)
        elif self.target:
            with use_backend(self.backend), ordinary_torch():
                chains = self.machine_sampler(self.target, values)
        if chains and not ancestral:
            return chains
        needed = frozenset[str]().union(*(graph.sites[name].parents for name in ancestral))
        parents = [name for name in chained if scheme or name in needed]
        count = len(next(iter(values.values())))
        return AncestralSampler(chains, count, graph, ancestral, parents)

    def _ancestral_sites(self) -> dict[str, Site]:
        names = self.prepared[0].ancestral - {self.target.hidden if self.target else None}
        return {name: site for name, site in self.sites.items() if name in names}

    @ordinary_torch()
    def _dispersed(self, target: Target, count: int, data: Tensor | None = None) -> Tensor:
        """(chain, row, unit) visible states. With `data`, the first third of the chains are at rows of it."""
        others = count if data is None else max(2 * count // 3, 1)
        with use_backend(self.backend):
            v = dispersed_given(target.machine, others, target.rows, target.clamp, target.values)
        if data is None:
            return v
        rows = from_rows(data, max(count - others, 1) * target.rows).to(v)
        return torch.cat([rows.view(-1, *v.shape[1:]), v])[:count]

    @ordinary_torch()
    def _layers_at(self, target: Target, v: Tensor) -> Values:
        """The visible site at `v` but for its observed units, and a draw of the hidden site given that."""
        values = {target.visible: self._as_site(target.visible, v)}
        if target.hidden:
            h = target.machine.hidden.draw(target.machine.hidden_field(values[target.visible].reshape_as(v)))
            values[target.hidden] = self._as_site(target.hidden, h)
        return values

    def _as_site(self, name: str, rows: Tensor) -> Tensor:
        site = self.prepared[0].sites[name]
        return site.clamped(rows.reshape(-1, *site.value.shape))

    def _completed(self, starts: Values) -> Values:
        """Checked copies of `starts`, with dispersed values for the sites that it omits."""
        self.check_names(starts, "the initial values")
        if not starts:
            raise ValueError(f"starts is empty. Give values for some of {sorted(self.sites)}.")
        count, graph, target = len(next(iter(starts.values()))), self.prepared[0], self.target
        values = {name: checked_start(graph, name, start, count) for name, start in starts.items()}
        if target is None:
            return self.starts(count) | values if graph.latent - graph.ancestral - values.keys() else values
        if target.visible in values:
            return values
        if (h := values.get(target.hidden or "")) is None:
            return self._layers_at(target, self._dispersed(target, count)) | values
        with ordinary_torch():  # a sweep begins by drawing h anew, so it has to leave its mark on v
            v = target.machine.visible.draw(target.machine.visible_field(h.reshape(count, target.rows, -1)))
        return self._layers_at(target, v) | values
