"""Chains on the CPU that also train their machine."""

import numpy as np
import torch
from torch import Tensor

from ..._util.randomness import new_seed
from ...core.machine import Machine
from ...core.weights import Dense
from ...layers import Layer, as_layer
from .chains import NumbaChains
from .launch import launch, workers_for
from .packing import new_tiles
from .products import BLOCK, TILE, TermLists, new_term_lists, padded, zeros
from .sweep import NATURAL
from .update import PHASES, Coordinates, Rule, Workspace, descend, update

_SHAPES_KEPT = 4  # an epoch's batches come in two sizes
_MOST_ROWS = 4096  # the kernel adds rows one by one, and a longer sum would lose precision


class _Standardized:
    """A visible layer with each Gaussian unit measured from its bias, in its current scale.

    Attributes:
        layer: The layer in those units.
        gaussian: For each Gaussian part, its log scale, its units and its weight rows.
    """

    def __init__(self, layer: Layer) -> None:
        self._origin, self._scale = layer.bias.new_zeros(layer.size), layer.bias.new_ones(layer.size)
        self.gaussian: list[tuple[Tensor, slice, slice]] = []
        parts, unit, row = [], 0, 0
        for part in layer.parts:
            units, rows = slice(unit, unit + part.size), slice(row, row + part.width)
            if part.quadratic:
                self._origin[units] = part.bias
                self.gaussian.append((part.parameters["log_scale"], units, rows))
            parts.append(part.map(torch.zeros_like) if part.quadratic else part)
            unit, row = units.stop, rows.stop
        self.layer = as_layer(parts)

    def follow_scales(self) -> None:
        for log_scale, units, _ in self.gaussian:
            np.exp(log_scale.numpy(), self._scale.numpy()[units])

    def statistic(self, v: Tensor) -> np.ndarray:
        return self.layer.statistic((v - self._origin).div_(self._scale) if self.gaussian else v).numpy()

    def restored(self, v: Tensor) -> Tensor:
        return torch.addcmul(self._origin, v, self._scale) if self.gaussian else v


class Learner(NumbaChains):
    """Updates the centred parameters of `training.centring` in place. Nothing else may change them meanwhile.

    Args:
        anchors: The weights, and the layers as they are when the fields are zero.
        parameters: `"weight"`, the fields `"visible"` and `"hidden"`, and any log scales that are learned. Each
            comes with Adam's running first and second moments.
        offsets: mu and lambda. The second is updated too.
        most: The rows of the largest batch, or its chains if they are more.
    """

    _FEWEST_IN_LANES = 32  # the lanes' tables are made again at each update

    @staticmethod
    def covers(machine: Machine, rows: int) -> bool:
        """Whether the kernel can train a machine that this back end can sample."""
        known = all(part.levels or part.quadratic for part in machine.visible.parts)
        dense = isinstance(machine.weights, Dense)
        return known and dense and machine.hidden.kernel == "bernoulli" and rows <= _MOST_ROWS

    def __init__(
        self,
        anchors: Machine,
        parameters: dict[str, tuple[Tensor, ...]],
        offsets: tuple[Tensor, Tensor],
        most: int,
    ) -> None:
        self._units = _Standardized(anchors.visible)
        machine = Machine(self._units.layer, anchors.hidden, anchors.weights)
        # A resumed run makes its learner at another point of the random stream, so this takes nothing from it.
        with torch.random.fork_rng(devices=[]):
            super().__init__(machine, machine.weight.new_zeros(most, machine.visible.size))
        shape, dtype, v, h = machine.weight.shape, machine.weight.dtype, self._visible, self._hidden
        v.replace(weight=new_tiles(dtype, *shape))  # those from `pack` are shared with other chains
        h.replace(weight=new_tiles(dtype, *shape[::-1]))
        arrays = {name: [x.view(-1).numpy() for x in triple] for name, triple in parameters.items()}
        visible_offset = offsets[0].clone()
        visible_offset[machine.visible.continuous_rows] = 0
        self._model = Coordinates._make(
            (arrays["weight"] + arrays["visible"] + arrays["hidden"])
            + [x.numpy() for x in (visible_offset, offsets[1], machine.visible.natural)]
            + [v.arrays.weight, h.arrays.weight]
            + [layer.arrays.coefficients[0, NATURAL] for layer in (v, h)]
        )
        self._scales = [
            (arrays[name], rows)
            for log_scale, _, rows in self._units.gaussian
            for name, triple in parameters.items()
            if triple[0] is log_scale
        ]
        self.most, self._visible_field = most, v.arrays.field
        self._statistic = zeros(dtype, 2 * most, padded(shape[0]))
        self._h, self._field = zeros(dtype, 2, 2 * most, padded(shape[1]))
        self._workspaces: dict[tuple[int, int], tuple[Workspace, TermLists]] = {}
        self._work, self._lists = self._allocate(0, 0)
        self._launch(Rule(0.0))

    def update(self, data: Tensor, starts: Tensor | None, sweeps: int, **settings: float) -> None:
        """Run chains from `starts`, or on from where they are, and follow the data's mean gradient minus theirs.

        `settings` are the fields of `Rule`.
        """
        count = self.count if starts is None else starts.shape[0]
        rows, width = data.shape[0], self.machine.visible.width
        if (count, count + rows) != (self._work.chains, len(self._work.field)):
            self._resize(count, rows)
        self._units.follow_scales()
        if starts is not None:
            self._statistic[:count, :width] = self._units.statistic(starts)
        self._statistic[count : count + rows, :width] = self._units.statistic(data)
        self._seed, self._step = new_seed(), 0
        self.run(sweeps)
        self._launch(Rule(**settings))

    def visible(self) -> Tensor:
        """Where the last update's chains ended."""
        return self._units.restored(self._visible.current())

    def _launch(self, rule: Rule) -> None:
        launch(update, len(self._work.scratch), self._model, self._work, rule, self._lists, phases=PHASES)
        for arrays, rows in self._scales:
            descend(*arrays, 0, self._work.scales[rows], 0.0, rule)
        self._fill_tables()

    def _resize(self, count: int, rows: int) -> None:
        if (count, rows) not in self._workspaces:
            if len(self._workspaces) == _SHAPES_KEPT:
                self._workspaces.clear()
            self._workspaces[count, rows] = self._allocate(count, rows)
        self.count, (self._work, self._lists) = count, self._workspaces[count, rows]
        self._visible.replace(state=self._statistic[:count], field=self._visible_field[:count])
        self._hidden.replace(state=self._h[:count], field=self._field[:count])

    def _allocate(self, count: int, rows: int) -> tuple[Workspace, TermLists]:
        weight, bands, tiles = self.machine.weight, len(self._model.down), len(self._model.up)
        total, length, width, dtype = count + rows, padded(count + rows), self._field.shape[1], weight.dtype
        workers = workers_for(bands, (total / 32 + 1) * weight.numel())
        signs = zeros(dtype, length)
        signs[:count], signs[count:total] = -1 / max(count, 1), 1 / max(rows, 1)
        work = Workspace(
            chains=count,
            statistic=self._statistic[:total],
            field=self._field[:total],
            signs=signs,
            signed=zeros(dtype, tiles, total, TILE),
            hidden=zeros(dtype, 3, tiles * TILE),
            bands=zeros(dtype, bands, tiles * TILE),
            columns=zeros(dtype, workers, BLOCK, length),
            products=zeros(dtype, workers, BLOCK, width),
            scratch=zeros(dtype, workers, BLOCK * width + 2 * TILE),
            scales=zeros(dtype, len(weight) if self._scales else 0),
        )
        return work, new_term_lists(workers, max(length, self._statistic.shape[1]), signs.dtype)
