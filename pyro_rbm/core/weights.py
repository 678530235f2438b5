"""The connections between the two layers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Weights(ABC):
    r"""A coupling $t(v)^\top W t(h)$ that is linear in each layer's statistic, and in its own parameters.

    Sampling and training need only its three derivatives: `upward`, `downward` and `gradient`. So $W$ does not
    have to be stored as a matrix.

    Attributes:
        tensor: The trainable numbers, in whatever shape this form keeps them.
    """

    tensor: Tensor

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """The widths of the visible and the hidden statistic."""

    @abstractmethod
    def upward(self, visible: Tensor) -> Tensor:
        r"""$W^\top t(v)$, the field that visible statistics put on the hidden layer."""

    @abstractmethod
    def downward(self, hidden: Tensor) -> Tensor:
        """$W t(h)$, the field that hidden statistics put on the visible layer."""

    @abstractmethod
    def gradient(self, visible: Tensor, hidden: Tensor) -> Tensor:
        r"""$\sum_n \partial\, t(v_n)^\top W t(h_n) / \partial\, \mathrm{tensor}$, for two matrices of rows $n$."""

    @abstractmethod
    def transposed(self) -> "Weights":
        """The same connections, seen with the layers' roles exchanged."""

    @abstractmethod
    def scaled(self, visible: Tensor, hidden: Tensor) -> "Weights":
        """The weights $g_i W_{ij} g_j$, for a gain $g$ on each entry of the two statistics."""

    @abstractmethod
    def matrix(self) -> Tensor:
        """$W$ as a dense matrix, for work on a small model that needs its single entries."""

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size()

    def replace(self, tensor: Tensor) -> Self:
        """The same form with other numbers."""
        return replace(self, tensor=tensor)


class Dense(Weights):
    """Every visible unit is joined to every hidden unit. `tensor` is $W$, of shape `(..., visible, hidden)`.

    >>> Dense(torch.tensor([[1.0, 2.0], [3.0, 4.0]])).upward(torch.tensor([1.0, 0.0]))
    tensor([1., 2.])
    """

    @property
    def shape(self) -> tuple[int, int]:
        return self.tensor.shape[-2], self.tensor.shape[-1]

    @property
    def batch_shape(self) -> torch.Size:
        return self.tensor.shape[:-2]

    def upward(self, visible: Tensor) -> Tensor:
        return self.multiply(visible, self.tensor)

    def downward(self, hidden: Tensor) -> Tensor:
        return self.multiply(hidden, self.tensor.mT)

    def gradient(self, visible: Tensor, hidden: Tensor) -> Tensor:
        return self.multiply(visible.T, hidden)

    def transposed(self) -> Self:
        return self.replace(self.tensor.mT)

    def scaled(self, visible: Tensor, hidden: Tensor) -> Self:
        return self.replace(self.tensor * torch.outer(visible, hidden))

    def matrix(self) -> Tensor:
        return self.tensor

    @staticmethod
    def multiply(rows: Tensor, matrix: Tensor) -> Tensor:
        """Each row times the matrix, or times its own matrix of a batch. A back end may have a faster way."""
        return rows @ matrix if matrix.ndim == 2 else (rows.unsqueeze(-2) @ matrix).squeeze(-2)
