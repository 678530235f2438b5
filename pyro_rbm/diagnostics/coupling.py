"""An upper bound on the distance to equilibrium, from lagged chains that share their random numbers."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._util.checks import positive_count
from .._util.memory import require_memory
from .._util.modes import ordinary_torch
from .._util.progress import progress_bar
from ..core.machine import Machine
from ..data.arrays import as_values
from ..layers import Layer
from ..models.distribution import RBMDistribution
from ..models.rbm import RBM, machine_of, rows_of
from ..sampling.starts import dispersed, settled
from .report import counted, sweeps


@dataclass(frozen=True, repr=False)
class CouplingBound:
    r"""Meeting times of lagged pairs of chains, and the bound of Biswas, Jacob and Vanetti (2019).

    $$d_\mathrm{TV}(t) \le \mathbb{E}\, \max\big(0, \lceil (\tau - t) / L \rceil\big)$$

    Attributes:
        meeting_times: (pairs,) $\tau$, the later chain's sweeps until it joined the other, or infinity.
        lag: $L$, the earlier chain's head start.
        max_sweeps: The budget.
    """

    meeting_times: Tensor
    lag: int
    max_sweeps: int

    @property
    def met(self) -> bool:
        """Whether every pair met. If not, there is no bound."""
        return bool(self.meeting_times.isfinite().all())

    @ordinary_torch()
    def total_variation(self, sweeps: int) -> Tensor:
        """(sweeps + 1,) the estimated bound at the start and after each sweep: 1 unless all pairs met."""
        size = 32 * positive_count(sweeps, "sweeps", minimum=0)
        require_memory(size, torch.device("cpu"), f"The bounds for {sweeps:,} sweeps", "Ask for fewer.")
        if not self.met:
            return torch.ones(sweeps + 1, dtype=torch.float64)
        times, counts = self.meeting_times.unique(return_counts=True)
        total = torch.zeros(sweeps + 1, dtype=torch.float64)
        for time, count in zip(times.tolist(), counts.tolist()):
            total += count * ((time - torch.arange(sweeps + 1)) / self.lag).ceil().clamp(min=0)
        return (total / len(self.meeting_times)).clamp(max=1)

    def mixing_time(self, distance: float = 0.05) -> int | None:
        """The first sweep at which the bound is below `distance`, or None unless all pairs met."""
        if not 0 < distance < 1:
            raise ValueError(f"distance must lie between 0 and 1, not {distance!r}.")
        if not self.met:
            return None
        return int((self.total_variation(int(self.meeting_times.max())) >= distance).sum())

    def __repr__(self) -> str:
        pairs, time = counted(len(self.meeting_times), "pair"), self.mixing_time()
        if time is None:
            return (
                f"{int(self.meeting_times.isinf().sum()):,} of {pairs} did not meet in "
                f"{sweeps(self.max_sweeps)}, so there is no bound. The chains may still mix: see diagnose."
            )
        return (
            f"All {pairs} met. The distance to equilibrium is below 0.05 after at most about {sweeps(time)}."
        )


def _draw_together(layer: Layer, fields: Tensor) -> Tensor:
    """Draws for fields of shape (2, pairs, width) that each have the right law, and are often equal."""
    if layer.levels:
        with torch.random.fork_rng(devices=[fields.device] if fields.is_cuda else []):
            first = layer.draw(fields[0])
        return torch.stack([first, layer.draw(fields[1])])
    # Real units never become equal by sharing noise, so couple them maximally, by rejection.
    normalizers = layer.log_normalizer(fields)
    shift, offset = fields[1] - fields[0], normalizers[1] - normalizers[0]

    def log_ratio(x: Tensor, pairs: Tensor | slice) -> Tensor:
        return (shift[pairs] * layer.statistic(x)).sum(-1) - offset[pairs]

    first = layer.draw(fields[0])
    second = first.clone()
    waiting = (torch.rand_like(offset).log() > log_ratio(first, slice(None))).nonzero()[:, 0]
    while len(waiting):
        second[waiting] = proposal = layer.draw(fields[1, waiting])
        waiting = waiting[torch.rand_like(offset[waiting]).log() <= -log_ratio(proposal, waiting)]
    return torch.stack([first, second])


def _meeting_times(machine: Machine, v: Tensor, budget: int, progress: bool) -> Tensor:
    times = torch.where((v[0] == v[1]).all(-1), 0, math.inf).double()
    apart = times.isinf().nonzero()[:, 0]
    v = v[:, apart]
    with progress_bar(budget, "Coupling", "sweeps", progress) as bar:
        for sweep in range(1, budget + 1):
            if not len(apart):
                break
            h = _draw_together(machine.hidden, machine.hidden_field(v))
            met = (h[0] == h[1]).all(-1)  # the same h gives the same v
            v = _draw_together(machine.visible, machine.visible_field(h))
            met |= (v[0] == v[1]).all(-1)
            if met.any():
                times[apart[met]] = sweep
                apart, v = apart[~met], v[:, ~met]
            bar.update()
    return times.cpu()


@ordinary_torch()
def coupling_bound(
    model: RBM | RBMDistribution,
    start: Any = None,
    *,
    pairs: int = 200,
    lag: int = 1000,
    max_sweeps: int = 5000,
    progress: bool = True,
) -> CouplingBound:
    """Bound the distance to equilibrium by sweep, for a model that is too large for `exact_mixing`.

    The bound is an average over the pairs, so it has Monte Carlo error, and it cannot know of a mode that no
    chain reaches. It is tightest when `lag` exceeds the time that pairs take to meet.

    >>> from pyro_rbm import RBM
    >>> coupling_bound(RBM(40, 30), pairs=50).mixing_time() < 10
    True

    Args:
        start: One visible state, or rows of states that are equally likely. By default, dispersed starts.
        pairs: The number of independent pairs of chains.
        lag: The sweeps by which one chain of a pair runs ahead.
        max_sweeps: After so many, a pair that has not met is given up.
    """
    machine, pairs = machine_of(model), positive_count(pairs, "pairs")
    lag, max_sweeps = positive_count(lag, "lag"), positive_count(max_sweeps, "max_sweeps")
    size = 16 * pairs * sum(machine.weights.shape) * machine.weight.element_size()
    require_memory(size, machine.weight.device, f"{pairs:,} pairs of chains", "Use fewer.")
    if start is None:
        v = dispersed(machine, 2 * pairs)[torch.randperm(2 * pairs)]
    else:
        rows = rows_of(model, start)
        v = as_values(rows.take(torch.randint(len(rows), (2 * pairs,))), machine.visible, name="start")
    v = torch.stack([settled(machine, v[:pairs], lag), v[pairs:]])
    return CouplingBound(_meeting_times(machine, v, max_sweeps, progress), lag, max_sweeps)
