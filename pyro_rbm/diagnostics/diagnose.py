"""Have these chains mixed, how long is their burn-in, and what should be done now?"""

import math
from typing import Any

from torch import Tensor

from .._util.modes import ordinary_torch
from ..mcmc.result import MCMCResult, same_starts
from ..mcmc.site_series import Functions, stacked
from ..sampling.burn_in import burn_in_length
from ..sampling.convergence import FEWEST_DRAWS, Findings, effective_sample_size, examine
from . import wording
from .bridge import rank_rhat
from .fresh_chains import needs_fresh_chains, run_fresh_chains
from .report import Report, SeriesReport
from .runs import run_of
from .units import check_units

_TRANSIENT = 0.1  # the share of the kept draws that may be visibly out of equilibrium
_APART = 0.5  # a correlation across the run above which chains are taken to sit in different modes
_HIGH_RHAT = 1.02  # a plain R-hat that would worry the reader of a converged run's report
_UNCHECKED_CHAINS = 4  # that another package's kernel needs, since it cannot be run from fresh starts


@ordinary_torch(default_device=True)
def diagnose(mcmc: Any, *, series: Functions | None = None, progress: bool = True) -> Report:
    """Say whether the chains have mixed, how many sweeps of burn-in they need, and what to do now.

    The verdict rests on a few series that expose slow modes, on every single unit that was kept, and on fresh
    chains that this call runs, unless the run's own starts were as widely spread. It leaves the run and
    Pyro's random numbers as they were.

    >>> from pyro_rbm import RBM, BlockGibbs, VectorizedMCMC
    >>> mcmc = VectorizedMCMC(BlockGibbs(RBM(6, 4)), num_samples=100, num_chains=64)
    >>> mcmc.run()
    >>> diagnose(mcmc).converged
    True

    Args:
        mcmc: A `VectorizedMCMC` or a `pyro.infer.MCMC` that has been run.
        series: Further series by name. Each is a function from a dict of the kept sites, with shape
            (draws, ...), to one number for each draw.
        progress: Show a progress bar if the fresh chains take long.
    """
    run = run_of(mcmc, series)
    # A few kept draws are judged together with the end of a long warm-up.
    recorded = max(run.first("series", name) for name in run.names("series"))
    start = max(min(run.warmup, run.length // 2), recorded)
    if run.length - start < FEWEST_DRAWS:
        return Report(False, wording.size(run), wording.longer(run), problems=[wording.TOO_SHORT])
    values = run.series(start)
    findings, units = examine(stacked(values), run.superchains), check_units(run, start)
    of_units = wording.of_units(units, run)
    problems = wording.of_series(findings, list(values)) + of_units
    notes, advice = wording.notes(run, units), wording.longer(run)
    if units.stuck or _sit_apart(findings):
        advice = wording.apart(run)
    if units.not_finite or findings.failures["finite"].any():
        advice = wording.NOT_FINITE

    needed = None  # draws of burn-in
    if not of_units and (findings.passed or _settles_later(run, start)):
        whole = [name for name in values if not run.first("series", name)]
        burn_in = burn_in_length(stacked({name: run.joined("series", name, 0) for name in whole}))
        needed = None if run.dropped else burn_in.advised
        if problems or burn_in.seen - run.warmup > _TRANSIENT * (run.length - run.warmup):
            problems.insert(0, wording.SHORT_WARMUP)
            advice = wording.discard(run, burn_in.advised)

        if run.kernel and needs_fresh_chains(run, run.kernel):
            settled = run.series(max(start, run.length // 2)) if problems else values
            fresh = run_fresh_chains(run, run.kernel, settled, progress)
            (notes if fresh.agrees else problems).append(fresh.outcome)
            needed = max(needed or 0, fresh.burn_in or 0) if fresh.agrees else None
            if not fresh.agrees:
                advice = wording.apart(run) if fresh.burn_in is None else wording.discard(run, fresh.burn_in)
        elif not run.kernel and (run.chains < _UNCHECKED_CHAINS or _began_together(mcmc)):
            problems.append(wording.UNCHECKED)
            needed, advice = None, wording.DISPERSE

    rows = {name: _row(x, findings, k, run) for k, (name, x) in enumerate(run.series(run.warmup).items())}
    if not problems and any(row.rhat > _HIGH_RHAT for row in rows.values()):
        notes.append(wording.SHORT_CHAINS)
    time = float(findings.time.max())
    thinning = None if problems else round(time) * run.sweeps
    return Report(
        converged=not problems,
        run=wording.size(run),
        advice=advice if thinning is None else wording.use(run, time, thinning),
        burn_in=None if needed is None else math.ceil(needed) * run.sweeps,
        autocorrelation_time=time * run.sweeps,
        thinning=thinning,
        problems=problems,
        series=rows,
        stuck_units=units.stuck,
        saturated_units=units.saturated,
        notes=notes,
    )


def _sit_apart(findings: Findings) -> bool:
    """Whether the checks fail as they do for chains in different modes, and not just for a short run."""
    remembered = findings.failures["memory"] | findings.failures["starts"]
    return bool((remembered & (findings.persistence > _APART) | findings.failures["outlier"]).any())


def _settles_later(run: MCMCResult, start: int) -> bool:
    """Whether the second half of the run passes, although the stretch from `start` does not."""
    half = run.length // 2
    enough = start < half <= run.length - FEWEST_DRAWS
    return enough and examine(stacked(run.series(half)), run.superchains).passed


def _began_together(mcmc: Any) -> bool:
    """Whether Pyro's driver gave all chains of another package's kernel the same start."""
    given = mcmc.sampler.initial_params
    # Chains in parallel processes all get the last chain's start.
    return bool(given) and (hasattr(mcmc.sampler, "workers") or not same_starts(given).any())


def _row(values: Tensor, findings: Findings, column: int, run: MCMCResult) -> SeriesReport:
    return SeriesReport(
        mean=float(values.double().mean()),
        sd=float(values.double().std(correction=0)),
        rhat=rank_rhat(values),
        nested_rhat=float(findings.nested_rhat[column]),
        ess=float(effective_sample_size(stacked({"": values}))),
        time=float(findings.time[column]) * run.sweeps,
        failed=tuple(check for check, failed in findings.failures.items() if failed[column]),
    )
