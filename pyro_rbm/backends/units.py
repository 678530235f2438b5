r"""A layer as the compiled back ends see it.

Kernels work on statistics alone, with a row for each entry of the statistic. `Layer.kernel` names the family of
a row, and each back end has a file of that name in its `families` folder. `Layer.kernel_parameters` gives the
family's numbers. The first of them is `natural`, to which the field is added, and tilting a layer changes no other.

For `continuous` units a kernel computes $A(f) - A(0)$ in place of the log-normaliser $A(f)$, since the scale of
the values is not among its numbers. `omitted_log_normalizer` is the rest.
"""

import pkgutil
from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from ..core.machine import Machine
from ..layers import Layer


@dataclass(frozen=True, eq=False)
class Units:
    """Which family each row of a layer's statistic belongs to."""

    families: tuple[str, ...]  # the distinct names
    kinds: np.ndarray  # (width,) int32: each row's place in `families`
    spans: np.ndarray  # (categorical units, 2) int32: the first row of each, and one past its last


def units(layer: Layer) -> Units:
    """The same object for every layer of the same make-up, so that it can key a cache."""
    return _units(tuple([(part.kernel, part.width, _categories(part)) for part in layer.parts]))


def _categories(part: Layer) -> tuple[int, ...]:
    return part.levels if part.levels and part.kernel == "categorical" else ()


@lru_cache(maxsize=1024)
def _units(parts: tuple[tuple[str, int, tuple[int, ...]], ...]) -> Units:
    families = tuple(sorted({name for name, _, _ in parts}))
    kinds: list[int] = []
    spans: list[tuple[int, int]] = []
    for name, width, categories in parts:
        ends = len(kinds) + np.cumsum([0, *categories])
        spans += zip(ends, ends[1:])
        kinds += [families.index(name)] * width
    return Units(families, np.array(kinds, np.int32), np.array(spans, np.int32).reshape(-1, 2))


def parameter_table(layer: Layer) -> Tensor:
    """The parts' `kernel_parameters`, of shape (..., parameters, width), with zeros where a family has fewer."""
    own = [part.kernel_parameters for part in layer.parts]
    if len(own) == len(own[0]) == 1:
        return own[0][0].unsqueeze(-2)
    table = layer.bias.new_zeros(*layer.batch_shape, max(map(len, own)), layer.width)
    for tensors, columns in zip(own, table.split([part.width for part in layer.parts], -1)):
        for k, tensor in enumerate(tensors):
            columns[..., k, :] = tensor
    return table


def omitted_log_normalizer(layer: Layer) -> Tensor:
    """$A(0)$ of the continuous units, with the layer's batch shape or with none."""
    terms = (part.log_normalizer(torch.zeros_like(part.bias)) for part in layer.parts if part.continuous)
    return sum(terms, layer.bias.new_zeros(()))


def load_families(package: str, path: Iterable[str]) -> dict[str, ModuleType]:
    """The files of a back end's `families` package, by name."""
    return {file.name: import_module(f"{package}.{file.name}") for file in pkgutil.iter_modules(path)}


def missing_kernel(machine: Machine, families: Container[str | None], forms: Container[type]) -> str | None:
    """What a back end with these families and these forms of weights lacks to run the machine, if anything."""
    if type(machine.weights) not in forms:
        return f"it has no kernel for {type(machine.weights).__name__} weights"
    for part in (*machine.visible.parts, *machine.hidden.parts):
        if part.kernel not in families:
            return f"it has no kernel for {type(part).__name__}"
    return None
