"""Run a model that was written for one chain at the values of many."""

import warnings
from collections.abc import Callable, Collection, Mapping
from operator import itemgetter
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from .graph import ModelGraph, is_bookkeeping, privately
from .node import refusal

Values = dict[str, Tensor]
_ELEMENTS = 2**22  # site entries in one vectorised run

_CHANGES = (
    "comes and goes, or changes its shape, with the values of other sites. Write the branch with "
    "torch.where or a mask."
)


class _Replay(Messenger):
    def __init__(self, reading: ModelGraph, values: Mapping[str, Tensor], draw: Collection[str]) -> None:
        super().__init__()
        self.nodes, self.values, self.draw = reading.nodes, values, draw
        self.messages: dict[str, Any] = {}

    def _pyro_sample(self, msg: Any) -> None:
        name = msg["name"]
        if is_bookkeeping(msg):
            return
        node = self.nodes.get(name)
        if node is None or (
            node.free is True and msg["value"] is None and msg["fn"].shape() != node.value.shape
        ):
            raise refusal(name, _CHANGES)
        if name in self.values:
            msg["value"] = self.values[name].to(node.value.dtype).clone()  # the model may write to it
        elif name in self.draw:
            drawn = msg["fn"].expand(node.value.shape[: node.value.ndim - node.event_dim]).sample()
            msg["value"] = node.clamped(drawn)
        elif node.stand_in is not None:
            msg["value"] = node.stand_in.clone()
        msg["done"] = True
        self.messages[name] = {**msg, "value": self.values.get(name, msg["value"])}


def replay(reading: ModelGraph, values: Mapping[str, Tensor], draw: Collection[str] = ()) -> dict[str, Any]:
    """The message of every site in one run at `values`, with the sites in `draw` drawn afresh.

    Any other latent site gets the value that it was read with.
    """
    with privately(), _Replay(reading, values, draw) as handler:
        reading.call()
    for name in reading.nodes.keys() - handler.messages.keys():
        raise refusal(name, _CHANGES)
    return handler.messages


class OverChains:
    """Maps a function of one chain's values over the first dimension.

    `torch.vmap` keeps the chains apart whatever the model does with shapes. What it cannot trace, such as
    a Python branch on a value, runs one chain at a time.
    """

    def __init__(self, function: Callable[[Any], Any], reading: ModelGraph, random: bool = False) -> None:
        self.function, self.vectorized = function, True
        self.mapped = torch.vmap(function, randomness="different" if random else "same")
        self.batch = max(_ELEMENTS // sum(node.value.numel() + 1 for node in reading.nodes.values()), 1)

    def __call__(self, values: Any) -> Any:
        count = len(tree_leaves(values)[0])
        if count > 1 and self.vectorized:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings(
                        "ignore", "There is a performance drop"
                    )  # it loops over that step
                    pieces = [
                        self.mapped(tree_map(itemgetter(slice(at, at + self.batch)), values))
                        for at in range(0, count, self.batch)
                    ]
                return pieces[0] if len(pieces) == 1 else tree_map(lambda *x: torch.cat(x), *pieces)
            except (RuntimeError, TypeError, NotImplementedError):
                self.vectorized = False  # an error of the model's own comes again below
        results = [self.function(tree_map(itemgetter(i), values)) for i in range(count)]
        return tree_map(lambda *x: torch.stack(x), *results)


def forward_pass(reading: ModelGraph, names: Collection[str]) -> Callable[[Values, int], Values]:
    """A function that draws the sites `names` for `count` chains, given those chains' other sites."""

    def one(values: tuple[Values, Tensor]) -> Values:
        messages = replay(reading, values[0], names)
        return {name: messages[name]["value"] for name in names}

    many = OverChains(one, reading, random=True)

    @torch.no_grad()
    def draw(values: Values, count: int) -> Values:
        return many((values, torch.empty(count)))

    return draw
