"""Run chains until they pass the convergence test, and say afterwards how long the burn-in was."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from .._util.progress import progress_bar
from .._util.randomness import seeded
from ..backends import Chains
from .convergence import FEWEST_DRAWS, correlation_times, examine, standardized
from .series import MonitoredSeries

BUDGET = 2**16  # sweeps
CLOSE = 0.05  # the distance from equilibrium at which burn-in ends
_SEED = 0x9E3779B9
_FIRST_STRETCH = 16  # steps before the first test; fewer would waste tests that cannot pass
_POINTS = 64  # recorded in each stretch; more would cost memory and show no slower mode
_KOLMOGOROV = 2.2  # the critical value of Kolmogorov's statistic at one in 10,000
_ISOLATED = 2.7  # and at one in a million, for a gap that follows none, since the true distance never rises
_QUANTILES = 15  # at which two distribution functions are compared
_HELD = 2**20  # draws of one series that enter the estimate


class NotConvergedError(RuntimeError):
    """Chains did not pass the burn-in test within their budget."""


def own_random_numbers(device: torch.device) -> AbstractContextManager[None]:
    """A fixed stream for checks, which leaves the caller's untouched and is unlikely to be the same one."""
    return seeded(_SEED, device)


def superchain_size(chains: int) -> int:
    """How many chains share each start: about half the root of their number, or a divisor near that."""
    most = max(math.isqrt(chains) // 2, 1)
    return next((size for size in range(most, most // 2, -1) if chains % size == 0), most)


def until_converged(advance: Callable[[int], Tensor], superchains: Tensor, budget: int) -> int | None:
    """Double the run's length until its second half passes the test.

    Args:
        advance: Makes so many more steps, and returns the (chain, draw, series) along them, thinned or not.
        superchains: (chains,) the number of each chain's start.

    Returns:
        The steps that were made, or None if `budget` of them were made in vain.
    """
    halvings = max(int(math.log2(budget / _FIRST_STRETCH)), 1)  # so that the last test ends the budget
    made = 0
    for end in (budget >> k for k in range(halvings, -1, -1)):
        if end > made:
            stretch = advance(end - made)
            if made and stretch.shape[1] >= FEWEST_DRAWS and examine(stretch, superchains).passed:
                return end
            made = end
    return None


def settle(
    chains: Chains, rows: int = 1, group: int = 1, budget: int = BUDGET, progress: bool = False
) -> int | None:
    """Advance chains from dispersed starts until they pass the test.

    Args:
        chains: Laid out as (copy, row). Each row may have its own evidence, and is tested on its own.
        group: How many consecutive copies share a start.

    Returns:
        The sweeps that were run, or None if the budget ended first.
    """
    monitored, copies = MonitoredSeries(chains.machine, chains.clamp), chains.count // rows
    with progress_bar(None, "Burning in", "sweeps", progress) as bar:

        def advance(sweeps: int) -> Tensor:
            every = max(sweeps // _POINTS, 1)
            series = monitored.series(chains.run(sweeps, record=monitored.record(every)))
            bar.update(sweeps)
            by_row = torch.stack(list(series.values()), -1).unflatten(0, (copies, rows))
            return by_row.transpose(1, 2).flatten(2)

        return until_converged(advance, torch.arange(copies) // group, budget)


class BurnIn(NamedTuple):
    """Two lengths of burn-in, in draws."""

    seen: float  # draws that were visibly out of equilibrium, and their tail
    advised: float  # at least one relaxation time: a start can be further off than a few series reveal


def burn_in_length(series: Tensor) -> BurnIn:
    """The draws that a whole run, whose second half is in equilibrium, took to come within `CLOSE` of it.

    The distance is Kolmogorov's, between all chains at one time and the second half. It is followed down to
    the noise, and from there extrapolated at the chains' slowest rate of relaxation.
    """
    stride = min(-(-series[..., 0].numel() // _HELD), max(len(series) // 256, 1))
    scores = standardized(series[::stride])
    chains, draws, _ = scores.shape
    settled = scores[:, draws // 2 :]
    times, relaxations = correlation_times(standardized(settled))
    relaxation = float(relaxations.max())

    pool = settled.flatten(0, 1)
    pool = pool[:: max(len(pool) // 2**15, 1) | 1].sort(0).values
    places = torch.arange(1, _QUANTILES + 1, device=pool.device) * len(pool) // (_QUANTILES + 1)
    edges = pool[places] + 1e-3 * pool.std(0)  # clear of the rounding in a value that recurs
    reference = (pool[:, None] <= edges).float().mean(0)

    def excess(start: int, width: int) -> Tensor:
        """(quantile, series) the distribution function of these draws, less the second half's."""
        window = scores[:, start : start + width : width // 16 + 1].flatten(0, 1)
        return (window[:, None] <= edges).float().mean(0) - reference

    seen, start, critical = 0.0, 0, _KOLMOGOROV
    while start < draws // 2:
        width = min(start // 4 + 1, draws // 2 - start)
        effective = chains * (width / times).clamp(1, min(width, 16))
        noise = critical * (1 / effective + times / (chains * settled.shape[1]) + 1 / len(pool)).sqrt()
        gap, start = excess(start, width), start + width
        gap *= gap.abs() > noise.clamp(min=CLOSE)
        critical = _KOLMOGOROV if gap.any() else _ISOLATED
        if gap.any():
            # What is left is measured afresh in the draws that follow. The gap itself was picked for its
            # size, and may belong to a fast transient.
            worst, ahead = gap.abs().argmax(), max(round(relaxation / 2), 1)
            left = float((excess(start, ahead) * gap.sign()).flatten()[worst])
            seen = start + 1 + (ahead / 2 + relaxation * math.log(left / CLOSE) if left > CLOSE else 0)
    return BurnIn(seen, max(seen, relaxation, 1.0))
