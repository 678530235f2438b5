"""Chains on a CUDA device. Nothing here waits for the device, so all of it can run inside a graph capture."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.language import constexpr

from ...core.machine import Machine
from ...core.weights import Dense
from ..base import NOTHING, Chains, Record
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

    def __init__(self, *arguments: Any, tiled_for: int | None = None, **options: Any) -> None:
        self._tiled_for = tiled_for
        super().__init__(*arguments, **options)

    def _place(self, v: Tensor, h: Tensor | None) -> None:
        machine, clamp, (base_v, base_h) = self.machine, self.clamp, self.base or (None, None)
        self.moved = False  # whether a sweep has been made
        self._kept_buffers: dict[_Needs, Buffers] = {}
        self.clock = machine.weight.new_zeros(3, dtype=torch.int64)
        self.clock[:1].random_()
        with torch.cuda.device_of(self.clock):  # Triton launches on the current device
            visible = DeviceLayer(machine.visible, self.count, v, clamp.visible, base_v)
            hidden = DeviceLayer(machine.hidden, self.count, h, clamp.hidden, base_h)
            self.engine = engine(visible, hidden, packed(machine.weight), self._tiled_for or self.count)
        self.layers = visible, hidden

    def _longest(self, record: Record | None) -> int:
        longest = min(super()._longest(record), _LONGEST)
        return min(longest, self._most_draws(record) * record.every) if record else longest

    def _run(self, sweeps: int, betas: Tensor | None, record: Record | None) -> dict[str, Tensor]:
        if not sweeps:
            return {}
        record = record or NOTHING
        needs = self._needs(sweeps, betas, record)
        buffers = self._buffers(needs)
        with torch.cuda.device_of(self.clock):
            if betas is not None:
                buffers.schedule.betas[: len(betas)].copy_(betas)
            if self.moved and (needs.draws or buffers.schedule.per_sweep):
                self.clock[2:].zero_()
            self.engine.advance(buffers, sweeps)
            seen = self._observe(buffers, sweeps // needs.every, record)
        self.moved = True
        for layer in self.layers:
            if layer.clamp is None:
                layer.start = None
        return {name: value.transpose(0, 1).contiguous() for name, value in seen.items()}

    def state(self) -> tuple[Tensor, Tensor]:
        v, h = (layer.values(layer.state) if self.moved else layer.start_or_zeros() for layer in self.layers)
        return v, h

    def hidden_field(self) -> Tensor:
        visible, hidden = self.layers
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
        visible, hidden = self.layers
        return tiles.product_tile(self.engine.tiled_for, visible.padded, hidden.padded)

    def _most_draws(self, record: Record) -> int:
        """How many draws the tapes have room for."""
        size = sum(layer.padded for layer in self.layers)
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
        if needs in self._kept_buffers:
            return self._kept_buffers[needs]
        if len(self._kept_buffers) == _BUFFERS_KEPT:
            del self._kept_buffers[next(iter(self._kept_buffers))]
        like, slots = self.machine.weight, self.engine.slots
        betas = like.new_empty(needs.betas) if needs.betas else None
        slopes = like.new_empty(needs.draws, slots, self.count) if needs.slope else None
        per_sweep, per_chain = (constexpr(length > 1) for length in needs.betas or (1, 1))
        schedule = Schedule(self.clock, betas, per_sweep, per_chain, slopes, constexpr(slots))
        v, h = (x.tape(needs.draws * taped) for x, taped in zip(self.layers, (needs.visible, needs.hidden)))
        self._kept_buffers[needs] = Buffers(schedule, needs.every, v, h, SweepGraphs(like.device))
        return self._kept_buffers[needs]

    def _observe(self, buffers: Buffers, draws: int, record: Record) -> dict[str, Tensor]:
        """The records of the last stretch, each of shape (draws, chains, ...)."""
        seen = {"slope": buffers.schedule.slopes[:draws].sum(1)} if record.slope else {}
        visible, hidden = self.layers
        v, h = (
            None if tape.limbs is None else tape._replace(limbs=tape.limbs[:draws])
            for tape in (buffers.visible, buffers.hidden)
        )
        for name, layer, tape in zip(("visible", "hidden"), self.layers, (v, h)):
            if tape and getattr(record, name):
                seen[name] = layer.values(tape, layer.layer.storage or torch.float32)
        if not (v and h and (record.energies or record.probes)):
            return seen
        if can_summarize(hidden, record):
            return seen | summarize(visible, hidden, v, h, self.engine.weight, record)
        rest = Record(energies=record.energies, probes=record.probes)
        return seen | observe(self.machine, visible.values(v), hidden.values(h), None, rest)
