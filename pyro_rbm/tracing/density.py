"""The log density of a model's sites, in a form that can be differentiated in its discrete values too."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, distributions

from ..layers.binary import Spin
from ..layers.mixed import Concatenated
from ..partition.exact import exact_log_partition, is_small
from .graph import ModelGraph
from .node import Node, refusal, unwrap


def auxiliary(name: str) -> str:
    """The name of the hidden layer that a sampler keeps for an RBM site, to make its energy bilinear."""
    return f"<hidden layer of> {name}"


def families(fn: Any) -> list[Any]:
    """The distributions that stand side by side in `fn`, each over single units."""
    while isinstance(fn, distributions.Independent):
        fn = fn.base_dist
    return (
        [family for part in fn.parts for family in families(part)] if isinstance(fn, Concatenated) else [fn]
    )


def _log_prob(fn: Any, value: Tensor) -> Tensor:
    """`fn.log_prob`, continued between the values of a spin along a straight line, as a bit's is.

    A concatenation gets an entry for each unit.
    """
    if isinstance(fn, Spin):
        return fn.field * value - torch.logaddexp(fn.field, -fn.field)
    if isinstance(fn, Concatenated):
        pieces = zip(families(fn), value.split(fn.sizes, -1))
        return torch.cat([_log_prob(family, piece) for family, piece in pieces], -1)
    return fn.log_prob(value)


class Density:
    """The terms of a model's log density that change with the sites in `moving`.

    An RBM site's log Z is left out unless it changes with them too.
    """

    def __init__(self, reading: ModelGraph, moving: Collection[str], weighted: bool = True) -> None:
        self.reading, self.moving, self.weighted = reading, frozenset(moving), weighted
        self.nodes = [node for node in reading.core if node.name in moving or node.parents & self.moving]
        for node in self.nodes:
            if node.is_rbm and node.parents & self.moving and not is_small(node.fn.base.machine):
                raise refusal(
                    node.name,
                    f"is an RBM whose parameters depend on {sorted(node.parents & self.moving)}, and it is "
                    "too large for an exact log Z. Keep its parameters fixed, give it at most 25 units in "
                    "one layer, or learn them with SVI(..., loss=ContrastiveDivergence()).",
                )

    def term(self, node: Node, messages: dict[str, Any], values: Mapping[str, Tensor]) -> Tensor:
        """One site's log density, entry by entry: its batch shape, and then `node.fn.summed` dimensions."""
        fn, value = unwrap(messages[node.name]), torch.as_tensor(messages[node.name]["value"])
        if node.is_rbm:
            machine, hidden = fn.base.machine, values.get(auxiliary(node.name))
            log_prob = -(machine.free_energy(value) if hidden is None else machine.energy(value, hidden))
            if node.parents & self.moving:
                log_prob = log_prob - exact_log_partition(machine)
            log_prob = log_prob.expand(torch.broadcast_shapes(log_prob.shape, fn.base.batch_shape))
        else:
            log_prob = _log_prob(fn.base, value)
        if node.bounded_by:
            log_prob = torch.where(fn.base.support.check(value), log_prob, -torch.inf)
        if node.name in self.reading.ancestral:  # its missing entries are summed out
            log_prob = torch.where(torch.as_tensor(node.free), 0.0, log_prob)
        if isinstance(fn.base, Concatenated):
            log_prob = log_prob.sum(-1)
        return fn.weighted(log_prob) if self.weighted else log_prob
