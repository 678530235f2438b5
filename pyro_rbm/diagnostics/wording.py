"""The sentences of a report."""

import math

from torch import Tensor

from ..mcmc.result import MCMCResult
from ..sampling.convergence import FEWEST_DRAWS, FEWEST_EFFECTIVE, Findings
from .report import counted, listed, sweeps
from .units import UnitFindings

TOO_SHORT = f"The run is too short to tell: it needs {FEWEST_DRAWS} draws at the very least."
SHORT_WARMUP = "The chains settled, but too late: the first kept draws still depend on the starts."
NOT_FINITE = "Find where the NaN or infinity comes from: in the model, its data, or a series of your own."
UNCHECKED = (
    "The chains are few or began in one place, and this kernel cannot be run from dispersed starts to check "
    "them. They may have missed a mode."
)
DISPERSE = "Run four chains or more, from different starts."
SHORT_CHAINS = "Plain R-hat is high only because each chain is short. Together they are in equilibrium."


def size(run: MCMCResult) -> str:
    thinned = f", {sweeps(run.sweeps)} apart" * (run.sweeps > 1)
    return (
        f"{counted(run.chains, 'chain')} of {counted(run.length - run.warmup, 'draw')}{thinned}, "
        f"after {sweeps((run.dropped + run.warmup) * run.sweeps)} of warm-up"
    )


def of_series(findings: Findings, names: list[str]) -> list[str]:
    def worst(check: str, measure: Tensor) -> tuple[float, str]:
        column = int(measure.abs().masked_fill(~findings.failures[check], -1).argmax())
        return float(measure[column]), names[column]

    failed = {check: [n for n, bad in zip(names, mask) if bad] for check, mask in findings.failures.items()}
    sentences = {
        "finite": f"There are NaN or infinite values in {listed(failed['finite'])}.",
        "starts": "Chains still resemble their starts: nested R-hat is {:.3f} for {}.".format(
            *worst("starts", findings.nested_rhat)
        ),
        "memory": "Chains stay put: their first and last quarters correlate at {:.2f} in {}.".format(
            *worst("memory", findings.persistence)
        ),
        "outlier": f"A chain stays far from the others in {listed(failed['outlier'])}.",
        "drift": "The chains are still drifting, by {:+.2f} standard deviations in {}.".format(
            *worst("drift", findings.drift)
        ),
        "effective": f"There are under {FEWEST_EFFECTIVE} effective draws of {listed(failed['effective'])}: "
        "too few to tell.",
    }
    return [sentence for check, sentence in sentences.items() if failed[check]]


def of_units(units: UnitFindings, run: MCMCResult) -> list[str]:
    def label(site: str, number: int) -> str:
        names = run.sites[site].units if len(run.sites[site].shape) == 1 else None
        return f"{site}[{names[number] if names else number}]"

    kinds = {"NaN or infinite": units.not_finite, "Stuck": units.stuck}
    if run.kernel is None:
        kinds["Never changing, which may mean stuck"] = units.constant
    return [
        f"{kind}: {listed([label(site, number) for site in found for number in found[site]])}."
        for kind, found in kinds.items()
        if found
    ]


def notes(run: MCMCResult, units: UnitFindings) -> list[str]:
    found = []
    if count := sum(map(len, units.saturated.values())):
        found.append(
            f"Saturated, which is harmless: {counted(count, 'unit')} with a conditional near 0 or 1."
        )
    if run.kernel and (count := sum(map(len, units.constant.values()))):
        found.append(f"Observed or saturated: {counted(count, 'unit')} with one value in every draw.")
    if not run.names("sites"):
        found.append("No sites were kept, so single units were not checked.")
    stats = run.names("stats")
    if run.is_tempered:
        rates = run.joined("stats", "swap_rate", run.warmup).mean((0, 1))
        trips = int(run.joined("stats", "round_trips", run.length - 1).sum())
        found.append(
            f"Tempering: {len(rates) + 1} rungs, swap rates from {rates.min():.2f} to {rates.max():.2f}, "
            f"{counted(trips, 'round trip')}."
        )
    if "acceptance_rate" in stats:
        found.append(f"Acceptance rate: {run.joined('stats', 'acceptance_rate', run.warmup).mean():.2f}.")
    if "diverging" in stats and (count := int(run.joined("stats", "diverging", run.warmup).sum())):
        found.append(f"NUTS reported {counted(count, 'divergence')}.")
    return found


def longer(run: MCMCResult) -> str:
    steps = max(4 * (run.dropped + run.length), 100)
    return (
        f'Run longer: try {steps:,} warm-up steps or warmup_steps="auto", or continue a VectorizedMCMC with '
        f"mcmc.extend({steps}, discard=True)."
    )


def apart(run: MCMCResult) -> str:
    if run.is_tempered:
        return (
            f"Chains sit in different modes despite tempering. Add rungs if swap rates are low. {longer(run)}"
        )
    if run.kernel and run.kernel.target:
        return (
            "Chains sit in different modes, or cross between them too slowly for a run of this length. Use "
            "ParallelTempering(model) as the kernel, or run very much longer with a larger sweeps=."
        )
    return f"Chains sit in different modes, or cross between them too slowly. {longer(run)}"


def discard(run: MCMCResult, burn_in: float) -> str:
    steps = max(2 * (run.dropped + math.ceil(burn_in)), 2 * run.warmup)
    return (
        f"Run again with warmup_steps={steps} or more, or continue a VectorizedMCMC with "
        f"mcmc.extend({run.length - run.warmup}, discard=True)."
    )


def use(run: MCMCResult, time: float, thinning: int) -> str:
    effective = run.chains * (run.length - run.warmup) / time
    advice = f"Use the draws: they are worth about {max(effective, run.chains):,.0f} independent ones."
    thin = run.kernel and thinning > run.sweeps
    return f"{advice} For nearly independent draws, set sweeps={thinning}." if thin else advice
