"""Generative fine-tuning of a deep belief net by the up-down algorithm."""

import math
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import chain, count, islice
from typing import Any

import torch
from torch import Tensor

from ..._util.distributed import Ranks
from ..._util.progress import progress_bar
from ..._util.randomness import derive, new_seed
from ...core.machine import Machine
from ...data.arrays import STRICT
from ...data.rows import Rows
from ...models.dbn import DBN
from ...models.stack import Stack, ascend, descend, log_conditional
from ...partition.ais import AIS
from ...partition.exact import QUICK_TERMS, terms
from ...partition.normalizer import estimate_log_partition
from ...sampling.completion import filled
from ..batches import Batches, batches_for
from ..centring import Centred, Moments
from ..history import History
from ..monitor import best_report
from ..negative import Method, State
from ..options import FitOptions
from ..trainer import Trainer

_OPTIONS = (
    "method epochs updates batch_size learning_rate schedule weight_decay sample_weight validation "
    "callbacks progress"
)
_REPORTS = 10
_GENTLER = 0.1  # the default rate, against that of training from the start
_SURVEYED_BATCHES = 20
_EFFORT, _SAMPLES = AIS(chains=64, sweeps=2000), 10  # of the validation bound


@dataclass(frozen=True)
class _Dreaming(Method):
    """A negative phase that keeps its last fantasies, for the pass down."""

    inner: Method = field(kw_only=True)

    def begin(self, machine: Machine, chains: int) -> State:
        return self.inner.begin(machine, chains)

    def sample(self, machine: Machine, data: Tensor, state: State) -> tuple[Tensor, Tensor]:
        state["dream"], hidden_field = self.inner.sample(machine, data, state)
        return state["dream"], hidden_field

    def renew(self, *arguments: Any, **named: Any) -> None:
        self.inner.renew(*arguments, **named)


class _Directed:
    """One directed layer in centred coordinates, with a weight for each direction."""

    def __init__(self, down: Machine, up: Machine, moments: Moments) -> None:
        self.centred = Centred(down, moments, centring=True)
        self.floors = down.visible.matching(moments.mean, moments.variance).floors()
        self.tensors = {**self.centred.tensors, "recognition": up.weight.clone()}
        self.tensors["hidden"] += self.centred.visible_offset(self.tensors) @ (up.weight - down.weight)
        for tensor in self.tensors.values():
            tensor.requires_grad_()

    def generative(self) -> Machine:
        return self.centred.machine(self.tensors)

    def recognition(self) -> Machine:
        fixed = {name: tensor.detach() for name, tensor in self.tensors.items()}
        own = {"weight": self.tensors["recognition"], "hidden": self.tensors["hidden"]}
        return self.centred.machine(fixed | own)

    def constrain(self) -> None:
        for name in self.floors.keys() & set(self.centred.learned["visible"]):
            self.tensors[f"visible_{name}"].clamp_(min=self.floors[name])


class _WakeSleep:
    """All the state of a run. `options` are completed ones."""

    def __init__(self, stack: Stack, batches: Batches, options: FitOptions, ranks: Ranks) -> None:
        assert options.method is not None
        survey = torch.cat([v for v, _ in islice(batches.epoch(0), _SURVEYED_BATCHES)])
        states = ascend(stack.recognition, filled(stack.recognition[0], survey), draw=True)
        moments = [batches.moments]
        for h in states[1:]:  # the ranks must use one set of coordinates
            mean = ranks.broadcast(h.mean(0).cpu()).to(h)
            moments.append(Moments(mean, mean * (1 - mean), batches.moments.rows, missing=False))
        self.options, self.ranks = options, ranks
        self.layers = [_Directed(*parts) for parts in zip(stack.generative, stack.recognition, moments)]
        dreaming = replace(options, method=_Dreaming(inner=options.method))
        self.top = Trainer(stack.top, moments[-1], batches.size, dreaming, ranks)
        if "v" in self.top.chains:  # a trained model's chains would be slow to arrive from noise
            self.top.chains["v"] = states[-1][torch.randint(len(survey), (len(self.top.chains["v"]),))]
        self.tensors = [tensor for layer in self.layers for tensor in layer.tensors.values()]
        self.optimizer = torch.optim.Adam(self.tensors, fused=survey.device.type in ("cpu", "cuda"))

    def step(self, v: Tensor, update: int) -> Tensor:
        """One update. Returns the mean log-probabilities that the wake and sleep phases raise."""
        with torch.enable_grad():
            generative = [layer.generative() for layer in self.layers]
            recognition = [layer.recognition() for layer in self.layers]
        upward, downward = ([machine.detach() for machine in way] for way in (recognition, generative))
        awake = ascend(upward, filled(upward[0], v), draw=True)
        spent = update / (self.options.updates or 1)
        self.top.set_rate(spent)
        self.top.renew(update, awake[-1])
        self.top.step((awake[-1], None))
        asleep = descend(downward, self.top.chains["dream"], draw=True)

        with torch.enable_grad():
            wake = sleep = v.new_zeros(())
            for i, (down, up) in enumerate(zip(generative, recognition)):
                wake = wake + log_conditional(down.visible, awake[i], down.visible_field(awake[i + 1])).mean()
                sleep = sleep + log_conditional(up.hidden, asleep[i + 1], up.hidden_field(asleep[i])).mean()
            gradients = torch.autograd.grad(-(wake + sleep), self.tensors)
        self.ranks.average(gradients)
        for tensor, gradient in zip(self.tensors, gradients):
            tensor.grad = gradient.contiguous()
        for layer in self.layers:  # recognition learns from dreams, which never run out, and needs no decay
            weight: Any = layer.tensors["weight"]
            weight.grad.add_(weight, alpha=self.options.weight_decay)
        self.optimizer.param_groups[0]["lr"] = self.top.rate * self.options.rate_factor(spent)
        self.optimizer.step()
        for layer in self.layers:
            layer.constrain()
        return torch.stack([wake, sleep]).detach()

    def write(self, dbn: DBN) -> None:
        for depth, layer in enumerate(self.layers):
            up = layer.recognition()
            dbn.rbms[depth].assign(replace(layer.generative(), hidden=up.hidden))
            getattr(dbn, f"recognition_weight_{depth}").copy_(up.weight)
        dbn.rbms[-1].assign(self.top.parameters.machine())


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
    given, ranks = FitOptions.of(options), Ranks.current()
    ranks.agree((repr(dbn), dbn.tied), "their model")
    dbn.load_state_dict(ranks.broadcast({name: x.cpu() for name, x in dbn.state_dict().items()}))
    stack = dbn.stack()
    batches = batches_for(dbn.rbms[0], stack.generative[0], data, given, ranks)
    settings = given.completed(stack.top, batches.moments.rows, batches.per_epoch)
    if given.learning_rate is None:
        settings = replace(settings, learning_rate=_GENTLER * (settings.learning_rate or 0))
    ranks.agree((batches.signature, settings.updates, repr(settings.method)), "their data or options")
    validation = None if given.validation is None else dbn.rows(given.validation, STRICT, "validation")

    history, seed = History(), ranks.broadcast(new_seed())
    with ranks.own_stream(stack.top.weight.device):
        if validation is not None:
            scores = ranks.broadcast(_validated(dbn, validation))
            history.append(epoch=0, update=0, wake=math.nan, sleep=math.nan, **scores)
        run = _WakeSleep(stack, batches, settings, ranks)
        kept = deepcopy(dbn.untie().state_dict())
        try:
            for row in _stretches(run, batches, seed):
                run.write(dbn)
                history.append(
                    **ranks.broadcast(row | ({} if validation is None else _validated(dbn, validation)))
                )
                if validation is None or best_report(history) == len(history) - 1:
                    kept = deepcopy(dbn.state_dict())
                with torch.enable_grad():
                    wishes = [callback(dbn, history) for callback in settings.callbacks]
                if any(ranks.gather(any(wish is True for wish in wishes))):
                    history.stopped = "a callback"
                    break
        finally:  # Ctrl-C included
            dbn.load_state_dict(kept)
    return history


def _stretches(run: _WakeSleep, batches: Batches, seed: int) -> Iterator[dict[str, float]]:
    """Train, with a pause for each report."""
    total = run.options.updates or 0
    stream = chain.from_iterable(batches.epoch(derive(seed, epoch)) for epoch in count())
    stretch = math.ceil(total / _REPORTS)
    with progress_bar(total, "Up-down", "updates", run.options.progress and run.ranks.rank == 0) as bar:
        for done in range(0, total, stretch):
            scores = []
            for update, (v, _) in zip(range(done, min(done + stretch, total)), stream):
                scores.append(run.step(v, update))
                bar.update()
            (wake, sleep), done = torch.stack(scores).mean(0).tolist(), done + len(scores)
            if not all(x.sum().isfinite() for x in (*run.tensors, *run.top.parameters.tensors.values())):
                raise FloatingPointError(
                    f"Up-down diverged by update {done:,}, and the model keeps its last good parameters. "
                    f"Lower learning_rate (now {run.top.rate:g})."
                )
            yield {"epoch": done / batches.per_epoch, "update": done, "wake": wake, "sleep": sleep}


def _validated(dbn: DBN, rows: Rows) -> dict[str, float]:
    """The middle of the bound's interval, and half its width."""
    stack = dbn.stack()
    method: Any = "exact" if terms(stack.top) <= QUICK_TERMS else _EFFORT
    bound = stack.bound(
        rows, estimate_log_partition(stack.top, method, stack.top_rows(rows), False), _SAMPLES
    )
    return {
        "validation": (bound.upper + bound.lower) / 2,
        "validation_error": (bound.upper - bound.lower) / 2,
    }
