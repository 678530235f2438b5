"""Supervised fine-tuning of a network, with validation and early stopping."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ..._util.checks import positive_count
from ..._util.distributed import Ranks
from ..._util.modes import ordinary_torch
from ..._util.randomness import new_seed
from ...data.rows import Rows, any_numbers
from ..base import BaseTrainer, require_finite
from ..batches import Batch, Shuffled
from ..history import History
from ..loop import train
from ..options import FitOptions

UNLABELLED = -1
_SCORED_AT_ONCE = 1000


@dataclass(frozen=True)
class ClassifierOptions:
    """The keyword arguments of `fit_classifier`.

    Attributes:
        epochs: The passes over the labelled rows. By default 30, or as many as make 2,000 updates.
        batch_size: The rows in an update.
        learning_rate: AdamW's rate. It rises from zero over the first 2% of the run, and then falls to zero.
        weight_decay: AdamW's decay of the weights, which spares the biases.
        label_smoothing: The share of each label that is spread over all classes.
        validation: Held-out `(rows, labels)`, or the share of each class to hold out. The network with their
            lowest error is the one that is kept.
        patience: Stop after this many reports in which neither their error nor their loss reached a new low.
            None never stops early.
        bfloat16: Multiply in bfloat16 while training, which is faster where the hardware has it.
        progress: Whether to show a progress bar.
    """

    epochs: int | None = None
    batch_size: int = 100
    learning_rate: float = 3e-3
    weight_decay: float = 0.01
    label_smoothing: float = 0.0
    validation: Any = None
    patience: int | None = 10
    bfloat16: bool = False
    progress: bool = True

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "patience"):
            positive_count(1 if getattr(self, name) is None else getattr(self, name), name)
        for name, limit in (("learning_rate", math.inf), ("weight_decay", math.inf), ("label_smoothing", 1)):
            if not 0 <= getattr(self, name) < limit:
                raise ValueError(f"{name} must be at least 0 and below {limit}, not {getattr(self, name)!r}.")
        share = isinstance(self.validation, float) and 0 < self.validation < 1
        pair = isinstance(self.validation, tuple | list) and len(self.validation) == 2
        if not (share or pair or self.validation is None):
            raise ValueError("validation must be a pair (rows, labels), or a share between 0 and 1.")


class _Backpropagation(BaseTrainer):
    """AdamW on the cross-entropy. It changes the network in place."""

    activity = "Fine-tuning"

    def __init__(
        self, net: nn.Module, per_epoch: int, held_out: Shuffled | None, settings: ClassifierOptions
    ) -> None:
        epochs = settings.epochs or max(30, math.ceil(2000 / per_epoch))
        shared = {name: getattr(settings, name) for name in ("learning_rate", "patience", "progress")}
        super().__init__(net, FitOptions(updates=epochs * per_epoch, **shared), Ranks())
        self.held_out, self.settings = held_out, settings
        self._losses: list[Tensor] = []  # since the last report
        parameters = [x for x in net.parameters() if x.requires_grad]
        if not parameters:
            raise ValueError("Every parameter of this network is frozen. Call requires_grad_() on some.")
        groups = [{"params": [x], "weight_decay": settings.weight_decay * (x.ndim > 1)} for x in parameters]
        self.optimizer = torch.optim.AdamW(groups, fused=parameters[0].device.type in ("cpu", "cuda"))

    def update(self, batch: Batch, done: int) -> None:
        x, y = batch
        assert y is not None
        if not self.model.training:
            self.model.train()
        with torch.enable_grad(), torch.autocast(x.device.type, torch.bfloat16, self.settings.bfloat16):
            loss = cross_entropy(self.model(x), y, label_smoothing=self.settings.label_smoothing)
        self.optimizer.zero_grad()
        loss.backward()
        # Adam's first steps have full length whatever the gradient, and would undo some of the pre-training.
        for group in self.optimizer.param_groups:
            group["lr"] = self.rate * min(50 * (done + 1) / self.updates, 1 - done / self.updates)
        self.optimizer.step()
        self._losses.append(loss.detach())

    def write(self) -> None:
        require_finite(self.model.parameters())

    def report(self) -> dict[str, float]:
        row, self._losses = {"loss": float(torch.stack(self._losses).mean())}, []
        self.model.eval()
        if self.held_out is not None:
            logits, labels = map(torch.cat, zip(*((self.model(x), y) for x, y in self.held_out.epoch(0))))
            row["validation_loss"] = float(cross_entropy(logits, labels))
            row["validation_error_rate"] = int((logits.argmax(1) != labels).sum()) / len(labels)
        return row

    def is_best(self, history: History) -> bool:
        return self.held_out is not None and _best(history) == len(history) - 1

    def overfits(self, history: History, patience: int) -> bool:
        if self.held_out is None:
            return False
        return len(history) - max(_best(history), int(np.argmin(history["validation_loss"]))) > patience


def _best(history: History) -> int:
    """The report with the lowest validation error, and among those the lowest loss."""
    scores = list(zip(history["validation_error_rate"], history["validation_loss"]))
    return scores.index(min(scores))


def _labelled(net: nn.Module, data: Any, labels: Any, name: str) -> tuple[Rows, Tensor]:
    """The rows, and each one's class number or `UNLABELLED`."""
    width: Any = next(module.in_features for module in net.modules() if hasattr(module, "in_features"))
    rows = Rows(data, any_numbers(width, next(net.parameters())), name=name).checked()
    count, classes = len(rows), net(rows.chunk(0, 1)).shape[-1]
    given = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    if given.shape != (count,):
        raise ValueError(f"{name} has {count} rows, but its labels have shape {given.shape}. Give one each.")
    if given.dtype.kind not in "biuf" or not np.isin(given, range(UNLABELLED, classes)).all():
        raise ValueError(
            f"The labels of {name} must be class numbers from 0 to {classes - 1}, or -1 for none. "
            "estimators.DBNClassifier takes labels of any kind."
        )
    if (given == UNLABELLED).all():
        raise ValueError(f"Every row of {name} is unlabelled. Label at least one.")
    return rows, torch.tensor(given.astype(np.int64))


def _batches(rows: Rows, labels: Tensor, size: int) -> Shuffled:
    """Batches of the rows that have a label."""
    device, subset = rows.layer.bias.device, (labels != UNLABELLED).nonzero()[:, 0]
    return Shuffled(rows, size, paired=lambda index: labels[index].to(device), subset=subset)


def _held_out(labels: Tensor, share: float) -> Tensor:
    """A mask of a share of each class. Every class keeps a row, which `stratify` would refuse for a rare one."""
    from sklearn.model_selection import train_test_split

    held = torch.zeros_like(labels, dtype=torch.bool)
    for label in labels[labels != UNLABELLED].unique():
        rows = (labels == label).nonzero()[:, 0].tolist()
        if size := min(round(share * len(rows)), len(rows) - 1):
            held[train_test_split(rows, test_size=size, random_state=new_seed() % 2**32)[1]] = True
    if not held.any():
        raise ValueError(f"A share of {share} of each class is no row at all. Raise validation, or omit it.")
    return held


@ordinary_torch()
@torch.no_grad()
def fit_classifier(net: nn.Module, data: Any, labels: Any, **options: Any) -> History:
    r"""Minimise the cross-entropy $-\log \operatorname{softmax}(\mathrm{net}(x))_y$, and end in `eval` mode.

    >>> from pyro_rbm import DBN, datasets
    >>> images, labels = datasets.digits()
    >>> net = DBN([64, 32]).to_classifier(10)
    >>> fit_classifier(net, images, labels, epochs=10, validation=0.2)["validation_error_rate"][-1] < 0.5
    True

    Args:
        net: From `DBN.to_classifier`, or any network that begins with a linear layer and returns logits.
        data: A `(rows, features)` array, sparse matrix or memory map. For a table, `dbn.encode(frame)`.
        labels: Class numbers. Rows labelled -1 are skipped, so the pre-training's data can go in whole.
        **options: See `ClassifierOptions`.

    Returns:
        The columns `epoch`, `update` and `loss`, and with validation, `validation_loss` and
        `validation_error_rate`.
    """
    settings = ClassifierOptions(**options)
    if not any(hasattr(module, "in_features") for module in getattr(net, "modules", tuple)()):
        raise TypeError(f"fit_classifier takes a network from dbn.to_classifier, not {type(net).__name__}.")
    (rows, numbers), held_out = _labelled(net.eval(), data, labels, "data"), None
    if isinstance(settings.validation, float):
        held = _held_out(numbers, settings.validation)
        held_out = _batches(rows, numbers.where(held, UNLABELLED), _SCORED_AT_ONCE)
        numbers = numbers.where(~held, UNLABELLED)
    elif settings.validation is not None:
        held_rows, held_labels = settings.validation
        held_out = _batches(*_labelled(net, held_rows, held_labels, "validation"), _SCORED_AT_ONCE)
    training = _batches(rows, numbers, settings.batch_size)
    try:
        return train(_Backpropagation(net, training.per_epoch, held_out, settings), training)
    finally:
        net.eval().zero_grad()
