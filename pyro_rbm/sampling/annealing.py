"""The path from independent units to the model, and chains that walk along it."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import backends
from ..backends import NO_CLAMP, Base, Chains, Clamp, Record
from ..core.machine import Machine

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
    pieces: int = 1,
) -> tuple[Chains, Tensor]:
    r"""Move chains that are in equilibrium at `betas[0]` through the rest, with one sweep at each.

    Returns:
        The chains, and their log importance weights
        $\sum_k (\beta_{k+1} - \beta_k)\, \partial_\beta \log f(x_k)$ in float64. The mean of the weights
        estimates $Z(\beta_\text{last}) / Z(\beta_0)$ without bias (Neal 2001). With several `pieces`,
        the log weights have a column for each equal stretch of the sweeps.
    """
    betas = betas.to(machine.weight)
    steps = torch.cat([betas.double().diff(), betas.new_zeros(1)])
    chains, record = backends.start(machine, *start, clamp, base), Record(slope=True)
    log_weights = steps.new_zeros(chains.count, pieces)
    log_weights[:, 0] = steps[0] * backends.observe(machine, *start, base, record)["slope"]
    stride, sweeps = max(min(_RECORDED // chains.count, 2000), 1), len(betas) - 1
    for piece in range(pieces):
        stop = 1 + sweeps * (piece + 1) // pieces
        for first in range(1 + sweeps * piece // pieces, stop, stride):
            part = slice(first, min(first + stride, stop))
            slopes = chains.run(part.stop - first, betas[part, None], record)["slope"]
            log_weights[:, piece] += slopes.double() @ steps[part]
            advance(part.stop - first)
    return chains, log_weights.squeeze(1)


def equalized(knots: Tensor, lengths: Tensor) -> Tensor:
    """Move the inner knots so that all gaps hold equal shares of `lengths`, which has an entry for each gap."""
    reached = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    goals = torch.linspace(0, 1, len(knots)).to(reached)[1:-1] * reached[-1]
    below = torch.searchsorted(reached, goals) - 1
    inner = torch.lerp(knots[below], knots[below + 1], (goals - reached[below]) / lengths[below])
    return torch.cat([knots[:1], inner, knots[-1:]])


def robust_spread(log_weights: Tensor) -> float:
    """A standard deviation that ignores outliers."""
    return float(log_weights.quantile(0.75) - log_weights.quantile(0.25)) / 1.349
