"""The built-in unit families, described for compiled kernels, which work on statistics alone."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from ..core.machine import Machine
from ..layers import BernoulliLayer, CategoricalLayer, GaussianLayer, Layer, SpinLayer

BERNOULLI, SPIN, GAUSSIAN, CATEGORICAL = range(4)
# Looked up by exact type: a subclass may have changed the conditional.
_KINDS = {BernoulliLayer: BERNOULLI, SpinLayer: SPIN, GaussianLayer: GAUSSIAN, CategoricalLayer: CATEGORICAL}


class Units(NamedTuple):
    """With x = `layer.natural` + field, a row's statistic is drawn from its kind.

    BERNOULLI: 1 with probability sigmoid(x). SPIN: +1 with probability sigmoid(2x), else -1.
    GAUSSIAN: x plus a standard normal. CATEGORICAL: one-hot, by the softmax of x over the unit's rows.
    """

    kinds: np.ndarray  # (width,) int32
    spans: np.ndarray  # (categorical units, 2) int32: the first row of each, and one past its last


def units(layer: Layer) -> Units:
    """The same object for every layer of the same make-up."""
    return _units(tuple((_KINDS[type(part)], part.size, _counts(part)) for part in layer.parts))


def _counts(part: Layer) -> tuple[int, ...]:
    return part.levels if isinstance(part, CategoricalLayer) else ()


@lru_cache(maxsize=64)
def _units(parts: tuple[tuple[int, int, tuple[int, ...]], ...]) -> Units:
    kinds: list[int] = []
    spans = []
    for kind, size, counts in parts:
        for count in counts or (size,):
            if kind == CATEGORICAL:
                spans.append((len(kinds), len(kinds) + count))
            kinds += [kind] * count
    return Units(np.array(kinds, np.int32), np.array(spans, np.int32).reshape(-1, 2))


def not_compiled(machine: Machine) -> str | None:
    """Why no compiled kernel covers this machine, or None if one does."""
    if machine.weight.dtype not in (torch.float32, torch.float64):
        return f"it computes in float32 or float64, and the model is {machine.weight.dtype}"
    for part in (*machine.visible.parts, *machine.hidden.parts):
        if type(part) not in _KINDS:
            return f"it has no kernel for {type(part).__name__}"
    return None
