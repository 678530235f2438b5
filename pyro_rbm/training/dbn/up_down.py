"""Generative fine-tuning of a deep belief net by the up-down algorithm."""

import math
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from ..._util.distributed import Ranks
from ..._util.modes import ordinary_torch
from ..._util.randomness import new_seed
from ...core.machine import Machine
from ...data.arrays import STRICT
from ...models.dbn import DBN
from ...models.stack import ascend, descend, log_conditional
from ...sampling.completion import filled
from ..base import BaseTrainer, TrainingData, require_finite, require_no_priors
from ..batches import Batch, batches_for
from ..centring import Centred, initial_machine
from ..checkpoint import Progress
from ..history import History
from ..loop import snapshot, train
from ..moments import Moments
from ..monitor import quick_log_partition
from ..options import FitOptions
from ..trainer import Trainer

_OPTIONS = (
    "method epochs updates batch_size learning_rate schedule weight_decay sample_weight validation "
    "callbacks progress"
)
_REPORTS = 10  # fewer than `fit` makes, since a validation bound is costly
_GENTLER = 0.1  # the default rate, against that of training from the start
_SURVEYED_BATCHES = 20  # whose hidden states give the upper layers their means
_SAMPLES = 10  # for each row of the validation bound: more would be tighter, and slower


class _DirectedLayer:
    """One directed layer in centred coordinates, with a weight for each direction.

    Attributes:
        recognition_weight: The DBN's own tensor, unconstrained if it has a constraint. It is changed in place.
    """

    def __init__(self, dbn: DBN, depth: int, down: Machine, up: Machine, moments: Moments) -> None:
        self._dbn, self._name = dbn, f"recognition_weight_{depth}"
        self.centred = Centred(dbn.rbms[depth], down, moments, centring=True)
        self.recognition_weight = dbn.leaves()[self._name]
        if "hidden" not in self.centred.restricted:  # that field belongs to recognition, and so to its weight
            offset = self.centred.visible_offset(self.centred.coordinates())
            self.centred.tensors["hidden"] += up.weights.upward(offset) - down.weights.upward(offset)
        for tensor in self.centred.tensors.values():
            tensor.requires_grad_()

    def machines(self) -> tuple[Machine, Machine]:
        """The generative and the recognition machine, each differentiable in the parameters that are its own."""
        own = self.centred.coordinates()
        shared = {name: x if name.startswith("hidden") else x.detach() for name, x in own.items()}
        shared["weight"] = getattr(self._dbn, self._name)
        return self.centred.machine(own), self.centred.machine(shared)


class _WakeSleep(BaseTrainer):
    """The directed layers follow their wake and sleep gradients, and the top RBM has a `Trainer` of its own."""

    activity = "Up-down"
    model: DBN

    def __init__(self, dbn: DBN, data: TrainingData, options: FitOptions, ranks: Ranks) -> None:
        super().__init__(dbn, options, ranks)
        stack, self.validation = dbn.stack(), data.validation
        self._scores: list[Tensor] = []  # the wake and sleep objectives of each update since the last report
        states = ascend(stack.recognition, filled(stack.recognition[0], data.sample), draw=True)
        moments = [data.moments] + [
            replace(Moments.of(up.hidden, [(h, None)]).pooled(ranks), rows=data.moments.rows)
            for up, h in zip(stack.recognition, states[1:])
        ]
        for rbm, own in zip(dbn.rbms, moments):
            if not rbm.initialized:
                rbm.assign(initial_machine(rbm, rbm.machine(), own))
        stack = dbn.stack()
        self.layers = [
            _DirectedLayer(dbn, depth, *parts)
            for depth, parts in enumerate(zip(stack.generative, stack.recognition, moments))
        ]
        top_data = TrainingData(data.batches, moments[-1], states[-1])
        self.top = Trainer(dbn.rbms[-1], stack.top, top_data, options, ranks)
        if "v" in self.top.chains:  # a trained model's chains would be slow to arrive from noise
            self.top.chains["v"] = states[-1][torch.randint(len(states[-1]), (len(self.top.chains["v"]),))]
        groups = ((*layer.centred.tensors.values(), layer.recognition_weight) for layer in self.layers)
        self.tensors = [x for x in chain.from_iterable(groups) if x.requires_grad]
        fused = data.sample.device.type in ("cpu", "cuda")
        self.optimizer = torch.optim.Adam([{"params": self.tensors}], fused=fused)

    def update(self, batch: Batch, done: int) -> None:
        with torch.enable_grad():
            generative, recognition = zip(*(layer.machines() for layer in self.layers))
        upward, downward = ([machine.detach() for machine in way] for way in (recognition, generative))
        awake = ascend(upward, filled(upward[0], batch[0]), draw=True)
        self.top.prepare(done, awake[-1])
        self.top.step((awake[-1], None))
        asleep = descend(downward, self.top.fantasies, draw=True)

        with torch.enable_grad():
            wake = sleep = awake[0].new_zeros(())
            for i, (down, up) in enumerate(zip(generative, recognition)):
                wake = wake + log_conditional(down.visible, awake[i], down.visible_field(awake[i + 1])).mean()
                sleep = sleep + log_conditional(up.hidden, asleep[i + 1], up.hidden_field(asleep[i])).mean()
            # Recognition learns from dreams, which never run out, so only the generative weights decay.
            weights = [down.weight for down in generative if down.weight.requires_grad]
            outputs = [-(wake + sleep), *weights]
        self._scores.append(torch.stack([wake, sleep]))
        if not self.tensors:
            return
        decays = [(self.options.weight_decay or 0) * weight for weight in weights]
        gradients = torch.autograd.grad(outputs, self.tensors, [torch.ones_like(wake), *decays])
        self.ranks.average(gradients)
        for tensor, gradient in zip(self.tensors, gradients):
            tensor.grad = gradient.contiguous()
        self.optimizer.param_groups[0]["lr"] = self.rate * self.options.rate_factor(done / self.updates)
        self.optimizer.step()
        self.optimizer.zero_grad()
        for layer in self.layers:
            layer.centred.apply_floors()

    def write(self) -> None:
        require_finite([*self.tensors, *self.top.machine().tensors().values()])
        self.top.write()
        for rbm, layer in zip(self.model.rbms, self.layers if self.rate else ()):
            down, up = layer.machines()
            rbm.assign(replace(down, hidden=up.hidden))

    def report_every(self, per_epoch: int) -> int:
        return math.ceil(self.updates / _REPORTS)

    def report(self) -> dict[str, float]:
        wake, sleep = torch.stack(self._scores).mean(0).tolist() if self._scores else (math.nan, math.nan)
        row, stack, self._scores = {"wake": wake, "sleep": sleep}, self.model.stack(), []
        if self.validation is not None:
            log_partition = quick_log_partition(stack.top, stack.top_rows(self.validation))
            bound = stack.bound(self.validation, log_partition, _SAMPLES)
            row["validation"] = (bound.upper + bound.lower) / 2
            row["validation_error"] = (bound.upper - bound.lower) / 2
        return row


@ordinary_torch()
@torch.no_grad()
def up_down(dbn: DBN, data: Any, **options: Any) -> History:
    r"""Fine-tune all of a trained DBN at once, by contrastive wake-sleep (Hinton, Osindero and Teh 2006).

    The recognition weights are untied. Each update then has three parts:

    1. Wake: draw $h \sim q(h \mid v)$ upward, and raise each generative $\log p(h^{l-1} \mid h^l)$.
    2. Update the top RBM on the highest of those layers, as `fit` does.
    3. Sleep: draw downward from the top RBM's fantasies, and raise each $\log q(h^l \mid h^{l-1})$.

    >>> from pyro_rbm import datasets, fit
    >>> dbn, images = DBN([9, 8, 8]), datasets.bars_and_stripes(3)
    >>> _ = fit(dbn, images, updates=20)
    >>> up_down(dbn, images, updates=20)["update"][-1], dbn.tied
    (20, False)

    Args:
        dbn: A DBN of two hidden layers or more.
        data: As for `fit`.
        **options: These of `fit`'s: `method`, `epochs`, `updates`, `batch_size`, `learning_rate`, `schedule`,
            `weight_decay`, `sample_weight`, `validation`, `callbacks` and `progress`. The default rate is a
            tenth of `fit`'s. With `validation`, the model with the best bound on it is kept, the starting
            one included.

    Returns:
        The columns `epoch`, `update`, `wake` and `sleep`, and with validation, the bound `validation` and
        its half-width `validation_error`.
    """
    if not isinstance(dbn, DBN) or len(dbn.rbms) < 2:
        raise TypeError("up_down needs a DBN with two hidden layers or more. Train a single RBM with fit.")
    for name in options.keys() - set(_OPTIONS.split()):
        raise TypeError(f"up_down has no option {name!r}. It has {_OPTIONS.split()}.")
    given, ranks = FitOptions.of(options), Ranks.for_training()
    for rbm in dbn.rbms:
        require_no_priors(rbm)
    ranks.agree((repr(dbn), dbn.tied), "their model")
    if ranks.size > 1:
        dbn.load_state_dict(ranks.broadcast({name: x.cpu() for name, x in dbn.state_dict().items()}))
    stack, batches = dbn.stack(), batches_for(dbn.rbms[0], data, given, ranks)
    moments = batches.moments(stack.generative[0].visible)
    settings = given.completed(stack.top, moments.rows, batches.per_epoch)
    if given.learning_rate is None:
        settings = replace(settings, learning_rate=_GENTLER * (settings.learning_rate or 0))
    if ranks.size > 1:
        ranks.agree((batches.digest(), settings.facts()), "their data or options")
    validation = None
    if given.validation is not None:
        validation = dbn.rows(given.validation, STRICT, "validation").checked()

    progress = Progress(ranks.broadcast(new_seed()))
    with ranks.own_stream(stack.top.weight.device):
        survey = torch.cat([v for v, _ in islice(batches.epoch(0), _SURVEYED_BATCHES)])
        trainer = _WakeSleep(dbn.untie(), TrainingData(batches, moments, survey, validation), settings, ranks)
        if validation is not None:
            progress.history.append(epoch=0, update=0, **ranks.broadcast(trainer.report()))
            progress.best = snapshot(dbn)
    return train(trainer, batches, progress)
