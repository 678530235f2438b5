"""What every back end offers: chains that run many sweeps and record what they are asked to."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from ..layers import Layer
from ..machine import Machine


class Clamp(NamedTuple):
    """Which units keep their starting values: boolean masks of shape (units,) or (chains, units)."""

    visible: Tensor | None = None
    hidden: Tensor | None = None


class Base(NamedTuple):
    r"""The fields $a$ that stand in for the coupling at $\beta = 0$, each of shape (width,) or (chains, width).

    Annealing and tempering walk the path
    $\log f_\beta = -e(v) - e(h) + \beta\, t(v)^\top W t(h) + (1 - \beta)\, a^\top t$, from independent
    units to the model. Only the fields change along it, so it serves every unit family.
    """

    visible: Tensor
    hidden: Tensor


@dataclass(frozen=True, eq=False)
class Record:
    r"""What to keep after every `every`-th sweep. Each entry of the result has shape (chain, draw, ...).

    Attributes:
        visible: Keep `"visible"`, the values, in the layer's `storage` dtype.
        hidden: Keep `"hidden"` likewise.
        energies: Keep `"energy"` and `"free_energy"`, those of the model itself whatever $\beta$ is.
        slope: Keep `"slope"`, $\partial \log f_\beta / \partial \beta$, which does not depend on $\beta$.
        probes: Matrices of shape (P, visible width) and (Q, hidden width). Keep `"probes"`, their P + Q
            products with the two layers' statistics.
    """

    every: int = 1
    visible: bool = False
    hidden: bool = False
    energies: bool = False
    slope: bool = False
    probes: tuple[Tensor, Tensor] | None = None


NO_CLAMP = Clamp()


class _Product(Function):
    """A back end's product, which also serves the matrix's gradient: both have the sparse rows on the left."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrix: Tensor, product: Callable[..., Tensor]) -> Tensor:
        ctx.save_for_backward(rows, matrix)
        ctx.product = product
        return product(rows.detach(), matrix.detach())

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor, None]:
        rows, matrix = ctx.saved_tensors
        of_rows = upstream @ matrix.T if ctx.needs_input_grad[0] else None
        again = torch.is_grad_enabled()  # a second derivative will be asked for
        return of_rows, rows.T @ upstream if again else ctx.product(rows.detach().T, upstream.detach()), None


class Chains(ABC):
    """Gibbs chains of one machine, resident on its device.

    The machine is detached, its weight is a matrix, and its layers' parameters are shared or have one row
    for each chain. It must not change while the chains are in use. `v` and `h` have shape (chains, units)
    and are left untouched. A sweep draws `h` first, so `h` matters only where it is clamped. All randomness
    comes from torch's global generator.
    """

    name: ClassVar[str]

    def __init__(
        self,
        machine: Machine,
        v: Tensor,
        h: Tensor | None = None,
        clamp: Clamp = NO_CLAMP,
        base: Base | None = None,
    ) -> None:
        self.machine, self.clamp, self.base = machine, clamp, base
        self.count = len(v)

    @classmethod
    def obstacle(cls, machine: Machine) -> str | None:
        """Why this back end cannot run the machine, or None if it can."""
        return None

    @abstractmethod
    def run(
        self, sweeps: int, betas: Tensor | None = None, record: Record | None = None
    ) -> dict[str, Tensor]:
        """Advance every chain. `betas` has shape (sweeps or 1, chains or 1) and is 1 by default."""

    @abstractmethod
    def state(self) -> tuple[Tensor, Tensor]:
        """The current (v, h), in the model's dtype. Later sweeps do not change these tensors."""

    def hidden_field(self) -> Tensor:
        """The field that the current v puts on the hidden layer."""
        return self.machine.hidden_field(self.state()[0])

    # Two bulk operations that a back end may speed up. Autograd sees through neither.

    @staticmethod
    def product(rows: Tensor, matrix: Tensor) -> Tensor:
        """`rows @ matrix`, where `rows` may well be mostly zeros."""
        return rows @ matrix

    @classmethod
    def differentiable_product(cls, rows: Tensor, matrix: Tensor) -> Tensor:
        return _Product.apply(rows, matrix, cls.product)

    @staticmethod
    def log_normalizers(layer: Layer, first: Tensor, second: Tensor) -> Tensor:
        """`layer.log_normalizer(first[i] + second[j])` for all i and j: the inner loop of enumeration."""
        table = first.new_empty(len(first), len(second))
        step = max((2**18 if first.is_cpu else 2**26) // second.numel(), 1)
        for start in range(0, len(first), step):
            table[start : start + step] = layer.log_normalizer(first[start : start + step, None] + second)
        return table
