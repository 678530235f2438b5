"""Sum over, and draw from, every state of the discrete layer that has fewer of them."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .. import backends
from .._util.progress import progress_bar
from ..core.machine import Machine
from ..layers import Layer

_TABLE = 2**21  # states scored at once
_SECOND_FIELDS = 2**16  # numbers in the fields that the inner loop reads again and again


def state_count(layer: Layer) -> float:
    if layer.levels is None or layer.size > 1000:
        return math.inf
    return min(math.prod(layer.levels), 10**300)


def hidden_is_smaller(machine: Machine) -> bool:
    return state_count(machine.hidden) <= state_count(machine.visible)


def states(layer: Layer, index: Tensor) -> Tensor:
    """The states with these numbers. The first unit is the least significant digit."""
    levels = torch.tensor(layer.levels, device=index.device)
    return layer.from_levels(index[..., None] // (levels.cumprod(0) // levels) % levels)


def all_states(layer: Layer) -> Tensor:
    return states(layer, torch.arange(int(state_count(layer)), device=layer.bias.device))


class Enumeration:
    """The exact marginal of one unbatched machine's smaller layer, held in little memory.

    A state's number is `high * stride + low`. Its field on the other layer is the sum of a part from
    each half, so the matrix products are done once for each half, and only each high half's total is kept.
    """

    def __init__(self, machine: Machine, progress: bool = False) -> None:
        self.flipped = hidden_is_smaller(machine)
        machine = machine.detach().map(Tensor.clone)
        self.machine = machine.transposed() if self.flipped else machine  # its visible layer is enumerated
        layer, device = self.machine.visible, machine.weight.device
        count, self.stride = int(state_count(layer)), 1
        limit = max(
            min(_SECOND_FIELDS // self.machine.hidden.width, 8 * math.isqrt(count)), math.isqrt(count) // 8
        )
        for levels in layer.levels or ():
            if self.stride * levels > limit:
                break
            self.stride *= levels
        low = states(layer, torch.arange(self.stride, device=device))
        self._low_field = self.machine.hidden_field(low) - self.machine.hidden_field(low[:1])
        self._backend = backends.choose(machine)

        highs, totals = torch.arange(count // self.stride, device=device), []
        with progress_bar(count, "Enumerating", "states", progress) as bar:
            for part in self._parts(highs):
                totals.append(self._table(part).logsumexp(1).double())
                bar.update(len(part) * self.stride)
        self._totals = torch.cat(totals)
        self.log_partition = self._totals.logsumexp(0)

    def _parts(self, highs: Tensor) -> tuple[Tensor, ...]:
        return highs.split(max(_TABLE // max(self.stride, self.machine.hidden.width), 1))

    def _table(self, highs: Tensor) -> Tensor:
        """(highs, stride) unnormalised log probabilities."""
        layer = self.machine.visible
        high = states(layer, highs * self.stride)
        low_energy = layer.energy(states(layer, torch.arange(self.stride, device=highs.device)))
        table = self._backend.log_normalizers(
            self.machine.hidden, self.machine.hidden_field(high), self._low_field
        )
        return table.sub_(layer.energy(high)[:, None]).sub_(low_energy - low_energy[0])

    def likely_states(self, rows: int) -> Iterator[Tensor]:
        """The enumerated layer's states, `rows` at a time, less some that hold under 1e-12 of the mass in all."""
        cutoff = self.log_partition + math.log(1e-12 / (len(self._totals) * self.stride))
        for highs in self._parts((self._totals > cutoff).nonzero()[:, 0]):
            high, low = (self._table(highs) > cutoff).nonzero().T
            for index in (highs[high] * self.stride + low).split(rows):
                yield states(self.machine.visible, index)

    def sample(self, count: int) -> Tensor:
        """`count` exact, independent draws of v."""
        only_row = self._totals.new_zeros(count, dtype=torch.long)
        highs, which = _choose(self._totals[None], only_row).unique(return_inverse=True)
        index, first = torch.empty_like(which), 0
        for part in self._parts(highs):
            here = ((which >= first) & (which < first + len(part))).nonzero()[:, 0]
            index[here] = highs[which[here]] * self.stride + _choose(self._table(part), which[here] - first)
            first += len(part)
        drawn = states(self.machine.visible, index)
        return self.machine.hidden.draw(self.machine.hidden_field(drawn)) if self.flipped else drawn


def _choose(scores: Tensor, rows: Tensor) -> Tensor:
    """One draw from the softmax of each of these rows of `scores`, which may repeat."""
    cumulative = scores.double().softmax(1).flatten().cumsum(0)  # row r covers [r, r + 1)
    uniform = torch.rand(len(rows), dtype=torch.float64, device=scores.device)
    found = torch.searchsorted(cumulative, rows + uniform, right=True)
    return (found - rows * scores.shape[1]).clamp(0, scores.shape[1] - 1)
