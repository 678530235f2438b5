"""Block Gibbs for the discrete sites and RBMs, alternating with NUTS for the continuous sites."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from pyro.infer import NUTS
from torch import Tensor
from torch.distributions import biject_to

from .._util.private import divergence_count, end_adaptation
from ..tracing.graph import ModelGraph
from ..tracing.site import TracedSite, Values, refusal
from .gibbs_kernel import BlockGibbs, Scheme
from .metropolis.blocks import check_unmasked
from .metropolis.density import ConditionalDensity, check_normalised
from .metropolis.scheme import MetropolisScheme
from .stepwise import stack

_USUAL_WARMUP = 256  # steps that NUTS plans its adaptation for, if it is warmed up without notice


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

    def scheme(self, graph: ModelGraph, names: list[str]) -> Scheme:
        if any(graph.sites[name].is_continuous for name in names):
            return _NUTSScheme(graph, names, (self.warmup_steps or _USUAL_WARMUP) * self.sweeps, self.nuts)
        return super().scheme(graph, names)


class _NUTSScheme:
    """NUTS for the continuous sites, in unconstrained space, and a `MetropolisScheme` for any others."""

    def __init__(self, graph: ModelGraph, names: list[str], warmup: int, options: dict[str, Any]) -> None:
        self.graph, self.warmup, self.options = graph, warmup, options
        continuous = [name for name in names if graph.sites[name].is_continuous]
        others = [name for name in names if name not in continuous]
        self.conditional, self.joint = ConditionalDensity(graph, continuous), ConditionalDensity(graph, names)
        self.transforms = {name: _transform(graph, graph.sites[name]) for name in continuous}
        check_normalised(graph)
        self.gibbs = MetropolisScheme(graph, others, given=continuous) if others else None

    def unconstrained(self, values: Values) -> Values:
        """What NUTS moves, for one chain. It leaves out the observed entries of a partly missing site."""
        masks = {name: self.graph.sites[name].unobserved for name in self.transforms}
        z = {name: transform.inv(values[name]) for name, transform in self.transforms.items()}
        return {name: z[name] if mask is True else z[name][mask] for name, mask in masks.items()}

    def constrained(self, z: Values) -> tuple[Values, Tensor]:
        """The inverse of `unconstrained`, and its log Jacobian."""
        values, jacobians = {}, []
        for name, transform in self.transforms.items():
            site, own = self.graph.sites[name], z[name]
            if isinstance(site.unobserved, Tensor):
                own = torch.zeros_like(site.value).masked_scatter(site.unobserved, own)
            value = transform(own)
            jacobians.append(transform.log_abs_det_jacobian(own, value).sum())
            values[name] = site.clamped(value)
        return values, sum(jacobians[1:], jacobians[0])

    def impossible_site(self, values: Values) -> str | None:
        """A site whose log density is not finite at one chain's values, where NUTS could not move."""
        terms, _ = self.conditional.terms(values)
        return next((name for name, term in terms.items() if not term.isfinite().all()), None)

    def starts(self, count: int) -> Values:
        values = stack([self._random_start() for _ in range(count)])
        return values | self.gibbs.starts(count, values) if self.gibbs else values

    def _random_start(self) -> Values:
        """Uniform on (-2, 2) in unconstrained space, as in Stan, and on wider ranges if that is impossible."""
        like = self.unconstrained({name: self.graph.sites[name].value for name in self.transforms})
        for reach in (2 + attempt / 10 for attempt in range(100)):
            start, _ = self.constrained({n: reach * (2 * torch.rand_like(z) - 1) for n, z in like.items()})
            if self.impossible_site(start) is None:
                break
        return start

    def chains(self, values: Values) -> "_NUTSChains":
        return _NUTSChains(self, values)


def _transform(graph: ModelGraph, site: TracedSite) -> Any:
    """The map from unconstrained space onto the site's support."""
    check_unmasked(site)
    if bounds := site.bounded_by & graph.latent:
        raise refusal(
            site.name,
            f"has a support that depends on {sorted(bounds)}, which NUTS cannot follow. Sample it "
            "on a fixed range, and rescale the value.",
        )
    if site.unobserved is not True and not site.has_separate_entries:
        raise refusal(site.name, "is partly missing, but its entries are not separate. Split the site.")
    return biject_to(site.fn.base.support)


class _NUTSChains:
    """Records NUTS's `"diverging"` and `"step_size"`, and the Gibbs sweep's `"acceptance_rate"`."""

    def __init__(self, scheme: _NUTSScheme, values: Values) -> None:
        self.scheme, self.gibbs = scheme, scheme.gibbs.chains(values) if scheme.gibbs else None
        self._gather({name: values[name] for name in scheme.transforms})
        self.kernels = [self._nuts(chain) for chain in range(len(next(iter(values.values()))))]
        self.z = [kernel.initial_params for kernel in self.kernels]

    def _gather(self, continuous: Values) -> None:
        self._values = continuous | self.gibbs.values() if self.gibbs else continuous

    def values(self) -> Values:
        return self._values

    def _values_of(self, chain: int) -> Values:
        return {name: value[chain] for name, value in self._values.items()}

    def _nuts(self, chain: int) -> Any:
        if name := self.scheme.impossible_site(self._values_of(chain)):
            raise refusal(
                name, "has a log density that is NaN or infinite at the start. Pass other initial_params."
            )
        kernel = NUTS(potential_fn=partial(self._potential, chain), **self.scheme.options)
        kernel.initial_params = self.scheme.unconstrained(self._values_of(chain))
        with torch.enable_grad():
            kernel.setup(self.scheme.warmup)
        return kernel

    def _potential(self, chain: int, z: Values) -> Tensor:
        values, jacobian = self.scheme.constrained(z)
        log_density = self.scheme.conditional(self._values_of(chain) | values)
        return -(log_density + jacobian).to(jacobian.dtype)  # NUTS gives its momenta the potential's dtype

    def sweep(self, warmup: bool) -> Values:
        diverging = []
        for chain, kernel in enumerate(self.kernels):
            kernel.clear_cache()  # it holds the potential and gradient from before the Gibbs sweep
            if not warmup:  # the warm-up may end before the length that NUTS was told
                end_adaptation(kernel)
            before = divergence_count(kernel)
            with torch.enable_grad():
                self.z[chain] = {name: z.detach() for name, z in kernel.sample(self.z[chain]).items()}
            diverging.append(divergence_count(kernel) > before)
        continuous = stack([self.scheme.constrained(z)[0] for z in self.z])
        device = next(iter(continuous.values())).device
        stats = {
            "diverging": torch.tensor(diverging, device=device),
            "step_size": torch.tensor([float(kernel.step_size) for kernel in self.kernels], device=device),
        }
        if self.gibbs:
            self.gibbs.state = self.gibbs.posterior.at(self.gibbs.state.blocks, continuous)
            stats |= self.gibbs.sweep(warmup)
        self._gather(continuous)
        return stats

    def energy(self) -> Tensor:
        return -torch.stack([self.scheme.joint(self._values_of(chain)) for chain in range(len(self.kernels))])
