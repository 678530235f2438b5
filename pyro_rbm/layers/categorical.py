"""Units that take one of several values."""

from collections.abc import Sequence
from functools import cache
from numbers import Integral
from typing import NamedTuple, Self

import pyro.distributions as dist
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

from .._util.checks import positive_count
from .base import Layer, checked_size


class _Index(NamedTuple):
    counts: Tensor  # (size,) categories of each unit
    unit: Tensor  # (width,) the unit of each weight row
    category: Tensor  # (width,) the category of each weight row
    rows: Tensor  # (size, most categories) the weight row of each category; `width` where there is none


@cache
@torch.inference_mode(False)  # a later caller may need gradients
def _index(levels: tuple[int, ...], device: torch.device) -> _Index:
    counts = torch.tensor(levels, device="cpu")
    unit = torch.repeat_interleave(counts)
    position = torch.arange(len(unit), device="cpu")
    category = position - (counts.cumsum(0) - counts)[unit]
    rows = torch.full((len(levels), max(levels)), len(unit), device="cpu")
    rows[unit, category] = position
    return _Index(*(tensor.to(device) for tensor in (counts, unit, category, rows)))


class CategoricalLayer(Layer):
    r"""Units whose value is a category number, and whose statistic is its one-hot vector.

    Given a field, $p(x_i = k) \propto \exp(b_{ik} + f_{ik})$. The weight has a row for each
    (unit, category), the categories of one unit together.

    >>> CategoricalLayer(2, 3).statistic(torch.tensor([2, 0]))
    tensor([0., 0., 1., 1., 0., 0.])

    Args:
        size: The number of units.
        categories: The number of categories, for all units or for each.
    """

    kernel = "categorical"
    levels: tuple[int, ...]

    def __init__(self, size: int, categories: int | Sequence[int]) -> None:
        size = checked_size(size)
        counts = [categories] * size if isinstance(categories, int | Integral) else list(categories)
        if len(counts) != size:
            raise ValueError(
                f"categories has {len(counts)} entries: give one, or one for each of {size} units."
            )
        self.levels = tuple(positive_count(count, "The number of categories") for count in counts)
        super().__init__(size, sum(self.levels))
        self.storage = torch.uint8 if max(self.levels) <= 256 else torch.int32
        self._even = len(set(self.levels)) == 1

    def __repr__(self) -> str:
        return f"CategoricalLayer({self.size}, {self.levels[0] if self._even else list(self.levels)})"

    @property
    def _index(self) -> _Index:
        return _index(self.levels, self.bias.device)

    def _by_unit(self, rows: Tensor) -> Tensor:
        """(..., width) as (..., size, most categories), with -inf where a unit has fewer."""
        if self._even:
            return rows.unflatten(-1, (self.size, -1))
        return torch.nn.functional.pad(rows, (0, 1), value=-torch.inf)[..., self._index.rows]

    def per_row(self, per_unit: Tensor) -> Tensor:
        return per_unit.index_select(-1, self._index.unit)

    def statistic(self, x: Tensor) -> Tensor:
        return (self.per_row(x) == self._index.category).to(self.bias.dtype)

    def value(self, statistic: Tensor) -> Tensor:
        return self._by_unit(statistic.to(self.bias.dtype)).argmax(-1).to(self.bias.dtype)

    def conditional(self, field: Tensor) -> TorchDistribution:
        logits = self._by_unit(self.bias + field)
        return dist.Categorical(logits=logits.clamp(min=torch.finfo(logits.dtype).min / 2)).to_event(1)

    def log_normalizer(self, field: Tensor) -> Tensor:
        return self._by_unit(self.bias + field).logsumexp(-1).sum(-1)

    def mean(self, field: Tensor) -> Tensor:
        probabilities = self._by_unit(self.bias + field).softmax(-1)
        if self._even:
            return probabilities.flatten(-2)
        return probabilities[..., self._index.unit, self._index.category]

    def draw(self, field: Tensor) -> Tensor:
        cumulative = self._by_unit(self.bias + field).softmax(-1).cumsum(-1)
        total = cumulative[..., -1:]
        return (cumulative < (1 - torch.rand_like(total)) * total).sum(-1).to(field.dtype)

    def contains(self, x: Tensor, soft: bool = False) -> Tensor:
        return (x >= 0) & (x < self._index.counts) & (x == x.round())

    def expects(self, unit: int) -> str:
        return f"a category number from 0 to {self.levels[unit] - 1}"

    def matching(self, mean: Tensor, variance: Tensor | None = None, prior: float = 0.0) -> Self:
        smoothed = mean * (1 - prior) + prior / self.per_row(self._index.counts)
        return self.replace(bias=smoothed.clamp(min=1e-7).log())
