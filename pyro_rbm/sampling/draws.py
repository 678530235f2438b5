"""Independent draws from a model that is too large to enumerate."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import backends
from .._util.checks import positive_count
from .._util.memory import require_memory
from .._util.progress import progress_bar
from ..backends import NO_CLAMP, Chains
from ..core.cache import once_per_machine
from ..core.machine import Machine
from .burn_in import BUDGET, NotConvergedError, own_random_numbers, settle
from .starts import dispersed, from_rows
from .tempered_chains import Path, TemperedChains, pilot_copies, tuned_path

TEMPERED_BUDGET = 2**13  # sweeps of every rung
_STARTS, _GROUP = 32, 4  # the test's superchains, and the chains of each
_TEMPERED_STARTS = 16
_BATCH = 2**22  # units of all the chains that run at once
_STRETCH = 2**29  # units drawn between two updates of the progress bar


class _Pilot(NamedTuple):
    """Chains that passed the test."""

    ends: Tensor
    sweeps: int
    path: Path | None = None  # if they were tempered


def _path(machine: Machine, data: Tensor | None) -> Path:
    return tuned_path(backends.start(machine, dispersed(machine, pilot_copies(), data)))


def _burn_in(machine: Machine, data: Tensor | None, tempering: bool, progress: bool) -> _Pilot | None:
    v = dispersed(machine, _TEMPERED_STARTS if tempering else _STARTS, data).repeat_interleave(_GROUP, 0)
    if not tempering:
        chains = backends.start(machine, v)
        sweeps = settle(chains, group=_GROUP, budget=BUDGET, progress=progress)
        return _Pilot(chains.state()[0], sweeps) if sweeps else None
    tempered = TemperedChains(machine, v, None, NO_CLAMP, _path(machine, data))
    tempered.adapting = True
    sweeps = settle(tempered, group=_GROUP, budget=TEMPERED_BUDGET, progress=progress)
    return _Pilot(tempered.state()[0], sweeps, tempered.path) if sweeps else None


@once_per_machine
def _pilots(machine: Machine) -> dict[tuple[str, bool], _Pilot | None]:
    """The outcome of the test on each back end, with tempering and without."""
    return {}


def _tested(machine: Machine, data: Tensor | None, tempering: bool, progress: bool) -> _Pilot:
    # A model that is called in a loop pays for the test once. With random numbers of its own, whether the
    # cache had the answer does not change the draws.
    known, key = _pilots(machine) if data is None else {}, (backends.choose(machine).name, tempering)
    if key not in known:
        with own_random_numbers(machine.weight.device):
            known[key] = _burn_in(machine, data, tempering, progress)
    pilot = known[key]
    if pilot is None:
        spent = f"{TEMPERED_BUDGET:,} sweeps with tempering" if tempering else f"{BUDGET:,} sweeps"
        stronger = (
            "run VectorizedMCMC(ParallelTempering(rbm), ...) for longer"
            if tempering
            else "use tempering, with sample(rbm, count, tempering=True) or ParallelTempering"
        )
        raise NotConvergedError(
            f"Chains from dispersed starts had not mixed after the budget of {spent}, so their ends are not "
            f"draws from this model. Either {stronger}, or pass sweeps= to sample() for the untested ends of "
            "chains that run just that many."
        )
    return pilot


def gibbs_draws(
    machine: Machine,
    count: int,
    sweeps: int | None = None,
    progress: bool = False,
    tempering: bool = False,
    data: Tensor | None = None,
) -> Tensor:
    """`count` independent draws of v, from chains that passed the burn-in test.

    Each draw then runs on for long enough to forget the tested chain that it came from.

    Args:
        sweeps: Skip the test, and run just this many from dispersed starts, or from `data` if it is given.
        tempering: Run parallel tempering in place of plain sweeps.
        data: Rows of visible values, to be among the starts.

    Raises:
        NotConvergedError: If `BUDGET` sweeps, or `TEMPERED_BUDGET` with tempering, did not pass the test.
    """
    machine, count = machine.detach(), positive_count(count, "The number of draws")
    weight, pilot = machine.weight, None
    size = count * machine.visible.size * weight.element_size()
    require_memory(size, weight.device, f"{count:,} draws", "Ask for fewer at a time.")
    if sweeps is None:
        pilot = _tested(machine, data, tempering, progress)
        path, parents = pilot.path, torch.randperm(len(pilot.ends), device=weight.device)
        # The test showed that half its run is enough to forget. Draws that share a parent get twice that.
        sweeps = pilot.sweeps // 2 if count <= len(parents) else pilot.sweeps
    else:
        path = _path(machine, data) if tempering else None
    sweeps = positive_count(sweeps, "sweeps")

    draws = weight.new_empty(count, machine.visible.size)
    units = sum(weight.shape) * (len(path.betas) if path else 1)
    with progress_bar(count * sweeps, "Sampling", "sweeps", progress) as bar:
        for batch in draws.split(max(_BATCH // units, 1)):
            if pilot:
                v = pilot.ends[parents[torch.arange(len(batch), device=weight.device) % len(parents)]]
            else:
                v = dispersed(machine, len(batch)) if data is None else from_rows(data, len(batch)).to(weight)
            chains: Chains = (
                TemperedChains(machine, v, None, NO_CLAMP, path) if path else backends.start(machine, v)
            )
            stride = max(_STRETCH // (units * len(batch)), 1)
            for made in range(0, sweeps, stride):
                chains.run(min(stride, sweeps - made))
                bar.update(min(stride, sweeps - made) * len(batch))
            batch.copy_(chains.state()[0])
    return draws
