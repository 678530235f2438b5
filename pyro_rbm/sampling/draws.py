"""Draws from the ends of Markov chains, plain or tempered."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import backends
from .._util.progress import progress_bar
from ..backends import NO_CLAMP, Chains
from ..core.cache import once_per_machine
from ..core.machine import Machine
from .burn_in import own_random_numbers, settle
from .starts import dispersed, from_rows
from .tempered_chains import Path, TemperedChains, pilot_copies, tuned_path

# Sweeps that the burn-in test may take. Annealing is the quicker way to sample a model that needs more.
_BUDGET, _TEMPERED_BUDGET = 2**10, 2**13
_STARTS, _TEMPERED_STARTS, _GROUP = 32, 16, 4  # the test's superchains, and the chains of each
_WORK = 2**39  # chains × sweeps × weights that one test may take, which is some seconds on two cores
_BATCH = 2**22  # units of all the chains that run at once


class _Pilot(NamedTuple):
    """Chains that passed the test."""

    ends: Tensor
    sweeps: int
    path: Path | None  # if they were tempered


def affordable_sweeps(machine: Machine, chains: int) -> int:
    """How long so many chains may run in a test whose failure must come soon."""
    work = chains * (machine.weight.numel() + 100 * sum(machine.weights.shape))
    return max(_WORK * (1 if machine.weight.is_cpu else 64) // work, 256)


def _path(machine: Machine, data: Tensor | None) -> Path:
    return tuned_path(backends.start(machine, dispersed(machine, pilot_copies(), data)))


def _chains(machine: Machine, v: Tensor, path: Path | None) -> Chains:
    return TemperedChains(machine, v, None, NO_CLAMP, path) if path else backends.start(machine, v)


def _burn_in(machine: Machine, data: Tensor | None, tempering: bool, progress: bool) -> _Pilot | None:
    v = dispersed(machine, _TEMPERED_STARTS if tempering else _STARTS, data).repeat_interleave(_GROUP, 0)
    chains, budget = _chains(machine, v, _path(machine, data) if tempering else None), _BUDGET
    if isinstance(chains, TemperedChains):
        chains.adapting, budget = True, min(_TEMPERED_BUDGET, affordable_sweeps(machine, chains.rungs.count))
    sweeps = settle(chains, group=_GROUP, budget=budget, progress=progress)
    path = chains.path if isinstance(chains, TemperedChains) else None
    return _Pilot(chains.state()[0], sweeps, path) if sweeps else None


@once_per_machine
def _pilots(machine: Machine) -> dict[tuple[str, bool], _Pilot | None]:
    """The outcome of the test on each back end, with tempering and without."""
    return {}


def tested_draws(
    machine: Machine, count: int, tempering: bool, data: Tensor | None, progress: bool
) -> Tensor | None:
    """Draws that branch off chains which passed the burn-in test, or None if its budget ended first."""
    # A model that is called in a loop pays for the test once. With random numbers of its own, whether the
    # cache had the answer does not change the draws.
    known, key = _pilots(machine) if data is None else {}, (backends.choose(machine).name, tempering)
    if key not in known:
        with own_random_numbers(machine.weight.device):
            known[key] = _burn_in(machine, data, tempering, progress)
    if (pilot := known[key]) is None:
        return None
    ends = pilot.ends[torch.randperm(len(pilot.ends), device=pilot.ends.device)]
    # The test showed that half its run is enough to forget. Draws that share a parent get twice that.
    sweeps = pilot.sweeps // 2 if count <= len(ends) else pilot.sweeps
    return _ends(machine, count, sweeps, pilot.path, lambda n: ends[torch.arange(n) % len(ends)], progress)


def untested_draws(
    machine: Machine, count: int, sweeps: int, tempering: bool, data: Tensor | None, progress: bool
) -> Tensor:
    """The ends of chains that run `sweeps` sweeps from dispersed starts, or from rows of `data`."""

    def starts(size: int) -> Tensor:
        return dispersed(machine, size) if data is None else from_rows(data, size).to(machine.weight)

    return _ends(machine, count, sweeps, _path(machine, data) if tempering else None, starts, progress)


def _ends(
    machine: Machine,
    count: int,
    sweeps: int,
    path: Path | None,
    starts: Callable[[int], Tensor],
    progress: bool,
) -> Tensor:
    draws = machine.weight.new_empty(count, machine.visible.size)
    batches = draws.split(max(_BATCH // (sum(machine.weights.shape) * (len(path.betas) if path else 1)), 1))
    with progress_bar(len(batches) * sweeps, "Sampling", "sweeps", progress) as bar:
        for batch in batches:
            chains = _chains(machine, starts(len(batch)), path)
            chains.run(sweeps, advance=bar.update)
            batch.copy_(chains.state()[0])
    return draws
