"""Independent draws from any one machine, by the cheapest method that is seen to work."""

import math

import torch
from torch import Tensor

from .._util.checks import positive_count
from .._util.distributed import local
from .._util.memory import require_memory
from .._util.progress import progress_bar
from ..core.cache import once_per_machine
from ..core.machine import Machine
from ..sampling.burn_in import NotConvergedError, own_random_numbers
from ..sampling.draws import affordable_sweeps, tested_draws, untested_draws
from ..sampling.importance import WeightedDraws, anneal_regions, share_out, systematic
from ..sampling.starts import settled
from .ais import AIS, Annealing, explore
from .exact import exact_draws, is_small

_WIDEST = 4.0  # nats: an interval for log Z that is wider shows that annealing has not found its way
_FEWEST_EFFECTIVE = 64  # draws to resample from: the bias of resampling falls in proportion
_HELD = 2**22  # units of the runs that are made at once
_MOST_RUNS = 50  # for each effective draw, beyond which the weights are too uneven to trust


def _explored(machine: Machine, data: Tensor | None) -> Annealing | None:
    effort = AIS(chains=64, width=0.75 * _WIDEST, max_sweeps=min(affordable_sweeps(machine, 64), 16_000))
    with own_random_numbers(machine.weight.device), local():
        annealing = explore(machine, data, effort)
    return annealing if annealing.estimate.width <= _WIDEST else None


_remembered = once_per_machine(lambda machine: _explored(machine, None))


def trusted_annealing(machine: Machine, data: Tensor | None = None) -> Annealing | None:
    """Regions and a schedule whose runs agree in both directions, or None if a short search finds none."""
    return _remembered(machine) if data is None else _explored(machine, data)


def _resampled_draws(machine: Machine, annealing: Annealing, count: int, progress: bool) -> Tensor | None:
    """Anneal until the weighted runs are worth as many independent draws as are wanted, and resample them."""
    # The variance of the log weights falls as one over the sweeps, and a variance near a half costs the least.
    sweeps = min(max(math.ceil(2 * annealing.sweeps * annealing.draws.spread**2), 16), 2 * annealing.sweeps)
    masses = torch.tensor([part.value for part in annealing.parts], dtype=torch.float64).softmax(0)
    most, draws = max(_HELD // sum(machine.weights.shape), _FEWEST_EFFECTIVE), list[Tensor]()
    with progress_bar(count, "Annealing", "draws", progress) as bar:
        for done in range(0, count, most):
            size = min(most, count - done)
            wanted, effective, rounds = max(size, _FEWEST_EFFECTIVE), 0.0, list[WeightedDraws]()
            labels = share_out(masses.to(machine.weight.device), wanted // 2)
            while effective < wanted:
                if len(rounds) > 2 * _MOST_RUNS * (effective / wanted) + 8:
                    return None
                rounds.append(anneal_regions(machine, annealing.regions, labels, annealing.betas(sweeps))[0])
                weights = torch.cat([made.log_weights for made in rounds]).softmax(0)
                effective = float(1 / weights.square().sum())
                bar.update(done + int(size * min(effective / wanted, 1)) - bar.n)
            order = torch.randperm(len(weights), device=weights.device)
            chosen = torch.cat([made.v for made in rounds])[order[systematic(weights[order], size)]]
            # A few more sweeps let the copies of one run part ways.
            draws.append(settled(machine, chosen, max(sweeps // 2, 32)))
    return torch.cat(draws)[torch.randperm(count, device=machine.weight.device)]


@torch.no_grad()
def independent_draws(
    machine: Machine,
    count: int,
    sweeps: int | None = None,
    progress: bool = False,
    tempering: bool = False,
    data: Tensor | None = None,
) -> Tensor:
    """`count` draws of v: by enumeration, Gibbs chains, annealing or parallel tempering, tried in that order.

    Args:
        sweeps: Test nothing, and run just this many from dispersed starts, or from `data` if it is given.
        tempering: Do not try plain Gibbs chains. With `sweeps`, run parallel tempering in their place.
        data: Rows of visible values, to be among the starts.

    Raises:
        NotConvergedError: If no method passes its test within its budget.
    """
    machine, count = machine.detach(), positive_count(count, "The number of draws")
    size = 2 * count * machine.visible.size * machine.weight.element_size()
    require_memory(size, machine.weight.device, f"{count:,} draws", "Ask for fewer at a time.")
    if sweeps is not None:
        return untested_draws(machine, count, positive_count(sweeps, "sweeps"), tempering, data, progress)
    if is_small(machine):
        return exact_draws(machine, count)
    draws = None if tempering else tested_draws(machine, count, False, data, progress)
    if draws is None and (annealing := trusted_annealing(machine, data)):
        draws = _resampled_draws(machine, annealing, count, progress)
    if draws is None and (draws := tested_draws(machine, count, True, data, progress)) is None:
        raise NotConvergedError(
            "No sampler could be trusted on this model: Gibbs chains from dispersed starts did not mix, with or "
            "without tempering, and annealing did not agree in its two directions. Pass rows like the model's own "
            "as data=, run VectorizedMCMC(ParallelTempering(rbm), ...) for longer, or pass sweeps= to sample() "
            "for the untested ends of chains that run just that many."
        )
    return draws
