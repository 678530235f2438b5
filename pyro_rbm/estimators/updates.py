"""Plain gradient steps with persistent chains, as `RBMTransformer` takes them."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import backends
from .._util.distributed import Ranks
from .._util.progress import progress_bar
from .._util.randomness import new_seed
from ..core.machine import Machine
from ..data.rows import Rows
from ..layers import Layer
from ..models.rbm import RBM
from ..training.base import TrainingData
from ..training.batches import Shuffled
from ..training.centring import OFFSET_RATE, initial_machine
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
    rbm, spread = RBM(layer, hidden), _GAUSSIAN_SPREAD if layer.continuous else _BINARY_SPREAD
    rbm.weight.normal_(0, spread / math.sqrt(layer.size + hidden))
    return initial_machine(rbm, rbm.machine(), Shuffled(rows, len(rows)).moments(layer))


def trained(
    machine: Machine, h: Tensor, rows: Rows, rate: float, batch_size: int, epochs: int, progress: bool
) -> tuple[Machine, Tensor]:
    """The machine and its chains' hidden states after these passes over the shuffled rows.

    There is nothing to report or to roll back, and `fit`'s loop would add a third to a `partial_fit` of ten rows.
    """
    batches, real = Shuffled(rows, batch_size), machine.visible.continuous
    v, kernel = machine.visible.draw(machine.visible_field(h)), backends.choose(machine).fused_update()
    most, step = max(min(batch_size, len(rows)), len(v)), rate * (_GAUSSIAN_RATE if real else 1)

    def stream() -> Iterator[Tensor]:
        with progress_bar(epochs * batches.per_epoch, "Training", "updates", progress) as bar:
            for _ in range(epochs):
                for batch, _ in batches.epoch(new_seed()):
                    yield batch
                    bar.update()

    if kernel is None or not kernel.covers(machine, most):  # type: ignore[attr-defined]
        data = TrainingData(batches, batches.moments(machine.visible), v)
        machine, v = _torch_steps(machine, v, stream(), step, data)
    elif epochs:
        centre = batches.moments(machine.visible).independent if real else None
        machine, v = fused_steps(machine, v, stream(), step, partial(kernel, most=most), centre)
    if not math.isfinite(machine.weight.sum()):
        raise FloatingPointError(
            f"Training diverged: the weights became NaN or infinite. Lower learning_rate (now {rate:g})."
        )
    return machine, machine.hidden.draw(machine.hidden_field(v))


def _torch_steps(
    machine: Machine, v: Tensor, batches: Iterable[Tensor], rate: float, data: TrainingData
) -> tuple[Machine, Tensor]:
    """The machine and the chains `v` after `fit`'s own update on each batch. Only Gaussian units are centred."""
    optimizer = partial(torch.optim.SGD, lr=rate)
    options = FitOptions(PCD(1), optimizer=optimizer, centring=machine.visible.continuous)
    trainer = Trainer(RBM.from_machine(machine), machine, data, options, Ranks())
    trainer.chains["v"] = v
    for batch in batches:
        trainer.step((batch, None))
    return trainer.machine(), trainer.chains["v"]


def fused_steps(
    machine: Machine,
    v: Tensor,
    batches: Iterable[Tensor],
    rate: float,
    kernel: Any,
    centre: Layer | None = None,
) -> tuple[Machine, Tensor]:
    """The same by a back end's `fused_update`, in the coordinates of `Centred` if `centre` matches the data."""
    weights = machine.weights.replace(machine.weight.clone(memory_format=torch.contiguous_format))
    visible, hidden = centre or machine.visible.map(torch.zeros_like), machine.hidden.map(torch.zeros_like)
    upward = weights.upward(visible.natural)
    hidden_offset = machine.hidden.mean(upward) if centre else hidden.bias.clone()
    visible_field = machine.visible.natural - visible.natural + weights.downward(hidden_offset)
    fields = {"weight": weights.tensor, "visible": visible_field, "hidden": machine.hidden.bias + upward}
    # The kernel changes these in place. Plain steps leave Adam's moments alone, so any array can stand in for them.
    parameters = {name: (x, x, x) for name, x in fields.items()}
    learner = kernel(Machine(visible, hidden, weights), parameters, (visible.natural, hidden_offset))
    for done, batch in enumerate(batches):
        learner.update(
            batch, None if done else v, 1, rate=float(rate), offset_rate=OFFSET_RATE * bool(centre)
        )
    hidden = hidden.tilted(fields["hidden"] - weights.upward(visible.natural))
    visible = visible.tilted(visible_field - weights.downward(hidden_offset))
    return Machine(visible, hidden, weights), learner.visible()
