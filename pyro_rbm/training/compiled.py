"""Hands a trainer's update to the CPU back end's kernel, where that covers it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.machine import Machine
from ..core.weights import Dense
from ..layers import BernoulliLayer, GaussianLayer, Layer, as_layer
from ..sampling.completion import completed
from .centring import OFFSET_RATE, Centred
from .negative import CD, PCD, Redrawn, State
from .options import FitOptions

_MOST_ROWS = 4096  # the kernel adds rows one by one, and a longer sum would lose precision


def is_compiled(machine: Machine, options: FitOptions, rows: int) -> bool:
    """Whether the kernel makes this update, in one process with the numba back end."""
    return (
        type(machine.hidden) is BernoulliLayer
        and (options.centring or not machine.visible.continuous_rows)
        and type(options.method) in (CD, PCD, Redrawn)
        and options.optimizer is None
        and options.hidden is None
        and rows <= _MOST_ROWS
    )


class _Standard:
    """A visible layer with each Gaussian unit measured from its anchor, in its current scale.

    Attributes:
        layer: The anchor in those units.
        real: For each Gaussian part, its log scale, its units and its weight rows.
    """

    def __init__(self, anchor: Layer) -> None:
        self._origin, self._scale = anchor.bias.new_zeros(anchor.size), anchor.bias.new_ones(anchor.size)
        self.real: list[tuple[Tensor, slice, slice]] = []
        parts, unit, row = [], 0, 0
        for part in anchor.parts:
            units, rows = slice(unit, unit + part.size), slice(row, row + part.width)
            if isinstance(part, GaussianLayer):
                self._origin[units] = part.bias
                self.real.append((part.parameters["log_scale"], units, rows))
            parts.append(part.map(torch.zeros_like) if isinstance(part, GaussianLayer) else part)
            unit, row = units.stop, rows.stop
        self.layer = as_layer(parts)

    def follow_scales(self) -> None:
        for log_scale, units, _ in self.real:
            np.exp(log_scale.numpy(), self._scale.numpy()[units])

    def encode(self, v: Tensor) -> Tensor:
        return (v - self._origin).div_(self._scale) if self.real else v

    def decode(self, v: Tensor) -> Tensor:
        return torch.addcmul(self._origin, v, self._scale) if self.real else v


class CompiledStep:
    """`Trainer.step` on the same tensors and the same Adam state. Make it after restoring a checkpoint."""

    def __init__(
        self, parameters: Centred, optimizer: torch.optim.Optimizer, options: FitOptions, missing: bool
    ) -> None:
        from ..backends.cpu import learner, update

        self._kernels, self._new_learner = update, learner.Learner
        self._optimizer, self._options, self._missing = optimizer, options, missing
        tensors = parameters.tensors
        self._standard = _Standard(parameters.anchor("visible", tensors))
        self._machine = Machine(
            self._standard.layer, parameters.anchor("hidden", tensors), Dense(tensors["weight"])
        )
        for tensor in tensors.values():  # what Adam's first step would make
            fresh = {"exp_avg": torch.zeros_like(tensor), "exp_avg_sq": torch.zeros_like(tensor)}
            optimizer.state[tensor] = optimizer.state[tensor] or {"step": torch.zeros(()).float(), **fresh}
        self._counts = [state["step"].numpy() for state in optimizer.state.values()]
        self._scales = [
            ([x.numpy() for x in self._with_moments(log_scale)], rows)
            for log_scale, _, rows in self._standard.real
            if log_scale in optimizer.state
        ]
        offset = parameters.visible_offset(tensors).clone()
        offset[self._standard.layer.continuous_rows] = 0
        triples = [self._with_moments(tensors[name]) for name in ("weight", "visible", "hidden")]
        self._model = learner.coordinates(
            triples, offset, parameters.hidden_offset, self._standard.layer.natural
        )
        self._learner: Any = None

    def _with_moments(self, tensor: Tensor) -> tuple[Tensor, ...]:
        state = self._optimizer.state[tensor]
        return tensor, state["exp_avg"], state["exp_avg_sq"]

    def __call__(self, data: Tensor, chains: State) -> None:
        method: Any = self._options.method
        standard, most = self._standard, max(x.shape[0] for x in (data, chains.get("v", data)))
        if self._learner is None or most > self._learner.most:
            self._learner = self._new_learner(self._machine, self._model, most)
        standard.follow_scales()
        data = standard.encode(data)
        if self._missing:
            data = completed(self._learner.current(), data, start=standard.layer)
        starts = method.starts(data, {"v": standard.encode(chains["v"])} if "v" in chains else chains)
        rule = self._next_rule()
        self._learner.update(data, starts, method.k, rule)
        if "v" in chains:
            chains["v"] = standard.decode(self._learner.visible())
        for arrays, rows in self._scales:
            self._kernels.descend(*arrays, self._learner.scale_gradients[rows], rule)

    def _next_rule(self) -> Any:
        options, steps = self._options, float(self._counts[0]) + 1
        for count in self._counts:
            count.fill(steps)
        return self._kernels.Rule(
            rate=float(self._optimizer.param_groups[0]["lr"]),
            adam_steps=steps,
            weight_decay=float(options.weight_decay or 0),
            sparsity=float(options.sparsity or 0),
            sparsity_cost=float(options.sparsity_cost) if options.sparsity else 0.0,
            offset_rate=OFFSET_RATE * options.centring,
        )
