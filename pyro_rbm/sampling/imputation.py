"""The conditional law of missing visible units, given the rest of their row."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .. import backends
from ..backends import Base, Record
from ..core.machine import Machine
from .annealing import anneal_from
from .burn_in import NotConvergedError
from .importance import OUTSIDE
from .regions import Regions

_HELD = 2**22  # numbers in the chains that run at once
_FIRST_SWEEPS = 8
_AVERAGED = 8  # hidden states of each chain, over which its visible means are averaged
_BUDGET = 2**24  # sweeps of one chain, for each row


def conditioned(machine: Machine, row: Tensor) -> Machine:
    """A machine whose visible units that are NaN in `row` follow their law given the others.

    The known units' field moves into the hidden bias. They are left uncoupled, to be overwritten.
    """
    known = machine.visible.per_row(~row.isnan())
    field = machine.weights.upward(torch.where(known, machine.visible.statistic(row), 0))
    weights = machine.weights.scaled((~known).to(field), torch.ones_like(field))
    return Machine(machine.visible, machine.hidden.tilted(field), weights)


class _Pool:
    """Importance-weighted sums over each row's chains, in units of its largest weight so far."""

    def __init__(self, v: Tensor, width: int) -> None:
        self.top = v.new_full((len(v), 1), -math.inf, dtype=torch.float64)
        self.linear = self.top.new_zeros(len(v), 2 * width + 1)  # of w × (1, x, x²)
        self.quadratic = self.linear.clone()  # of w² × (1, x, x²)
        self.chosen = v.clone()

    def add(self, rows: Tensor, log_weights: Tensor, means: Tensor, ends: Tensor) -> None:
        """The arguments have shape (rows, copies, ...)."""
        top = torch.maximum(self.top[rows], log_weights.amax(1, keepdim=True))
        shrink, weights, means = (self.top[rows] - top).exp(), (log_weights - top).exp(), means.double()
        powers = torch.cat([torch.ones_like(means[..., :1]), means, means.square()], -1)
        linear, quadratic = (torch.stack([weights, weights.square()], 1) @ powers).unbind(1)
        pick = torch.multinomial(torch.cat([self.linear[rows, :1] * shrink, weights], 1), 1)[:, 0]
        self.chosen[rows] = torch.cat([self.chosen[rows, None], ends], 1)[
            torch.arange(len(rows), device=rows.device), pick
        ]
        self.top[rows] = top
        self.linear[rows] = self.linear[rows] * shrink + linear
        self.quadratic[rows] = self.quadratic[rows] * shrink**2 + quadratic

    def summary(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The effective number of chains, and the mean, its standard error, and the variance between chains."""
        total, squares = self.linear[rows, :1], self.quadratic[rows, :1]
        mean, second = (self.linear[rows, 1:] / total).chunk(2, -1)
        cross, both = self.quadratic[rows, 1:].chunk(2, -1)
        error = (both - 2 * mean * cross + mean**2 * squares).clamp(min=0).sqrt() / total
        return (total**2 / squares)[:, 0], mean, error, (second - mean**2).clamp(min=0)


def _annealed_copies(
    machine: Machine, regions: Regions, v: Tensor, copies: int, sweeps: int, draw: bool
) -> Iterator[list[Tensor]]:
    """For each region, the log weight, mean visible statistic and last state of clamped chains.

    Each has shape (rows, copies, ...). The chains start with the missing units independent, and the hidden units
    given the known ones and the means of the missing. The weights make up for chains that cannot cross between modes.
    """
    visible, fast, known = machine.visible, backends.accelerated(machine), v.repeat_interleave(copies, 0)
    betas, record = torch.linspace(0, 1, sweeps + 1), Record(every=sweeps // _AVERAGED, hidden=True)
    for region, field in enumerate(regions.bases(machine).visible):
        filled = torch.where(visible.per_row(v.isnan()), visible.mean(field), visible.statistic(v))
        base = Base(field, machine.weights.upward(filled).repeat_interleave(copies, 0))
        chains, log_weights = anneal_from(machine, base, len(known), betas, known)
        end, means = chains.state()[0], known.new_zeros(len(known), visible.width)
        log_weights = log_weights[:, 0] + OUTSIDE * (regions.of(machine, end) != region)
        for h in () if draw else chains.run(sweeps, record=record)["hidden"].unbind(1):
            means += visible.mean(fast.visible_field(h.to(v)))
        yield [x.unflatten(0, (-1, copies)) for x in (log_weights, means / _AVERAGED, end)]


def by_annealing(
    machine: Machine,
    regions: Regions,
    v: Tensor,
    draw: bool,
    tolerance: float,
    advance: Callable[[int], object],
) -> Tensor:
    """Conditional means, or one draw, of every unit that is NaN in `v`. Other entries are arbitrary.

    Chains are added to each row until its standard errors are within `tolerance`.
    """
    width, units = machine.visible.width, sum(machine.weight.shape)
    pool, result, active = _Pool(v, width), v.clone(), torch.arange(len(v), device=v.device)
    missing, real = machine.visible.per_row(v.isnan()), machine.visible.continuous_rows
    sweeps, copies, pooled, spent = _FIRST_SWEEPS, 32, 0, 0
    while len(active):
        if spent > _BUDGET:
            raise NotConvergedError(
                f"The imputations of {len(active)} rows were not within {tolerance} after {_BUDGET:,} sweeps each. "
                "Pass a larger tolerance, or run gibbs(rbm, data, sweeps=...), which makes just that many."
            )
        for rows in active.split(max(_HELD // (units * copies), 1)):
            for annealed in _annealed_copies(machine, regions, v[rows], copies, sweeps, draw):
                pool.add(rows, *annealed)
        pooled, spent = pooled + copies, spent + 2 * sweeps * copies * len(regions)
        effective, mean, error, variance = pool.summary(active)
        if real:  # measured in twice the conditional spread, as a fair bit's error is
            error[:, real] /= 2 * (1 + variance[:, real]).sqrt()
        # A mode of probability `tolerance` needs that many chains to be seen at all.
        done = (effective >= 1 / tolerance) & ((error * missing[active]).amax(1) <= tolerance)
        result[active[done]] = pool.chosen[active[done]] if draw else machine.visible.value(mean[done].to(v))
        advance(int(done.sum()))
        active, effective = active[~done], effective[~done]
        if len(active) and effective.median() < pooled / 3:  # uneven weights: start again, more slowly
            pool, sweeps, copies, pooled = _Pool(v, width), 2 * sweeps, 32, 0
        else:
            copies = min(max(pooled // 2, 32), max(_HELD // units, 32))
    return result
