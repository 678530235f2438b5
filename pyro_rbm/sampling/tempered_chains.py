"""Chains that each stand at the cold end of a ladder of their own."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .. import backends
from ..backends import NO_CLAMP, Base, Chains, Clamp, Record
from ..machine import Machine
from .annealing import base_from
from .starts import of_chains, rows_for
from .tempering import Ladder

PILOT_COPIES = 16
_PILOT_RUNGS, _PILOT_SWEEPS, _PILOT_TUNINGS = 24, 50, 4
_FIRST_TUNING = 8  # rounds; each later tuning waits twice as long
_SNAPSHOTS, _SNAPSHOT_COPIES = 8, 128  # of the cold chains between two tunings, which the base is fitted to
_FEWEST_RUNGS = 4


class Path(NamedTuple):
    """The models on the rungs. The base's fields have shape (rows, width)."""

    base: Base
    betas: Tensor


class TemperedChains(Chains):
    """Parallel tempering behind the interface of plain chains, which are laid out as (copy, row).

    A sweep moves every rung, then offers swaps. With a `record`, `run` also returns `"swap_rate"` for each pair
    of rungs, `"beta"` for each rung, and `"round_trips"` so far.

    Attributes:
        adapting: Whether the path is still being tuned.
    """

    name = "tempered"

    def __init__(
        self,
        machine: Machine,
        v: Tensor,
        h: Tensor | None,
        clamp: Clamp,
        path: Path,
        first_tuning: int = 8 * _FIRST_TUNING,
    ) -> None:
        super().__init__(machine, v, h, clamp)
        self.ladder, self.rows = Ladder.new(path.betas.to(machine.weight), len(v)), len(path.base.visible)
        self.adapting, self._due, self._snapshots = False, first_tuning, list[Tensor]()
        self._owners = torch.arange(len(v), device=v.device).repeat_interleave(len(path.betas))
        self._backend = backends.choose(machine)
        self._start(v[self._owners], None if h is None else h[self._owners], path.base)

    def _start(self, v: Tensor, h: Tensor | None, base: Base) -> None:
        self._base, owners = base, self._owners
        clamp = Clamp(*(None if mask is None else rows_for(mask, owners) for mask in self.clamp))
        fields = Base(*(field[0] if self.rows == 1 else field[owners % self.rows] for field in base))
        self.rungs = self._backend(of_chains(self.machine, owners), v, h, clamp, fields)

    @property
    def path(self) -> Path:
        return Path(self._base, self.ladder.betas)

    def run(
        self, sweeps: int, betas: Tensor | None = None, record: Record | None = None
    ) -> dict[str, Tensor]:
        ladder, every = self.ladder, record.every if record else sweeps + 1
        with_slope = replace(record or Record(), every=1, slope=True)
        kept: dict[str, Tensor] = {}
        for step in range(sweeps):
            if (step + 1) % every:
                ladder.step(self.rungs)
            else:
                for name, value in self._recorded_step(with_slope).items():
                    if name not in kept:
                        kept[name] = value.new_empty(self.count, sweeps // every, *value.shape[1:])
                    kept[name][:, step // every] = value
            if self.adapting:
                self._adapt()
        return kept

    def _recorded_step(self, record: Record) -> dict[str, Tensor]:
        ladder = self.ladder
        seen, coldest = self.rungs.run(1, ladder.chain_betas(), record), ladder.coldest
        if not self.adapting:  # nothing needs the sums, which would lose precision in a long run
            ladder.rejection.zero_()
        before = ladder.rejection + 1
        ladder.swap(seen.pop("slope")[:, 0])
        return {name: values[:, 0].index_select(0, coldest) for name, values in seen.items()} | {
            "swap_rate": before - ladder.rejection,
            "beta": ladder.betas.expand(self.count, -1),
            "round_trips": ladder.trips.view(self.count, -1).sum(1),
        }

    def _adapt(self) -> None:
        # A base that leans to one mode keeps the others at the cold end, so refitting it there restores the
        # balance. A few ladders may all be in one mode by chance, and leave it as it is.
        rounds, refits = self.ladder.rounds, self.count >= PILOT_COPIES * self.rows
        if refits and rounds % (self._due // _SNAPSHOTS) == 0:
            self._snapshots.append(self.state()[0].unflatten(0, (-1, self.rows))[:_SNAPSHOT_COPIES])
        if rounds >= self._due:
            self.ladder.tune()
            self._due *= 2
            if refits:
                self._snapshots = self._snapshots[-2 * _SNAPSHOTS :]
                self._start(*self.rungs.state(), _base_from(self.machine, torch.cat(self._snapshots)))

    def state(self) -> tuple[Tensor, Tensor]:
        v, h = self.rungs.state()
        return v[self.ladder.coldest], h[self.ladder.coldest]


def _base_from(machine: Machine, v: Tensor) -> Base:
    """The base of each row, from states of shape (draws, rows, units)."""
    return base_from(of_chains(machine, torch.arange(v.shape[1], device=v.device)), v)


def tuned_path(
    machine: Machine,
    v: Tensor,
    h: Tensor | None = None,
    clamp: Clamp = NO_CLAMP,
    rungs: int | None = None,
) -> Path:
    r"""A path from a short pilot run of `PILOT_COPIES` copies of each row, which start at dispersed points.

    The rates of rejection add up to the barrier $\Lambda$. By default there are $2 \Lambda + 1$ rungs, which gives
    the most round trips for the work.
    """
    plain = backends.start(machine, v, h, clamp)
    plain.run(_PILOT_SWEEPS)
    v, h = plain.state()
    first = Path(_base_from(machine, v.unflatten(0, (PILOT_COPIES, -1))), torch.linspace(0, 1, _PILOT_RUNGS))
    pilot = TemperedChains(machine, v, h, clamp, first, _FIRST_TUNING)
    pilot.adapting = True
    pilot.run(_FIRST_TUNING * (2**_PILOT_TUNINGS - 1))
    pilot.adapting = False
    pilot.run(4 * _FIRST_TUNING)
    if rungs is None:
        # If the slope is normal, a swap across a barrier x is refused with probability erf(x √π / 2).
        refused = (1 - pilot.ladder.swap_rates().mean(0)).clamp(max=0.9)
        rungs = max(round(4 / torch.pi**0.5 * float(refused.erfinv().sum())) + 1, _FEWEST_RUNGS)
    pilot.ladder.tune()
    base, betas = pilot.path
    betas = torch.nn.functional.interpolate(betas[None, None], rungs, mode="linear", align_corners=True)[0, 0]
    betas[-1] = 1
    return Path(base, betas)
