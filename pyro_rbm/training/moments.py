"""The mean and variance of the data, from which training takes its start and its coordinates."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._util.distributed import Ranks
from ..data.arrays import describe
from ..layers import Layer


@dataclass(frozen=True)
class Moments:
    """The mean and variance of a layer's statistic over the data, leaving out what is missing."""

    layer: Layer
    mean: Tensor
    variance: Tensor
    rows: float  # their effective number, if they are weighted
    missing: bool

    @staticmethod
    def of(
        layer: Layer, chunks: Iterable[tuple[Tensor, Tensor | None]], columns: Sequence[Any] = ()
    ) -> "Moments":
        """From pairs of rows and their weights, or None. `columns` are a table's names for the units."""
        sums = torch.zeros(3, layer.width, dtype=torch.float64, device=layer.bias.device)
        total, squares, missing, origin = 0.0, 0.0, False, None
        for v, given in chunks:
            weights = v.new_ones(len(v)) if given is None else given.to(v)
            statistic, counts = layer.statistic(v), weights.sum().expand(layer.width)
            if origin is None:  # sums about a point near the mean keep a small spread around a large mean
                origin = statistic.nanmean(0).nan_to_num()
            statistic = statistic - origin
            if v.sum().isnan():
                absent = layer.per_row(v.isnan())
                statistic, counts, missing = statistic.masked_fill(absent, 0), weights @ (~absent).to(v), True
            if layer.continuous_rows:  # the square of 1e20 is beyond float32
                statistic, weights = statistic.double(), weights.double()
            sums += torch.stack([counts.to(weights), weights @ statistic, weights @ statistic.square()])
            total, squares = total + float(weights.sum()), squares + float(weights.square().sum())
        if origin is None:
            raise ValueError("data is empty. Pass at least one row.")
        if not sums[0].all():
            unit = int(layer.per_row(torch.arange(layer.size, device=sums.device))[sums[0].argmin()])
            raise ValueError(
                f"Every row is missing {describe(unit, columns)}, so nothing can be learned about it. Drop it."
            )
        shift, second = sums[1:] / sums[0]
        mean, variance = origin + shift, second - shift**2
        resolved = variance > (torch.finfo(origin.dtype).eps * mean).square()  # any less is rounding
        return Moments(layer, mean, variance * resolved, total**2 / squares, missing)

    def pooled(self, ranks: Ranks) -> "Moments":
        """One set of moments for ranks that each read their own shard."""
        shards = ranks.gather((self.mean.cpu(), self.variance.cpu(), self.rows, self.missing))
        means, variances, rows, missing = zip(*shards)
        between, mean = torch.var_mean(torch.stack(means).to(self.mean), 0, correction=0)
        within = torch.stack(variances).to(mean).mean(0)
        return Moments(self.layer, mean, within + between, sum(rows), any(missing))

    @cached_property
    def independent(self) -> Layer:
        """Independent units that match the data. Two imagined rows keep the bias of a constant unit finite."""
        layer = self.layer.map(Tensor.double).matching(self.mean, self.variance, 2 / (self.rows + 2))
        return layer.map(lambda x: x.to(self.layer.bias))
