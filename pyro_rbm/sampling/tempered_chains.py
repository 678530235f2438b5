"""Chains that each stand at the cold end of a ladder of their own."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .. import backends
from ..backends import Base, Chains, Clamp, Record
from ..core.machine import Machine
from .balanced_base import balanced_base
from .starts import of_chains, rows_for
from .tempering import Ladder

_PILOT_CHAINS, _FEWEST_COPIES, _MOST_COPIES = 4096, 16, 256  # plain chains; more would weigh the modes better
_PILOT_LADDERS, _PILOT_RUNGS, _PILOT_TUNINGS = 8, 24, 4
_FIRST_TUNING = 8  # rounds; each later tuning waits twice as long
_FEWEST_RUNGS = 4


class Path(NamedTuple):
    """The models on the rungs. The base's fields have shape (width,) or (rows, width)."""

    base: Base
    betas: Tensor

    @staticmethod
    def even(base: Base, rungs: int) -> "Path":
        """Evenly spaced rungs, from which tuning begins."""
        return Path(base, torch.linspace(0, 1, rungs, device=base.visible.device))


class TemperedChains(Chains):
    """Parallel tempering behind the interface of plain chains, which are laid out as (copy, row).

    A sweep moves every rung, then offers swaps. With a `record`, `run` also returns `"swap_rate"` for each
    pair of rungs, `"beta"` for each rung, and `"round_trips"` so far.

    Args:
        v: A start for each ladder. With `ladder`, a state for each of its rungs, as `rungs.state()` gave them.
        path: `Path.even(base, rungs)`, or the result of `tuned_path`.
        first_tuning: While `adapting`, the rungs are moved after so many sweeps, then after twice as many, and so on.
        ladder: The swaps of earlier chains, to be continued on this machine and base, with the ladder's own betas.

    Attributes:
        adapting: Whether the rungs are still being moved.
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
        ladder: Ladder | None = None,
    ) -> None:
        self.ladder = ladder or Ladder.new(path.betas.to(machine.weight), len(v))
        self.adapting, self._due, self._base = False, first_tuning, path.base
        count, rungs = self.ladder.order.shape
        super().__init__(machine, v[:count], h, clamp)
        owners = torch.arange(count, device=v.device).repeat_interleave(rungs)
        fields = (torch.atleast_2d(field) for field in path.base)
        base = Base(*(field[0] if len(field) == 1 else field[owners % len(field)] for field in fields))
        members, starts, hidden, masks = _subset(owners, machine, v, h, clamp)
        self.rungs = backends.start(members, v if ladder else starts, h if ladder else hidden, masks, base)

    @property
    def path(self) -> Path:
        return Path(self._base, self.ladder.betas)

    def _run(self, sweeps: int, betas: Tensor | None, record: Record | None) -> dict[str, Tensor]:
        ladder, draws = self.ladder, []
        for sweep in range(1, sweeps + 1):
            if record and sweep % record.every == 0:
                draws.append(self._recorded_step(replace(record, every=1, slope=True)))
            else:
                ladder.swap(self.rungs.run(1, ladder.chain_betas(), Record(slope=True))["slope"][:, 0])
            if self.adapting and ladder.rounds >= self._due:
                ladder.tune()
                self._due *= 2
        return {name: torch.stack([draw[name] for draw in draws], 1) for name in draws[0]} if draws else {}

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

    def state(self) -> tuple[Tensor, Tensor]:
        v, h = self.rungs.state()
        return v[self.ladder.coldest], h[self.ladder.coldest]

    def hidden_field(self) -> Tensor:
        return self.rungs.hidden_field()[self.ladder.coldest]


def _subset(
    chains: Tensor, machine: Machine, v: Tensor, h: Tensor | None, clamp: Clamp
) -> tuple[Machine, Tensor, Tensor | None, Clamp]:
    masks = Clamp(*(None if mask is None else rows_for(mask, chains) for mask in clamp))
    return of_chains(machine, chains), v[chains], None if h is None else h[chains], masks


def pilot_copies(rows: int = 1) -> int:
    """How many chains of each row to give `tuned_path`."""
    return min(max(_PILOT_CHAINS // rows, _FEWEST_COPIES), _MOST_COPIES)


def tuned_path(plain: Chains, rows: int = 1, rungs: int | None = None) -> Path:
    r"""A path from a short pilot run, given plain chains at dispersed starts.

    The rates of rejection add up to the barrier $\Lambda$. By default there are $2 \Lambda + 1$ rungs,
    which gives the most round trips for the work.
    """
    first = Path.even(balanced_base(plain, rows), _PILOT_RUNGS)
    few = torch.arange(max(_PILOT_LADDERS // rows, 1) * rows, device=plain.machine.weight.device)
    pilot = TemperedChains(*_subset(few, plain.machine, *plain.state(), plain.clamp), first, _FIRST_TUNING)
    pilot.adapting = True
    pilot.run(_FIRST_TUNING * (2**_PILOT_TUNINGS - 1))
    pilot.adapting = False
    pilot.run(4 * _FIRST_TUNING)
    if rungs is None:
        # If the slope is normal, a swap across a barrier x is refused with probability erf(x √π / 2).
        refused = pilot.ladder.rejection_rates().clamp(max=0.9)
        rungs = max(round(4 / torch.pi**0.5 * float(refused.erfinv().sum())) + 1, _FEWEST_RUNGS)
    pilot.ladder.tune()
    base, betas = pilot.path
    betas = torch.nn.functional.interpolate(betas[None, None], rungs, mode="linear", align_corners=True)[0, 0]
    betas[-1] = 1
    return Path(base, betas)
