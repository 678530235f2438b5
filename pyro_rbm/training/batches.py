"""Training data as a stream of batches, from an array or a `DataLoader`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from .._util.distributed import Ranks
from ..core.machine import Machine
from ..data.arrays import ANYTHING, as_tensor, is_frame
from ..data.rows import CHUNK, Rows
from ..layers import Layer
from ..models.rbm import RBM
from .centring import Moments
from .options import FitOptions

Batch = tuple[Tensor, Tensor | None]  # visible values, and observed hidden values


class Batches(ABC):
    """Making one reads the data once, to check it and take its moments."""

    per_epoch: int
    size: int  # this rank's rows in a full batch
    moments: Moments
    signature: list[Any]  # tells other data apart, for a checkpoint or between ranks

    @abstractmethod
    def epoch(self, seed: int) -> Iterator[Batch]:
        """This rank's part of each batch. The ranks pass the same seed."""


def batches_for(rbm: RBM, machine: Machine, data: Any, options: FitOptions, ranks: Ranks) -> Batches:
    return (_Loaded if isinstance(data, DataLoader) else _Shuffled)(rbm, machine, data, options, ranks)


def _own(rows: range, ranks: Ranks) -> range:
    return rows[ranks.rank % len(rows) :: ranks.size]


class _Shuffled(Batches):
    def __init__(self, rbm: RBM, machine: Machine, data: Any, options: FitOptions, ranks: Ranks) -> None:
        if is_frame(data) and options.sample_weight is None and options.hidden is None:
            data = data.dropna(how="all")  # the blank lines of a spreadsheet
        self._rows, self._ranks, self._batch_size = rbm.rows(data, ANYTHING), ranks, options.batch_size
        count = len(self._rows)
        self.per_epoch = -(-count // options.batch_size)
        self.size = -(-options.batch_size // ranks.size)
        self._weights = (
            None if options.sample_weight is None else _checked_weights(options.sample_weight, count)
        )
        self._hidden = None
        if options.hidden is not None:
            self._hidden = Rows(options.hidden, machine.hidden, ANYTHING, "hidden")
            if sum(map(len, self._hidden.chunks())) != count:
                raise ValueError(
                    f"hidden has {len(self._hidden)} rows and data has {count}. Give one for each."
                )
        self.moments = moments_of(machine.visible, self._rows, self._weights)
        self.signature = [count, self.per_epoch, f"{self.moments.mean.double().abs().sum():.5g}"]

    def epoch(self, seed: int) -> Iterator[Batch]:
        generator, count = torch.Generator().manual_seed(seed), len(self._rows)
        order = torch.randperm(count, generator=generator, device="cpu")
        if (
            self._weights is not None
        ):  # systematic resampling: a row comes as often as its weight says, within one
            points = (order + torch.rand((), generator=generator, dtype=torch.float64)) / count
            cumulative = self._weights.cumsum(0)
            order = torch.searchsorted(cumulative, points * cumulative[-1], right=True)
        # Batches differ in size by one row at most, since a short last one would give its rows more weight.
        # Many are fetched at once: on a GPU each fetch is a copy from the host.
        share, longer = divmod(count, self.per_epoch)
        edges = [batch * share + min(batch, longer) for batch in range(self.per_epoch + 1)]
        places = [_own(range(*pair), self._ranks) for pair in pairwise(edges)]
        together = max(CHUNK // 4 // (self._batch_size * self._rows.layer.width), 1)
        for first in range(0, len(places), together):
            group = places[first : first + together]
            index = order[np.concatenate([np.arange(own.start, own.stop, own.step) for own in group])]
            sizes = [len(own) for own in group]
            hidden = repeat(None) if self._hidden is None else self._hidden.take(index).split(sizes)
            yield from zip(self._rows.take(index).split(sizes), hidden)


class _Loaded(Batches):
    """A loader's items are rows, or tuples that begin with rows. Images are flattened."""

    def __init__(
        self, rbm: RBM, machine: Machine, data: DataLoader[Any], options: FitOptions, ranks: Ranks
    ) -> None:
        if options.sample_weight is not None or options.hidden is not None:
            raise ValueError(
                "sample_weight and hidden line up with an array's rows, not with a DataLoader's. Pass arrays, "
                "or weight the loader with torch.utils.data.WeightedRandomSampler."
            )
        self._rbm, self._loader = rbm, data
        sizes: list[int] = []

        def counted() -> Iterator[tuple[Tensor, None]]:
            for v, _ in self.epoch(0):
                sizes.append(len(v))
                yield v, None

        self.moments = _moments(machine.visible, counted())
        if ranks.size > 1:  # each rank's loader has its own shard, and all must use one set of coordinates
            ranks.average([self.moments.mean, self.moments.variance])
            rows, missing = zip(*ranks.gather((self.moments.rows, self.moments.missing)))
            self.moments = replace(self.moments, rows=sum(rows), missing=any(missing))
        self.per_epoch, self.size, self.signature = len(sizes), max(sizes), [len(sizes)]

    def epoch(self, seed: int) -> Iterator[Batch]:
        for item in self._loader:
            rows = item[0] if isinstance(item, list | tuple) else item
            yield self._rbm.encode(rows.reshape(len(rows), -1), ANYTHING), None


def _checked_weights(given: Any, count: int) -> Tensor:
    weights = as_tensor(
        given.cpu() if isinstance(given, Tensor) else given,
        torch.empty(0, dtype=torch.float64),
        "sample_weight",
    )
    if weights.shape != (count,):
        raise ValueError(
            f"sample_weight has shape {tuple(weights.shape)}. Give one weight for each of {count} rows."
        )
    if not (weights.isfinite().all() and weights.min() >= 0 and weights.max() > 0):
        raise ValueError("sample_weight must be finite and not negative, and not all zero.")
    return weights


def moments_of(layer: Layer, rows: Rows, weights: Tensor | None = None) -> Moments:
    step = max(CHUNK // 4 // layer.width, 1)
    return _moments(layer, zip(rows.chunks(step), repeat(None) if weights is None else weights.split(step)))


def _moments(layer: Layer, chunks: Iterator[tuple[Tensor, Tensor | None]]) -> Moments:
    sums = torch.zeros(3, layer.width, dtype=torch.float64, device=layer.bias.device)
    total, squares, missing, origin = 0.0, 0.0, False, None
    for v, given in chunks:
        weights = v.new_ones(len(v)) if given is None else given.to(v)
        statistic, counts = layer.statistic(v), weights.sum().expand(layer.width)
        absent = layer.per_row(v.isnan()) if v.sum().isnan() else None
        if origin is None:  # sums about a point near the mean keep a small spread around a large mean
            origin = statistic.nanmean(0).nan_to_num()
        statistic = statistic - origin
        if absent is not None:
            statistic, counts, missing = statistic.masked_fill(absent, 0), weights @ (~absent).to(v), True
        sums += torch.stack([counts, weights @ statistic, weights @ statistic.square()])
        total, squares = total + float(weights.sum()), squares + float(weights.square().sum())
    if origin is None:
        raise ValueError("data is empty. Pass at least one row.")
    if not sums[0].all():
        unit = int(layer.per_row(torch.arange(layer.size, device=sums.device))[sums[0].argmin()])
        raise ValueError(
            f"Unit {unit} is missing in every row, so nothing can be learned about it. Drop that column."
        )
    shift, second = sums[1:] / sums[0]
    return Moments(
        (origin + shift).to(origin), (second - shift**2).clamp(min=0).to(origin), total**2 / squares, missing
    )
