"""A model's log density and its gradient, as a function of blocks of units for many chains."""

from collections.abc import Collection
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._util.private import tree_map
from ...tracing.graph import ModelGraph
from ...tracing.replay import OverChains
from ...tracing.site import Values, families, unwrap
from .blocks import CATEGORICAL, Block, blocks_of, to_rows
from .density import ConditionalDensity, auxiliary

# The log density of an impossible entry. It is finite so that a chain that starts there can tell one broken
# constraint from two, and no chain ever steps into it.
IMPOSSIBLE = -1e12


class State(NamedTuple):
    """Where the chains are, and what a proposal needs to know there. Tensors have shape (chain, row, ...)."""

    blocks: list[Tensor]
    given: Values  # latent sites that some other kernel moves, each with shape (chain, *site shape)
    log_density: Tensor
    gradients: list[Tensor]  # of the log density in each block
    logits: dict[int, Tensor]  # of each categorical block's own distribution, which no gradient shows

    @property
    def is_possible(self) -> Tensor:
        return self.log_density > IMPOSSIBLE / 2

    def take(self, chains: Tensor) -> "State":
        return tree_map(itemgetter(chains), self)

    def where(self, accept: Tensor, new: "State") -> "State":
        """The rows of `new` that are accepted, and this state's elsewhere."""

        def pick(old: Tensor, other: Tensor) -> Tensor:
            return old if old is other else torch.where(accept[(..., *[None] * (old.ndim - 2))], other, old)

        return tree_map(pick, self, new)


class BlockPosterior:
    """The distribution of the sites `names` given all others.

    Attributes:
        plates: The dimensions of the plates that enclose all its terms. They make its rows, which are
            independent, and so are accepted or rejected one by one.
        hidden_layers: For an RBM site, the name of its hidden layer: a site of the model, or an auxiliary one.
    """

    def __init__(self, graph: ModelGraph, names: Collection[str], weighted: bool = True) -> None:
        self.graph, self.density = graph, ConditionalDensity(graph, names, weighted)
        self.blocks: list[Block] = []
        self.hidden_layers: dict[str, str] = {}
        for site in (site for site in self.density.sites if site.name in names):
            hidden = graph.hidden_site(site.name)
            if hidden in graph.posterior_sites:
                self.hidden_layers[site.name] = hidden.name
            elif site.is_rbm and not (site.weighted and weighted):  # a power of p(v) has no hidden layer
                self.hidden_layers[site.name] = auxiliary(site.name)
            self.blocks += blocks_of(site, self.hidden_layers.get(site.name) == auxiliary(site.name))
        shared = set.intersection(*(set(site.plates.items()) for site in self.density.sites))
        self.plates = sorted(dim for _, dim in shared)
        self.over_chains = OverChains(self._one_chain, graph)

    def split(self, values: Values) -> list[Tensor]:
        """Sites of shape (chain, ...) as blocks of floats. Auxiliary hidden layers are drawn given their sites."""
        values = dict(values)
        for name, hidden in self.hidden_layers.items():
            if hidden == auxiliary(name):
                machine = self.graph.sites[name].fn.base.machine.detach()
                values[hidden] = machine.hidden.draw(machine.hidden_field(values[name]))
        blocks = [block.to_rows(block.cut(values[block.name]), self.plates, lead=1) for block in self.blocks]
        return [x if x.is_floating_point() else x.to(self.graph.float_dtype) for x in blocks]

    def join(self, blocks: list[Tensor]) -> Values:
        """The inverse of `split`."""
        values = {}
        for name, group in groupby(zip(self.blocks, blocks), lambda pair: pair[0].name):
            pieces = [block.from_rows(x, self.plates) for block, x in group]
            values[name] = pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)
        return values

    def at(self, blocks: list[Tensor], given: Values) -> State:
        """The state of chains with these values: one vectorised run of the model, forwards and backwards."""
        with torch.enable_grad():
            inputs = [x.detach().requires_grad_() for x in blocks]
            log_density, logits = self.over_chains((inputs, given))
            return State(blocks, given, log_density.detach(), _gradients(log_density, inputs), logits)

    def unit_terms(self, state: State, index: int, x: Tensor) -> tuple[Tensor, Tensor]:
        """For one chain with a block at `x`: its children's terms that have an entry a unit, and their gradient."""
        block = self.blocks[index]
        with torch.enable_grad():
            own = x[0].detach().requires_grad_()
            values = self.join([own if i == index else old[0] for i, old in enumerate(state.blocks)])
            terms, _ = self.density.terms(values | {name: value[0] for name, value in state.given.items()})
            total, shape = torch.zeros_like(own), values[block.name].shape
            for site in self.density.sites:
                aligned = site.fn.summed == block.site.event_dim and terms[site.name].shape == shape
                if aligned and block.name in site.parents:
                    total = total + block.to_rows(block.cut(terms[site.name]), self.plates)
            return finite(total.detach()), _gradients(total, [own])[0]

    def _one_chain(self, chain: tuple[list[Tensor], Values]) -> tuple[Tensor, dict[int, Tensor]]:
        values = self.join(chain[0]) | chain[1]
        terms, messages = self.density.terms(values)
        first, *others = (
            finite(to_rows(terms[site.name], self.plates, site.fn.summed)).sum(-1, dtype=torch.float64)
            for site in self.density.sites
        )
        logits = {}
        for i, block in enumerate(self.blocks):
            if isinstance(block.family, CATEGORICAL):
                own = families(self._conditional(block, messages, values))[block.part].logits.detach()
                numbered = isinstance(block.family, torch.distributions.Categorical)  # rather than one-hot
                own = own.expand(block.shape + own.shape[-1:] * numbered)
                logits[i] = to_rows(own, self.plates, block.site.event_dim + numbered)
        return sum(others, first), logits

    def _conditional(self, block: Block, messages: dict[str, Any], values: Values) -> Any:
        """A block's distribution given its parents or, in an RBM, given the other layer."""
        name = block.site.name
        fn = unwrap(messages[name]).base
        if not block.site.is_rbm:
            return fn
        machine, hidden = fn.machine, self.hidden_layers.get(name)
        if block.name != name:
            return machine.hidden_given(values[name])
        if hidden is None:
            return machine.visible.conditional(torch.zeros_like(machine.visible.bias))
        return machine.visible_given(values[hidden] if hidden in values else messages[hidden]["value"])


def _gradients(log_density: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    """Zero wherever the log density has no finite derivative."""
    if not log_density.requires_grad:
        return [torch.zeros_like(x) for x in inputs]
    gradients = torch.autograd.grad(log_density.sum(), inputs, materialize_grads=True)
    return [gradient.nan_to_num(0, 0, 0) for gradient in gradients]


def finite(log_density: Tensor) -> Tensor:
    return log_density.nan_to_num(IMPOSSIBLE, IMPOSSIBLE, IMPOSSIBLE)


def agree(first: Tensor, second: Tensor) -> bool:
    """Whether two log densities differ by no more than rounding."""
    return torch.allclose(first, second, rtol=2e-5, atol=5e-3)
