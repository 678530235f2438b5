"""The ready-made deep belief net."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, Self

import pyro
import torch
from pyro.nn import PyroModule
from torch import Tensor, nn

from .._util.checks import positive_count
from .._util.distributed import Ranks
from .._util.memory import require_memory
from .._util.modes import ordinary_torch
from ..core.machine import Machine
from ..data.arrays import ANYTHING, SOFT, STRICT, Allow
from ..data.rows import CHUNK, Rows
from ..layers import BernoulliLayer, Layer, LayerLike, as_layer
from ..partition.draws import independent_draws
from ..partition.estimate import Estimate
from ..partition.normalizer import PartitionMethod, estimate_log_partition
from .module import Module
from .network import network
from .rbm import RBM
from .stack import Stack, ascend, descend

_STARTING_ROWS = 2048  # for chains to start from: more cover rarer modes, and take longer to pass up


class DBN(Module):
    r"""A deep belief net (Hinton, Osindero and Teh 2006). Calling it runs the Pyro model

    $$p(v, h^1, \dots, h^L) = p(h^{L-1}, h^L)\; p(h^{L-2} \mid h^{L-1}) \cdots p(v \mid h^1)$$

    whose first factor is an RBM. The sites are `"v"`, `"h1"`, `"h2"` and so on, from the bottom up.

    >>> dbn = DBN([6, 5, 4, 3])
    >>> [tuple(layer.shape) for layer in dbn()]
    [(6,), (5,), (4,), (3,)]

    Args:
        layers: From the bottom up. The first is anything that `RBM` takes as a visible layer, and the others
            are numbers of Bernoulli units.
        name: A prefix for the sites and parameters, as in `"prior.v"`.

    Attributes:
        rbms: One `RBM` for each pair of layers. Below the top, its weight and visible layer generate, and its
            weight and hidden bias recognise. After `untie`, `recognition_weight_0` and so on recognise.
    """

    @ordinary_torch(default_device=True)
    def __init__(self, layers: Sequence[LayerLike], name: str | None = None) -> None:
        super().__init__(name)
        if not isinstance(layers, Sequence) or len(layers) < 2:
            raise ValueError(
                f"A DBN takes a list of two layers or more, as in [784, 500, 2000], not {layers!r}."
            )
        bottom = as_layer(layers[0])
        built = [bottom, *(as_layer(layer, bottom.bias) for layer in layers[1:])]
        for layer in built[1:]:
            if type(layer) is not BernoulliLayer:
                raise ValueError(f"A DBN's hidden layers are Bernoulli: pass a number of units, not {layer}.")
        rbms = [RBM(below, above).to(bottom.bias) for below, above in pairwise(built)]
        self.rbms: Any = PyroModule[nn.ModuleList](rbms)  # type: ignore[arg-type]

    @classmethod
    def from_rbms(cls, rbms: Sequence[RBM], name: str | None = None) -> Self:
        """A DBN of copies of these RBMs, from the bottom up.

        >>> DBN.from_rbms([RBM(6, 5), RBM(5, 4)]).layers
        [BernoulliLayer(6), BernoulliLayer(5), BernoulliLayer(4)]
        """
        listed = isinstance(rbms, Sequence | nn.ModuleList) and all(isinstance(x, RBM) for x in rbms)
        if not listed or not rbms:
            raise TypeError(f"from_rbms takes a list of RBMs, not {rbms!r}.")
        for below, above in pairwise(rbms):
            if repr(below.hidden) != repr(above.visible):
                raise ValueError(
                    f"{above} cannot stand on {below}: its visible layer must be the hidden layer below it."
                )
        with torch.random.fork_rng(devices=[]):
            dbn = cls([rbms[0].visible, *(rbm.hidden for rbm in rbms)], name)
        for depth, rbm in enumerate(rbms):
            dbn.rbms[depth] = copy = RBM.from_machine(rbm.machine()).to(rbms[0].weight)
            copy.initialized, copy.schema = rbm.initialized, None if depth else rbm.schema
        return dbn

    @classmethod
    def for_data(
        cls, data: Any, hidden_sizes: Sequence[int], name: str | None = None, **options: Any
    ) -> Self:
        """An untrained DBN whose bottom layer suits the data. `RBM.for_data` chooses it, with `options`."""
        bottom = RBM.for_data(data, 1, **options)
        dbn = cls([bottom.visible, *hidden_sizes], name)
        dbn.rbms[0].schema = bottom.schema
        return dbn

    def config(self) -> dict[str, Any]:
        return {"rbms": [rbm.config() for rbm in self.rbms], "name": self.name, "tied": self.tied}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        dbn = cls.from_rbms([RBM.from_config(entry) for entry in config["rbms"]], config["name"])
        return dbn if config["tied"] else dbn.untie()

    @property
    def layers(self) -> list[Layer]:
        """From the bottom up."""
        return [self.rbms[0].visible, *(rbm.hidden for rbm in self.rbms)]

    # Recognition weights

    @property
    def tied(self) -> bool:
        """Whether recognition uses the generative weights."""
        return "recognition_weight_0" not in (*self.leaves(), *self.priors())

    @ordinary_torch()
    def untie(self) -> Self:
        """Give recognition weights of its own, which start as copies. `up_down` does this itself."""
        if self.tied:
            for depth in range(len(self.rbms) - 1):
                self.hold(f"recognition_weight_{depth}", self.rbms[depth].weight)
        return self

    def tie(self) -> Self:
        """Drop recognition's own weights."""
        if not self.tied:
            for depth in range(len(self.rbms) - 1):
                delattr(self, f"recognition_weight_{depth}")
        return self

    def _recognition(self, generative: Sequence[Machine]) -> list[Machine]:
        if self.tied:
            return list(generative)
        own = (getattr(self, f"recognition_weight_{depth}") for depth in range(len(generative)))
        return [replace(down, weights=down.weights.replace(weight)) for down, weight in zip(generative, own)]

    def stack(self) -> Stack:
        """The checked, detached model. It shares memory with the parameters."""
        *generative, top = (rbm.machine() for rbm in self.rbms)
        recognition = [machine.detach() for machine in self._recognition(generative)]
        for machine in recognition:
            machine.check_values()
        return Stack(generative, recognition, top)

    def assign(self, stack: Stack) -> None:
        """Set the parameters, through their constraints, so that `stack()` returns this one.

        Below the top, the hidden biases are recognition's, and so are the recognition weights if they are untied.
        """
        for rbm, down, up in zip(self.rbms, stack.generative, stack.recognition):
            rbm.assign(replace(down, hidden=up.hidden))
        self.rbms[-1].assign(stack.top)
        if not self.tied:
            self.write({f"recognition_weight_{i}": up.weight for i, up in enumerate(stack.recognition)})

    # The Pyro models

    def _site(self, depth: int) -> str:
        return self.site(f"h{depth}" if depth else "v")

    def forward(self, data: Any = None) -> tuple[Tensor, ...]:
        """The model. It returns every layer from the bottom up. With `data`, `"v"` is observed in a plate."""
        *directed, top = (rbm.distribution() for rbm in self.rbms)
        observed = {} if data is None else {0: self.encode(data, ANYTHING)}
        with self.plate(observed.get(0)):
            penultimate = pyro.sample(self._site(len(directed)), top, obs=observed.get(len(directed)))
            states = [penultimate, pyro.sample(self._site(len(self.rbms)), top.hidden_given(penultimate))]
            for depth in reversed(range(len(directed))):
                conditional = directed[depth].visible_given(states[0])
                states.insert(0, pyro.sample(self._site(depth), conditional, obs=observed.get(depth)))
        return tuple(states)

    def guide(self, data: Any) -> tuple[Tensor, ...]:
        r"""The recognition network $q(h^1 \mid v)\, q(h^2 \mid h^1) \cdots$, exact for the top layer."""
        *directed, top = (rbm.distribution() for rbm in self.rbms)
        with self.visible_to_pyro():
            upward: list[Any] = [*self._recognition([rbm.machine for rbm in directed]), top]
        states = [self.encode(data)]
        with self.plate(states[0]):
            for depth, rbm in enumerate(upward, 1):
                with ordinary_torch():
                    conditional = rbm.hidden_given(states[-1])
                states.append(pyro.sample(self._site(depth), conditional))
        return tuple(states[1:])

    # Generation and likelihood

    @ordinary_torch()
    @torch.no_grad()
    def draws(self, count: int, sweeps: int | None, progress: bool, tempering: bool, data: Any) -> Tensor:
        """What `sample` does with a DBN: draws from the top RBM, each followed by one pass down."""
        stack, count = self.stack(), positive_count(count, "The number of draws")
        weight = stack.top.weight
        size = 3 * count * sum(layer.width for layer in self.layers[:-1]) * weight.element_size()
        require_memory(size, weight.device, f"{count:,} draws", "Ask for fewer at a time.")
        starts = None
        if data is not None:
            starts = stack.top_rows(self.rows(data, SOFT)).pick(count if sweeps else _STARTING_ROWS)
        top = independent_draws(stack.top, count, sweeps, progress, tempering, starts)
        return descend(stack.generative, top, draw=True)[0]

    @ordinary_torch()
    @torch.no_grad()
    def log_likelihood(
        self, data: Any, method: PartitionMethod = "auto", samples: int = 100, progress: bool = True
    ) -> Estimate:
        r"""A lower bound on the mean log-likelihood, in nats a row:

        $$\log p(v) \ge \mathbb E_{h_k \sim q} \log \frac1K \sum_{k=1}^K \frac{p(v, h_k)}{q(h_k \mid v)}$$

        The value takes the high end of the top RBM's $\log Z$ interval. The interval around it adds three
        standard errors of the draws on each side, and reaches up to the low end of $\log Z$.

        >>> DBN([6, 5, 4]).log_likelihood(torch.ones(2, 6)).bound
        True

        Args:
            data: Complete rows.
            method: How to get $\log Z$, as in `log_partition`.
            samples: $K$. One gives the variational bound, and more approach the likelihood.
            progress: Whether to show progress bars.
        """
        stack, rows, samples = self.stack(), self.rows(data).checked(), positive_count(samples, "samples")
        log_partition = estimate_log_partition(stack.top, method, stack.top_rows(rows), progress)
        return Ranks.current().broadcast(stack.bound(rows, log_partition, samples, progress))

    # Features

    def features(self, data: Any, layer: int = -1) -> Tensor:
        """The means of hidden layer number `layer`, by a pass of means upward: shape `(rows, units)`.

        >>> DBN([6, 5, 4]).features(torch.ones(2, 6), layer=1).shape
        torch.Size([2, 5])
        """
        upward = self.stack().upward[: self._depth(layer)]
        return self._map(lambda v: ascend(upward, v, draw=False)[-1], data, upward[-1].hidden.size)

    def reconstruct(self, data: Any, layer: int = -1) -> Any:
        """The rows that a pass of means up to `layer` and down again gives back."""
        stack, depth = self.stack(), self._depth(layer)
        upward, downward = stack.upward[:depth], stack.downward[:depth]

        def round_trip(v: Tensor) -> Tensor:
            return descend(downward, ascend(upward, v, draw=False)[-1], draw=False)[0]

        return self.decode(self._map(round_trip, data, upward[0].visible.size))

    @ordinary_torch()
    def to_classifier(self, classes: int, dropout: float = 0.0, input_dropout: float = 0.0) -> nn.Sequential:
        """A plain torch network from rows to logits: a copy of `features`, and a new linear layer.

        >>> DBN([6, 5, 4]).to_classifier(3)(torch.ones(2, 6)).shape
        torch.Size([2, 3])

        Args:
            classes: The number of logits.
            dropout: The share of each hidden layer to drop in training. The network starts in `eval` mode.
            input_dropout: Likewise for the input.
        """
        return network(self.stack().upward, positive_count(classes, "classes"), dropout, input_dropout)

    def _depth(self, layer: int) -> int:
        count = len(self.rbms)
        if layer not in range(-count, count + 1) or layer == 0:
            raise ValueError(
                f"layer counts the hidden layers from 1 to {count}, or back from -1, not {layer!r}."
            )
        return int(layer) % (count + 1)

    @ordinary_torch()
    @torch.no_grad()
    def _map(self, function: Callable[[Tensor], Tensor], data: Any, width: int) -> Tensor:
        rows, like = self.rows(data, SOFT), self.rbms[0].weight
        size = len(rows) * width * like.element_size()
        require_memory(size, like.device, f"{len(rows):,} rows of {width:,} units", "Pass fewer at a time.")
        result, step = like.new_empty(len(rows), width), max(CHUNK // max(x.width for x in self.layers), 1)
        for part, v in zip(result.split(step), rows.chunks(step)):
            part.copy_(function(v))
        return result

    # Data

    def encode(self, data: Any, allow: Allow = SOFT, name: str = "data") -> Tensor:
        """`data` as a checked tensor of visible values."""
        return self.rbms[0].encode(data, allow, name)

    def rows(self, data: Any, allow: Allow = STRICT, name: str = "data") -> Rows:
        """`data` as rows of visible values that are read a batch at a time."""
        return self.rbms[0].rows(data, allow, name)

    def decode(self, v: Tensor) -> Any:
        """Rows of visible values as a DataFrame if the model was built for one, and unchanged otherwise."""
        return self.rbms[0].decode(v)
