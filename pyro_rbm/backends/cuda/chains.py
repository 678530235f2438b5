"""Chains on a CUDA device. Nothing here waits for the device, so all of it can run inside a graph capture."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.language import constexpr

from ...core.block_gibbs import NO_CLAMP, Base, Clamp
from ...core.machine import Machine
from ..base import Chains, Record
from ..reference import observe
from ..units import not_compiled
from . import tiled, tiles
from .draws import Schedule
from .engines import Plan, engine
from .graphs import Replays
from .sides import Side, packed
from .summaries import can_summarize, summarize

_INTERPRETED = not isinstance(tiled.half_sweep, triton.JITFunction)
_TAPED = 2**24  # numbers recorded in one stretch
_LONGEST = 2**12  # sweeps in one stretch, unless a draw takes more: a display's watchdog ends long kernels
_PLANS = 4
_NOTHING = Record()


class _Needs(NamedTuple):
    """Runs with the same needs share a plan."""

    betas: tuple[int, int] | None
    every: int
    draws: int
    visible: bool
    hidden: bool
    slope: bool


class TritonChains(Chains):
    name = "triton"

    @classmethod
    def obstacle(cls, machine: Machine) -> str | None:
        weight = machine.weight
        if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
            return f"it needs Triton 3.6 or newer, and {triton.__version__} is installed"
        if weight.dtype != torch.float32:
            return f"its products have float32 accuracy, and the model is {weight.dtype}"
        if weight.is_cuda:
            if torch.version.hip:
                return "its kernels are written for NVIDIA GPUs"
            major, minor = torch.cuda.get_device_capability(weight.device)
            if major < 8:
                return f"it needs compute capability 8.0 or newer, and this GPU has {major}.{minor}"
        elif not _INTERPRETED:
            return f"it runs on CUDA devices, and the model is on {weight.device}"
        return not_compiled(machine)

    def __init__(
        self,
        machine: Machine,
        v: Tensor,
        h: Tensor | None = None,
        clamp: Clamp = NO_CLAMP,
        base: Base | None = None,
    ) -> None:
        super().__init__(machine, v, h, clamp, base)
        base_v, base_h = base or (None, None)
        self._moved = False
        self._plans: dict[_Needs, Plan] = {}
        self.clock = machine.weight.new_zeros(3, dtype=torch.int64)
        self.clock[:1].random_()
        with torch.cuda.device_of(self.clock):  # Triton launches on the current device
            self._visible = Side(machine.visible, self.count, v, clamp.visible, base_v)
            self._hidden = Side(machine.hidden, self.count, h, clamp.hidden, base_h)
            self.engine = engine(self._visible, self._hidden, packed(machine.weight))

    def _run(self, sweeps: int, betas: Tensor | None, record: Record | None) -> dict[str, Tensor]:
        record = record if record and record.every <= sweeps else _NOTHING
        stretch, needs = self._needs(sweeps, betas, record)
        plan, kept = self._plan(needs), dict[str, Tensor]()
        with torch.cuda.device_of(self.clock):
            for done in range(0, sweeps, stretch):
                length = min(stretch, sweeps - done)
                if betas is not None:
                    part = betas[done : done + length] if len(betas) > 1 else betas
                    plan.schedule.betas[: len(part)].copy_(part)
                if self._moved and (needs.draws or plan.schedule.per_sweep):
                    self.clock[2:].zero_()
                self.engine.advance(plan, length)
                self._leave_start()
                first, draws = done // needs.every, length // needs.every
                for name, value in self._observe(plan, draws, record).items():
                    if name not in kept:
                        kept[name] = value.new_empty(self.count, sweeps // needs.every, *value.shape[2:])
                    kept[name][:, first : first + draws] = value.transpose(0, 1)
        return kept

    def state(self) -> tuple[Tensor, Tensor]:
        if self._moved:
            return self._visible.values(self._visible.state), self._hidden.values(self._hidden.state)
        v, h = (
            self.machine.weight.new_zeros(self.count, side.layer.size) if side.start is None else side.start
            for side in (self._visible, self._hidden)
        )
        return v, h

    def hidden_field(self) -> Tensor:
        visible, hidden = self._visible, self._hidden
        field = self.machine.weight.new_empty(self.count, hidden.layer.width)
        tile = tiles.product_tile(self.count, visible.padded, hidden.padded)
        with torch.cuda.device_of(self.clock):
            tiled.hidden_field[tiles.grid(self.count, hidden.padded, tile.ROWS, tile.COLUMNS)](
                *(visible.state, self.engine.weight, field, self.count, hidden.layer.width),
                **tile._asdict(),
                **tiles.FUSED,
            )
        return field

    def _leave_start(self) -> None:
        self._moved = True
        for side in (self._visible, self._hidden):
            if side.clamp is None:
                side.start = None

    def _needs(self, sweeps: int, betas: Tensor | None, record: Record) -> tuple[int, _Needs]:
        """The sweeps in a stretch, which is a whole number of draws, and the buffers that it takes."""
        both = record.energies or record.probes is not None
        visible, hidden = record.visible or both, record.hidden or both
        size = (
            visible * self._visible.padded + hidden * self._hidden.padded + record.slope * self.engine.slots
        )
        every = record.every if size else 1
        room = _TAPED // max(size * self.count, 1)
        # Rounded up, so that runs of about the same length share their graphs.
        draws = max(min(tiles.power_of_two(tiles.ceil_div(sweeps, every)), room, _LONGEST // every), 1)
        stretch = draws * every
        shape = None if betas is None else (stretch if len(betas) > 1 else 1, betas.shape[1])
        return stretch, _Needs(shape, every, draws if size else 0, visible, hidden, record.slope)

    def _plan(self, needs: _Needs) -> Plan:
        if needs not in self._plans:
            if len(self._plans) == _PLANS:
                del self._plans[next(iter(self._plans))]
            like, slots = self.machine.weight, self.engine.slots
            per_sweep, per_chain = (constexpr(length > 1) for length in needs.betas or (1, 1))
            schedule = Schedule(
                self.clock,
                like.new_empty(needs.betas) if needs.betas else None,
                per_sweep,
                per_chain,
                like.new_empty(needs.draws, slots, self.count) if needs.slope else None,
                constexpr(slots),
            )
            visible = self._visible.tape(needs.draws * needs.visible)
            hidden = self._hidden.tape(needs.draws * needs.hidden)
            self._plans[needs] = Plan(schedule, needs.every, visible, hidden, Replays(like.device))
        return self._plans[needs]

    def _observe(self, plan: Plan, draws: int, record: Record) -> dict[str, Tensor]:
        """The records of the last stretch, each of shape (draws, chains, ...)."""
        if not draws:
            return {}
        seen = {"slope": plan.schedule.slopes[:draws].sum(1)} if record.slope else {}
        sides = self._visible, self._hidden
        v, h = (
            None if tape.limbs is None else tape._replace(limbs=tape.limbs[:draws])
            for tape in (plan.visible, plan.hidden)
        )
        for name, side, tape in zip(("visible", "hidden"), sides, (v, h)):
            if tape and getattr(record, name):
                seen[name] = side.values(tape, side.layer.storage or torch.float32)
        if not (v and h and (record.energies or record.probes)):
            return seen
        if can_summarize(self._hidden, record):
            return seen | summarize(sides, (v, h), self.engine.weight, record)
        rest = Record(energies=record.energies, probes=record.probes)
        return seen | observe(self.machine, sides[0].values(v), sides[1].values(h), None, rest)
