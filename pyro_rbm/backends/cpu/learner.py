"""Chains on the CPU that also train their machine."""

import torch
from torch import Tensor

from ..._util.randomness import new_seed
from ...core.machine import Machine
from ...core.weights import Dense
from .chains import NumbaChains
from .launch import launch, workers_for
from .packing import new_tiles
from .products import BLOCK, TILE, Plan, new_plan, padded, zeros
from .sweep import NATURAL
from .update import DATA_FIELDS, DONE, WEIGHT, Coordinates, Rule, Work, update, update_together

_SHAPES_KEPT = 4  # an epoch's batches come in two sizes


class Learner(NumbaChains):
    """Updates `model` in place, which nothing else may change meanwhile.

    Args:
        machine: Gives the families: Bernoulli hidden units, and visible ones that are discrete or Gaussian with
            scale one.
        model: Its coordinates.
        most: The rows of the largest batch, or its chains if they are more.

    Attributes:
        scale_gradients: For each Gaussian weight row, the last update's gradient in its log scale.
    """

    _FEWEST_IN_LANES = 32  # the lanes' tables are made again at each update

    def __init__(self, machine: Machine, model: Coordinates, most: int) -> None:
        # A resumed run makes its learner at another point of the random stream, so this takes nothing from it.
        with torch.random.fork_rng(devices=[]):
            super().__init__(machine, machine.weight.new_zeros(most, machine.visible.size))
        self.most, self._model, self._visible_field = most, model, self._visible.side.field
        shape, dtype = machine.weight.shape, machine.weight.dtype
        for layer, own in ((self._visible, shape), (self._hidden, shape[::-1])):
            layer.side = layer.side._replace(weight=new_tiles(dtype, *own))
        self._statistic = zeros(dtype, 2 * most, self._visible.side.state.shape[1])
        self._h, self._field = zeros(dtype, 2, 2 * most, self._hidden.side.state.shape[1])
        self.scale_gradients = zeros(dtype, shape[0] if machine.visible.continuous_rows else 0)
        self._shapes: dict[tuple[int, int], tuple[Work, Plan]] = {}
        self._work, self._plan = self._allocate(0, 0)
        self._launch(WEIGHT, Rule(0.0))

    def update(self, data: Tensor, starts: Tensor | None, sweeps: int, rule: Rule) -> None:
        """Run chains from `starts`, or on from where they are, and follow the data's mean gradient minus theirs."""
        count = self.count if starts is None else starts.shape[0]
        rows, layer = data.shape[0], self.machine.visible
        if (count, count + rows) != (self._work.chains, len(self._work.field)):
            self._resize(count, rows)
        if starts is not None:
            self._statistic[:count, : layer.width] = layer.statistic(starts).numpy()
        self._statistic[count : count + rows, : layer.width] = layer.statistic(data).numpy()
        self._seed, self._step = new_seed(), 0
        self.run(sweeps)
        self._launch(DATA_FIELDS, rule)

    def visible(self) -> Tensor:
        """Where the last update's chains ended."""
        return self._visible.current()

    def current(self) -> Machine:
        """The machine after the last update."""
        visible, hidden = (
            own.layer.replace(bias=torch.from_numpy(own.side.setting[0, NATURAL, : own.layer.width]))
            for own in (self._visible, self._hidden)
        )
        return Machine(
            visible, hidden, Dense(torch.from_numpy(self._model.weight).view_as(self.machine.weight))
        )

    def _launch(self, phase: int, rule: Rule) -> None:
        v, h, work = self._visible.side, self._hidden.side, self._work
        arguments = phase, DONE, v.weight, h.weight, v.setting, h.setting, self._model, work, rule, self._plan
        launch(update, update_together, len(work.scratch), *arguments)
        self._fill_tables()

    def _resize(self, count: int, rows: int) -> None:
        if (count, rows) not in self._shapes:
            if len(self._shapes) == _SHAPES_KEPT:
                self._shapes.clear()
            self._shapes[count, rows] = self._allocate(count, rows)
        self.count, (self._work, self._plan) = count, self._shapes[count, rows]
        v, h = self._visible, self._hidden
        v.side = v.side._replace(state=self._statistic[:count], field=self._visible_field[:count])
        h.side = h.side._replace(state=self._h[:count], field=self._field[:count])

    def _allocate(self, count: int, rows: int) -> tuple[Work, Plan]:
        bands, tiles = len(self._hidden.side.weight), len(self._visible.side.weight)
        total, length, width = count + rows, padded(count + rows), self._field.shape[1]
        dtype = self.machine.weight.dtype
        workers = workers_for(bands, (total / 32 + 1) * self.machine.weight.numel())
        signs = zeros(dtype, length)
        signs[:count], signs[count:total] = -1 / max(count, 1), 1 / max(rows, 1)
        work = Work(
            count,
            self._statistic[:total],
            self._field[:total],
            signs,
            zeros(dtype, tiles, total, TILE),
            zeros(dtype, 3, tiles * TILE),
            zeros(dtype, bands, tiles * TILE),
            zeros(dtype, workers * BLOCK, length),
            zeros(dtype, workers * BLOCK, width),
            zeros(dtype, workers, BLOCK * width + 2 * TILE),
            self.scale_gradients,
        )
        return work, new_plan(workers, max(length, self._statistic.shape[1]), signs.dtype)


def coordinates(parameters: list[tuple[Tensor, ...]], *vectors: Tensor) -> Coordinates:
    """From (value, first moment, second moment) of the weight and the two fields, and the remaining vectors."""
    tensors = [*(tensor for triple in parameters for tensor in triple), *vectors]
    return Coordinates(*(tensor.view(-1).numpy() for tensor in tensors))
