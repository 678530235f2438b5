"""log Z of a large model, by annealed importance sampling in both directions."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._util.checks import positive_count
from .._util.distributed import Ranks
from .._util.memory import require_memory
from .._util.progress import progress_bar
from ..backends import NO_CLAMP, Base
from ..core.machine import Machine
from ..sampling.annealing import anneal, anneal_from, base_from, base_log_partition, equalized
from ..sampling.draws import affordable_sweeps
from ..sampling.importance import WeightedDraws, anneal_regions, share_out
from ..sampling.regions import Regions, find_regions, recombined
from ..sampling.starts import dispersed, settled
from ..sampling.tempered_chains import Path, TemperedChains
from .bracket import bracket, combined, stand_out
from .estimate import Estimate

_FIRST_SWEEPS = 250
_SHORT_SWEEPS = 32  # which are enough in the regions of a simple mixture
_SIMPLE = 2.5  # the spread of those runs' log weights up to which regions are likely to beat a single path
_GROWTH = 4
_PIECES = 16  # of the schedule, whose joints move from one round to the next
_RUNGS = 8
_SEEDS = 512  # known states from which regions are found; more would find rarer ones
_FEWEST_RUNS = 8  # in each region and direction
_STRAYS = 0.2  # the largest share of a region's reverse runs that can be exceptions, rather than a sign of a poor path
_LIGHT, _HEAPS = 3.0, 3  # nats below log Z at which a region is light, and how many such are weighed apart
_FEW_MODES = 16  # if a blind search finds more, it has probably missed some too


@dataclass(frozen=True)
class AIS:
    """The effort of annealed importance sampling. Pass one as `method=` to change the defaults.

    Runs grow four times longer until the interval is at most `width` wide, they reach `max_sweeps`, or two
    lengthenings in a row do not help. A model with several regions costs more, so by default its interval may be
    a nat wide once another round would take more than a few seconds.

    Attributes:
        chains: The runs in each direction. A model with several regions gets up to four times as many.
        width: The width of the interval, in nats, that is tight enough.
        max_sweeps: The budget: the temperatures of the longest run. By default 256,000, and fewer in proportion
            for a model with more than 400,000 weights, but at least 4,000.
        sweeps: If given, make one round of just this many evenly spaced temperatures, along a single path.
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
        affordable = max(min(256_000, 256_000 * 400_000 // machine.weight.numel()), 4000)
        return self.sweeps or self.max_sweeps or affordable

    def is_enough(self, machine: Machine, last: "Annealing") -> bool:
        """Whether to make no further round."""
        if last.sweeps >= self.budget(machine):
            return True
        dear = _GROWTH * last.sweeps > affordable_sweeps(machine, 16 * self.chains)
        modest = dear and len(last.regions) > 1 and self == AIS()
        return last.estimate.width <= (1 if modest else self.width)


@dataclass(frozen=True, eq=False)
class Annealing:
    """What one round of runs in both directions found.

    Attributes:
        regions: Those that it annealed in.
        sweeps: The length of its runs.
        parts: Each region's part of Z.
        knots: A better schedule, which spends its sweeps where the weights spread out.
        draws: The ends of this rank's forward runs.
    """

    regions: Regions
    sweeps: int
    parts: list[Estimate]
    knots: Tensor
    draws: WeightedDraws

    @property
    def estimate(self) -> Estimate:
        return combined(self.parts)

    def betas(self, sweeps: int) -> Tensor:
        return _schedule(self.knots, sweeps)


def _schedule(knots: Tensor, sweeps: int) -> Tensor:
    return torch.from_numpy(np.interp(np.linspace(0, _PIECES, sweeps + 1), range(_PIECES + 1), knots.numpy()))


def _reverse(
    machine: Machine, base: Base, v: Tensor, betas: Tensor, advance: Callable[[int], object]
) -> Tensor:
    """(runs, pieces) of each run's estimate of log Z, from a run that starts at `v` and ends at the base."""
    start = v, machine.hidden.draw(machine.hidden_field(v))
    parts = -anneal(machine, base, start, betas.flip(0), advance=advance, pieces=_PIECES)[1].flip(1)
    parts[:, 0] += base_log_partition(machine, base)
    return parts


def _own_masses(machine: Machine, v: Tensor, betas: Tensor) -> Tensor:
    """The log mass of the mode that holds each row, by runs in both directions from a base model fitted to it."""
    copies = settled(machine, v.repeat(_FEWEST_RUNS, 1), 8)
    base = base_from(machine, copies.unflatten(0, (_FEWEST_RUNS, -1)))
    base, copies = Base(*(fields.repeat(_FEWEST_RUNS, 1) for fields in base)), settled(machine, copies, 8)
    both = (
        _reverse(machine, base, copies, betas, lambda sweeps: None),
        anneal_from(machine, base, len(copies), betas)[1],
    )
    return torch.stack([parts.sum(1).view(_FEWEST_RUNS, -1).median(0).values for parts in both]).mean(0)


def _with_strays_apart(
    machine: Machine, v: Tensor, labels: Tensor, estimates: Tensor, betas: Tensor
) -> Tensor:
    """The columns that `bracket` takes, from each forward run's estimate and each reverse run's, which began at `v`.

    A reverse run that starts in a small mode of its own leaves it late, and gives far too high an estimate. So once
    the large modes have their regions, runs that stand out are weighed apart. If most of a region's do, and forward
    runs find next to nothing there, it is a heap of such modes, and a few of them stand for the rest.
    """
    estimates = torch.nn.functional.pad(estimates, (0, 1), value=-math.inf)
    regions = [(labels == k).nonzero()[:, 0] for k in range(int(labels.max()) + 1)]
    masses = torch.stack([estimates[own, 0].logsumexp(0) - math.log(len(own)) for own in regions])
    highest = torch.stack([estimates[own, 1].max() for own in regions])
    total = masses.logsumexp(0)
    heaps = (
        (masses < total - _LIGHT)
        & (highest > total)
        & (highest >= highest.topk(min(_HEAPS, len(regions)))[0][-1])
    )
    for own, heap in zip(regions, heaps) if len(regions) > 1 else ():
        strays = own[stand_out(*estimates[own, :2].T)]
        if 0 < len(strays) <= _STRAYS * len(own):
            estimates[strays, 2] = _own_masses(machine, v[strays], betas)
        elif heap:
            few = own[estimates[own, 1].argsort(descending=True)[:_FEWEST_RUNS]]
            estimates[own, 1] = _own_masses(machine, v[few], betas).repeat(len(own))[: len(own)]
    return estimates


def _both_ways(
    machine: Machine,
    regions: Regions,
    runs: int,
    sweeps: int,
    before: Annealing | None,
    advance: Callable[[int], object],
) -> Annealing:
    """Forward runs from each region's base model, and reverse runs from its members."""
    ranks, sizes = Ranks.current(), torch.bincount(regions.labels)
    knots, doubt = torch.linspace(0, 1, _PIECES + 1).double(), sizes.sqrt()
    if before:  # the regions whose intervals add most to that of Z get the most runs
        widths = [part.upper + math.log(-math.expm1(-part.width)) for part in before.parts]
        knots = before.knots
        doubt = (torch.tensor(widths).to(sizes.device) / 2).softmax(0) if len(widths) == len(sizes) else doubt
    labels = share_out(doubt, -(-runs // ranks.size), min(_FEWEST_RUNS, runs))
    betas, counts = _schedule(knots, sweeps), torch.bincount(labels)
    draws, forward = anneal_regions(machine, regions, labels, betas, advance, _PIECES)
    v = regions.pick(labels)
    reverse = _reverse(machine, Base(*(x[labels] for x in regions.bases(machine))), v, betas, advance)

    estimates = torch.stack([draws.log_weights + counts.log()[labels], reverse.sum(1)], 1)
    estimates = _with_strays_apart(machine, v, labels, estimates, betas)
    estimates, terms, labels = (
        ranks.join(x).cpu() for x in (estimates, torch.stack([forward, reverse], 1), labels)
    )
    lengths = (
        torch.stack([terms[labels == k].var(0).mean(0) for k in range(len(regions))]).mean(0).sqrt() + 1e-12
    )
    return Annealing(
        regions,
        sweeps,
        [bracket(*estimates[labels == k].T) for k in range(len(regions))],
        equalized(knots, 0.8 * lengths / lengths.sum() + 0.2 * knots.diff()),
        draws,
    )


def _tempered_starts(machine: Machine, count: int) -> Tensor:
    """The cold ends of some ladders, and plain chains from dispersed starts, which keep any mode that they find."""
    plain = settled(machine, dispersed(machine, 4 * count), 200)
    ladders = TemperedChains(
        machine, plain[: max(count // 4, 1)], None, NO_CLAMP, Path.even(base_from(machine, plain), _RUNGS), 20
    )
    ladders.adapting = True
    ladders.run(200)
    return torch.cat([ladders.state()[0], plain])


@torch.no_grad()
def explore(machine: Machine, data: Tensor | None, effort: AIS, progress: bool = False) -> Annealing:
    """Bracket log Z of one unbatched machine. `data`, if given, holds some rows like the model's own.

    A single path from independent units is the cheapest, but it cannot pass between far-apart modes. So the first
    round also anneals in each of the model's regions, and the better of the two ways carries on. Regions that
    are far from simple are tried again only if the single path stalls.
    """
    machine, ranks, device = machine.detach(), Ranks.current(), machine.weight.device
    ranks.agree(machine.map(Tensor.cpu).fingerprint() if ranks.size > 1 else None, "their model")
    runs, budget = effort.chains, effort.budget(machine)
    size = 96 * runs * sum(machine.weights.shape) * machine.weight.element_size() // ranks.size + 40 * budget
    require_memory(size, device, f"Annealing {runs:,} chains", "Use fewer chains or sweeps.")
    with (
        ranks.own_stream(device),
        progress_bar(None, "Annealing", "sweeps", progress and not ranks.rank) as bar,
    ):

        def run(regions: Regions, sweeps: int, before: Annealing | None = None) -> Annealing:
            regions = ranks.broadcast(regions.to("cpu")).to(device)
            return _both_ways(machine, regions, runs * min(len(regions), 4), sweeps, before, bar.update)

        given = [v for v in (machine.known_states(), data) if v is not None]
        known = torch.cat(given) if given else _tempered_starts(machine, min(runs, _SEEDS // 4))
        first = min(_FIRST_SWEEPS, budget)
        best = run(Regions.whole(machine, known), effort.sweeps or first)
        if effort.sweeps:
            return best

        candidates = [best.draws.v[:_SEEDS], dispersed(machine, 96), recombined(machine, known, 256)]
        fine = ranks.broadcast(find_regions(machine, known[:_SEEDS], torch.cat(candidates)).to("cpu"))
        coarse = fine.merged()
        credible = bool(given) or len(coarse) <= _FEW_MODES
        untried = credible and len(coarse) > 1
        if credible and len(fine) > 1:
            regional = run(fine, min(_SHORT_SWEEPS, budget))
            if ranks.broadcast(regional.draws.spread) <= _SIMPLE:
                if regional.estimate.width > 1 and untried:
                    regional = _narrower(run(coarse, first), regional)
                best = regional if _is_better(regional.estimate, best.estimate) else best
                untried = untried and best is not regional

        last, stalls = best, 0
        while stalls < 2 and not effort.is_enough(machine, last):
            regions = last.regions.merged(0.7, last.draws.moves)
            before, last = last, run(regions, min(last.sweeps * _GROWTH, budget), last)
            stalls = stalls + 1 if last.estimate.width > 0.7 * before.estimate.width else 0
            if stalls and untried and last.estimate.width > 2:
                other, untried = run(coarse, last.sweeps), False
                last, stalls = (other, 0) if _is_better(other.estimate, last.estimate) else (last, stalls)
            best = _narrower(last, best)
        return best


def _narrower(longer: Annealing, shorter: Annealing) -> Annealing:
    """Longer runs can leave their regions and do worse. The shorter stand, unless the longer contradict them."""
    new, old = longer.estimate, shorter.estimate
    return shorter if old.width < new.width and new.lower <= old.upper and old.lower <= new.upper else longer


def _is_better(regional: Estimate, single: Estimate) -> bool:
    """No lower end overshoots, so an interval that lies wholly below the other has missed a mode."""
    if regional.upper < single.lower or single.upper < regional.lower:
        return regional.lower > single.lower
    return regional.width < single.width / 2  # four times the runs would halve the single path's width too
