"""Scores of rows that need no partition function."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .. import backends
from ..core.machine import Machine
from .incomplete_rows import free_energies, without_blanks


def mean_free_energy(machine: Machine, chunks: Iterable[Tensor]) -> float:
    precise, total, count = machine.map(Tensor.double), 0.0, 0
    for chunk in map(without_blanks, chunks):
        total, count = total + float(free_energies(precise, chunk.double()).sum()), count + len(chunk)
    if not count:
        raise ValueError("Every cell of the data is missing. Pass rows with values.")
    return total / count


def unit_conditional(machine: Machine, v: Tensor, unit: int, field: Tensor) -> tuple[Tensor, Tensor]:
    """(rows, levels) log p(v[unit] = level | the rest of the row), and which level each row has, one-hot.

    `field` is `machine.hidden_field(v)`.
    """
    first_unit = first_row = 0
    for part in machine.visible.parts:
        if unit < first_unit + part.size:
            break
        first_unit, first_row = first_unit + part.size, first_row + part.width
    if part.levels is None:
        raise ValueError(
            f"Unit {unit} belongs to {part}, whose values cannot be enumerated. Use impute or log_likelihood."
        )
    local = unit - first_unit
    index = torch.zeros(part.levels[local], part.size, dtype=torch.long, device=v.device)
    index[:, local] = torch.arange(len(index), device=v.device)
    choices = part.from_levels(index)
    statistics = part.statistic(choices)
    changes = (statistics - statistics[0]) @ machine.weight[first_row : first_row + part.width]
    current = (v[:, unit, None] == choices[:, local]).to(v.dtype)
    at_first_level = field - current @ changes
    summed_out = backends.choose(machine).log_normalizers(machine.hidden, at_first_level, changes)
    return (summed_out - part.energy(choices)).log_softmax(-1), current


def pseudo_log_likelihoods(machine: Machine, v: Tensor) -> Tensor:
    """(rows,) the sum over all units of log p(v_i | the rest of the row)."""
    field, total = machine.hidden_field(v), v.new_zeros(len(v))
    for unit in range(machine.visible.size):
        log_probs, current = unit_conditional(machine, v, unit, field)
        total += (log_probs * current).sum(-1)
    return total
