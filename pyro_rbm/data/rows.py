"""A data set that is read one batch at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..layers import Layer
from .arrays import STRICT, Allow, as_tensor, as_values, check_width, is_frame, is_sparse

CHUNK = 2**20  # numbers held at once while passing over a data set
_REORDERED = 2**28  # bytes


class Rows:
    """Rows of one layer's values, left where and as the user holds them.

    A memory map is never loaded whole, a sparse matrix is made dense one batch at a time, and bytes stay
    bytes until they are read. A subclass can compute its rows by overriding `take` and `chunk`.
    """

    def __init__(self, data: Any, layer: Layer, allow: Allow = STRICT, name: str = "data") -> None:
        if is_sparse(data):
            data = data.tocsr()
        elif is_frame(data) or not isinstance(data, Tensor | np.ndarray):
            data = as_tensor(data, layer.bias, name)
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

    def __len__(self) -> int:
        return int(self.source.shape[0])

    def chunk(self, start: int, stop: int) -> Tensor:
        """Consecutive rows, checked."""
        return as_values(self.source[start:stop], self.layer, self.allow, self.name)

    def chunks(self, rows: int | None = None) -> Iterator[Tensor]:
        """All rows in order, checked, in pieces of bounded size."""
        rows = rows or max(CHUNK // self.layer.width, 1)
        for start in range(0, len(self), rows):
            yield self.chunk(start, min(start + rows, len(self)))

    def take(self, index: Tensor) -> Tensor:
        """The rows at `index`. They are not checked again: pass over `chunks` once first."""
        if isinstance(self.source, Tensor):
            picked = self.source.index_select(0, index.to(self.source.device))
        else:
            picked = self.source[index.cpu().numpy()]
        if picked.shape[1] != self.layer.size:
            return as_values(picked, self.layer, self.allow, self.name)
        return as_tensor(picked, self.layer.bias, self.name)

    def pick(self, count: int) -> Tensor:
        """`count` rows at random, checked, repeating none until all have been used."""
        order = torch.randperm(len(self))[:count]
        index = order.repeat(-(-count // len(order)))[:count]
        return as_values(self.take(index), self.layer, self.allow, self.name)
