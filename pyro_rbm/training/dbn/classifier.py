"""Supervised fine-tuning of a network, with validation and early stopping."""

import math
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ..._util.checks import positive_count
from ..._util.progress import progress_bar
from ...data.rows import Rows
from ...layers import GaussianLayer
from ..history import History

UNLABELLED = -1
_REPORTS = 50  # at most, so that tiny epochs do not each pay for one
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


@dataclass(frozen=True)
class _Examples:
    """The rows at `index`, and the labels of all rows."""

    rows: Rows
    labels: Tensor
    index: Tensor

    @staticmethod
    def of(net: nn.Module, data: Any, labels: Any, name: str) -> "_Examples":
        like = next(net.parameters())
        width = next(module.in_features for module in net.modules() if hasattr(module, "in_features"))
        rows = Rows(data, GaussianLayer(width).map(lambda x: x.to(like)), name=name)  # type: ignore[arg-type]
        count, classes = sum(map(len, rows.chunks())), net(rows.chunk(0, 1)).shape[-1]
        given = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
        if given.shape != (count,):
            raise ValueError(
                f"{name} has {count} rows, but its labels have shape {given.shape}. Give one each."
            )
        if given.dtype.kind not in "biuf" or not np.isin(given, range(UNLABELLED, classes)).all():
            raise ValueError(
                f"The labels of {name} must be class numbers from 0 to {classes - 1}, or -1 for none. "
                "estimators.DBNClassifier takes labels of any kind."
            )
        numbers = torch.tensor(given.astype(np.int64))
        if not (numbers != UNLABELLED).any():
            raise ValueError(f"Every row of {name} is unlabelled. Label at least one.")
        return _Examples(rows, numbers, (numbers != UNLABELLED).nonzero()[:, 0])

    def split(self, share: float) -> tuple["_Examples", "_Examples"]:
        """The rest and a share of each class. Every class keeps a row."""
        index = self.index[torch.randperm(len(self.index))]
        classes = [index[self.labels[index] == label] for label in self.labels[index].unique()]
        held = torch.cat([rows[: min(round(share * len(rows)), len(rows) - 1)] for rows in classes])
        if not len(held):
            raise ValueError(
                f"A share of {share} of each class is no row at all. Raise validation, or omit it."
            )
        kept = index[~torch.isin(index, held)]
        return _Examples(self.rows, self.labels, kept), _Examples(self.rows, self.labels, held)

    def batches(self, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        """One shuffled pass, in `count` batches."""
        for index in self.index[torch.randperm(len(self.index))].tensor_split(count):
            x = self.rows.take(index)
            yield x, self.labels[index].to(x.device)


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
    with torch.no_grad():
        training, held_out = _Examples.of(net.eval(), data, labels, "data"), None
        if isinstance(settings.validation, float):
            training, held_out = training.split(settings.validation)
        elif settings.validation is not None:
            held_out = _Examples.of(net, settings.validation[0], settings.validation[1], "validation")
    history, kept = History(), deepcopy(net.state_dict())
    try:
        for row in _stretches(net, training, settings):
            history.append(**row, **({} if held_out is None else _scores(net, held_out)))
            if held_out is None:
                kept = deepcopy(net.state_dict())
                continue
            errors, losses = history["validation_error_rate"], history["validation_loss"]
            best = min(range(len(history)), key=lambda report: (errors[report], losses[report]))
            if best == len(history) - 1:
                kept = deepcopy(net.state_dict())
            if settings.patience and len(history) - max(best, int(np.argmin(losses))) > settings.patience:
                history.stopped = "early stopping"
                break
    finally:  # Ctrl-C included
        net.eval().load_state_dict(kept)
        net.zero_grad()
    return history


def _stretches(net: nn.Module, examples: _Examples, options: ClassifierOptions) -> Iterator[dict[str, float]]:
    """Train, with a pause for each report."""
    per_epoch = math.ceil(len(examples.index) / options.batch_size)
    epochs = options.epochs or max(30, math.ceil(2000 / per_epoch))
    total, stretch = epochs * per_epoch, math.ceil(epochs / _REPORTS) * per_epoch
    parameters = [x for x in net.parameters() if x.requires_grad]
    device = parameters[0].device
    groups = [{"params": [x], "weight_decay": options.weight_decay * (x.ndim > 1)} for x in parameters]
    optimizer = torch.optim.AdamW(groups, options.learning_rate, fused=device.type in ("cpu", "cuda"))
    # Adam's first steps have full length whatever the gradient, and would undo some of the pre-training.
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: min(50 * (n + 1) / total, 1 - n / total)
    )
    batches = (batch for _ in range(epochs) for batch in examples.batches(per_epoch))
    with progress_bar(total, "Fine-tuning", "updates", options.progress) as bar:
        for done in range(0, total, stretch):
            net.train()
            losses = []
            for x, y in islice(batches, stretch):
                with torch.enable_grad(), torch.autocast(device.type, torch.bfloat16, options.bfloat16):
                    loss = cross_entropy(net(x), y, label_smoothing=options.label_smoothing)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
                losses.append(loss.detach())
                bar.update()
            mean, update = float(torch.stack(losses).mean()), done + len(losses)
            if not math.isfinite(mean):
                raise FloatingPointError(
                    f"Fine-tuning diverged by update {update:,}. The network keeps its last good weights. "
                    f"Lower learning_rate (now {options.learning_rate:g})."
                )
            bar.set_postfix(loss=mean, refresh=False)
            yield {"epoch": update / per_epoch, "update": update, "loss": mean}


@torch.no_grad()
def _scores(net: nn.Module, examples: _Examples) -> dict[str, float]:
    net.eval()
    loss, wrong, count = 0.0, 0, len(examples.index)
    for x, y in examples.batches(math.ceil(count / _SCORED_AT_ONCE)):
        logits = net(x)
        loss, wrong = (
            loss + float(cross_entropy(logits, y, reduction="sum")),
            wrong + int((logits.argmax(1) != y).sum()),
        )
    return {"validation_loss": loss / count, "validation_error_rate": wrong / count}
