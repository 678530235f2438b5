"""Greedy training of a deep belief net, one RBM at a time."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..._util.modes import ordinary_torch
from ...core.machine import Machine
from ...core.weights import Dense
from ...data.arrays import ANYTHING, Allow
from ...models.dbn import DBN
from ...models.rbm import RBM
from ...models.stack import Upward, lift
from ..batches import Loaded
from ..centring import restricted
from ..history import History
from ..loop import fit_rbm
from ..negative import Redrawn
from ..options import FitOptions

_SPARE_WEIGHT = 1e-3  # enough to tell spare hidden units apart, and too little to move the bound
_TRANSPOSE_RULE = (
    "An RBM can start as the transpose of the one below if that has Bernoulli visible units, and no more of "
    "them than this one has hidden units, and if this one has no frozen or constrained parameter"
)


@dataclass(frozen=True)
class _LayerOptions:
    """How one RBM is trained."""

    options: FitOptions
    draw: bool
    transpose: bool


@ordinary_torch()
@torch.no_grad()
def fit_dbn(
    dbn: DBN, data: Any, layers: Sequence[Mapping[str, Any] | None] | None = None, **options: Any
) -> list[History]:
    r"""Train each RBM on the hidden layer of the one below, which is computed a batch at a time.

    This is what `fit` does with a DBN. With drawn states, training the RBM above $h$ raises the bound
    $\log p(v) \ge \mathbb E_{q(h \mid v)}[\log p(v \mid h) + \log p(h) - \log q(h \mid v)]$ through $p(h)$.

    >>> from pyro_rbm import CD, datasets
    >>> histories = fit_dbn(
    ...     DBN([9, 8, 9]), datasets.bars_and_stripes(3), [{"updates": 20}, {"transpose": True}], updates=10
    ... )
    >>> [history["update"][-1] for history in histories]
    [20, 10]

    Args:
        dbn: The model. Training any RBM below the top ties the recognition weights again, unless
            they are frozen or constrained.
        data: As for an RBM.
        layers: For each RBM from the bottom up, options that override the shared ones, or None to leave
            that RBM as it is.
        **options: Those of an RBM, and two more. `feed` is `"samples"`, the default, or `"means"`: what an
            RBM is given of the layer below. `transpose=True` starts an RBM as the transpose of the one below,
            wherever that has Bernoulli visible units and no more of them than this one has hidden units.
            A shared `checkpoint="run.safetensors"` becomes `run.1.safetensors` and so on.

    Returns:
        The history of each RBM, empty for one that was left alone.
    """
    plans = _layer_options(dbn, data, [{}] * len(dbn.rbms) if layers is None else layers, options)
    rows = data if isinstance(data, DataLoader) else dbn.rows(data, ANYTHING)
    histories = []
    for depth, (rbm, plan) in enumerate(zip(dbn.rbms, plans)):
        if plan is None:
            histories.append(History(stopped="request"))
            continue
        if depth < len(plans) - 1 and not dbn.frozen() and not dbn.constraints():
            dbn.tie()
        fed: Any = rows
        stack, settings = dbn.stack(), plan.options
        if below := stack.recognition[:depth]:
            if isinstance(rows, DataLoader):
                fed = Loaded(rows, dbn.rbms[0], partial(lift, below, draw=plan.draw))
            else:
                fed = Upward(rows, below, plan.draw)
            if settings.validation is not None:  # drawn whatever the feed, since means have no likelihood
                held_out = dbn.rows(settings.validation, Allow(missing=True), "validation")
                settings = replace(settings, validation=Upward(held_out, below, draw=True))
        if plan.transpose:
            rbm.assign(_transposed(stack.generative[depth - 1], rbm.machine()))
        histories.append(fit_rbm(rbm, fed, settings))
    return histories


def _layer_options(
    dbn: DBN, data: Any, layers: Sequence[Mapping[str, Any] | None], shared: dict[str, Any]
) -> list[_LayerOptions | None]:
    """Every layer's options are checked before the first one is trained."""
    count = len(dbn.rbms)
    if not isinstance(layers, Sequence) or [isinstance(x, Mapping | None) for x in layers] != [True] * count:
        raise ValueError(f"layers must list a dict of options, or None, for each of this DBN's {count} RBMs.")
    if shared.get("hidden") is not None:
        raise ValueError("hidden belongs to one RBM of a DBN. Pass it in that RBM's entry of layers=[...].")
    fits = [False, *(_can_transpose(below, above) for below, above in pairwise(dbn.rbms))]
    if shared.get("transpose") and not any(fits):
        raise ValueError(
            f"{_TRANSPOSE_RULE}. None in {dbn.layers} can: widen a layer, or leave transpose out."
        )
    plans: list[_LayerOptions | None] = []
    for depth, own in enumerate(layers):
        if own is None:
            plans.append(None)
            continue
        if own.get("transpose") and not fits[depth]:
            raise ValueError(
                f"{_TRANSPOSE_RULE}. {dbn.rbms[depth]} cannot: widen it, or leave transpose out."
            )
        budget = {"epochs": None, "updates": None} if own.keys() & {"epochs", "updates"} else {}
        given = {**shared, **budget, "checkpoint": _numbered(shared.get("checkpoint"), depth + 1), **own}
        feed, transpose = given.pop("feed", "samples"), given.pop("transpose", False)
        if feed not in ("samples", "means"):
            raise ValueError(f"feed must be 'samples' or 'means', not {feed!r}.")
        options = FitOptions.of(given).aligned(data)
        if (
            feed == "means" and depth and options.method is None
        ):  # Equilibrium would draw states from the means
            options = replace(options, method=Redrawn())
        plans.append(_LayerOptions(options, feed == "samples", transpose and fits[depth]))
    return plans


def _numbered(path: str | os.PathLike[str] | None, number: int) -> Path | None:
    return None if path is None else Path(path).with_stem(f"{Path(path).stem}.{number}")


def _can_transpose(below: RBM, above: RBM) -> bool:
    bits = below.visible.kernel == "bernoulli"
    return bits and above.hidden.size >= below.visible.size and not restricted(above)


def _transposed(below: Machine, above: Machine) -> Machine:
    """A machine like `above` whose visible layer has the law of `below`'s hidden layer."""
    spare = below.weight.new_empty(above.visible.size, above.hidden.size - below.visible.size)
    spare.normal_(0, _SPARE_WEIGHT)
    bias = torch.nn.functional.pad(below.visible.bias, (0, spare.shape[1]))
    visible = below.hidden.tilted(-spare.sum(1) / 2)  # the spare units are on half of the time
    weights = Dense(torch.cat([below.weights.matrix().T, spare], 1))
    return Machine(visible, above.hidden.replace(bias=bias), weights)
