"""A deep belief net on plain tensors, with no Pyro state: its passes up and down, and its bound."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import backends
from .._util.memory import require_memory
from .._util.progress import progress_bar
from .._util.randomness import derive, seeded
from ..core.machine import Machine
from ..data.arrays import SOFT
from ..data.rows import CHUNK, Rows
from ..layers import Layer
from ..partition.estimate import Estimate
from ..sampling.completion import filled

_ERRORS = 3.0  # standard errors on each side of the interval


def log_conditional(layer: Layer, x: Tensor, field: Tensor) -> Tensor:
    """log p(x | field), which for grey levels is minus the cross-entropy."""
    return (field * layer.statistic(x)).sum(-1) - layer.energy(x) - layer.log_normalizer(field)


def ascend(machines: Sequence[Machine], v: Tensor, draw: bool) -> list[Tensor]:
    """`v` and each layer above it, as draws or as means."""
    states = [v]
    for machine in machines:
        field = backends.accelerated(machine).hidden_field(states[-1])
        states.append(machine.hidden.draw(field) if draw else machine.hidden.mean(field))
    return states


def descend(machines: Sequence[Machine], h: Tensor, draw: bool) -> list[Tensor]:
    """Each layer below `h` and then `h`, as draws or as means."""
    states = [h]
    for machine in reversed(machines):
        layer, field = machine.visible, machine.visible_field(states[0])
        states.insert(0, layer.draw(field) if draw else layer.value(layer.mean(field)))
    return states


class Upward(Rows):
    """Rows passed up through some machines when they are read, so that no layer's activations are held."""

    def __init__(self, below: Rows, machines: Sequence[Machine], draw: bool) -> None:
        self.below, self.machines, self.draw = below, machines, draw
        self.source, self.layer, self.allow, self.name = below.source, machines[-1].hidden, SOFT, below.name

    def chunk(self, start: int, stop: int) -> Tensor:
        # Every pass makes the same draws, so that checkpoints and ranks recognise the data. `take` draws afresh.
        step = max(CHUNK // max(machine.visible.width for machine in self.machines), 1)
        with seeded(derive(start), self.layer.bias.device):
            pieces = (self.below.chunk(first, min(first + step, stop)) for first in range(start, stop, step))
            return torch.cat([lift(self.machines, piece, self.draw) for piece in pieces])

    def take(self, index: Tensor) -> Tensor:
        return lift(self.machines, self.below.take(index), self.draw)


def lift(machines: Sequence[Machine], v: Tensor, draw: bool) -> Tensor:
    """The highest layer of `ascend`, for rows that may have missing units."""
    return ascend(machines, filled(machines[0], v), draw)[-1] if machines else v


@dataclass(frozen=True)
class Stack:
    """The directed layers from the bottom up, in both directions, and the RBM above them.

    Of a `generative` machine only `visible_given` counts, and of a `recognition` one only `hidden_given`.
    """

    generative: Sequence[Machine]
    recognition: Sequence[Machine]
    top: Machine

    @property
    def upward(self) -> list[Machine]:
        return [*self.recognition, self.top]

    @property
    def downward(self) -> list[Machine]:
        return [*self.generative, self.top]

    def top_rows(self, rows: Rows) -> Rows:
        """Draws of the top RBM's visible layer, given the rows."""
        return Upward(rows, self.recognition, draw=True) if self.recognition else rows

    def log_weights(self, v: Tensor, samples: int) -> Tensor:
        """(rows, samples) log Z p(v, h) / q(h | v), for draws of h from q. The top layer is summed out."""
        below, total = v[:, None], v.new_zeros(len(v), samples, dtype=torch.float64)
        for down, up in zip(self.generative, self.recognition):
            field = _field(up, below)
            above = up.hidden.draw(field.expand(-1, samples, -1))
            total += log_conditional(
                down.visible, below, _field(down.transposed().map(Tensor.contiguous), above)
            )
            total -= log_conditional(up.hidden, above, field)
            below = above
        top = self.top
        return total + top.hidden.log_normalizer(_field(top, below)) - top.visible.energy(below)

    def bound(self, rows: Rows, log_partition: Estimate, samples: int, progress: bool = False) -> Estimate:
        """The mean importance-weighted bound, at the high end of log Z."""
        drawn = max(samples, 2)  # a variance needs two draws
        require_memory(64 * drawn, self.top.weight.device, f"{samples:,} samples a row", "Ask for fewer.")
        at_once = max(CHUNK // max(max(m.weights.shape) for m in self.downward), 1)
        parts = [min(at_once, drawn - done) for done in range(0, drawn, at_once)]
        total = variance = 0.0
        with progress_bar(len(rows), "Weighing", "rows", progress) as bar:
            for v in rows.chunks(max(at_once // drawn, 1)):
                weights = torch.cat([self.log_weights(v, part) for part in parts], 1)
                bounds = weights.mean(1) if samples == 1 else weights.logsumexp(1) - math.log(samples)
                total, variance = total + float(bounds.sum()), variance + float(_jackknife(weights).sum())
                bar.update(len(v))
        score, error = total / len(rows), _ERRORS * math.sqrt(variance) / len(rows)
        cautious = score - log_partition.upper
        return Estimate(cautious, cautious - error, score - log_partition.lower + error, False, bound=True)


def _field(machine: Machine, x: Tensor) -> Tensor:
    """`hidden_field` of (rows, samples, units), as one fast product."""
    return backends.accelerated(machine).hidden_field(x.flatten(0, 1)).unflatten(0, x.shape[:2])


def _jackknife(log_weights: Tensor) -> Tensor:
    """The variance of each row's log mean weight, from leaving out each draw in turn."""
    padded = torch.nn.functional.pad(log_weights, (1, 1), value=-math.inf)
    before, after = padded.logcumsumexp(1)[:, :-2], padded.flip(1).logcumsumexp(1).flip(1)[:, 2:]
    return torch.logaddexp(before, after).var(1, correction=0) * (log_weights.shape[1] - 1)
