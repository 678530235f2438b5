"""Fresh chains from dispersed starts, for a run whose own starts cannot reveal a second mode."""

from dataclasses import dataclass

import pyro
import torch
from torch import Tensor

from .._util.modes import ordinary_torch
from .._util.progress import progress_bar
from ..mcmc.result import MCMCResult, stretch_length
from ..mcmc.sampler import VectorizedKernel
from ..mcmc.site_series import site_series, stacked
from ..sampling.burn_in import BUDGET, burn_in_length, own_random_numbers, superchain_size, until_converged
from ..sampling.convergence import correlation_times, critical_value, standardized
from ..sampling.starts import dispersed_given

_CHAINS, _FEWEST_CHAINS = 128, 16  # more would see smaller differences, and cost in proportion
_ROWS = 2**13  # of a plate, in all the chains
_LEAST_BUDGET, _MOST_BUDGET = 256, 2**15  # steps
_SAME = 0.1  # standard deviations between two means that count as agreement
_ROUNDING = 1e-5


@dataclass(frozen=True)
class FreshChains:
    """How fresh chains from dispersed starts fared, and whether they ended where the run did."""

    chains: int
    sweeps: int
    mixed: bool
    differing: tuple[str, ...] = ()  # the series on which the fresh chains and the run disagree
    burn_in: float = 0.0  # in draws
    slower: bool = False  # whether that is longer than the whole run

    @property
    def agrees(self) -> bool:
        return self.mixed and not self.differing and not self.slower


def needs_fresh_chains(run: MCMCResult) -> bool:
    """Whether fresh chains would have any start that is better than the run's own."""
    if not run.dispersed or run.kernel is None:
        return True
    target, chains = run.kernel.target, _size(run, run.kernel)[0]
    if target and (target.rows > 1 or any(mask is not None for mask in target.clamp)):
        return True
    return int(run.superchains.max()) < (chains - 1) // superchain_size(chains)


def _starts(kernel: VectorizedKernel, superchains: Tensor) -> dict[str, Tensor]:
    """A dispersed start for each superchain. Those of one RBM are spread over its modes given the evidence."""
    count, target = int(superchains[-1]) + 1, kernel.target
    starts = kernel.starts(count)
    if target and target.visible in starts:
        v = dispersed_given(target.machine, count, target.rows, target.clamp, target.values)
        if target.clamp.visible is not None and target.values[0] is not None:
            v = target.values[0].to(v).where(target.clamp.visible, v)
        starts[target.visible] = v.to(starts[target.visible]).view_as(starts[target.visible])
    return {name: values[superchains] for name, values in starts.items()}


def _mean_and_error(series: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each series' mean, its variance, and the variance of that mean."""
    time, precise = correlation_times(standardized(series))[0], series.double()
    variance = precise.var((0, 1))
    return precise.mean((0, 1)), variance, variance * time / series[..., 0].numel()


def _size(run: MCMCResult, kernel: VectorizedKernel) -> tuple[int, int]:
    """The chains and the most steps of the check. Costly chains are fewer, and give up sooner."""
    if kernel.target is None:
        chains, factor = _FEWEST_CHAINS, 2
    elif run.is_tempered:
        chains, factor = 2 * _FEWEST_CHAINS, 4
    else:
        chains, factor = min(max(_ROWS // kernel.target.rows, _FEWEST_CHAINS), _CHAINS), 8
    steps = run.dropped + run.length
    budget = max(min(factor * steps, BUDGET // run.sweeps), 2 * steps, _LEAST_BUDGET)
    return chains, min(budget, _MOST_BUDGET)


def run_fresh_chains(
    run: MCMCResult, kernel: VectorizedKernel, series: dict[str, Tensor], progress: bool
) -> FreshChains:
    """Run fresh chains until they pass the burn-in test, and compare their means with those of the run's `series`.

    They are given up after a few times the run's length.
    """
    chains, budget = _size(run, kernel)
    from_sites = kernel.target is None or "energy" not in series
    stride, stretches = stretch_length(kernel, chains), []
    layers = {kernel.target.visible, kernel.target.hidden} if kernel.target else set()
    with (
        ordinary_torch(
            default_device=not kernel.sites.keys() <= layers
        ),  # other sites replay the user's model
        own_random_numbers(next(iter(series.values())).device),
        pyro.poutine.block(),
        pyro.validation_enabled(False),
        progress_bar(None, "Checking from dispersed starts", "draws", progress) as bar,
    ):
        superchains = torch.arange(chains, device="cpu") // superchain_size(chains)
        sampler, names = kernel.sampler(_starts(kernel, superchains)), list[str]()

        def advance(steps: int) -> Tensor:
            parts = []
            for made in range(0, steps, stride):
                count = min(stride, steps - made)
                draws = sampler.advance(count, kernel.sites if from_sites or count == 1 else (), warmup=True)
                found = draws.series | site_series(draws.sites) if from_sites else draws.series
                names[:] = found
                parts.append(stacked(found))
                bar.update(count)
            stretches.append(torch.cat(parts, 1))
            return stretches[-1]

        steps = until_converged(advance, superchains, budget)
    if steps is None:
        return FreshChains(chains, budget * run.sweeps, mixed=False)

    shared = [name for name in names if name in series]
    ours = _mean_and_error(stacked({name: series[name] for name in shared}))
    theirs = _mean_and_error(stretches[-1][..., [names.index(name) for name in shared]])
    noise = critical_value(len(shared)) * (ours[2] + theirs[2]).sqrt()
    limit = torch.maximum(noise, _SAME * theirs[1].sqrt()) + _ROUNDING * theirs[0].abs()
    differing = tuple(name for name, far in zip(shared, (ours[0] - theirs[0]).abs() > limit) if far)
    burn_in = burn_in_length(torch.cat(stretches, 1)).advised
    return FreshChains(
        chains, steps * run.sweeps, True, differing, burn_in, burn_in > run.dropped + run.length
    )
