"""Chains on a CUDA device. Nothing here waits for the device, so all of it can run inside a graph capture."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.language import constexpr

from ...core.block_gibbs import NO_CLAMP, Base, Clamp
from ...core.machine import Machine
from ...core.weights import Dense
from ..base import Chains, Record
from ..reference import observe
from ..units import missing_kernel
from . import tiled, tiles
from .draws import Schedule
from .engines import Buffers, engine
from .families import FAMILIES
from .graphs import SweepGraphs
from .layers import DeviceLayer, packed
from .summaries import can_summarize, summarize

_INTERPRETED = not isinstance(tiled.half_sweep, triton.JITFunction)
_TAPED = 2**24  # numbers recorded in one stretch: more would take more memory, and fewer copies
_LONGEST = 2**12  # sweeps in one stretch: a display's watchdog ends long kernels
_BUFFERS_KEPT = 4  # with their graphs, for runs that take turns
NOTHING = Record()


class _Needs(NamedTuple):
    """What a stretch reads and records. Stretches with the same needs share their buffers."""

    betas: tuple[int, int] | None
    every: int
    draws: int
    visible: bool
    hidden: bool
    slope: bool


class TritonChains(Chains):
    """Chains that the Triton kernels advance, in the tiles that suit `tiled_for` chains: by default, these."""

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
        return missing_kernel(machine, FAMILIES, (Dense,))

    def __init__(
        self,
        machine: Machine,
        v: Tensor,
        h: Tensor | None = None,
        clamp: Clamp = NO_CLAMP,
        base: Base | None = None,
        tiled_for: int | None = None,
    ) -> None:
        super().__init__(machine, v, h, clamp, base)
        base_v, base_h = base or (None, None)
        self.moved = False  # whether a sweep has been made
        self._kept_buffers: dict[_Needs, Buffers] = {}
        self.clock = machine.weight.new_zeros(3, dtype=torch.int64)
        self.clock[:1].random_()
        with torch.cuda.device_of(self.clock):  # Triton launches on the current device
            self._visible = DeviceLayer(machine.visible, self.count, v, clamp.visible, base_v)
            self._hidden = DeviceLayer(machine.hidden, self.count, h, clamp.hidden, base_h)
            self.engine = engine(self._visible, self._hidden, packed(machine.weight), tiled_for or self.count)

    def _longest(self, record: Record | None) -> int:
        longest = min(super()._longest(record), _LONGEST)
        return min(longest, self._most_draws(record) * record.every) if record else longest

    def _run(self, sweeps: int, betas: Tensor | None, record: Record | None) -> dict[str, Tensor]:
        if not sweeps:
            return {}
        record = record if record and record.every <= sweeps else NOTHING
        needs = self._needs(sweeps, betas, record)
        buffers = self._buffers(needs)
        with torch.cuda.device_of(self.clock):
            if betas is not None:
                buffers.schedule.betas[: len(betas)].copy_(betas)
            if self.moved and (needs.draws or buffers.schedule.per_sweep):
                self.clock[2:].zero_()
            self.engine.advance(buffers, sweeps)
            self._leave_start()
            seen = self._observe(buffers, sweeps // needs.every, record)
        return {name: value.transpose(0, 1).contiguous() for name, value in seen.items()}

    def state(self) -> tuple[Tensor, Tensor]:
        if self.moved:
            return self._visible.values(self._visible.state), self._hidden.values(self._hidden.state)
        v, h = (
            self.machine.weight.new_zeros(self.count, side.layer.size) if side.start is None else side.start
            for side in (self._visible, self._hidden)
        )
        return v, h

    def hidden_field(self) -> Tensor:
        visible, hidden = self._visible, self._hidden
        field = self.machine.weight.new_empty(self.count, hidden.layer.width)
        tile = self.field_tile()
        with torch.cuda.device_of(self.clock):
            tiled.hidden_field[tiles.grid(self.count, hidden.padded, tile.ROWS, tile.COLUMNS)](
                *(visible.state, self.engine.weight, field, self.count, hidden.layer.width),
                **tile._asdict(),
                **tiles.FUSED,
            )
        return field

    def field_tile(self) -> tiles.Tile:
        return tiles.product_tile(self.engine.tiled_for, self._visible.padded, self._hidden.padded)

    def _leave_start(self) -> None:
        self.moved = True
        for side in (self._visible, self._hidden):
            if side.clamp is None:
                side.start = None

    def _most_draws(self, record: Record) -> int:
        """How many draws the tapes have room for."""
        size = self._visible.padded + self._hidden.padded
        taped = record.visible or record.hidden or record.energies or record.probes
        return max(_TAPED // max((size if taped else self.engine.slots) * self.count, 1), 1)

    def _needs(self, sweeps: int, betas: Tensor | None, record: Record) -> _Needs:
        both = record.energies or record.probes is not None
        taped = record.visible or both, record.hidden or both, record.slope
        # Sizes are rounded up, so that stretches of about the same length share their graphs.
        shape = None if betas is None else (tiles.power_of_two(len(betas)), betas.shape[1])
        if not any(taped):
            return _Needs(shape, 1, 0, *taped)
        draws = min(tiles.power_of_two(sweeps // record.every), self._most_draws(record))
        return _Needs(shape, record.every, draws, *taped)

    def _buffers(self, needs: _Needs) -> Buffers:
        if needs not in self._kept_buffers:
            if len(self._kept_buffers) == _BUFFERS_KEPT:
                del self._kept_buffers[next(iter(self._kept_buffers))]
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
            self._kept_buffers[needs] = Buffers(
                schedule, needs.every, visible, hidden, SweepGraphs(like.device)
            )
        return self._kept_buffers[needs]

    def _observe(self, buffers: Buffers, draws: int, record: Record) -> dict[str, Tensor]:
        """The records of the last stretch, each of shape (draws, chains, ...)."""
        seen = {"slope": buffers.schedule.slopes[:draws].sum(1)} if record.slope else {}
        sides = self._visible, self._hidden
        v, h = (
            None if tape.limbs is None else tape._replace(limbs=tape.limbs[:draws])
            for tape in (buffers.visible, buffers.hidden)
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
