"""The rows that surveys compare the model with."""

import torch
from torch import Tensor

from ...core.machine import Machine
from ...layers import Layer
from ..base import TrainingData
from ..positive import PositivePhase, RowsWithGaps

_MOST_ROWS, _MOST_UNITS = 2**14, 2**24  # more would give the modes' shares more exactly, and take more memory
_GREY_ROWS = 2**13  # to which a few rows of grey levels are repeated, so that their draws average out


class Reference:
    """Some of the data, and the way from any rows to values of the visible units.

    Attributes:
        positive: The positive phase, which draws missing units.
        smoothing: The pull of an imagined row of uniform noise, which keeps the bias of a constant unit finite.
    """

    def __init__(self, data: TrainingData, visible: Layer) -> None:
        moments, self._visible = data.moments, visible
        rows = data.batches.sample(data.seed, min(_MOST_ROWS, max(_MOST_UNITS // visible.width, 1000)))
        self._grey = not (visible.contains(rows) | rows.isnan()).all()
        self._rows = rows.repeat(max(_GREY_ROWS // len(rows), 1), 1) if self._grey else rows
        self.positive = RowsWithGaps(moments.independent) if moments.missing else PositivePhase()

        smoothed = visible.map(Tensor.double).matching(moments.mean.double(), prior=1 / (moments.rows + 1))
        self.smoothing = (smoothed.mean(torch.zeros_like(smoothed.bias)) - moments.mean).to(visible.bias)
        self.smoothing[visible.continuous_rows] = 0

    def drawn(self, rows: Tensor) -> Tensor:
        """Bits drawn from any grey levels, which would otherwise tell the rows from the chains at a glance."""
        if not self._grey:
            return rows
        bits = (torch.rand_like(rows) < rows).to(rows)
        return rows.where(self._visible.contains(rows) | rows.isnan(), bits)

    def rows(self, machine: Machine, count: int | None = None) -> Tensor:
        """The first `count` rows, or all, with a value drawn for every grey level and gap."""
        return self.positive.complete(machine, self.drawn(self._rows[:count]))
