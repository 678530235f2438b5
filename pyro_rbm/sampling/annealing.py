"""The path from independent units to the model, and chains that walk along it."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import backends
from ..backends import NO_CLAMP, Base, Chains, Clamp, Record
from ..machine import Machine

_SMOOTHING = 0.01  # keeps every state within reach of the base model
_RECORDED = 2**20  # slopes held at once


def no_base(machine: Machine) -> Base:
    """The base model that is the two layers with their coupling removed."""
    return Base(
        machine.weight.new_zeros(machine.visible.width), machine.weight.new_zeros(machine.hidden.width)
    )


def base_from(machine: Machine, v: Tensor) -> Base:
    """Independent units with the means of the rows `v` and of their hidden units.

    If the machine's layers have a row for each chain, `v` has shape (draws, chains, units).
    """
    visible, hidden = machine.visible, machine.hidden
    means = visible.statistic(v).mean(0), hidden.mean(machine.hidden_field(v)).mean(0)
    return Base(
        *(
            layer.matching(m, prior=_SMOOTHING).natural - layer.natural
            for layer, m in zip((visible, hidden), means)
        )
    )


def base_log_partition(machine: Machine, base: Base) -> Tensor:
    precise = machine.map(Tensor.double)
    return precise.visible.log_normalizer(base.visible.double()) + precise.hidden.log_normalizer(
        base.hidden.double()
    )


def draw_base(machine: Machine, base: Base, count: int) -> tuple[Tensor, Tensor]:
    """`count` exact draws of (v, h) from the base model."""
    return machine.visible.draw(base.visible.expand(count, -1)), machine.hidden.draw(
        base.hidden.expand(count, -1)
    )


def anneal(
    machine: Machine,
    base: Base,
    start: tuple[Tensor, Tensor],
    betas: Tensor,
    clamp: Clamp = NO_CLAMP,
    advance: Callable[[int], object] = lambda sweeps: None,
) -> tuple[Chains, Tensor]:
    r"""Move chains that are in equilibrium at `betas[0]` through the rest, with one sweep at each.

    Returns:
        The chains, and their log importance weights
        $\sum_k (\beta_{k+1} - \beta_k)\, \partial_\beta \log f(x_k)$ in float64. The mean of the weights
        estimates $Z(\beta_\text{last}) / Z(\beta_0)$ without bias (Neal 2001).
    """
    betas = betas.to(machine.weight)
    steps = torch.cat([betas.double().diff(), betas.new_zeros(1)])
    chains, record = backends.start(machine, *start, clamp, base), Record(slope=True)
    log_weight = steps[0] * backends.observe(machine, *start, base, record)["slope"].double()
    stride = max(min(_RECORDED // chains.count, 2000), 1)
    for first in range(1, len(betas), stride):
        part = betas[first : first + stride, None]
        log_weight += chains.run(len(part), part, record)["slope"].double() @ steps[first : first + stride]
        advance(len(part))
    return chains, log_weight
