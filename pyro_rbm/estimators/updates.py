"""Plain gradient steps with persistent chains, as `RBMTransformer` takes them."""

import math
from typing import Any

import torch
from torch import Tensor

from .. import backends
from .._util.distributed import Ranks
from ..core.machine import Machine
from ..data.rows import Rows
from ..models.rbm import RBM
from ..training.base import BaseTrainer, TrainingData, require_finite
from ..training.batches import Batch, Shuffled
from ..training.centring import initial_machine
from ..training.loop import train
from ..training.negative import PCD
from ..training.options import FitOptions
from ..training.trainer import Trainer

_GAUSSIAN_RATE = 0.1  # unbounded units diverge at the rates that suit bits
_BINARY_SPREAD, _GAUSSIAN_SPREAD = 3.0, 0.5  # of the first weights


def start(rows: Rows, hidden: int) -> Machine:
    """A machine that matches the data's means.

    Its weights are large enough to tell the hidden units apart: from the usual 0.01, plain gradient steps
    spend most of a short run on that.
    """
    layer = rows.layer
    rbm = RBM(layer, hidden)
    rbm.weight.normal_(
        0, (_GAUSSIAN_SPREAD if layer.continuous else _BINARY_SPREAD) / math.sqrt(layer.size + hidden)
    )
    return initial_machine(rbm, rbm.machine(), Shuffled(rows, len(rows)).moments(layer))


def trained(
    machine: Machine, h: Tensor, rows: Rows, rate: float, batch_size: int, epochs: int, progress: bool
) -> tuple[Machine, Tensor]:
    """The machine and its chains' hidden states after these passes over the shuffled rows."""
    batches, real = Shuffled(rows, batch_size), machine.visible.continuous
    v, kernel = machine.visible.draw(machine.visible_field(h)), backends.choose(machine).fused_update()
    updates, rate = epochs * batches.per_epoch, rate * (_GAUSSIAN_RATE if real else 1)
    plain: dict[str, Any] = {"schedule": "constant", "optimizer": torch.optim.SGD, "centring": real}
    options = FitOptions(PCD(1), updates=updates or None, learning_rate=rate, progress=progress, **plain)
    trainer: FusedSteps | _Steps
    if kernel is None or real:
        data = TrainingData(batches, batches.moments(machine.visible), v)
        trainer = _Steps(RBM.from_machine(machine), machine, data, options, Ranks())
        trainer.chains["v"] = v
    else:
        trainer = FusedSteps(machine, kernel, v, min(batch_size, len(rows)), options)
    train(trainer, batches)
    machine = trainer.machine()
    return machine, machine.hidden.draw(machine.hidden_field(trainer.visible() if updates else v))


class _Steps(Trainer):
    """`fit`'s own update, with no reports."""

    def report(self) -> dict[str, float]:
        return {}

    def visible(self) -> Tensor:
        return self.chains["v"]


class FusedSteps(BaseTrainer):
    """The back end's kernel on a copy of the machine. With ten rows an update, any more Python would show."""

    def __init__(self, machine: Machine, kernel: Any, v: Tensor, rows: int, options: FitOptions) -> None:
        self._machine = machine = machine.map(lambda x: x.clone(memory_format=torch.contiguous_format))
        super().__init__(torch.nn.ParameterDict(machine.tensors()), options, Ranks())
        plain = {"weight": machine.weight, "visible": machine.visible.bias, "hidden": machine.hidden.bias}
        visible, hidden = (layer.map(torch.zeros_like) for layer in (machine.visible, machine.hidden))
        anchors, offsets = Machine(visible, hidden, machine.weights), (visible.bias, hidden.bias.clone())
        # Plain steps leave Adam's moments alone, so any array can stand in for them.
        self._kernel = kernel(
            anchors, {name: (x, x, x) for name, x in plain.items()}, offsets, max(rows, len(v))
        )
        self._starts, self.visible = iter([v]), self._kernel.visible

    def machine(self) -> Machine:
        return self._machine

    def update(self, batch: Batch, done: int) -> None:
        self._kernel.update(batch[0], next(self._starts, None), 1, rate=float(self.rate))

    def write(self) -> None:
        require_finite(self._machine.tensors().values())

    def report(self) -> dict[str, float]:
        return {}

    def report_every(self, per_epoch: int) -> int:
        return self.updates
