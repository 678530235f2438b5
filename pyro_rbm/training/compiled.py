"""Hands a trainer's update to the CPU back end's kernel, where that covers it."""

from typing import Any

import torch
from torch import Tensor

from ..layers import BernoulliLayer
from ..machine import Machine, gaussian_rows
from .centring import OFFSET_RATE, Centred
from .negative import Method, State
from .options import FitOptions

_MOST_ROWS = 4096  # the kernel adds rows one by one, and a longer sum would lose precision


def is_compiled(machine: Machine, options: FitOptions, rows: int) -> bool:
    """Whether the kernel makes this update, in one process with the numba back end."""
    return (
        type(machine.hidden) is BernoulliLayer
        and not gaussian_rows(machine.visible)
        and type(options.method).sample is Method.sample  # type: ignore[union-attr]
        and options.optimizer is None
        and options.hidden is None
        and rows <= _MOST_ROWS
    )


class CompiledStep:
    """`Trainer.step` on the same tensors and the same Adam state. Make it after restoring a checkpoint."""

    def __init__(self, parameters: Centred, optimizer: torch.optim.Optimizer, options: FitOptions) -> None:
        from ..backends.cpu import learner, update

        self._parameters, self._optimizer, self._options = parameters, optimizer, options
        self._new_learner, self._new_rule = learner.Learner, update.Rule
        triples, self._counts = [], []
        for tensor in parameters.tensors.values():
            state = optimizer.state[tensor]
            self._counts.append(state.setdefault("step", torch.zeros((), dtype=torch.float32)).numpy())
            moments = (state.setdefault(name, torch.zeros_like(tensor)) for name in ("exp_avg", "exp_avg_sq"))
            triples.append((tensor, *moments))
        offsets = parameters.visible_offset(parameters.tensors), parameters.hidden_offset
        anchor = parameters.anchor("visible", parameters.tensors).natural
        self._model = learner.coordinates(triples, *offsets, anchor)
        self._learner: Any = None

    def __call__(self, data: Tensor, method: Method, chains: State) -> None:
        options, starts = self._options, method.starts(data, chains)
        most = max(data.shape[0], starts.shape[0])
        if self._learner is None or most > self._learner.most:
            self._learner = self._new_learner(self._parameters.machine(), self._model, most)
        steps = float(self._counts[0]) + 1
        for count in self._counts:
            count.fill(steps)
        rule = self._new_rule(
            rate=float(self._optimizer.param_groups[0]["lr"]),
            adam_steps=steps,
            weight_decay=float(options.weight_decay or 0),
            sparsity=float(options.sparsity or 0),
            sparsity_cost=float(options.sparsity_cost) if options.sparsity else 0.0,
            offset_rate=OFFSET_RATE * options.centring,
        )
        self._learner.update(data, starts, method.k, rule)
        if "v" in chains:
            chains["v"] = self._learner.visible()
