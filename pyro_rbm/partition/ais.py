"""log Z of a large model, by annealed importance sampling in both directions."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .. import backends
from .._util.checks import positive_count
from .._util.distributed import Ranks
from .._util.memory import require_memory
from .._util.progress import progress_bar
from ..core.machine import Machine
from ..sampling.annealing import anneal, base_from, base_log_partition, draw_base, equalized
from ..sampling.regions import Region
from ..sampling.starts import dispersed, settled
from ..sampling.tempering import Ladder
from .bracket import bracket, combined
from .estimate import Estimate

_FIRST_SWEEPS = 250
_GROWTH = 4
_PIECES = 16  # of the schedule, whose joints move from one run to the next
_RUNGS = 8
_REGIONS = 16


@dataclass(frozen=True)
class AIS:
    """The effort of annealed importance sampling. Pass one as `method=` to change the defaults.

    Runs grow four times longer until the interval is at most `width` wide or they reach `max_sweeps`.

    Attributes:
        chains: The runs in each direction.
        width: The width of the interval, in nats, that is tight enough.
        max_sweeps: The budget: the temperatures of the longest run, and half those of all runs. By default
            256,000, and fewer in proportion for a model with more than 400,000 weights, but at least 4,000.
        sweeps: If given, make one run of just this many evenly spaced temperatures in each direction.
    """

    chains: int = 100
    width: float = 0.3
    max_sweeps: int | None = None
    sweeps: int | None = None

    def __post_init__(self) -> None:
        positive_count(self.chains, "chains", 4)
        for name in ("max_sweeps", "sweeps"):
            if getattr(self, name) is not None:
                positive_count(getattr(self, name), name)

    def budget(self, machine: Machine) -> int:
        return (
            self.sweeps
            or self.max_sweeps
            or max(min(256_000, 256_000 * 400_000 // machine.weight.numel()), 4000)
        )


def _tempered_starts(machine: Machine, count: int) -> Tensor:
    """The cold ends of some ladders, and plain chains from dispersed starts, which keep any mode that they find."""
    plain = settled(machine, dispersed(machine, 4 * count), 200)
    ladder = Ladder.new(torch.linspace(0, 1, _RUNGS).to(machine.weight), max(count // 4, 1))
    chains = backends.start(machine, dispersed(machine, ladder.order.numel()), base=base_from(machine, plain))
    for done in range(1, 101):
        ladder.step(chains, 2)
        if done in (20, 40):
            ladder.tune()
    return torch.cat([chains.state()[0][ladder.coldest], plain])


@dataclass(frozen=True, eq=False)
class _Run:
    """Annealing in both directions, for one region's part of Z."""

    region: Region
    sweeps: int
    estimate: Estimate
    knots: Tensor  # a better schedule: it spends its sweeps where this run's weights spread out
    odd_one: Tensor  # the start of the reverse run with the highest estimate
    stalls: int  # the runs in a row that four times the sweeps failed to make much tighter

    @property
    def stalled(self) -> bool:
        return self.stalls >= (1 if self.estimate.width > 2 else 2)

    @property
    def doubt(self) -> float:
        """The log of the width of the interval for Z itself."""
        return self.estimate.upper + math.log(-math.expm1(-self.estimate.width))


def _run(
    machine: Machine,
    region: Region,
    count: int,
    sweeps: int,
    before: _Run | None,
    advance: Callable[[int], object],
) -> _Run:
    knots, base = before.knots if before else torch.linspace(0, 1, _PIECES + 1).double(), region.base
    betas = torch.from_numpy(
        np.interp(np.linspace(0, _PIECES, sweeps + 1), range(_PIECES + 1), knots.numpy())
    )
    ends, forward = anneal(
        machine, base, draw_base(machine, base, count), betas, advance=advance, pieces=_PIECES
    )
    order = torch.randperm(len(region.members), device=region.members.device)
    chains = backends.start(machine, region.members[order.repeat(count // len(order) + 1)[:count]])
    chains.run(1)
    _, reverse = anneal(machine, base, chains.state(), betas.flip(0), advance=advance, pieces=_PIECES)

    ranks, starts = Ranks.current(), chains.state()[0]
    terms = torch.stack([forward, -reverse.flip(1)], 1)  # (chains, direction, piece)
    shares = torch.stack([region.log_share(machine, v) for v in (ends.state()[0], starts)], 1)
    own_estimates = ranks.join(terms.sum(-1) + shares + base_log_partition(machine, base)).cpu()
    estimate, lengths = bracket(*own_estimates.T), ranks.join(terms).cpu().var(0).mean(0).sqrt() + 1e-12
    return _Run(
        region,
        sweeps,
        estimate,
        equalized(knots, 0.8 * lengths / lengths.sum() + 0.2 * knots.diff()),
        ranks.join(starts)[int(own_estimates[:, 1].argmax())],
        stalls=before.stalls + 1 if before and estimate.width > 0.7 * before.estimate.width else 0,
    )


@torch.no_grad()
def explore(
    machine: Machine, data: Tensor | None, effort: AIS, progress: bool = False
) -> tuple[Estimate, list[Region]]:
    """Bracket log Z of one unbatched machine, and find the regions that annealing needs to reach every mode.

    `data`, if given, holds some rows like the model's own. The region in most doubt gets a longer run. If that
    does not help, its path jumps between modes, and it is split in two, each with its own base model.
    """
    machine, ranks, device = machine.detach(), Ranks.current(), machine.weight.device
    ranks.agree(machine.map(Tensor.cpu).fingerprint() if ranks.size > 1 else None, "their model")
    count, budget = -(-effort.chains // ranks.size), effort.budget(machine)
    size = 24 * count * sum(machine.weight.shape) * machine.weight.element_size() + 40 * budget
    require_memory(size, device, f"Annealing {count:,} chains", "Use fewer chains or sweeps.")
    with (
        ranks.own_stream(device),
        progress_bar(None, "Annealing", "sweeps", progress and not ranks.rank) as bar,
    ):
        members = ranks.join(_tempered_starts(machine, count) if data is None else data)
        spent = first = effort.sweeps or min(_FIRST_SWEEPS, budget)
        runs = [_run(machine, Region(base_from(machine, members), members), count, first, None, bar.update)]
        while True:
            estimate, worst = combined([run.estimate for run in runs]), max(runs, key=lambda run: run.doubt)
            halves = (
                worst.region.split(machine, worst.odd_one) if worst.stalled and len(runs) < _REGIONS else []
            )
            longer = min(worst.sweeps * _GROWTH, budget)
            spent += 2 * first if len(halves) == 2 else longer
            exhausted = spent > 2 * budget or (len(halves) < 2 and worst.sweeps >= budget)
            if exhausted or estimate.width <= effort.width:
                return estimate, [run.region for run in runs]
            runs.remove(worst)
            if len(halves) == 2:
                runs += [_run(machine, half, count, first, None, bar.update) for half in halves]
            else:
                runs.append(_run(machine, worst.region, count, longer, worst, bar.update))


def annealed_log_partition(
    machine: Machine, data: Tensor | None, effort: AIS, progress: bool = False
) -> Estimate:
    return explore(machine, data, effort, progress)[0]
