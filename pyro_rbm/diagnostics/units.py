"""Check every single unit, and tell one that is saturated from one that is stuck."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._util.modes import ordinary_torch
from ..backends.reference import ReferenceChains
from ..mcmc.machine_sampler import tiled
from ..mcmc.result import MCMCResult
from ..mcmc.sampler import Target
from ..sampling.burn_in import own_random_numbers
from .runs import layer_values

_HELD = 2**18  # numbers converted to floats at once, which then stay in the cache
_SWEPT = 2**21  # units whose conditionals are looked at
_FEWEST_DRAWS = 20
_STUCK = 0.5  # of a unit's variance, persisting between chains from the first quarter to the last
_ONE_CHAIN = 0.25  # that variance times the chains, in a discrete unit: one stuck chain gives 0.5 to 1
_SATURATED = 0.01  # chance of changing in a sweep
_SURE = 20  # changes in a trial sweep that prove that a unit can move


@dataclass
class UnitFindings:
    """For each site, the numbers of its units of each kind, counted in row-major order."""

    stuck: dict[str, list[int]] = field(default_factory=dict)
    saturated: dict[str, list[int]] = field(default_factory=dict)
    constant: dict[str, list[int]] = field(default_factory=dict)  # and the conditional is not known
    not_finite: dict[str, list[int]] = field(default_factory=dict)


def _moments(run: MCMCResult, name: str, start: int) -> tuple[Tensor, Tensor]:
    """Each unit's variance, and the covariance over chains of its means in the first and last quarter."""
    quarter = max((run.length - start) // 4, 1)
    ends = (start, start + quarter, run.length - quarter, run.length)
    parts = [list(run.pieces("sites", name, a, b)) if b > a else [] for a, b in zip(ends, ends[1:])]
    origin = parts[0][0][0, 0].flatten().to(torch.promote_types(run.sites[name].dtype, torch.float32))
    longest = max(piece.shape[1] for part in parts for piece in part)
    held = _HELD if origin.is_cpu else 256 * _HELD
    stride, depth = max(held // (longest * len(origin)), 1), max(held // len(origin), 1)
    totals = origin.new_zeros(5, len(origin), dtype=torch.float64)
    for chain in range(0, run.chains, stride):
        sums = origin.new_zeros(4, min(stride, run.chains - chain), len(origin))
        for number, part in enumerate(parts):
            for block in (block for piece in part for block in piece[chain : chain + stride].split(depth, 1)):
                x = block.reshape(*block.shape[:2], -1).to(origin.dtype, copy=True).sub_(origin)
                sums[number] += x.sum(1)
                sums[3] += x.square_().sum(1)
        first, middle, last, squares = sums.double()
        totals += torch.stack([first, last, first * last, first + middle + last, squares]).sum(1)
    first, last, product, total, squares = totals / run.chains
    draws = run.length - start
    return squares / draws - (total / draws) ** 2, (product - first * last) / quarter**2


def _changes(run: MCMCResult, target: Target) -> tuple[dict[str, Tensor], int]:
    """Each unit's rate of change in a fresh sweep from some draws (NaN if clamped), and their number."""
    count = max(min(_SWEPT // (target.rows * sum(target.machine.weights.shape)), 4096), 1)
    machine, clamp = tiled(target, 1)
    with own_random_numbers(machine.weight.device):
        before = layer_values(target, run.chosen(count, by_chain=False))
        chains = ReferenceChains(machine, *before, clamp)
        chains.run(1)
    rates = {}
    for name, old, new, mask in zip((target.visible, target.hidden), before, chains.state(), clamp):
        rate = (old != new).double().mean(0)
        rates[name or ""] = (rate if mask is None else rate.masked_fill(mask, torch.nan)).flatten()
    return rates, min(count, run.chains * (run.length - run.warmup))


@ordinary_torch()
def check_units(run: MCMCResult, start: int) -> UnitFindings:
    """Sort the units of the kept sites, by their draws from `start` on.

    A unit is stuck if chains keep different values of it, or if it stays put although its conditional says
    that it should move. It is saturated if its conditional is nearly always near certainty, and chains agree.
    """
    units, target, names = UnitFindings(), run.kernel.target if run.kernel else None, run.names("sites")
    has_layer = target and (target.visible in names or target.hidden in names)
    rates, trials = _changes(run, target) if target and has_layer else ({}, 0)
    for name in names:
        first = max(start, run.first("sites", name))
        variance, persistent = _moments(run, name, first)
        discrete = not run.sites[name].storage.is_floating_point
        stuck = (persistent > _STUCK * variance) & (persistent > discrete * _ONE_CHAIN / run.chains)
        stuck &= run.length - first >= _FEWEST_DRAWS
        kinds = {"not_finite": ~variance.isfinite(), "constant": variance == 0}
        if name in rates:
            # In equilibrium, a discrete unit changes with a probability of at most twice its variance.
            still = rates[name] > 8 * variance if discrete else variance == 0
            stuck |= still & (rates[name] * trials >= _SURE)
            kinds = {"not_finite": kinds["not_finite"], "saturated": (rates[name] < _SATURATED) & ~stuck}
        for kind, mask in (kinds | {"stuck": stuck}).items():
            if mask.any():
                getattr(units, kind)[name] = mask.nonzero()[:, 0].tolist()
    return units
