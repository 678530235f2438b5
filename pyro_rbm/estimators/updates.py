"""Plain gradient steps with persistent chains, as `RBMTransformer` takes them."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .._util.distributed import Ranks
from .._util.progress import progress_bar
from ..backends.cpu.learner import Learner, coordinates
from ..backends.cpu.update import Rule
from ..core.machine import Machine
from ..data.rows import CHUNK, Rows
from ..layers import BernoulliLayer, Layer
from ..models.rbm import RBM
from ..training.batches import moments_of
from ..training.centring import Centred
from ..training.negative import PCD
from ..training.options import FitOptions
from ..training.trainer import Trainer

_GAUSSIAN_RATE = 0.1  # unbounded units diverge at the rates that suit bits
_SPREAD = {True: 3.0, False: 0.5}  # of the first weights, for bits and for Gaussian units


def start(rows: Rows, hidden: int) -> Machine:
    """A machine that matches the data's means.

    Its weights are large enough to tell the hidden units apart: from the usual 0.01, plain gradient steps
    spend most of a short run on that.
    """
    layer = rows.layer
    machine = RBM(layer, hidden).machine()
    machine.weight.normal_(0, _SPREAD[_is_binary(layer)] / math.sqrt(layer.size + hidden))
    return Centred(machine, moments_of(layer, rows), centring=True).machine()


def train(
    machine: Machine, h: Tensor, rows: Rows, rate: float, batch_size: int, epochs: int, progress: bool
) -> tuple[Machine, Tensor]:
    """The machine and its chains' hidden states after these passes over the shuffled rows."""
    binary, count = _is_binary(machine.visible), len(rows)
    v = machine.visible.draw(machine.visible_field(h))
    learner = (
        _Binary(machine, v, rate, batch_size)
        if binary
        else _Gaussian(machine, v, rate * _GAUSSIAN_RATE, rows)
    )
    batches = -(-count // batch_size)
    edges = np.arange(batches + 1) * count // batches
    together = max(CHUNK // 4 // (batch_size * machine.visible.size), 1)
    with progress_bar(epochs * batches, "Training", "updates", progress) as bar:
        for _ in range(epochs):
            order = torch.randperm(count)
            for first in range(0, batches, together):
                own = edges[first : first + together + 1]
                for batch in rows.take(order[own[0] : own[-1]]).split(np.diff(own).tolist()):
                    learner.step(batch)
                bar.update(len(own) - 1)
    machine, v = learner.state()
    if not machine.weight.sum().isfinite():
        raise FloatingPointError(
            f"Training diverged: the weights became NaN. Lower learning_rate (now {rate:g})."
        )
    return machine, machine.hidden.draw(machine.hidden_field(v))


def _is_binary(layer: Layer) -> bool:
    return isinstance(layer, BernoulliLayer)


class _Binary:
    """The CPU back end's update, without the set-up of `fit`, which would outweigh a `partial_fit`."""

    def __init__(self, machine: Machine, v: Tensor, rate: float, batch_size: int) -> None:
        self._machine = machine = machine.map(lambda x: x.clone(memory_format=torch.contiguous_format))
        no_visible, no_hidden = torch.zeros_like(machine.visible.bias), torch.zeros_like(machine.hidden.bias)
        plain = coordinates(
            [(x, x, x) for x in machine.tensors().values()], no_visible, no_hidden, no_visible
        )
        self._learner = Learner(machine, plain, max(batch_size, len(v)))
        self._rule, self._starts = Rule(float(rate)), iter([v])

    def step(self, batch: Tensor) -> None:
        self._learner.update(batch, next(self._starts, None), 1, self._rule)

    def state(self) -> tuple[Machine, Tensor]:
        return self._machine, self._learner.visible()


class _Gaussian:
    """`fit`'s own update."""

    def __init__(self, machine: Machine, v: Tensor, rate: float, rows: Rows) -> None:
        options = FitOptions(PCD(1), optimizer=partial(torch.optim.SGD, lr=rate))
        self._trainer = Trainer(machine, moments_of(machine.visible, rows), len(v), options, Ranks())
        self._trainer.chains["v"] = v

    def step(self, batch: Tensor) -> None:
        self._trainer.step((batch, None))

    def state(self) -> tuple[Machine, Tensor]:
        return self._trainer.parameters.machine(), self._trainer.chains["v"]
