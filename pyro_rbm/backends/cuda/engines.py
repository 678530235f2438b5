"""The two ways to queue sweeps: one resident launch, or a launch for each layer."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import torch

from . import tiles
from .draws import Schedule
from .graphs import SweepGraphs
from .layers import DeviceLayer
from .limbs import PackedWeight, Statistics
from .resident import resident_sweeps
from .tiled import half_sweep, pick


@dataclass(frozen=True, eq=False)
class Buffers:
    """The buffers that a stretch of sweeps reads and fills. They stay in place, so graphs can be reused."""

    schedule: Schedule
    every: int
    visible: Statistics  # tapes
    hidden: Statistics
    graphs: SweepGraphs


@dataclass(eq=False)
class Engine(ABC):
    """Queues the launches of sweeps, in the tiles that suit `tiled_for` chains."""

    visible: DeviceLayer
    hidden: DeviceLayer
    weight: PackedWeight
    tiled_for: int
    slots: int = 1  # the terms in which a slope is recorded
    variant: Hashable = None  # what `tiled_for` decides about the compiled code

    @abstractmethod
    def __post_init__(self) -> None:
        """Choose the tiles."""

    @abstractmethod
    def advance(self, buffers: Buffers, sweeps: int) -> None:
        """Queue the sweeps, and move the clock on."""


class Resident(Engine):
    def __post_init__(self) -> None:
        self.hidden.state = self.hidden.drawn
        self.variant = self._tile(False)["ROWS"]

    def _tile(self, busy: bool) -> tiles.Options:
        extras = self.visible.extras + self.hidden.extras + busy
        return tiles.resident_tile(self.tiled_for, self.visible.padded, self.hidden.padded, extras)

    def advance(self, buffers: Buffers, sweeps: int) -> None:
        visible, hidden, count = self.visible, self.hidden, len(self.visible.state.limbs)
        options = buffers.schedule.betas, buffers.schedule.slopes, buffers.visible.limbs, buffers.hidden.limbs
        tile = self._tile(any(option is not None for option in options))
        resident_sweeps[(tiles.ceil_div(count, tile["ROWS"]),)](
            *(visible.state, hidden.state, self.weight, visible.conditional, hidden.conditional),
            *(buffers.schedule, buffers.visible, buffers.hidden, count, buffers.every, sweeps),
            WIDE=visible.wide,
            **tiles.FUSED,
            **tile,
        )
        buffers.schedule.clock[1:].add_(sweeps)


class _HalfSweep:
    """The launches that redraw `target` given `source`. Their slope terms fill `slot` to `end`."""

    def __init__(self, source: DeviceLayer, target: DeviceLayer, up: bool, slot: int, tiled_for: int) -> None:
        self.source, self.target, limbs = source, target, target.state.limbs
        self.count, spans = len(limbs), len(target.units.spans)
        tile = self.tile = tiles.product_tile(tiled_for, source.padded, target.padded, target.extras)
        self.grid = tiles.grid(self.count, target.padded, tile.ROWS, tile.COLUMNS)
        self.options = {"UP": up, "SLOT": slot, **tile._asdict(), **tiles.FUSED}
        self.end = slot + target.padded // tile.COLUMNS
        self.scratch = None
        if spans:
            self.scratch = limbs.new_empty(self.count, 2 * target.padded, dtype=torch.float32)
            shape = tiles.pick_tile(spans, int(np.diff(target.units.spans).max()))
            self.pick_grid = tiles.grid(self.count, spans, shape["ROWS"], shape["UNITS"])
            self.pick_options = {"SLOT": self.end, **shape, **tiles.FUSED}
            self.end += tiles.ceil_div(spans, shape["UNITS"])

    def launch(self, weight: PackedWeight, buffers: Buffers, tape: Statistics, offset: int) -> None:
        target, counts = self.target, (self.count, buffers.every, offset)
        shared = target.drawn, target.conditional, buffers.schedule, tape, self.scratch, *counts
        half_sweep[self.grid](self.source.state, weight, *shared, **self.options)
        if self.scratch is not None:
            pick[self.pick_grid](*shared, **self.pick_options)
        target.state = target.drawn


class Tiled(Engine):
    def __post_init__(self) -> None:
        self.up = _HalfSweep(self.visible, self.hidden, True, 0, self.tiled_for)
        self.down = _HalfSweep(self.hidden, self.visible, False, self.up.end, self.tiled_for)
        self.slots, self.variant = self.down.end, (self.up.tile, self.down.tile)

    def advance(self, buffers: Buffers, sweeps: int) -> None:
        def launch(count: int) -> None:
            for offset in range(count):
                self.up.launch(self.weight, buffers, buffers.hidden, offset)
                self.down.launch(self.weight, buffers, buffers.visible, offset)
            buffers.schedule.clock[1:].add_(count)

        buffers.graphs.run(launch, sweeps)


def engine(visible: DeviceLayer, hidden: DeviceLayer, weight: PackedWeight, tiled_for: int) -> Engine:
    spans = len(visible.units.spans) + len(hidden.units.spans)
    fits = tiles.fits_on_chip(visible.padded, hidden.padded, spans, visible.extras + hidden.extras)
    return (Resident if fits else Tiled)(visible, hidden, weight, tiled_for)
