"""The draws of either driver, in one form."""

import copy
from dataclasses import replace
from typing import Any

import pyro
import torch
from pyro.infer import MCMC
from torch import Tensor

from .. import backends
from .._util import private
from .._util.modes import ordinary_torch
from ..layers import Layer
from ..mcmc.machine_sampler import series_of, tiled
from ..mcmc.result import MCMCResult
from ..mcmc.sampler import Draws, Site, Target, VectorizedKernel
from ..mcmc.site_series import Functions, evaluated, merged, site_series
from ..mcmc.vectorized import VectorizedMCMC
from ..sampling.burn_in import own_random_numbers
from ..sampling.series import MonitoredSeries

_HELD = 2**21  # units whose series are computed at once


def run_of(mcmc: Any, series: Functions | None = None) -> MCMCResult:
    """The run of a `VectorizedMCMC` or of Pyro's `MCMC`, with the user's `series` computed from its sites."""
    if not isinstance(mcmc, MCMC):
        raise TypeError(
            f"Expected a VectorizedMCMC or a pyro.infer.MCMC that has been run, not {type(mcmc).__name__}."
        )
    run = mcmc.finished if isinstance(mcmc, VectorizedMCMC) else _stock_run(mcmc)
    if not series:
        return run
    if not run.names("sites"):
        raise ValueError(
            "This run kept no sites to compute series from. Pass series= to VectorizedMCMC instead."
        )
    stretches = []
    for count, draws in run.stretches:
        more = evaluated(series, draws.sites, run.sites) if draws.sites else {}
        stretches.append((count, replace(draws, series=merged(draws.series, more))))
    return replace(run, stretches=stretches)


def _kernel_of(mcmc: Any, device: torch.device) -> VectorizedKernel | None:
    """A copy of our kernel that is set up for the run's arguments, or None for another package's kernel."""
    if not isinstance(mcmc.kernel, VectorizedKernel):
        return None
    kernel: Any = copy.copy(mcmc.kernel)
    # Parallel chains set up their own copies, so this one may still have the target of an earlier run.
    if not kernel.sites or hasattr(mcmc.sampler, "workers"):
        args, kwargs = private.model_arguments(mcmc)
        with own_random_numbers(device), pyro.poutine.block():
            kernel.setup(mcmc.warmup_steps, *args, **kwargs)
    return kernel


def _stock_run(mcmc: Any) -> MCMCResult:
    if not private.has_run(mcmc):
        raise RuntimeError("There are no draws yet. Call mcmc.run() first.")
    samples = {name: values.detach() for name, values in mcmc.get_samples(group_by_chain=True).items()}
    if not samples:
        raise ValueError(
            "This MCMC kept no sites. Drop save_params, or use VectorizedMCMC, which records series."
        )
    kernel = _kernel_of(mcmc, next(iter(samples.values())).device)
    sites = kernel.sites if kernel else {n: Site(x.shape[2:], x.dtype, x.dtype) for n, x in samples.items()}
    samples = {name: samples[name] for name in sites if name in samples}
    target = kernel.target if kernel else None
    has_layer = target and (target.visible in samples or target.hidden in samples)
    series = _machine_series(target, samples) if target and has_layer else site_series(samples)

    by_chain = private.chain_diagnostics(mcmc)
    stats = {
        name: torch.tensor([found[name] for found in by_chain])
        for name, values in by_chain[0].items()
        if kernel and name != "divergences" and isinstance(values, list)
    }
    if target is None and "divergences" in by_chain[0]:
        stats["diverging"] = torch.zeros(mcmc.num_chains, mcmc.num_samples, dtype=torch.bool)
        for chain, found in enumerate(by_chain):
            stats["diverging"][chain, found["divergences"]] = True
    superchains = torch.arange(mcmc.num_chains, device="cpu")
    run = MCMCResult(kernel, sites, superchains, dispersed=False, dropped=mcmc.warmup_steps)
    run.add(mcmc.num_samples, Draws(samples, series, stats), warmup=False)
    return run


def layer_values(target: Target, sites: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """(v, h), each of shape (draws, rows, units), from draws of at least one of the two sites.

    A layer that was not kept is drawn given the other.
    """
    machine, hidden = tiled(target, 1)[0], target.hidden or ""
    kept = {
        name: sites[name].reshape(len(sites[name]), target.rows, -1).to(machine.weight)
        for name in sites.keys() & {target.visible, hidden}
    }

    def drawn(side: int, layer: Layer, field: Tensor) -> Tensor:
        mask, values = target.clamp[side], target.values[side]
        return layer.draw(field) if mask is None or values is None else values.where(mask, layer.draw(field))

    if (v := kept.get(target.visible)) is None:
        v = drawn(0, machine.visible, machine.visible_field(kept[hidden]))
    return v, kept[hidden] if hidden in kept else drawn(1, machine.hidden, machine.hidden_field(v))


@ordinary_torch()
def _machine_series(target: Target, samples: dict[str, Tensor]) -> dict[str, Tensor]:
    """The series that a `MachineSampler` would have recorded."""
    chains, count = next(iter(samples.values())).shape[:2]
    machine, monitored = tiled(target, 1)[0], MonitoredSeries(target.machine.detach(), target.clamp)
    flat = {name: values.flatten(0, 1) for name, values in samples.items()}
    stride, parts = max(_HELD // (target.rows * sum(machine.weights.shape)), 1), []
    with own_random_numbers(machine.weight.device):
        for first in range(0, chains * count, stride):
            some = {name: values[first : first + stride] for name, values in flat.items()}
            seen = backends.observe(machine, *layer_values(target, some), None, monitored.record(1))
            parts.append(series_of(target, monitored, {name: x.flatten(0, 1) for name, x in seen.items()}))
    return {name: torch.cat([part[name] for part in parts]).view(chains, count) for name in parts[0]}
