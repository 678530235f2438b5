"""Many plain gradient steps of a binary RBM in one call, by the rule of scikit-learn's `BernoulliRBM`.

At ten rows a batch, calling torch costs ten times more than the arithmetic. Each layer gets a last unit that
is always on, so that the biases are the weight's last row and column, and an update is three products.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...machine import Machine
from ...randomness import new_seed
from .families import decay_of, draw_bit
from .launch import cached, inner
from .philox import GROUP, fill_uniform
from .simd import LANES, full_like, load, maximum, select, store


class SmallBatches:
    """A float32 copy of a binary machine on the CPU, and persistent chains that start at the rows of `h`."""

    def __init__(self, machine: Machine, h: Tensor, rate: float) -> None:
        self._like, self._rate = machine, rate
        self._weight = torch.nn.functional.pad(machine.weight.float(), (0, 1, 0, 1)).contiguous()
        self._weight[:-1, -1], self._weight[-1, :-1] = machine.visible.bias, machine.hidden.bias
        self._h = torch.nn.functional.pad(h.float(), (0, 1), value=1).contiguous()

    def run(self, rows: Tensor, edges: np.ndarray) -> None:
        """An update on each batch `rows[edges[i]:edges[i + 1]]`."""
        data = rows.float().contiguous().numpy()
        _updates(data, edges, self._weight.numpy(), self._h.numpy(), self._rate, new_seed())

    def state(self) -> tuple[Machine, Tensor]:
        """The machine, and the chains' hidden states."""
        weight = self._weight
        tensors = {
            "weight": weight[:-1, :-1],
            "visible_bias": weight[:-1, -1],
            "hidden_bias": weight[-1, :-1],
        }
        return self._like.with_tensors(tensors), self._h[:, :-1]


@inner
def _draw(fields: Any, count: int, out: Any, uniforms: Any, seed: int, step: int) -> None:
    fill_uniform(uniforms, 0, 0, count // GROUP + 1, seed, step)
    for at in range(0, count, LANES):
        field = load(fields, at)
        store(out, at, select(draw_bit(field, load(uniforms, at)), full_like(field, 1), 0))


@inner
def _sigmoid(fields: Any, count: int) -> None:
    for at in range(0, count, LANES):
        field = load(fields, at)
        decay = decay_of(field)
        # A saturated unit is held at 2^-40, since its products would be subnormal numbers, which are slow.
        store(fields, at, select(field > 0.0, full_like(field, 1), maximum(decay, 2.0**-40)) / (decay + 1))


@cached
def _updates(data: Any, edges: Any, weight: Any, h: Any, rate: float, seed: int) -> None:
    (width, depth), chains = weight.shape, len(h)
    most = chains + np.diff(edges).max()
    # Flat, with room for a last vector to overhang. The chains' rows come first, and then the batch's.
    flat_v, flat_mean = np.zeros(most * width + GROUP, np.float32), np.zeros(most * depth + GROUP, np.float32)
    flat_h, uniforms = np.zeros_like(flat_mean), np.zeros(chains * max(width, depth) + GROUP, np.float32)
    gradient, current = np.empty_like(weight), flat_h[: h.size].reshape(h.shape)
    flat_weight, flat_gradient = weight.reshape(-1), gradient.reshape(-1)
    _copy(h, current, depth)
    for update in range(len(edges) - 1):
        batch = data[edges[update] : edges[update + 1]]
        count = chains + len(batch)
        v, mean = (
            flat_v[: count * width].reshape(count, width),
            flat_mean[: count * depth].reshape(count, depth),
        )
        np.dot(current, weight.T, v[:chains])
        _draw(flat_v, chains * width, flat_v, uniforms, seed, 2 * update)
        _copy(batch, v[chains:], width - 1)
        v[:, -1] = 1
        np.dot(v, weight, mean)
        _draw(flat_mean, h.size, flat_h, uniforms, seed, 2 * update + 1)
        _sigmoid(flat_mean, count * depth)
        current[:, -1] = mean[:, -1] = 1
        _scale(v[:chains].reshape(-1), np.float32(-rate / chains))
        _scale(v[chains:].reshape(-1), np.float32(rate / len(batch)))
        np.dot(v.T, mean, gradient)
        for i in range(len(flat_weight)):
            flat_weight[i] += flat_gradient[i]
    _copy(current, h, depth)


# Plain loops are several times faster than numba's array expressions, and compile sooner.


@inner
def _copy(source: Any, target: Any, columns: int) -> None:
    for i in range(len(source)):
        for j in range(columns):
            target[i, j] = source[i, j]


@inner
def _scale(values: Any, factor: float) -> None:
    for i in range(len(values)):
        values[i] *= factor
