"""The training loop of every model, and `fit_rbm`, which sets it up for an RBM."""

from collections.abc import Callable
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from .._util.distributed import Ranks
from .._util.modes import ordinary_torch
from .._util.progress import progress_bar
from .._util.randomness import derive, new_seed, seeded
from ..core.machine import Machine
from ..models.rbm import RBM
from ..partition.incomplete_rows import scorable
from .base import BaseTrainer, RBMTrainer, TrainingData, require_no_priors
from .batches import Batches, batches_for, digest
from .centring import initial_machine
from .checkpoint import Checkpoint, Progress
from .equilibrium.choice import with_default_method
from .equilibrium.trainer import EquilibriumTrainer
from .fused import FusedTrainer
from .graph import graphed
from .history import History
from .negative import Equilibrium
from .options import FitOptions
from .trainer import Trainer

_CHECK_EVERY = 100  # updates between two looks for divergence, each of which waits for a GPU
_SAMPLE_ROWS = 1000  # that stand for the data in reports and redraws
_SHOWN = ("validation", "reconstruction_error", "loss")  # beside the progress bar


@torch.no_grad()
def train(
    trainer: BaseTrainer,
    batches: Batches,
    progress: Progress | None = None,
    save: Callable[[Progress, bool], None] | None = None,
) -> History:
    """Update until the budget ends, the trainer finishes, or early stopping or a callback ends the run.

    However it ends, Ctrl-C included, the model is left with its best parameters if it has a validation score, and
    otherwise with its last finite ones.

    Args:
        trainer: Makes the updates.
        batches: The data.
        progress: Where the run stands, if not at its start.
        save: Called at each report with the progress, and with whether the report is the last.
    """
    model, options, ranks, total = trainer.model, trainer.options, trainer.ranks, trainer.updates
    progress = progress or Progress(ranks.broadcast(new_seed()))
    history, device, finite = progress.history, next(model.parameters()).device, snapshot(model)
    stream, every = batches.stream(progress.seed, progress.update), trainer.report_every(batches.per_epoch)

    def write() -> None:
        trainer.write()
        finite.update(snapshot(model))

    def report() -> None:
        write()
        row = ranks.broadcast(trainer.report())
        history.append(epoch=progress.update / batches.per_epoch, update=progress.update, **row)
        bar.set_postfix({name: row[name] for name in _SHOWN if name in row}, refresh=False)
        if trainer.is_best(history):
            progress.best = dict(finite)
        if trainer.finished:
            history.stopped = trainer.finished
        elif options.patience and trainer.overfits(history, options.patience):
            history.stopped = "early stopping"
        if save:
            save(progress, progress.update == total or history.stopped != "budget")
        with torch.enable_grad():
            wishes = [callback(model, history) for callback in options.callbacks]
        if any(ranks.gather(any(wish is True for wish in wishes))):
            history.stopped = "a callback"

    try:
        if progress.update:
            write()
        with progress_bar(total, trainer.activity, "updates", options.progress and ranks.rank == 0) as bar:
            bar.update(progress.update)
            while progress.update < total and history.stopped == "budget":
                with seeded(derive(progress.seed, 0, progress.update + 1, ranks.rank), device):
                    for batch in islice(stream, min(every, total - progress.update)):
                        trainer.update(batch, progress.update)
                        progress.update += 1
                        bar.update()
                        if trainer.finished:
                            break
                        if progress.update % _CHECK_EVERY == 0:
                            write()
                    report()
    except BaseException:  # parameters that are not finite can surface as any error of a sampler
        try:
            write()
        except FloatingPointError:
            remedy = ", or use the default optimiser" if options.optimizer else ""
            raise FloatingPointError(
                f"{trainer.activity} diverged by update {progress.update:,}: the parameters became NaN or infinite. "
                f"The model keeps earlier, finite ones. Lower learning_rate (now {trainer.rate:g}){remedy}."
            ) from None
        raise
    finally:
        kept = progress.best or finite
        for name, tensor in chain(model.named_parameters(), model.named_buffers()):
            if not torch.equal(tensor, kept[name].to(tensor.device)):
                tensor.copy_(kept[name])
    return history


def snapshot(model: torch.nn.Module) -> dict[str, Tensor]:
    """Copies of all a model's tensors."""
    return {name: x.detach().clone() for name, x in chain(model.named_parameters(), model.named_buffers())}


def trainer_for(
    rbm: RBM, machine: Machine, data: TrainingData, options: FitOptions, ranks: Ranks
) -> RBMTrainer:
    """The trainer that completed options ask for, at `machine`."""
    if isinstance(options.method, Equilibrium):
        return EquilibriumTrainer(rbm, machine, data, options, ranks)
    if FusedTrainer.covers(rbm, machine, data.batches.size, options, ranks):
        return FusedTrainer(rbm, machine, data, options, ranks)
    trainer = Trainer(rbm, machine, data, options, ranks)
    if trainer.capturable:
        trainer.step = graphed(trainer.step)  # type: ignore[method-assign, assignment]
    return trainer


@ordinary_torch()
@torch.no_grad()
def fit_rbm(rbm: RBM, data: Any, options: FitOptions) -> History:
    """What `fit` does with an RBM."""
    require_no_priors(rbm)
    options = with_default_method(rbm, options)
    ranks, machine = Ranks.for_training(), rbm.machine()
    progress, device = Progress(ranks.broadcast(new_seed())), machine.weight.device
    checkpoint = None if options.checkpoint is None else Checkpoint(options.checkpoint, ranks)

    def require_same(facts: dict[str, Any], what: str) -> None:
        ranks.agree(facts, what)
        if checkpoint:
            checkpoint.require_same(facts)

    model = f"{rbm.extra_repr()} {machine.weight.dtype} {sorted(rbm.frozen())} {rbm.constraints()}"
    require_same({"model": model}, "their model")
    tensors, initialized = ranks.broadcast((machine.map(Tensor.cpu).tensors(), rbm.initialized))
    machine = machine.with_tensors(tensors).map(lambda x: x.to(device, copy=True))
    if checkpoint:
        checkpoint.require_same(
            {"frozen parameters": digest(x for k, x in tensors.items() if k in rbm.frozen())}
        )
        machine, initialized = checkpoint.origin(machine, initialized)
        progress = checkpoint.progress() or progress

    batches = batches_for(rbm, data, options, ranks)
    moments = batches.moments(machine.visible)
    options, validation = options.completed(machine, moments.rows, batches.per_epoch), None
    if options.validation is not None:
        validation = rbm.rows(options.validation, scorable(machine), "validation").checked()
    if checkpoint or ranks.size > 1:  # nothing else needs the pass that hashes the data
        content = {"data": batches.digest(), "validation": validation and digest(validation.chunks())}
        facts = {**content, "ranks": ranks.size, "batches an epoch": batches.per_epoch, **options.facts()}
        require_same(facts, "their data or options")

    if not initialized:
        machine = initial_machine(rbm, machine, moments, options.sparsity)
    with seeded(derive(progress.seed, 0, 0, ranks.rank), device):
        sample = batches.sample(progress.seed, min(_SAMPLE_ROWS, (options.updates or 0) * batches.size))
        trainer = trainer_for(
            rbm,
            machine,
            TrainingData(batches, moments, sample, validation, progress.seed, initialized),
            options,
            ranks,
        )
    if not all(map(torch.equal, machine.tensors().values(), rbm.machine().tensors().values())):
        rbm.assign(machine)
    if checkpoint is None:
        return train(trainer, batches, progress)
    checkpoint.restore(trainer)
    return train(trainer, batches, progress, partial(checkpoint.save, trainer))
