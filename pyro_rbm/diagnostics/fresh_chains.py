"""Fresh chains from dispersed starts, for a run whose own starts cannot reveal a second mode."""

from typing import NamedTuple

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
from .report import listed, sweeps

_CHAINS, _FEWEST_CHAINS = 128, 16  # more would see smaller differences, and cost in proportion
_ROWS = 2**13  # of a plate, in all the chains
_LEAST_BUDGET, _MOST_BUDGET = 256, 2**15  # steps
_SAME = 0.1  # standard deviations between two means that count as agreement
_ROUNDING = 1e-5  # of a mean, as a share of its size


class FreshChains(NamedTuple):
    """How fresh chains from dispersed starts fared."""

    outcome: str  # a sentence for the report
    burn_in: float | None = None  # in draws, or None unless they mixed and ended where the run did
    agrees: bool = False  # whether the run was also longer than that burn-in


def needs_fresh_chains(run: MCMCResult, kernel: VectorizedKernel) -> bool:
    """Whether fresh chains would have any start that is better than the run's own."""
    target, chains = kernel.target, _size(run, kernel)[0]
    has_evidence = target is not None and (target.rows > 1 or any(mask is not None for mask in target.clamp))
    fewer_starts = int(run.superchains.max()) < (chains - 1) // superchain_size(chains)
    return not run.dispersed or has_evidence or fewer_starts


def _starts(kernel: VectorizedKernel, superchains: Tensor) -> dict[str, Tensor]:
    """A dispersed start for each superchain. Those of one RBM are spread over its modes given the evidence."""
    starts = kernel.starts(int(superchains[-1]) + 1)
    return {name: values[superchains] for name, values in starts.items()}


def _differing(ours: dict[str, Tensor], fresh: dict[str, Tensor]) -> list[str]:
    """The series whose two means are further apart than noise, and than `_SAME` standard deviations."""
    names = [name for name in fresh if name in ours]
    sides = [stacked({name: side[name] for name in names}) for side in (ours, fresh)]
    variances, means = zip(*(torch.var_mean(x.double(), (0, 1)) for x in sides))
    effective = [x[..., 0].numel() / correlation_times(standardized(x))[0] for x in sides]
    noise = critical_value(len(names)) * (variances[0] / effective[0] + variances[1] / effective[1]).sqrt()
    limit = torch.maximum(noise, _SAME * variances[1].sqrt()) + _ROUNDING * means[1].abs()
    return [name for name, far in zip(names, (means[0] - means[1]).abs() > limit) if far]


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
    replays_model = not kernel.target or kernel.sites.keys() - {kernel.target.visible, kernel.target.hidden}
    with (
        ordinary_torch(default_device=bool(replays_model)),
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

    fresh = f"{chains} fresh chains from dispersed starts"
    if steps is None:
        spent = sweeps(budget * run.sweeps)
        return FreshChains(f"{fresh} had not mixed after {spent}, so yours may have missed a mode.")
    if differing := _differing(series, dict(zip(names, stretches[-1].unbind(2)))):
        return FreshChains(f"{fresh} settled elsewhere: they differ from yours in {listed(differing)}.")
    burn_in = burn_in_length(torch.cat(stretches, 1)).advised
    if burn_in > run.dropped + run.length:
        slower = f"{fresh} took longer to settle than your whole run, which may have missed a slow mode."
        return FreshChains(slower, burn_in)
    return FreshChains(f"Checked against {fresh}, which agree.", burn_in, agrees=True)
