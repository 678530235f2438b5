"""The path from independent units to the model, and chains that walk along it."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from .. import backends
from ..backends import NO_CLAMP, Base, Chains, Clamp, Record
from ..core.machine import Machine

_SMOOTHING = 0.002  # keeps every state within reach of the base model, at the price of a longer path
_RECORDED = 2**20  # slopes held at once


def no_base(machine: Machine) -> Base:
    """The base model that is the two layers with their coupling removed."""
    return Base(*(machine.weight.new_zeros(width) for width in machine.weights.shape))


def base_matching(machine: Machine, visible: Tensor, hidden: Tensor) -> Base:
    """Independent units whose statistics have these means."""
    sides = (machine.visible, visible), (machine.hidden, hidden)
    return Base(*(layer.matching(mean, prior=_SMOOTHING).natural - layer.natural for layer, mean in sides))


def mean_statistics(machine: Machine, v: Tensor) -> tuple[Tensor, Tensor]:
    """The two layers' conditional means along a sweep from `v`. They vary far less than the states do."""
    field = machine.hidden_field(v)
    return machine.visible.mean(machine.visible_field(machine.hidden.draw(field))), machine.hidden.mean(field)


def base_from(machine: Machine, v: Tensor) -> Base:
    """Independent units with the means of the two layers around the rows `v`.

    If the machine's layers have a row for each chain, `v` has shape (draws, chains, units).
    """
    return base_matching(machine, *(x.mean(0) for x in mean_statistics(machine, v)))


def base_log_partition(machine: Machine, base: Base) -> Tensor:
    """In float64, for each row of the base."""
    visible, hidden = (layer.map(Tensor.double) for layer in (machine.visible, machine.hidden))
    return visible.log_normalizer(base.visible.double()) + hidden.log_normalizer(base.hidden.double())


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
        $\sum_k (\beta_{k+1} - \beta_k)\, \partial_\beta \log f(x_k)$ in float64, with a column for each of
        `pieces` equal parts of the sum. The mean of the weights estimates $Z(\beta_\text{last}) / Z(\beta_0)$
        without bias (Neal 2001).
    """
    betas = betas.to(machine.weight)
    steps = torch.cat([betas.double().diff(), betas.new_zeros(1)])
    chains, record = backends.start(machine, *start, clamp, base), Record(slope=True)
    log_weights = steps.new_zeros(chains.count, pieces)
    log_weights[:, 0] = steps[0] * backends.observe(machine, *start, base, record)["slope"]
    stride, joints = (
        max(_RECORDED // chains.count, 1),
        (1 + (len(betas) - 1) * k // pieces for k in range(pieces + 1)),
    )
    for piece, (first, stop) in enumerate(pairwise(joints)):
        for part in (slice(at, min(at + stride, stop)) for at in range(first, stop, stride)):
            slopes = chains.run(part.stop - part.start, betas[part, None], record, advance)["slope"]
            log_weights[:, piece] += slopes.double() @ steps[part]
    return chains, log_weights


def anneal_from(
    machine: Machine,
    base: Base,
    count: int,
    betas: Tensor,
    known: Tensor | None = None,
    advance: Callable[[int], object] = lambda sweeps: None,
    pieces: int = 1,
) -> tuple[Chains, Tensor]:
    """Anneal exact draws of the base model. Its log Z is in the first piece, so each weight estimates Z itself.

    Args:
        known: (count, units) visible values to clamp, with NaN in the other units. The weights then estimate
            the sum over those others, up to a factor of each row that does not depend on the base.
    """
    v = machine.visible.draw(base.visible.expand(count, -1))
    h = machine.hidden.draw(base.hidden.expand(count, -1))
    clamp, offset = NO_CLAMP, base_log_partition(machine, base)
    if known is not None:
        clamp, v = Clamp(~known.isnan()), known.where(~known.isnan(), v)
        free = base.visible * machine.visible.per_row(known.isnan())
        offset = base_log_partition(machine, Base(free, base.hidden))
        offset = offset + (machine.visible.statistic(v) * (base.visible - free)).sum(-1)
    chains, log_weights = anneal(machine, base, (v, h), betas, clamp, advance, pieces)
    log_weights[:, 0] += offset
    return chains, log_weights


def equalized(knots: Tensor, lengths: Tensor) -> Tensor:
    """Move the inner knots so that all gaps hold equal shares of `lengths`, which has an entry for each gap."""
    reached = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    goals = torch.linspace(0, 1, len(knots)).to(reached)[1:-1] * reached[-1]
    below = torch.searchsorted(reached, goals) - 1
    inner = torch.lerp(knots[below], knots[below + 1], (goals - reached[below]) / lengths[below])
    return torch.cat([knots[:1], inner, knots[-1:]])
