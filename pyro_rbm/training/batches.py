"""Training data as a stream of batches, from an array or a `DataLoader`."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain, count, islice, pairwise, repeat
from typing import Any, ClassVar

import numpy as np
import pyro.util
import torch
from torch import Tensor
from torch.utils.data import DataLoader, SequentialSampler

from .._util import hashing
from .._util.distributed import Ranks
from .._util.randomness import derive, seeded
from ..data.arrays import ANYTHING, as_tensor, is_frame
from ..data.inspection import extremes
from ..data.rows import CHUNK, Rows
from ..layers import Layer
from ..models.rbm import RBM
from .moments import Moments
from .options import FitOptions

Batch = tuple[Tensor, Tensor | None]  # rows, and their observed hidden values or their labels

_ALONE = Ranks()
_FEW_ROWS = 1000  # a batch_size above the number of rows still sets the number of chains, up to this


class Batches(ABC):
    """Rows in batches, of which each rank gets its own part.

    Attributes:
        per_epoch: The batches in a pass over the data.
        size: This rank's rows in a full batch.
        shuffled: Whether the rows surely come in a random order.
    """

    per_epoch: int
    size: int
    shuffled: ClassVar[bool] = False

    @abstractmethod
    def epoch(self, seed: int) -> Iterator[Batch]:
        """One pass. The ranks give the same seed."""

    @abstractmethod
    def moments(self, layer: Layer) -> Moments:
        """Read all the rows, check them, and take their moments."""

    @abstractmethod
    def digest(self) -> str:
        """A hash of the content, by which a checkpoint and the ranks tell other data apart."""

    def stream(self, seed: int, first: int = 0) -> Iterator[Batch]:
        """The batches of one epoch after another, from update number `first` on."""
        epochs = (self.epoch(derive(seed, 1, epoch)) for epoch in count(first // self.per_epoch))
        return islice(chain.from_iterable(epochs), first % self.per_epoch, None)

    def sample(self, seed: int, rows: int) -> Tensor:
        """About so many rows that stand for the data, or all of this rank's if there are fewer."""
        count = min(self.per_epoch, rows // self.size + 1)
        stride = 1 if self.shuffled else self.per_epoch // count  # a loader's rows may be sorted
        return torch.cat([v for v, _ in islice(self.stream(seed), 0, count * stride, stride)])


def batches_for(rbm: RBM, data: Any, options: FitOptions, ranks: Ranks) -> Batches:
    """The batches of anything that `fit` takes as data."""
    if isinstance(data, DataLoader | Loaded):
        if options.sample_weight is not None or options.hidden is not None:
            raise ValueError(
                "sample_weight and hidden line up with an array's rows, not with a DataLoader's. Pass arrays, "
                "or weight the loader with torch.utils.data.WeightedRandomSampler."
            )
        return replace(data if isinstance(data, Loaded) else Loaded(data, rbm), ranks=ranks)
    options = options.aligned(data)
    if is_frame(data) and options.sample_weight is None and options.hidden is None:
        data = data.dropna(how="all")  # the blank lines of a spreadsheet
    rows, hidden = rbm.rows(data, ANYTHING), None
    if options.hidden is not None:
        hidden = Rows(options.hidden, rbm.machine().hidden, ANYTHING, "hidden").checked()
        if len(hidden) != len(rows):
            raise ValueError(f"hidden has {len(hidden)} rows and data has {len(rows)}. Give one for each.")
    weights = None if options.sample_weight is None else _checked_weights(options.sample_weight, len(rows))
    return Shuffled(rows, options.batch_size, ranks, hidden.take if hidden else None, weights)


def _checked_weights(given: Any, count: int) -> Tensor:
    given = given.cpu() if isinstance(given, Tensor) else given
    weights = as_tensor(given, torch.empty(0, dtype=torch.float64), "sample_weight")
    if weights.shape != (count,):
        raise ValueError(
            f"sample_weight has shape {tuple(weights.shape)}. Give one weight for each of {count} rows."
        )
    if not (weights.isfinite().all() and weights.min() >= 0 and weights.max() > 0):
        raise ValueError("sample_weight must be finite and not negative, and not all zero.")
    return weights / weights.max()  # so that their squares are within the range of float32


@dataclass
class Shuffled(Batches):
    """The rows of an array, in a new order at each epoch.

    Attributes:
        paired: Gives the second member of a batch, from its rows' numbers.
        weights: A row comes as often as its weight says.
        subset: The numbers of the rows to draw batches from, if not all.
    """

    shuffled: ClassVar[bool] = True
    rows: Rows
    batch_size: int
    ranks: Ranks = _ALONE
    paired: Callable[[Tensor], Tensor] | None = None
    weights: Tensor | None = None
    subset: Tensor | None = None

    def __post_init__(self) -> None:
        self._count = len(self.rows if self.subset is None else self.subset)
        self.per_epoch = -(-self._count // self.batch_size)
        self.size = -(-min(self.batch_size, max(self._count, _FEW_ROWS)) // self.ranks.size)

    def epoch(self, seed: int) -> Iterator[Batch]:
        generator, rank, ranks = torch.Generator().manual_seed(seed), self.ranks.rank, self.ranks.size
        order = torch.randperm(self._count, generator=generator)
        if self.weights is not None:
            # Systematic resampling, which is right within one for every row. It runs along the shuffled rows, since
            # weights that repeat in a pattern would otherwise all be rounded the same way.
            offset = torch.rand((), generator=generator, dtype=torch.float64)
            points = (torch.randperm(self._count, generator=generator) + offset) / self._count
            cumulative = self.weights[order].cumsum(0)
            order = order[torch.searchsorted(cumulative, points * cumulative[-1], right=True)]
        order = order if self.subset is None else self.subset[order]
        # Batches differ in size by one row at most, since a short last one would give its rows more weight.
        share, longer = divmod(self._count, self.per_epoch)
        edges = [batch * share + min(batch, longer) for batch in range(self.per_epoch + 1)]
        # Many are fetched at once: on a GPU each fetch is a copy from the host.
        together = max(CHUNK // 4 // (self.batch_size * self.rows.layer.width), 1)
        for first in range(0, self.per_epoch, together):
            own = edges[first : first + together + 1]
            index, sizes = order[own[0] : own[-1]], [b - a for a, b in pairwise(own)]
            if ranks > 1:
                parts = [batch[rank % len(batch) :: ranks] for batch in index.split(sizes)]
                index, sizes = torch.cat(parts), list(map(len, parts))
            paired = self.paired(index).split(sizes) if self.paired else repeat(None)
            yield from zip(self.rows.take(index).split(sizes), paired)

    def moments(self, layer: Layer) -> Moments:
        step = max(CHUNK // 4 // layer.width, 1)
        weights = repeat(None) if self.weights is None else self.weights.split(step)
        return Moments.of(layer, zip(self.rows.chunks(step), weights), self.rows.columns)

    def digest(self) -> str:
        paired = map(self.paired, torch.arange(len(self.rows)).split(4096)) if self.paired else ()
        return digest(chain(self.rows.chunks(), paired, () if self.weights is None else [self.weights]))


@dataclass
class Loaded(Batches):
    """A `DataLoader`'s own batches. Each rank's loader has its own shard. `moments` also counts the batches.

    Attributes:
        source: Gives rows, or tuples that begin with rows. Images are flattened.
        reader: The model whose visible values the rows are.
        lift: Turns those values into the batch, as for an upper layer of a DBN.
    """

    source: DataLoader[Any]
    reader: RBM
    lift: Callable[[Tensor], Tensor] = lambda v: v
    ranks: Ranks = _ALONE

    def _raw(self) -> Iterator[Tensor]:
        for item in self.source:
            rows = item[0] if isinstance(item, list | tuple) else item
            yield rows.reshape(len(rows), -1)

    def _encoded(self, rows: Tensor) -> Tensor:
        return self.lift(self.reader.encode(rows, ANYTHING))

    def epoch(self, seed: int) -> Iterator[Batch]:
        return zip(map(self._encoded, self._raw()), repeat(None))

    def moments(self, layer: Layer) -> Moments:
        return Moments.of(layer, zip(self._repeatable_pass(), repeat(None))).pooled(self.ranks)

    def digest(self) -> str:
        # The order of a shuffled loader is not part of its content, so its rows' hashes are added up.
        if isinstance(self.source.sampler, SequentialSampler) and self.source.batch_size:
            own: Any = digest(self._repeatable_pass())
        else:
            own = sum(int(digest([row]), 16) for v in self._repeatable_pass() for row in v.cpu())
        return repr(self.ranks.gather((own, self.size)))

    def _repeatable_pass(self) -> Iterator[Tensor]:
        """A pass from fixed seeds, so that a loader that samples or distorts its rows gives the same ones again.

        It also checks that the model's dtype can resolve each column, which no single batch can tell.
        """
        source, sizes, real = self.source, [], self.reader.visible.continuous_rows
        ends = torch.empty(0, dtype=torch.float64)  # of each column so far
        owners = (source, source.sampler, getattr(source.batch_sampler, "sampler", None))
        with ExitStack() as stack:
            stack.callback(pyro.util.set_rng_state, pyro.util.get_rng_state())
            stack.enter_context(seeded(0, self.reader.weight.device))
            random.seed(0)
            np.random.seed(0)  # noqa: NPY002
            for generator in filter(None, (getattr(owner, "generator", None) for owner in owners)):
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed(0)
            for rows in self._raw():
                sizes.append(len(rows))
                yield self._encoded(rows)
                if real:
                    ends = extremes(torch.cat([ends, as_tensor(torch.as_tensor(rows).cpu(), ends)]))
        if len(ends):
            self.reader.rows(ends, ANYTHING)
        self.per_epoch, self.size = len(sizes), max(sizes, default=0)


def digest(tensors: Iterable[Tensor]) -> str:
    """A hash of these tensors' numbers, in order."""
    return reduce(lambda earlier, tensor: hashing.digest({"": tensor}, earlier), tensors, "")
