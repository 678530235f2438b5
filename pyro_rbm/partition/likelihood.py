"""Scores of rows that need no partition function."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from .. import backends
from ..core.machine import Machine
from ..layers import Layer
from .incomplete_rows import free_energies, without_blanks

_FEW_FIELDS = 2**16  # rows × hidden units, up to which torch is quicker than a kernel's launch for each unit


def mean_free_energy(machine: Machine, chunks: Iterable[Tensor]) -> float:
    """In float64, with missing units summed out, over the rows that have a known unit."""
    precise, total, count = machine.map(Tensor.double), 0.0, 0
    for chunk in map(without_blanks, chunks):
        total, count = total + float(free_energies(precise, chunk.double()).sum()), count + len(chunk)
    if not count:
        raise ValueError("Every cell of the data is missing. Pass rows with values.")
    return total / count


def unit_levels(layer: Layer, unit: int) -> Tensor:
    """(levels, part's size) values of the part that holds `unit`, which takes each of its levels in turn."""
    part, local, _ = layer.locate(unit)
    if part.levels is None:
        raise ValueError(
            f"Unit {unit} belongs to {part}, whose values cannot be enumerated. Use impute or log_likelihood."
        )
    index = torch.zeros(part.levels[local], part.size, dtype=torch.long, device=part.bias.device)
    index[:, local] = torch.arange(len(index), device=index.device)
    return part.from_levels(index)


def unit_conditional(machine: Machine, v: Tensor, unit: int, field: Tensor) -> tuple[Tensor, Tensor]:
    """(rows, levels) log p(v[unit] = level | the rest of the row), and which level each row has, one-hot.

    `field` is `machine.hidden_field(v)`.
    """
    (part, local, rows), choices = machine.visible.locate(unit), unit_levels(machine.visible, unit)
    statistics = part.statistic(choices)
    changes = (statistics - statistics[0]) @ machine.weights.matrix()[rows]
    current = (v[:, unit, None] == choices[:, local]).to(v.dtype)
    at_first_level = field - current @ changes
    summed_out = backends.choose(machine).log_normalizers(machine.hidden, at_first_level, changes)
    return (summed_out - part.energy(choices)).log_softmax(-1), current


def pseudo_log_likelihoods(machine: Machine, v: Tensor) -> Tensor:
    r"""(rows,) $\sum_i \log p(v_i \mid v_{-i})$.

    For a Bernoulli layer a term is $\log \sigma(F(v') - F(v))$, where $v'$ has $1 - v_i$ in place of $v_i$. That also
    scores grey levels, as scikit-learn's `BernoulliRBM` does.
    """
    field, hidden = machine.hidden_field(v), machine.hidden
    bits = machine.visible.kernel == "bernoulli"
    if bits and (field.numel() <= _FEW_FIELDS or not machine.visible.contains(v).all()):
        change, weight = 1 - 2 * v, machine.weights.matrix()
        flipped = torch.stack([hidden.log_normalizer(field.addr(x, w)) for x, w in zip(change.T, weight)], 1)
        gain = flipped - hidden.log_normalizer(field)[:, None] + change * machine.visible.bias
        return logsigmoid(-gain).sum(1)
    conditionals = (unit_conditional(machine, v, unit, field) for unit in range(machine.visible.size))
    return torch.stack([(log_probs * current).sum(-1) for log_probs, current in conditionals]).sum(0)
