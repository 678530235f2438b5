"""A data set that is read one batch at a time."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from .._util.modes import ordinary_torch
from ..layers import GaussianLayer, Layer
from .arrays import ANYTHING, STRICT, Allow, as_tensor, as_values, check_width, columns_of, is_sparse

CHUNK = 2**20  # numbers held at once while passing over a data set
_REORDERED = 2**28  # bytes up to which a column-major array is worth copying, for faster batches
_OVERVIEW = 256  # rows that show a column's magnitude and spread well enough


def any_numbers(size: int, like: Tensor) -> Layer:
    """A layer that accepts any finite numbers, and reads them in the dtype and on the device of `like`."""
    return GaussianLayer(size).map(lambda tensor: tensor.to(like))


class Rows:
    """Rows of one layer's values, left where and as the user holds them.

    A memory map is never loaded whole, a sparse matrix is made dense one batch at a time, and bytes stay
    bytes until they are read. A subclass can compute its rows by overriding `take` and `chunk`.
    """

    columns: Sequence[Any] = ()  # their names, if the rows come from a table

    def __init__(
        self, data: Any, layer: Layer, allow: Allow = STRICT, name: str = "data", columns: Sequence[Any] = ()
    ) -> None:
        self.columns = columns or columns_of(data, layer)
        if is_sparse(data):
            data = data.tocsr()
        elif not isinstance(data, Tensor | np.ndarray):
            exact = any(part.continuous for part in layer.parts)  # so that `overview` sees every digit
            data = as_tensor(data, layer.bias.double() if exact else layer.bias, name)
        if isinstance(data, Tensor):
            data = data.detach().to_dense()
        elif type(data) is np.ndarray and data.nbytes <= _REORDERED:
            data = np.ascontiguousarray(data)  # rows are slow to gather from a column-major array
        if not all(data.shape):
            raise ValueError(f"{name} is empty (shape {tuple(data.shape)}). Pass at least one row.")
        check_width(data.shape, layer, name)
        if data.ndim > 2:
            raise ValueError(f"{name} has shape {tuple(data.shape)}. Pass a matrix of (rows, units).")
        self.source = data if data.ndim == 2 else data.reshape(1, -1)
        self.layer, self.allow, self.name = layer, allow, name

    @staticmethod
    @ordinary_torch()
    def of_numbers(data: Any, like: Tensor | None = None, name: str = "data") -> "Rows":
        """Rows of any width and any numbers, NaN included, read like `like` or else as float64."""
        device = data.device if isinstance(data, Tensor) else "cpu"
        like = torch.empty(0, dtype=torch.float64, device=device) if like is None else like
        data = data if hasattr(data, "shape") else as_tensor(data, like.double(), name)
        width = max(data.shape[-1], 1) if data.shape else 1
        return Rows(data, any_numbers(width, like), ANYTHING, name)

    def overview(self) -> Tensor:
        """A few evenly spaced rows, unchecked, in float64 on the CPU."""
        rows = self.source[:: -(-len(self) // _OVERVIEW)]
        like = torch.empty(0, dtype=torch.float64, device="cpu")
        return as_tensor(rows.cpu() if isinstance(rows, Tensor) else rows, like, self.name)

    def __len__(self) -> int:
        return int(self.source.shape[0])

    def chunk(self, start: int, stop: int) -> Tensor:
        """Consecutive rows, checked."""
        return as_values(self.source[start:stop], self.layer, self.allow, self.name, self.columns)

    def chunks(self, rows: int | None = None) -> Iterator[Tensor]:
        """All rows in order, checked, in pieces of bounded size."""
        rows = rows or max(CHUNK // self.layer.width, 1)
        for start in range(0, len(self), rows):
            yield self.chunk(start, min(start + rows, len(self)))

    def checked(self) -> Self:
        """These rows, after a pass that raises for a bad one now, rather than in the middle of a long job."""
        for _ in self.chunks():
            pass
        return self

    def take(self, index: Tensor) -> Tensor:
        """The rows at `index`. They are not checked again: call `checked`, or pass over `chunks`, first."""
        if isinstance(self.source, Tensor):
            picked = self.source.index_select(0, index.to(self.source.device))
        else:
            picked = self.source[index.cpu().numpy()]
        if picked.shape[1] != self.layer.size:
            return as_values(picked, self.layer, self.allow, self.name)
        return as_tensor(picked, self.layer.bias, self.name)

    def pick(self, count: int) -> Tensor:
        """`count` rows at random, checked, repeating none until all have been used."""
        order = torch.randperm(len(self), device="cpu")[:count]
        index = order.repeat(-(-count // len(order)))[:count]
        return as_values(self.take(index), self.layer, self.allow, self.name, self.columns)
