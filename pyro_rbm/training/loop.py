"""The training loop of an RBM."""

import math
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from .._util.distributed import Ranks
from .._util.progress import progress_bar
from .._util.randomness import derive, new_seed, seeded
from ..core.machine import Machine
from ..models.rbm import RBM
from ..partition.incomplete_rows import scorable
from .batches import Batch, batches_for
from .checkpoint import Checkpoint, Progress, group, restore
from .graph import graphed
from .history import History
from .monitor import best_report, measure, overfits
from .options import FitOptions
from .trainer import Trainer

_REPORTS = 50  # at most, so that tiny epochs do not each pay for one
_WATCHED = 1000  # rows that stand for the data in reports and redraws
_CHECK_EVERY = 100  # updates between two looks for divergence


@torch.no_grad()
def fit_rbm(rbm: RBM, data: Any, options: FitOptions) -> History:
    run = _Run(rbm, data, options)
    try:
        run.train()
    except BaseException:  # Ctrl-C included: the model keeps what it has learned
        finite = run.keep_if_finite()
        rbm.assign(run.finite)
        if finite:
            raise
        raise FloatingPointError(
            f"Training diverged by update {run.progress.update:,}: the parameters became NaN or infinite. The model "
            f"keeps its last finite ones. Lower learning_rate (now {run.trainer.rate:g}), or use the default optimiser."
        ) from None
    return run.progress.history


class _Run:
    def __init__(self, rbm: RBM, data: Any, options: FitOptions) -> None:
        if not isinstance(rbm.weight, torch.nn.Parameter):
            raise ValueError(
                "This RBM's weight has a prior. Train it with SVI(..., loss=ContrastiveDivergence())."
            )
        self.rbm, self.ranks, self.device = rbm, Ranks.current(), rbm.weight.device
        self.progress = Progress(self.ranks.broadcast(new_seed()))
        self.checkpoint = None if options.checkpoint is None else Checkpoint(options.checkpoint)
        saved = self.ranks.broadcast(
            self.checkpoint.open() if self.checkpoint and self.ranks.rank == 0 else None
        )
        # The parameters that a run began from fix its coordinates: the first rank's, or the checkpoint's.
        model = f"{rbm.extra_repr()} {rbm.weight.dtype}"
        self.ranks.agree(model, "their model")
        if self.checkpoint:
            self.checkpoint.require_same(saved, model=model)
        origin = (
            group(saved, "origin") if saved else self.ranks.broadcast(rbm.machine().map(Tensor.cpu).tensors())
        )
        self.origin = rbm.machine().with_tensors(origin).map(lambda x: x.to(self.device, copy=True))

        self.batches = batches_for(rbm, self.origin, data, options, self.ranks)
        self.options = options.completed(self.origin, self.batches.moments.rows, self.batches.per_epoch)
        self.validation = (
            None
            if options.validation is None
            else rbm.rows(options.validation, scorable(self.origin), "validation")
        )
        if self.validation is not None:
            sum(map(len, self.validation.chunks()))  # a bad row is found now, not at the first report
        signature = self._signature()
        self.ranks.agree(signature, "their data or options")
        if self.checkpoint:
            self.checkpoint.require_same(saved, **signature)
        with self._stream(0):
            self.trainer = Trainer(
                self.origin, self.batches.moments, self.batches.size, self.options, self.ranks
            )
        if saved:
            self.progress = restore(saved, self.trainer)
        self.finite = self.trainer.parameters.machine().map(Tensor.clone)

    def _signature(self) -> dict[str, Any]:
        options, settings = (
            self.options,
            "method updates learning_rate weight_decay centring sparsity sparsity_cost",
        )
        return {
            "data": self.batches.signature,
            "ranks": self.ranks.size,
            "optimizer": type(options.optimizer([torch.zeros(1)])).__name__ if options.optimizer else None,
            "schedule": [float(options.rate_factor(spent)) for spent in (0.0, 0.3, 0.9)],
            "validation": None if self.validation is None else len(self.validation),
            **{name: repr(getattr(options, name)) for name in settings.split()},
        }

    def _stream(self, update: int) -> Any:
        return seeded(derive(self.progress.seed, 0, update, self.ranks.rank), self.device)

    def _batches_from(self, update: int) -> Iterator[Batch]:
        epochs = range(update // self.batches.per_epoch, 2**62)
        return chain.from_iterable(
            self.batches.epoch(derive(self.progress.seed, 1, epoch)) for epoch in epochs
        )

    def train(self) -> None:
        trainer, progress, total = self.trainer, self.progress, self.options.updates or 0
        step = graphed(trainer.step) if trainer.capturable else trainer.step
        stretch = self.batches.per_epoch * math.ceil(total / self.batches.per_epoch / _REPORTS)
        with self._stream(0):
            batches = min(self.batches.per_epoch, total, _WATCHED // self.batches.size + 1)
            self.watched = torch.cat([v for v, _ in islice(self._batches_from(0), batches)])
        self._publish()
        with progress_bar(
            total, "Training", "updates", self.options.progress and self.ranks.rank == 0
        ) as bar:
            bar.update(progress.update)
            while progress.update < total and progress.history.stopped == "budget":
                with self._stream(progress.update + 1):
                    for batch in islice(
                        self._batches_from(progress.update), min(stretch, total - progress.update)
                    ):
                        trainer.set_rate(progress.update / total)
                        trainer.renew(progress.update, self.watched)
                        step(batch)
                        progress.update += 1
                        bar.update()
                        if progress.update % _CHECK_EVERY == 0 and not self.keep_if_finite():
                            raise FloatingPointError
                    self._report()
                bar.set_postfix(
                    {
                        name: values[-1]
                        for name, values in progress.history.columns.items()
                        if name in ("validation", "reconstruction_error")
                    },
                    refresh=False,
                )
        if progress.best:
            self.rbm.assign(self.finite.with_tensors(progress.best))

    def keep_if_finite(self) -> bool:
        machine: Machine = self.trainer.parameters.machine()
        finite = bool(torch.stack([x.sum() for x in machine.tensors().values()]).isfinite().all())
        if finite:
            self.finite = machine.map(Tensor.clone)
        return finite

    def _publish(self) -> None:
        if not self.keep_if_finite():
            raise FloatingPointError
        self.rbm.assign(self.finite)

    def _report(self) -> None:
        self._publish()
        progress, options, history = self.progress, self.options, self.progress.history
        row = self.ranks.broadcast(measure(self.finite, self.watched, self.validation))
        history.append(epoch=progress.update / self.batches.per_epoch, update=progress.update, **row)
        if self.validation is not None:
            if best_report(history) == len(history) - 1:
                progress.best = self.finite.tensors()
            if options.patience and overfits(history, options.patience):
                history.stopped = "early stopping"
        if self.checkpoint:
            last = progress.update == options.updates or history.stopped != "budget"
            self.checkpoint.save(self.rbm, self.origin.tensors(), self.trainer, progress, force=last)
        with torch.enable_grad():
            wishes = [callback(self.rbm, history) for callback in options.callbacks]
        if any(self.ranks.gather(any(wish is True for wish in wishes))):
            history.stopped = "a callback"
