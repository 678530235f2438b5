"""A model's log density and its slopes, as a function of blocks of units for many chains."""

from collections.abc import Collection
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ...tracing.density import Density, auxiliary, families
from ...tracing.graph import ModelGraph
from ...tracing.node import unwrap
from ...tracing.replay import OverChains, Values, replay
from .blocks import BY_LOGITS, Block, blocks_of, to_rows

# The log density of an impossible entry. It is finite so that a chain that starts there can tell one broken
# constraint from two, and no chain ever steps into it.
IMPOSSIBLE = -1e12


class Point(NamedTuple):
    """Where chains are. Every tensor has shape (chain, row, ...), but for those of `context`."""

    blocks: list[Tensor]
    context: Values  # latent sites that some other kernel moves
    log_density: Tensor
    slopes: list[Tensor]  # the derivative of the log density in each block
    logits: dict[int, Tensor]  # for categorical blocks, whose values have no derivative

    def take(self, chains: Tensor) -> "Point":
        return tree_map(lambda x: x[chains], self)

    def where(self, accept: Tensor, new: "Point") -> "Point":
        """The rows of `new` that are accepted, and this point's elsewhere."""

        def pick(old: Tensor, other: Tensor) -> Tensor:
            return old if old is other else torch.where(accept[(..., *[None] * (old.ndim - 2))], other, old)

        return Point(
            list(map(pick, self.blocks, new.blocks)),
            self.context,
            pick(self.log_density, new.log_density),
            list(map(pick, self.slopes, new.slopes)),
            {i: pick(logits, new.logits[i]) for i, logits in self.logits.items()},
        )


class BlockTarget:
    """The posterior of the sites in `moving`.

    The plates that enclose all of its terms make its rows, which are independent, and so are accepted or
    rejected one by one.
    """

    def __init__(self, reading: ModelGraph, moving: Collection[str], weighted: bool = True) -> None:
        self.reading, self.density = reading, Density(reading, moving, weighted)
        self.blocks: list[Block] = []
        self.partners: dict[str, str] = {}  # the hidden layer of each RBM site, if a sampler has its values
        for node in (node for node in self.density.nodes if node.name in moving):
            hidden = reading.hidden_site(node.name)
            if hidden in reading.core:
                self.partners[node.name] = hidden.name
            elif node.is_rbm and not (node.weighted and weighted):
                self.partners[node.name] = auxiliary(node.name)
            self.blocks += blocks_of(node, self.partners.get(node.name) == auxiliary(node.name))
        shared = set.intersection(*(set(node.plates.items()) for node in self.density.nodes))
        self.dims = sorted(dim for _, dim in shared)
        self._many = OverChains(self._one, reading)

    def split(self, values: Values) -> list[Tensor]:
        """Sites of shape (chain, ...) as blocks."""
        return [block.to_rows(block.cut(values[block.site]), self.dims, lead=1) for block in self.blocks]

    def join(self, blocks: list[Tensor]) -> Values:
        """The inverse of `split`."""
        values = {}
        for site, group in groupby(zip(self.blocks, blocks), lambda pair: pair[0].site):
            pieces = [block.from_rows(x, self.dims) for block, x in group]
            values[site] = pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)
        return values

    def terms(self, values: Values) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Each site's log density by row for one chain, and the messages of that run."""
        messages, terms = replay(self.reading, values), {}
        for node in self.density.nodes:
            entries = to_rows(self.density.term(node, messages, values), self.dims, node.fn.summed)
            entries = entries.nan_to_num(IMPOSSIBLE, IMPOSSIBLE, IMPOSSIBLE)
            terms[node.name] = entries.sum(-1, dtype=torch.float64)
        return terms, messages

    def _one(self, state: tuple[list[Tensor], Values]) -> tuple[Tensor, dict[int, Tensor]]:
        values = self.join(state[0]) | state[1]
        terms, messages = self.terms(values)
        logits = {}
        for i, block in enumerate(self.blocks):
            if isinstance(block.family, BY_LOGITS):
                own = families(self._conditional(block, messages, values))[block.part].logits.detach()
                numbered = isinstance(block.family, torch.distributions.Categorical)
                own = own.expand(block.shape + own.shape[-1:] * numbered)
                logits[i] = to_rows(own, self.dims, block.node.event_dim + numbered)
        first, *others = terms.values()
        return sum(others, first), logits

    def _conditional(self, block: Block, messages: dict[str, Any], values: Values) -> Any:
        """A block's distribution given its parents or, in an RBM, given the other layer."""
        name = block.node.name
        fn = unwrap(messages[name]).base
        if not block.node.is_rbm:
            return fn
        machine, partner = fn.machine, self.partners.get(name)
        if block.site != name:
            return machine.hidden_given(values[name])
        if partner is None:
            return machine.visible.conditional(torch.zeros_like(machine.visible.bias))
        return machine.visible_given(values[partner] if partner in values else messages[partner]["value"])

    def at(self, blocks: list[Tensor], context: Values) -> Point:
        with torch.enable_grad():
            inputs = [x.detach().requires_grad_() for x in blocks]
            log_density, logits = self._many((inputs, context))
            if log_density.requires_grad:
                slopes = torch.autograd.grad(log_density.sum(), inputs, materialize_grads=True)
            else:
                slopes = tuple(map(torch.zeros_like, blocks))
        return Point(blocks, context, log_density.detach(), [g.nan_to_num(0, 0, 0) for g in slopes], logits)

    def moved(self, point: Point, index: int, x: Tensor) -> Point:
        """`point` with a new value for one block."""
        return self.at([x if i == index else old for i, old in enumerate(point.blocks)], point.context)

    def entrywise(self, point: Point, index: int, x: Tensor) -> tuple[Tensor, Tensor]:
        """For one chain with a block at `x`: the other sites' terms that have its shape, and their slope."""
        block = self.blocks[index]
        with torch.enable_grad():
            own = x[0].detach().requires_grad_()
            values = self.join([own if i == index else old[0] for i, old in enumerate(point.blocks)])
            values |= {name: value[0] for name, value in point.context.items()}
            messages, total = replay(self.reading, values), 0 * own
            for node in self.density.nodes:
                if block.site in node.parents and node.fn.summed == block.node.event_dim:
                    term = self.density.term(node, messages, values)
                    if term.shape == values[block.site].shape:
                        total = total + block.to_rows(block.cut(term), self.dims)
            (slope,) = torch.autograd.grad(total.sum(), own)
        return total.detach().nan_to_num(IMPOSSIBLE, IMPOSSIBLE, IMPOSSIBLE), slope.nan_to_num(0, 0, 0)

    @property
    def batch(self) -> int:
        """How many chains one vectorised run takes."""
        return self._many.batch


def agree(first: Tensor, second: Tensor) -> bool:
    """Whether two log densities differ by no more than rounding."""
    return torch.allclose(first, second, rtol=2e-5, atol=5e-3)
