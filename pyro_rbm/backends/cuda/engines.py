"""The two ways to queue sweeps: one resident launch, or a launch for each layer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch

from . import tiles
from .draws import Schedule
from .graphs import Replays
from .limbs import State, Weight
from .resident import resident_sweeps
from .sides import Side
from .tiled import half_sweep, pick


@dataclass(frozen=True, eq=False)
class Plan:
    """The buffers that a stretch of sweeps reads and fills. They stay in place, so graphs can be reused."""

    schedule: Schedule
    every: int
    visible: State  # tapes
    hidden: State
    replays: Replays


class Engine(ABC):
    slots = 1  # the terms in which a slope is recorded

    def __init__(self, visible: Side, hidden: Side, weight: Weight) -> None:
        self.visible, self.hidden, self.weight = visible, hidden, weight
        self.count = len(visible.state.limbs)

    @abstractmethod
    def advance(self, plan: Plan, sweeps: int) -> None:
        """Queue the sweeps, and move the clock on."""


class Resident(Engine):
    def __init__(self, visible: Side, hidden: Side, weight: Weight) -> None:
        super().__init__(visible, hidden, weight)
        hidden.state = hidden.drawn

    def advance(self, plan: Plan, sweeps: int) -> None:
        visible, hidden = self.visible, self.hidden
        options = plan.schedule.betas, plan.schedule.slopes, plan.visible.limbs, plan.hidden.limbs
        busy = any(option is not None for option in options)
        extras = visible.extras + hidden.extras + busy
        tile = tiles.resident_tile(self.count, visible.padded, hidden.padded, extras)
        resident_sweeps[(tiles.ceil_div(self.count, tile["ROWS"]),)](
            *(visible.state, hidden.state, self.weight, visible.law, hidden.law),
            *(plan.schedule, plan.visible, plan.hidden, self.count, plan.every, sweeps),
            WIDE=visible.wide,
            **tiles.FUSED,
            **tile,
        )
        plan.schedule.clock[1:].add_(sweeps)


class _Half:
    """The launches that redraw `target` given `source`. Their slope terms fill `slot` to `end`."""

    def __init__(self, source: Side, target: Side, up: bool, slot: int) -> None:
        self.source, self.target, limbs = source, target, target.state.limbs
        self.count, spans = len(limbs), target.law.span_count.value
        tile = tiles.product_tile(self.count, source.padded, target.padded, target.extras)
        self.grid = tiles.grid(self.count, target.padded, tile.ROWS, tile.COLUMNS)
        self.options = {"UP": up, "SLOT": slot, **tile._asdict(), **tiles.FUSED}
        self.end = slot + target.padded // tile.COLUMNS
        self.scratch = None
        if spans:
            self.scratch = limbs.new_empty(self.count, 2 * target.padded, dtype=torch.float32)
            shape = tiles.pick_tile(spans, target.most)
            self.pick_grid = tiles.grid(self.count, spans, shape["ROWS"], shape["UNITS"])
            self.pick_options = {"SLOT": self.end, **shape, **tiles.FUSED}
            self.end += tiles.ceil_div(spans, shape["UNITS"])

    def launch(self, weight: Weight, plan: Plan, tape: State, offset: int) -> None:
        target = self.target
        shared = (target.drawn, target.law, plan.schedule, tape, self.scratch, self.count, plan.every, offset)
        half_sweep[self.grid](self.source.state, weight, *shared, **self.options)
        if self.scratch is not None:
            pick[self.pick_grid](*shared, **self.pick_options)
        target.state = target.drawn


class Tiled(Engine):
    def __init__(self, visible: Side, hidden: Side, weight: Weight) -> None:
        super().__init__(visible, hidden, weight)
        self.up = _Half(visible, hidden, True, 0)
        self.down = _Half(hidden, visible, False, self.up.end)
        self.slots = self.down.end

    def advance(self, plan: Plan, sweeps: int) -> None:
        def launch(count: int) -> None:
            for offset in range(count):
                self.up.launch(self.weight, plan, plan.hidden, offset)
                self.down.launch(self.weight, plan, plan.visible, offset)
            plan.schedule.clock[1:].add_(count)

        plan.replays.run(launch, sweeps)


def engine(visible: Side, hidden: Side, weight: Weight) -> Engine:
    spans = visible.law.span_count.value + hidden.law.span_count.value
    fits = tiles.fits_on_chip(visible.padded, hidden.padded, spans, visible.extras + hidden.extras)
    return (Resident if fits else Tiled)(visible, hidden, weight)
