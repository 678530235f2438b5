"""log Z of a large model, by annealed importance sampling in both directions."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import backends
from ..backends import Base
from ..layers.base import positive_count
from ..machine import Machine
from ..progress import progress_bar
from ..sampling.annealing import anneal, base_from, base_log_partition, draw_base
from ..sampling.starts import base_for, dispersed
from ..sampling.tempering import Ladder
from .estimate import Estimate

_FIRST_SWEEPS = 250
_GROWTH = 4
_RUNGS = 8
_ERRORS = 3.0  # standard errors on each side of the interval


@dataclass(frozen=True)
class AIS:
    """The effort of annealed importance sampling. Pass one as `method=` to change the defaults.

    Runs grow four times longer until the interval is at most `width` wide or they reach `max_sweeps`.

    Attributes:
        chains: The runs in each direction.
        width: The width of the interval, in nats, that is tight enough.
        max_sweeps: The budget: the temperatures of the longest run.
        sweeps: If given, make one run of just this many temperatures in each direction.
    """

    chains: int = 128
    width: float = 0.5
    max_sweeps: int = 256_000
    sweeps: int | None = None

    def __post_init__(self) -> None:
        positive_count(self.chains, "chains", 2)
        positive_count(self.max_sweeps, "max_sweeps")
        positive_count(1 if self.sweeps is None else self.sweeps, "sweeps")


def _log_mean(log_weights: Tensor) -> tuple[float, float]:
    """The log of the mean weight, and its standard error."""
    weights = log_weights.softmax(0) * len(log_weights)
    return float(log_weights.logsumexp(0)) - math.log(len(weights)), float(weights.std()) / math.sqrt(
        len(weights)
    )


def _tempered_starts(machine: Machine, base: Base, count: int, sweeps: int) -> Tensor:
    """Half plain chains, which stay in any mode that they find, and half the cold ends of ladders."""
    ladder = Ladder.new(torch.linspace(0, 1, _RUNGS).to(machine.weight), max(count // _RUNGS, 1))
    chains = backends.start(machine, dispersed(machine, ladder.order.numel()), base=base)
    for done in range(1, 201):
        ladder.step(chains, max(sweeps // 1000, 1))
        if done in (25, 50, 100):
            ladder.tune()
    return torch.cat([chains.state()[0][ladder.coldest], dispersed(machine, count)])[:count]


def _bracket(
    machine: Machine, base: Base, v: Tensor, sweeps: int, advance: Callable[[int], object]
) -> Estimate:
    betas = torch.linspace(0, 1, sweeps + 1)
    _, forward = anneal(machine, base, draw_base(machine, base, len(v)), betas, advance=advance)
    chains = backends.start(machine, v)
    chains.run(sweeps // 10 + 1)
    _, reverse = anneal(machine, base, chains.state(), betas.flip(0), advance=advance)
    origin = float(base_log_partition(machine, base))
    (low, low_error), (high, high_error) = _log_mean(forward), _log_mean(reverse)
    high = -high
    lower = min(low - _ERRORS * low_error, high - _ERRORS * high_error)
    upper = max(low + _ERRORS * low_error, high + _ERRORS * high_error)
    return Estimate(origin + (low + high) / 2, origin + lower, origin + upper, exact=False)


@torch.no_grad()
def annealed_log_partition(
    machine: Machine, data: Tensor | None, effort: AIS, progress: bool = False
) -> Estimate:
    """Bracket log Z of one unbatched machine. `data`, if given, holds some rows like the model's own."""
    machine = machine.detach()
    base = base_for(machine) if data is None else base_from(machine, data)
    sweeps = effort.sweeps or min(_FIRST_SWEEPS, effort.max_sweeps)
    with progress_bar(None, "Annealing", "sweeps", progress) as bar:
        while True:
            if data is None:
                v = _tempered_starts(machine, base, effort.chains, sweeps)
            else:
                v = data[torch.randint(len(data), (effort.chains,))]
            estimate = _bracket(machine, base, v, sweeps, bar.update)
            if (
                effort.sweeps
                or estimate.upper - estimate.lower <= effort.width
                or sweeps >= effort.max_sweeps
            ):
                return estimate
            sweeps = min(sweeps * _GROWTH, effort.max_sweeps)
