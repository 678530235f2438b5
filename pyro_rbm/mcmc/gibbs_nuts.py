"""Block Gibbs for the discrete sites and RBMs, alternating with NUTS for the continuous sites."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from pyro.infer import NUTS
from torch import Tensor
from torch.distributions import biject_to

from ..tracing.density import Density
from ..tracing.graph import ModelGraph
from ..tracing.node import refusal
from ..tracing.replay import Values, replay
from .gibbs_kernel import BlockGibbs
from .metropolis.blocks import check_proper
from .metropolis.sampler import StepwiseSampler, Walk, settled_walk
from .metropolis.setup import Plan
from .sampler import Sampler, Site
from .sites import describe


class GibbsNUTS(BlockGibbs):
    r"""Alternates a `BlockGibbs` sweep of the discrete and RBM sites with a NUTS step of the continuous ones.

    An RBM's parameters may be latent if its log Z is exact, since NUTS needs $\nabla \log Z$. A larger one is
    refused. Under `VectorizedMCMC` the Gibbs sweeps are vectorised, and each chain has a NUTS of its own.

    >>> import pyro, pyro.distributions as dist
    >>> from pyro_rbm import RBM
    >>> prior = RBM(4, 2)
    >>> def model(y):
    ...     noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
    ...     v, h = prior()
    ...     pyro.sample("y", dist.Normal(v, noise).to_event(1), obs=y)
    >>> mcmc = pyro.infer.MCMC(GibbsNUTS(model), num_samples=10, warmup_steps=10, disable_progbar=True)
    >>> mcmc.run(torch.tensor([0.1, 0.9, 1.2, -0.3]))
    >>> sorted(mcmc.get_samples())
    ['h', 'noise', 'v']

    Args:
        model: Any Pyro model.
        sweeps: The alternations between two draws.
        **nuts: Options of `pyro.infer.NUTS`, such as `target_accept_prob`, `max_tree_depth` or `full_mass`.
    """

    def __init__(self, model: Callable[..., Any], sweeps: int = 1, **nuts: Any) -> None:
        super().__init__(model, sweeps)
        for option in {"jit_compile", "transforms", "potential_fn", "init_strategy"} & nuts.keys():
            raise ValueError(
                f"GibbsNUTS does not take {option}, since the discrete sites change the potential at every "
                "step. Leave it out, and pass any starts to MCMC as initial_params."
            )
        NUTS(potential_fn=torch.sum, **nuts)  # which checks the options
        self.nuts = nuts

    def plan(self, reading: ModelGraph) -> Plan:
        sites = describe(reading, self.model)
        continuous = [
            name for name in sites if name not in reading.ancestral and reading.nodes[name].is_continuous
        ]
        if not continuous:
            return Plan(reading, sites)
        return _NUTSPlan(reading, sites, continuous, self.warmup_steps * self.sweeps, self.nuts)


class _NUTSPlan(Plan):
    def __init__(
        self,
        reading: ModelGraph,
        sites: dict[str, Site],
        names: list[str],
        warmup: int,
        options: dict[str, Any],
    ) -> None:
        self.warmup, self.options = warmup, options
        self.density, self.transforms = Density(reading, names), {}
        for node in (reading.nodes[name] for name in names):
            check_proper(node)
            if bounds := node.bounded_by & reading.latent:
                raise refusal(
                    node.name,
                    f"has a support that depends on {sorted(bounds)}, which NUTS cannot follow. Sample it "
                    "on a fixed range, and rescale the value.",
                )
            if node.free is not True and not node.has_separate_entries:
                raise refusal(
                    node.name, "is partly missing, but its entries are not separate. Split the site."
                )
            self.transforms[node.name] = biject_to(node.fn.base.support)
        super().__init__(reading, sites, names)
        self.whole = Density(reading, self.sites)

    def unconstrained(self, values: Values) -> Values:
        """What NUTS moves, for one chain. It leaves out the observed entries of a partly missing site."""
        free = {name: self.reading.nodes[name].free for name in self.transforms}
        z = {name: transform.inv(values[name]) for name, transform in self.transforms.items()}
        return {name: z[name] if mask is True else z[name][mask] for name, mask in free.items()}

    def constrained(self, z: Values) -> tuple[Values, Tensor]:
        """The inverse of `unconstrained`, and its log Jacobian."""
        values, jacobians = {}, []
        for name, transform in self.transforms.items():
            node, own = self.reading.nodes[name], z[name]
            if isinstance(node.free, Tensor):
                own = torch.zeros_like(node.value).masked_scatter(node.free, own)
            value = transform(own)
            jacobians.append(transform.log_abs_det_jacobian(own, value).sum())
            values[name] = node.clamped(value)
        return values, sum(jacobians[1:], jacobians[0])

    def log_density(self, density: Density, values: Values) -> Tensor:
        messages = replay(self.reading, values)
        terms = [density.term(node, messages, values).sum(dtype=torch.float64) for node in density.nodes]
        return sum(terms[1:], terms[0])

    def impossible_site(self, values: Values) -> str | None:
        """A site whose log density is not finite at one chain's values, where NUTS could not move."""
        messages = replay(self.reading, values)
        terms = {node.name: self.density.term(node, messages, values) for node in self.density.nodes}
        return next((name for name, term in terms.items() if not term.isfinite().all()), None)

    def _random_start(self) -> Values:
        like = self.unconstrained({name: self.reading.nodes[name].value for name in self.transforms})
        for attempt in range(100):
            reach = 2 + attempt / 10
            start = self.constrained(
                {n: torch.empty_like(z).uniform_(-reach, reach) for n, z in like.items()}
            )[0]
            if self.impossible_site(start) is None:
                break
        return start

    def context_starts(self, count: int) -> Values:
        starts = [self._random_start() for _ in range(count)]
        return {name: torch.stack([start[name] for start in starts]) for name in self.transforms}

    def sampler(self, values: Values, sweeps: int) -> Sampler:
        context = self.context(values)
        walk = settled_walk(self.landscape, values, context) if self.landscape else None
        return _Alternation(self, walk, context, sweeps)


class _Alternation(StepwiseSampler):
    """Records NUTS's `"diverging"` and `"step_size"`, and the Gibbs sweep's `"acceptance_rate"`."""

    def __init__(self, plan: _NUTSPlan, walk: Walk | None, context: Values, sweeps: int) -> None:
        super().__init__(plan.sites, sweeps)
        self.plan, self.walk, self.context = plan, walk, context
        self.blocked = walk.values() if walk else {}
        self.kernels: list[Any] = []
        for chain in range(len(next(iter(context.values())))):
            if site := plan.impossible_site(self._of(chain, self.blocked | context)):
                raise refusal(
                    site,
                    "has a log density that is NaN or infinite at the start. Pass other initial_params.",
                )
            kernel = NUTS(potential_fn=partial(self._potential, chain), **plan.options)
            kernel.initial_params = plan.unconstrained(self._of(chain, context))
            with torch.enable_grad():
                kernel.setup(plan.warmup)
            self.kernels.append(kernel)
        self.z = [kernel.initial_params for kernel in self.kernels]

    @staticmethod
    def _of(chain: int, values: Values) -> Values:
        return {name: value[chain] for name, value in values.items()}

    def _potential(self, chain: int, z: Values) -> Tensor:
        values, jacobian = self.plan.constrained(z)
        log_density = self.plan.log_density(self.plan.density, self._of(chain, self.blocked) | values)
        return -(log_density + jacobian).to(jacobian.dtype)  # NUTS gives its momenta the potential's dtype

    def sweep(self, warmup: bool) -> dict[str, Tensor]:
        diverging = []
        for chain, kernel in enumerate(self.kernels):
            kernel.clear_cache()  # it holds the potential and gradient from before the Gibbs sweep
            if not warmup:  # an automatic warm-up may end before the length that NUTS was told
                kernel._warmup_steps = min(kernel._warmup_steps, kernel._t)
            before = len(kernel._divergences)
            with torch.enable_grad():
                self.z[chain] = {name: z.detach() for name, z in kernel.sample(self.z[chain]).items()}
            diverging.append(len(kernel._divergences) > before)
        drawn = [self.plan.constrained(z)[0] for z in self.z]
        self.context = {name: torch.stack([values[name] for values in drawn]) for name in self.context}
        device = next(iter(self.context.values())).device
        stats = {
            "diverging": torch.tensor(diverging, device=device),
            "step_size": torch.tensor([float(kernel.step_size) for kernel in self.kernels], device=device),
        }
        if self.walk:
            self.walk.point = self.walk.landscape.at(self.walk.point.blocks, self.context)
            stats["acceptance_rate"] = self.walk.sweep(warmup)
            self.blocked = self.walk.values()
            if not warmup:
                self.walk.check()
        return stats

    def energy(self) -> Tensor:
        values = self.blocked | self.context
        chains = range(len(self.kernels))
        return -torch.stack([self.plan.log_density(self.plan.whole, self._of(c, values)) for c in chains])

    def state(self) -> Values:
        values = self.blocked | self.context
        return {name: values[name] for name in self.sites}
