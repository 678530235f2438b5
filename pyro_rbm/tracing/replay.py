"""Run a model again at given values: for one chain, as it was written, or for many at once."""

import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from operator import itemgetter
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._util.private import tree_map, tree_map_only
from ..models.distribution import structure_only
from .dependence import tensors_in
from .graph import ModelGraph
from .site import Values, draw_like, is_bookkeeping

_ENTRIES_AT_ONCE = 2**22  # of all sites in one vectorised run: more take more memory, and save Python's time


class StructureChanged(ValueError):
    """The model made other sites than it did when it was traced."""

    def __str__(self) -> str:
        return (
            f"Site {self.args[0]!r} comes and goes, or changes its shape, with the values of other sites. Write "
            "the branch with torch.where or a mask."
        )


@contextmanager
def privately() -> Iterator[None]:
    """Run a model unseen by outer handlers, and with no check that would branch on a value."""
    with pyro.poutine.block(), structure_only(), pyro.validation_enabled(False):
        yield


def replay(graph: ModelGraph, values: Values, draw: Collection[str] = ()) -> dict[str, Any]:
    """Pyro's message for each site in a run at `values`, with the model's own `obs` added under `"obs"`.

    The sites in `draw` are drawn afresh. Any other latent site gets the value that it was traced with.
    """
    copying = _CopyInferenceTensors() if graph.has_inference_tensors else nullcontext()
    with privately(), copying, _Replay(graph, values, draw) as handler:
        graph.call()
    for name in graph.sites.keys() - handler.messages.keys():
        raise StructureChanged(name)
    return handler.messages


class _Replay(Messenger):
    def __init__(self, graph: ModelGraph, values: Values, draw: Collection[str]) -> None:
        super().__init__()
        self.sites, self.values, self.draw = graph.sites, values, draw
        self.messages: dict[str, Any] = {}

    def _pyro_sample(self, msg: Any) -> None:
        if is_bookkeeping(msg):
            return
        name, obs, site = msg["name"], msg["value"], self.sites.get(msg["name"])
        if site is None or (obs is None and (not site.is_latent or msg["fn"].shape() != site.value.shape)):
            raise StructureChanged(name)
        if name in self.values:
            value = self.values[name]
        elif name in self.draw:
            value = site.clamped(draw_like(msg["fn"], site.value))
        else:
            value = site.value if site.is_latent else site.observed_at(obs)
        self.messages[name] = {**msg, "value": value, "obs": obs}
        dtype = site.value.dtype if name in self.values else value.dtype
        msg["value"], msg["done"] = value.to(dtype, copy=True), True  # the model may write to it


class _CopyInferenceTensors(TorchFunctionMode):
    """Lets autograd through a model whose constants were made under `torch.inference_mode`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, lambda x: x.clone() if x.is_inference() else x, (args, kwargs))
        return func(*args, **(kwargs or {}))


class OverChains:
    """Maps a function of one chain's values over the first dimension.

    `torch.vmap` keeps the chains apart whatever the model does with shapes. What it cannot trace, such as
    a Python branch on a value, runs one chain at a time.

    Attributes:
        batch: How many chains one vectorised run takes.
    """

    def __init__(self, function: Callable[[Any], Any], graph: ModelGraph, random: bool = False) -> None:
        self.function, self.vectorized = function, True
        self.mapped = torch.vmap(function, randomness="different" if random else "same")
        self.batch = max(_ENTRIES_AT_ONCE // sum(site.value.numel() + 1 for site in graph.sites.values()), 1)

    def __call__(self, values: Any) -> Any:
        count = len(next(tensors_in(values)))
        if count > 1 and self.vectorized:
            batches = [itemgetter(slice(at, at + self.batch)) for at in range(0, count, self.batch)]
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")  # where vmap loops
                    pieces = [self.mapped(tree_map(batch, values)) for batch in batches]
                return pieces[0] if len(pieces) == 1 else tree_map(lambda *x: torch.cat(x), *pieces)
            except (RuntimeError, TypeError, NotImplementedError):
                self.vectorized = False  # an error of the model's own comes again below
        results = [self.function(tree_map(itemgetter(i), values)) for i in range(count)]
        return tree_map(lambda *x: torch.stack(x), *results)


def forward_pass(graph: ModelGraph, names: Collection[str]) -> Callable[[Values, int], Values]:
    """Ancestral sampling: a function that draws the sites `names` for `count` chains, given their other sites."""

    def one_chain(values: tuple[Values, Tensor]) -> Values:
        messages = replay(graph, values[0], names)
        return {name: messages[name]["value"] for name in graph.sites if name in names}

    all_chains = OverChains(one_chain, graph, random=True)
    return torch.no_grad()(lambda values, count: all_chains((values, torch.empty(count, device="cpu"))))
