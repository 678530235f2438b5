"""The diagnostic dashboard."""

from typing import Any

import numpy as np
import torch
from pyro.ops.stats import split_gelman_rubin
from torch import Tensor

from .._util.modes import ordinary_torch
from ..diagnostics.bridge import plot_ranks
from ..diagnostics.canvas import literal, subplots
from ..diagnostics.diagnose import diagnose
from ..diagnostics.report import Report
from ..diagnostics.runs import run_of
from ..mcmc.result import MCMCResult
from ..mcmc.site_series import Functions, stacked
from ..sampling import convergence
from ..sampling.convergence import FEWEST_DRAWS, NESTED_LIMIT, standardized

_TRACES, _TRACED_CHAINS, _TRACED_POINTS, _RANKED_CHAINS = 3, 8, 1000, 4
_CHECKPOINTS, _RANKED_DRAWS = 24, 20


def dashboard(mcmc: Any, report: Report | None = None, *, series: Functions | None = None) -> Any:
    """Traces with the burn-in marked, R-hat by sweep, autocorrelation and ranks, under the verdict.

    The traces are of the energy, of the slowest series, and of any that you pass.

    >>> from pyro_rbm import RBM, BlockGibbs, VectorizedMCMC
    >>> mcmc = VectorizedMCMC(BlockGibbs(RBM(6, 4)), num_samples=100, num_chains=64)
    >>> mcmc.run()
    >>> len(dashboard(mcmc).axes)
    6

    Args:
        mcmc: A `VectorizedMCMC` or a `pyro.infer.MCMC` that has been run.
        report: The result of `diagnose`, if you have it already.
        series: Further series, as for `diagnose`.
    """
    run, report = run_of(mcmc, series), diagnose(mcmc, series=series) if report is None else report
    return _dashboard(run, report, list(series or ()))


@ordinary_torch()
def _dashboard(run: MCMCResult, report: Report, asked: list[str]) -> Any:
    if run.length - run.warmup < FEWEST_DRAWS:
        raise ValueError(
            f"The dashboard needs at least {FEWEST_DRAWS} draws of each chain. Raise num_samples."
        )
    first = max(run.first("series", name) for name in run.names("series"))
    values = {name: x.cpu() for name, x in run.series(first).items()}
    sweeps = (run.dropped + first + 1 + np.arange(run.length - first)) * run.sweeps
    slowest = sorted((name for name in report.series if name in values), key=lambda x: -report.series[x].time)
    shown = list(dict.fromkeys([next(iter(values)), slowest[0], *asked, *slowest]))[:_TRACES]

    figure, axes = subplots(2, 3, (13, 6.5))
    for panel, name in zip(axes[0], shown):
        _trace(panel, values[name], sweeps, (run.dropped + run.warmup) * run.sweeps, report.burn_in)
        panel.set(xlabel="sweep", title=literal(name))
    for panel in axes[0, len(shown) :]:
        panel.set_visible(False)
    axes[0, 0].legend(fontsize="small")
    _rhat_by_sweep(axes[1, 0], stacked(values), sweeps, run)
    kept = {name: x[:, run.warmup - first :] for name, x in values.items()}
    correlated = {name: kept[name] for name in [*shown, *slowest[:5]]}
    _autocorrelation(axes[1, 1], correlated, run, report)
    _ranks(axes[1, 2], kept[slowest[0]], slowest[0], (report.thinning or 1) // run.sweeps)
    figure.suptitle(report.headline, fontweight="bold")
    return figure


def _trace(panel: Any, values: Tensor, sweeps: np.ndarray, warmup: int, burn_in: int | None) -> None:
    step = -(-len(sweeps) // _TRACED_POINTS)
    # The chains range from the lowest mean to the highest, so that one that is stuck is among them.
    places = torch.linspace(0, len(values) - 1, min(_TRACED_CHAINS, len(values))).round().long()
    panel.plot(sweeps[::step], values[values.mean(1).argsort()[places], ::step].T, linewidth=0.5, alpha=0.6)
    panel.plot(sweeps[::step], values[:, ::step].mean(0), color="black", label="mean of all chains")
    if warmup:
        panel.axvspan(0, warmup, color="0.92", zorder=0, label="warm-up")
    if burn_in is not None:
        panel.axvline(burn_in, color="crimson", linestyle="--", label="burn-in")


def _ranks(panel: Any, values: Tensor, name: str, thinning: int) -> None:
    """ArviZ's test assumes independent draws, so they are thinned, and chains are not picked by their values."""
    parts = "halves" if len(values) == 1 else "chains"
    if len(values) == 1:
        values = values[0, : values.shape[1] // 2 * 2].reshape(2, -1)
    step = max(min(thinning, values.shape[1] // _RANKED_DRAWS), 1)
    some = values[:: max(len(values) // _RANKED_CHAINS, 1), ::step][:_RANKED_CHAINS]
    shuffle = torch.randperm(some.numel(), generator=torch.Generator().manual_seed(0))  # breaks ties fairly
    order = shuffle[some.flatten().cpu()[shuffle].argsort(stable=True)]
    plot_ranks(order.argsort().view(some.shape).float(), panel)
    panel.set_title(f"ranks of {literal(name)} in {len(some)} {parts}", fontsize="large")
    for label in (panel.xaxis.label, panel.yaxis.label):
        label.set_fontsize("medium")


def _rhat_by_sweep(panel: Any, values: Tensor, sweeps: np.ndarray, run: MCMCResult) -> None:
    checkpoints = np.geomspace(min(2 * FEWEST_DRAWS, len(sweeps)), len(sweeps), _CHECKPOINTS)
    ends = np.unique(checkpoints.round().astype(int))
    rhats: dict[str, Any] = {"split": split_gelman_rubin}
    if convergence.is_nested(run.superchains):
        rhats["nested"] = lambda scores: convergence.nested(scores, run.superchains).rhat
    halves = (standardized(values[:, min(end // 2, end - FEWEST_DRAWS) : end]) for end in ends)
    worst = np.array([[float(rhat(half).nan_to_num(1).max()) for rhat in rhats.values()] for half in halves])
    for label, curve in zip(rhats, worst.T):
        panel.loglog(sweeps[ends - 1], np.clip(curve - 1, 1e-4, 1e2), marker=".", label=label)
    panel.axhline(NESTED_LIMIT - 1, color="0.4", linestyle=":", label=f"{NESTED_LIMIT}")
    panel.set(xlabel="sweep", ylabel=r"$\hat R - 1$", title="worst R-hat of the latest half")
    panel.legend(fontsize="small")


def _autocorrelation(panel: Any, values: dict[str, Tensor], run: MCMCResult, report: Report) -> None:
    rho = convergence.autocorrelation(standardized(stacked(values)))
    lags = min(max(round(3 * (report.autocorrelation_time or 0) / run.sweeps), 10), len(rho) // 2 + 1)
    lines = panel.plot(np.arange(lags) * run.sweeps, rho[:lags])
    panel.axhline(0, color="0.4", linewidth=0.5)
    panel.set(xlabel="lag in sweeps", title="autocorrelation about the common mean")
    panel.legend(lines, map(literal, values), fontsize="small")
