"""Exact answers about rows with missing units, by summing over the hidden layer."""

import torch
from pyro.distributions import validation_enabled
from torch import Tensor

from .._util.randomness import seeded
from ..core.machine import Machine
from ..data.arrays import Allow
from .enumeration import all_states, state_count

_ENUMERATED = 2**23  # hidden states × visible width, up to which summing over them beats sampling
_HELD = 2**22  # rows × hidden states


def sums_over_gaps(machine: Machine) -> bool:
    return state_count(machine.hidden) * machine.visible.width <= _ENUMERATED


def scorable(machine: Machine) -> Allow:
    """The rows that have a likelihood which we can compute."""
    return Allow(missing=sums_over_gaps(machine))


class IncompleteRows:
    r"""Given $h$ the visible units are independent, so $p(v_o, h) = p(h) \prod_{i \in o} p(v_i \mid h)$.

    Each factor is its value at one reference row, times a ratio whose log is linear in the field. So all rows
    and hidden states together take one matrix product, whatever the patterns of the gaps.

    Attributes:
        rows_at_once: How many rows a call should pass, to bound its memory.
    """

    def __init__(self, machine: Machine) -> None:
        self._layer, states = machine.visible, all_states(machine.hidden)
        self._fields, self._zero = machine.visible_field(states), torch.zeros_like(machine.visible.bias)
        with torch.no_grad(), seeded(0, self._zero.device):
            self._reference = self._layer.draw(self._zero)
        self._terms = torch.cat([self._log_probs(self._reference, self._fields), self._fields], 1)
        self._prior = self._layer.log_normalizer(self._fields) - machine.hidden.energy(states)
        self.rows_at_once = max(_HELD // max(self._fields.shape), 1)

    def _log_probs(self, v: Tensor, field: Tensor) -> Tensor:
        with validation_enabled(False):  # an optimiser may try parameters that overflow
            return self._layer.unit_log_probs(v, field)

    def _scores(self, v: Tensor) -> tuple[Tensor, Tensor]:
        """(rows, states) log Z p(known units, h), up to a term of each row; and the rows with their gaps filled."""
        filled = torch.where(v.isnan(), self._reference, v)
        change = self._layer.statistic(filled) - self._layer.statistic(self._reference)
        factors = torch.cat([(~v.isnan()).to(v), change], 1)
        return torch.addmm(self._prior, factors, self._terms.T), filled

    def free_energy(self, v: Tensor) -> Tensor:
        """-log Z p(the known units of each row)."""
        scores, filled = self._scores(v)
        own = self._log_probs(self._reference, self._zero) - self._log_probs(filled, self._zero)
        return own.sum(-1) - scores.logsumexp(-1)

    def guess(self, v: Tensor, draw: bool) -> Tensor:
        """Conditional means, or one draw, of every unit that is NaN in `v`. Other entries are arbitrary."""
        posterior = self._scores(v)[0].softmax(-1)
        if draw:
            return self._layer.draw(self._fields[torch.multinomial(posterior, 1)[:, 0]])
        return self._layer.value(posterior @ self._layer.mean(self._fields))


def free_energies(machine: Machine, v: Tensor) -> Tensor:
    """`machine.free_energy` of a matrix of rows, with any missing units summed out."""
    if not v.sum().isnan():
        return machine.free_energy(v)
    gaps = IncompleteRows(machine)
    return torch.cat([gaps.free_energy(rows) for rows in v.split(gaps.rows_at_once)])


def without_blanks(v: Tensor) -> Tensor:
    """The rows that have a known unit."""
    return v[~v.isnan().all(1)] if v.sum().isnan() else v
