"""What the training loop asks of a way to learn."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from .._util.distributed import Ranks
from ..core.machine import Machine
from ..data.rows import Rows
from ..models.rbm import RBM
from .batches import Batch, Batches
from .history import History
from .moments import Moments
from .monitor import best_report, measure, overfits
from .options import FitOptions

_REPORTS = 50  # at most, so that tiny epochs do not each pay for one


class BaseTrainer(ABC):
    """A model and all the state of its training. `loop.train` drives it.

    Attributes:
        options: Completed ones, with the budget in `updates`.
        rate: The learning rate at the start.
        finished: Why the run should end now, or None to go on until the budget does. The ranks must agree.
    """

    activity: ClassVar[str] = "Training"
    finished: str | None = None

    def __init__(self, model: nn.Module, options: FitOptions, ranks: Ranks) -> None:
        self.model, self.options, self.ranks = model, options, ranks
        self.rate, self.updates = options.learning_rate or 0.0, options.updates or 0

    @abstractmethod
    def update(self, batch: Batch, done: int) -> None:
        """Learn from one batch, after `done` of the budget's `updates`."""

    @abstractmethod
    def write(self) -> None:
        """Put the current parameters into `model`, or raise `FloatingPointError` if they are not finite."""

    @abstractmethod
    def report(self) -> dict[str, float]:
        """The history's columns for the model as it was just written."""

    def report_every(self, per_epoch: int) -> int:
        """The updates between two reports. A run resumes to the same bits if they are whole epochs."""
        return per_epoch * -(-self.updates // (per_epoch * _REPORTS))

    def is_best(self, history: History) -> bool:
        """Whether the last report's model is the one to keep, unless a better one follows."""
        return "validation" in history.columns and best_report(history) == len(history) - 1

    def overfits(self, history: History, patience: int) -> bool:
        """Whether to stop early."""
        return False


@dataclass(frozen=True)
class TrainingData:
    """What a trainer of an RBM knows of the data, besides the batch in hand."""

    batches: Batches
    moments: Moments
    sample: Tensor  # about a thousand rows, the same throughout, which may have missing units
    validation: Rows | None = None
    seed: int = 0  # of the order of the batches
    initialized: bool = True  # whether the model had been given parameters before this run


class RBMTrainer(BaseTrainer):
    """A trainer of one RBM. It adds what a checkpoint needs."""

    model: RBM

    def __init__(self, rbm: RBM, data: TrainingData, options: FitOptions, ranks: Ranks) -> None:
        super().__init__(rbm, options, ranks)
        self.data = data

    @abstractmethod
    def machine(self) -> Machine:
        """The current model."""

    @abstractmethod
    def state(self) -> dict[str, Tensor]:
        """All that changes during a run. Names that begin with `"chains/"` differ between ranks, and no others."""

    @abstractmethod
    def restore(self, state: dict[str, Tensor]) -> None:
        """Carry on from an earlier `state`, which is on the CPU. It is called before the first update."""

    def write(self) -> None:
        machine = self.machine()
        require_finite(machine.tensors().values())
        if self.rate:  # at a rate of zero the model does not even take on the rounding of other coordinates
            self.model.assign(machine)

    def report(self) -> dict[str, float]:
        return measure(self.machine(), self.data.sample, self.data.validation)

    def overfits(self, history: History, patience: int) -> bool:
        return self.data.validation is not None and overfits(history, patience)


def require_no_priors(rbm: RBM) -> None:
    for name in rbm.priors():
        raise ValueError(
            f"This RBM's {name} has a prior. Train it with SVI(..., loss=ContrastiveDivergence())."
        )


def require_finite(tensors: Iterable[Tensor]) -> None:
    if not math.isfinite(sum(x.sum() for x in tensors)):  # one wait for a GPU
        raise FloatingPointError


def prefixed(prefix: str, entries: dict[str, Any]) -> dict[str, Any]:
    """These entries as one group of a larger state."""
    return {f"{prefix}/{name}": value for name, value in entries.items()}


def group(prefix: str, state: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `prefixed`."""
    return {name.removeprefix(f"{prefix}/"): x for name, x in state.items() if name.startswith(f"{prefix}/")}
