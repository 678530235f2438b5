"""Contrastive divergence as a loss for Pyro's SVI."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from pyro.poutine.messenger import Messenger
from pyro.poutine.trace_struct import Trace
from pyro.poutine.util import prune_subsample_sites, site_is_subsample
from torch import Tensor

from ... import backends
from ..._util.checks import positive_count
from ..._util.modes import ordinary_torch
from ...backends import NO_CLAMP, Clamp
from ...backends.reference import ReferenceChains
from ...core.machine import Machine
from ...data.arrays import ANYTHING, as_values
from ...mcmc.target import flattened
from ...models.distribution import RBMDistribution
from ...partition.exact import exact_log_partition, is_small
from ...sampling.completion import with_noise
from ...tracing.graph import ModelGraph
from ...tracing.probes import confirmed
from ...tracing.site import Values, is_bookkeeping, refusal, unwrap
from ...tracing.tracer import refuse_jit_tracing, trace_model
from .energy_phases import EnergyPhases, energy_sites

_FILLING = 20  # the fewest sweeps for the missing units of a row: more lessen the bias, and cost time


class ContrastiveDivergence(Trace_ELBO):
    r"""The ELBO's gradient, with each intractable $\nabla \log Z$ estimated by $k$ Gibbs sweeps.

    $$\nabla \log p(v) \approx \nabla F(\tilde v) - \nabla F(v), \qquad \tilde v = k \text{ sweeps from } v$$

    This stands in for `log_prob` at every `RBMDistribution` site, and likewise for sites that `pyro.factor`
    ties into an energy. The guide covers any other latent sites, such as weights with a prior. It may be
    None, and need not cover hidden layers. The loss's value is a difference of energies, not a likelihood:
    follow training with `log_likelihood`.

    >>> from pyro.infer import SVI
    >>> from pyro.optim import Adam
    >>> from pyro_rbm import RBM
    >>> rbm = RBM(6, 4)
    >>> svi = SVI(rbm, None, Adam({"lr": 0.1}), loss=ContrastiveDivergence(k=1))
    >>> for _ in range(20):
    ...     loss = svi.step(torch.ones(32, 6))
    >>> bool((rbm.visible_bias > 0).all())
    True

    Args:
        k: The sweeps of the negative phase.
        persistent: Whether each RBM site's chains carry on from the last step, rather than from the data.
            This needs parameters that all rows share.
        num_particles: The draws of the guide that are averaged in one step.
    """

    def __init__(self, k: int = 1, persistent: bool = False, num_particles: int = 1) -> None:
        super().__init__(num_particles=positive_count(num_particles, "num_particles"))
        self.k, self.persistent = positive_count(k, "k"), persistent
        self._chains: Values = {}
        self._baselines: Values = {}
        self._structure: tuple[Any, ModelGraph, EnergyPhases | None] | None = None

    loss_and_grads = ordinary_torch(default_device=True)(Trace_ELBO.loss_and_grads)  # for its backward pass

    @ordinary_torch(default_device=True)
    def _get_trace(self, model: Any, guide: Any, args: Any, kwargs: Any) -> tuple[Trace, Trace]:
        refuse_jit_tracing("ContrastiveDivergence")
        guide_trace = Trace() if guide is None else poutine.trace(guide).get_trace(*args, **kwargs)
        guided = {name for name, site in _sites(guide_trace).items() if not site["is_observed"]}
        call = partial(poutine.replay(model, guide_trace), *args, **kwargs)
        completion = _Completion(max(self.k, _FILLING))
        trace = poutine.trace(completion(call)).get_trace()
        call = partial(_repeat, call, trace)
        switches = [x for x in (*args, *kwargs.values()) if x is None or isinstance(x, bool | str)]
        key = model, switches, guided, [(name, site["is_observed"]) for name, site in _sites(trace).items()]
        if self._structure is None or self._structure[0] != key:  # tracing costs many steps' time
            self._structure = key, *self._trace_structure(call, guide_trace, guided)
        _, graph, phases = self._structure
        if phases:
            trace = self._contrast_energy(phases, call)
        energy = phases.names if phases else set()
        completion.restore(trace, graph, energy)
        _drop_leaves(trace, guide_trace, graph, guided, energy)
        # Pyro trains a site that has no reparameterised draw by the values of the terms, not their gradients.
        scored = any(not site["fn"].has_rsample for n, site in _sites(guide_trace).items() if n in guided)
        for name, site in graph.sites.items():
            upstream = site.parents & guided if scored else set()
            if upstream and (name in energy or (site.is_rbm and not is_small(site.fn.base.machine))):
                raise refusal(
                    name,
                    f"has a log Z that depends on {sorted(upstream)} and cannot be computed, which a guide "
                    "with discrete sites needs. Give the guide only sites with rsample, or use a small RBM.",
                )
            if site.is_rbm:
                self._contrast_rbm(trace.nodes[name], bool(upstream), scored and name in guided)
        trace, guide_trace = prune_subsample_sites(trace), prune_subsample_sites(guide_trace)
        trace.compute_log_prob()
        guide_trace.compute_score_parts()
        return trace, guide_trace

    def _trace_structure(
        self, call: Callable[[], Any], guide_trace: Trace, guided: set[str]
    ) -> tuple[ModelGraph, EnergyPhases | None]:
        """The model's graph, and the chains of its hand-written energy if it has one."""
        graph = trace_model(call, soft=True)
        graph = confirmed(graph, graph.sites)
        for name in guided - graph.sites.keys():
            if not _sites(guide_trace)[name]["infer"].get("is_auxiliary"):
                raise refusal(name, "is in the guide but not in the model. Take it out of the guide.")
        members, factors = energy_sites(graph, guided)
        if not (members or any(site.is_rbm for site in graph.sites.values())):
            raise ValueError(
                "The model has no RBMDistribution site, and no sites tied by pyro.factor, so there is "
                "nothing to contrast. Use Trace_ELBO."
            )
        if members and self.persistent:
            raise refusal(
                factors[0], "is a hand-written energy, whose chains cannot persist. Drop persistent."
            )
        return graph, EnergyPhases(members, factors, graph.escaped) if members else None

    def _contrast_rbm(self, site: Any, exact_value: bool, unbiased_value: bool) -> None:
        r"""Set the site's `log_prob` to $F(\tilde v) - F(v)$, whose gradient estimates that of $\log p(v)$.

        A discrete guide is trained by the term's value. `exact_value` makes that $\log p(v)$ itself, and
        `unbiased_value` makes it right up to a constant that does not depend on the guide's draw.
        """
        fn, name = unwrap(site), site["name"]
        machine = fn.base.machine
        v = site["value"].to(machine.weight)
        v = v.expand(torch.broadcast_shapes(v.shape, fn.base.shape()))
        if not self.persistent:
            negative = _free_energy(machine, _sweep(machine, v, self.k))
        elif machine.batch_shape.numel() > 1:
            raise refusal(name, "has parameters that differ by row, so it needs persistent=False.")
        else:
            chains = _sweep(machine, self._chains.get(name, v), self.k)
            self._chains[name] = chains if torch.is_grad_enabled() else self._chains.get(name, v)
            negative = _free_energy(machine, chains).mean()
        if exact_value:
            negative = negative - negative.detach() - exact_log_partition(machine.detach()).to(negative)
        elif unbiased_value:  # this step's chains began at the guide's draw, and the last step's did not
            baseline, self._baselines[name] = self._baselines.get(name, 0.0), negative.detach().mean()
            negative = negative - negative.detach() + baseline
        entries = fn.weighted(negative - _free_energy(machine, v))
        _set_log_prob(site, entries.sum(tuple(range(-fn.summed, 0))) if fn.summed else entries)

    def _contrast_energy(self, phases: EnergyPhases, call: Callable[[], Any]) -> Trace:
        """A trace at the positive phase's values, whose energy terms have the negative phase's taken off."""
        positive, negative = (
            poutine.trace(_Completion(max(self.k, _FILLING))(_Substitution(values)(call))).get_trace()
            for values in phases(call, self.k)
        )
        for each in (positive, negative):
            each.compute_log_prob(lambda name, site: name in phases.names)
        for name in phases.names:
            site = positive.nodes[name]
            _set_log_prob(site, site["log_prob"] - negative.nodes[name]["log_prob"])
        return positive


def _repeat(call: Callable[[], Any], trace: Trace) -> None:
    """Run the model with the subsample of `trace`, and with any values that handlers around the loss gave it.

    The chains hide the model from those handlers, and must still see the same parameters and data.
    """
    fixed: dict[str, Any] = {
        name: site["value"]
        for name, site in trace.nodes.items()
        if site["type"] == "param" or site_is_subsample(site) or site.get("is_observed")
    }
    with _Substitution(fixed, overwrite=False):
        call()


def _sites(trace: Trace) -> dict[str, Any]:
    return {
        n: site for n, site in trace.nodes.items() if site["type"] == "sample" and not is_bookkeeping(site)
    }


def _set_log_prob(site: Any, log_prob: Tensor) -> None:
    site["log_prob"], site["log_prob_sum"] = log_prob, log_prob.sum()


def _drop_leaves(
    trace: Trace, guide_trace: Trace, graph: ModelGraph, guided: set[str], energy: set[str]
) -> None:
    """Remove the latent sites that sum out of the ELBO, and refuse any other that nothing covers."""
    for name, site in _sites(trace).items():
        if name in guided and _is_exact_leaf(graph, site, guide_trace.nodes[name]):
            guide_trace.remove_node(name)
            trace.remove_node(name)
        elif not (site["is_observed"] or name in guided or name in energy):
            if name not in graph.ancestral and (graph.children(name) or not graph.sites[name].hidden_of):
                raise refusal(name, "is latent, and the data depend on it. Add it to the guide.")
            trace.remove_node(name)


@torch.no_grad()
def _is_exact_leaf(graph: ModelGraph, site: Any, guide_site: Any) -> bool:
    """Whether this is a hidden layer whose guide is its conditional, so that the two terms add only noise."""
    name, value = site["name"], site["value"]
    if graph.sites[name].hidden_of is None or graph.children(name):
        return False
    return torch.equal(site["fn"].log_prob(value), guide_site["fn"].log_prob(value))


def _free_energy(machine: Machine, v: Tensor) -> Tensor:
    if v.ndim == 2 and not (machine.weights.batch_shape or machine.visible.batch_shape):
        return backends.accelerated(machine).free_energy(v)
    return machine.free_energy(v)


@ordinary_torch()
@torch.no_grad()
def _sweep(machine: Machine, v: Tensor, sweeps: int, known: Tensor | None = None) -> Tensor:
    """Where a chain from each row of `v` is after `sweeps` sweeps, with the `known` units held."""
    machine, rows = flattened(machine.detach(), v.shape[:-1]), v.detach().reshape(-1, v.shape[-1])
    clamp = NO_CLAMP if known is None else Clamp(known.reshape(rows.shape))
    start = ReferenceChains if machine.weights.batch_shape else backends.start  # a weight for each row
    chains = start(machine, rows, None, clamp)
    chains.run(sweeps)
    return chains.state()[0].reshape(v.shape)


class _Substitution(Messenger):
    """Gives sample sites and parameters these values, without marking any as observed."""

    def __init__(self, values: Values, overwrite: bool = True) -> None:
        super().__init__()
        self.values, self.overwrite = values, overwrite

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] in self.values and (self.overwrite or msg["value"] is None):
            msg["value"] = self.values[msg["name"]]

    _pyro_param = _pyro_sample


class _Completion(Messenger):
    """Checks the value of each RBM site, and draws its missing units given the others."""

    def __init__(self, sweeps: int) -> None:
        super().__init__()
        self.sweeps = sweeps
        self.incomplete: Values = {}

    def restore(self, trace: Trace, graph: ModelGraph, energy: set[str]) -> None:
        """Put back the NaN of sites that no chain fills in, and refuse a filling that ignored evidence."""
        for name, data in self.incomplete.items():
            if not graph.sites[name].is_rbm:
                if name not in energy:
                    trace.nodes[name]["value"] = data
            elif any(trace.nodes[child.name]["is_observed"] for child in graph.children(name)):
                raise refusal(
                    name, "has missing units and observed sites below it. Sample them in the guide."
                )

    def _pyro_sample(self, msg: Any) -> None:
        if is_bookkeeping(msg):
            return
        name, rbm = msg["name"], unwrap(msg).base
        if isinstance(rbm, RBMDistribution):
            if msg["value"] is None:
                raise refusal(
                    name, "is an RBM with no data. Pass data to svi.step, or add the site to the guide."
                )
            msg["value"] = as_values(msg["value"], rbm.visible, ANYTHING, f"The value of site {name!r}")
        v = msg["value"]
        if isinstance(v, Tensor) and v.isnan().any():
            self.incomplete[name], msg["value"] = v, v.nan_to_num()  # an energy's chains fill these in later
            if isinstance(rbm, RBMDistribution):
                v, machine = v.expand(torch.broadcast_shapes(v.shape, rbm.shape())), rbm.machine.detach()
                msg["value"] = _sweep(machine, with_noise(machine.visible, v), self.sweeps, ~v.isnan())
