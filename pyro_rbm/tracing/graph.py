"""Run a model once to learn its sites and what each depends on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import _PYRO_STACK
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import constraints

from ..core.machine import Machine
from ..data.arrays import Allow, as_values
from ..models.distribution import RBMDistribution, structure_only
from .dependence import RANDOM, Dependence
from .evidence import DECLARATION, check_declaration, summarize
from .node import Node, Unwrapped, refusal, unwrap

RAW = "<data of> "  # prefixes the label of the tensor that was passed as a site's `obs`


@contextmanager
def privately() -> Iterator[None]:
    """Run a model unseen by outer handlers, and with no check that would branch on a value."""
    with poutine.block(), structure_only(), pyro.validation_enabled(False):
        yield


def is_bookkeeping(msg: Any) -> bool:
    """Whether a sample message is a plate's indices or a `pyro.deterministic`."""
    return site_is_subsample(msg) or bool(msg["infer"].get("_deterministic"))


@dataclass(eq=False)
class ModelGraph:
    """A model's sites, in the order in which it makes them.

    Attributes:
        call: Runs the model on its arguments.
        escaped: The sites whose values reach Python code, such as an `if`.
        subsampled: The plates that draw a random subsample.
    """

    call: Callable[[], Any]
    nodes: dict[str, Node]
    escaped: frozenset[str]
    subsampled: list[str]

    @cached_property
    def latent(self) -> frozenset[str]:
        return frozenset(name for name, node in self.nodes.items() if node.is_latent)

    def children(self, name: str) -> list[Node]:
        return [node for node in self.nodes.values() if name in node.parents]

    def hidden_site(self, name: str) -> Node | None:
        return next((node for node in self.nodes.values() if node.hidden_of == name), None)

    @cached_property
    def ancestral(self) -> frozenset[str]:
        """The latent sites that the others' posterior ignores, so that a forward pass draws them exactly.

        These have nothing observed below them. The missing entries of a leaf count too, if its entries are
        independent. An RBM site never does, as it cannot be drawn in one step.
        """
        drawn: set[str] = set()
        for name, node in reversed(self.nodes.items()):
            if not node.is_latent or node.is_rbm or name in self.escaped:
                continue
            children = self.children(name)
            if node.free is True:
                plain = not node.weighted or _is_padding(node)
                if plain and all(child.name in drawn and child.free is True for child in children):
                    drawn.add(name)
            elif not children and node.has_separate_entries:
                drawn.add(name)
        return frozenset(drawn)

    @cached_property
    def core(self) -> list[Node]:
        """The sites whose log densities make up the posterior of the latent sites that are not ancestral."""
        moving = self.latent - self.ancestral
        return [
            node
            for node in self.nodes.values()
            if node.name in moving
            or (node.parents & moving and not (node.name in self.ancestral and node.free is True))
        ]


def _is_padding(node: Node) -> bool:
    """Whether a site is continuous and only masked: its masked entries have no flat distribution."""
    return not node.fn.base.support.is_discrete and bool(torch.as_tensor(node.fn.scale == 1).all())


def read(call: Callable[[], Any], soft: bool = False) -> ModelGraph:
    """Read the model that `call` runs. This pays for no burn-in and no estimate of log Z.

    Args:
        soft: Whether observed Bernoulli units may be grey levels.
    """
    reader = _Reader(soft)
    with privately(), torch.no_grad(), reader, reader.dependence.watching():
        call()
    if unknown := reader.conditioned - reader.seen:
        raise refusal(
            min(unknown), f"is conditioned on, but the model has no such site. It has {sorted(reader.nodes)}."
        )
    return ModelGraph(call, reader.nodes, reader.dependence.escaped, reader.subsampled)


def check_repeatable(reading: ModelGraph) -> None:
    """Raise unless the model has the same density at every call."""
    for name in reading.subsampled:
        raise refusal(name, "draws a random subsample, and MCMC needs all the data. Drop its subsample_size.")
    for node in reading.core:
        if RANDOM in node.parents:
            raise refusal(
                node.name,
                "depends on random numbers that are not a sample site, so its density changes from call to "
                "call. Draw them with pyro.sample or outside the model, and put modules in eval() mode.",
            )


class _Reader(Messenger):
    def __init__(self, soft: bool) -> None:
        super().__init__()
        self.allow = Allow(missing=True, soft=soft)
        self.dependence = Dependence()
        self.nodes: dict[str, Node] = {}
        self.handed: dict[str, Tensor] = {}  # the very tensors that the model got from its sites
        self.subsampled: list[str] = []
        self.seen: set[str] = set()
        self.conditioned: set[str] = set()

    def _pyro_post_param(self, msg: Any) -> None:
        with self.dependence.paused():  # a parameter that was initialised at random just now is a constant
            if RANDOM in self.dependence.of(msg["value"]):
                msg["value"] = msg["value"].clone()

    def _pyro_sample(self, msg: Any) -> None:
        name, dependence = msg["name"], self.dependence
        self.seen.add(name)
        for handler in _PYRO_STACK[_PYRO_STACK.index(self) :]:
            if isinstance(handler, ConditionMessenger) and isinstance(handler.data, dict):
                self.conditioned.update(handler.data)
        if site_is_subsample(msg):
            plate = msg["fn"]
            if msg["value"] is None and (plate.subsample_size or plate.size) < plate.size:
                self.subsampled.append(name)
                with dependence.paused():
                    msg["value"] = plate.sample()
        if is_bookkeeping(msg):
            return
        if name in self.nodes:
            raise refusal(name, "occurs twice. Give each site its own name, as in RBM(..., name='prior').")
        fn, raw = unwrap(msg), msg["value"]
        with dependence.paused():
            value, free = self._value(msg, fn)
            weighted = not torch.as_tensor(fn.scale == 1).all() or not (fn.mask is None or fn.mask.all())
        weighted = weighted or self._varies(fn.scale, fn.mask)
        is_rbm = isinstance(fn.base, RBMDistribution)
        log_prob = fn.base.machine.free_energy(value) if is_rbm else fn.base.log_prob(value)
        inherited = frozenset(label for label in dependence.of(raw) if not label.startswith(RAW))
        parents = dependence.of(log_prob, fn.scale, fn.mask) | inherited | dependence.escaped
        plates = {frame.name: frame.dim for frame in msg["cond_indep_stack"] if frame.vectorized}
        node = Node(name, fn, value, free, parents, plates, weighted, bounded_by=self._bounded_by(fn))
        with dependence.paused():
            _check_weights(node, log_prob.shape)
            self._find_layer(node)
            keep_shape = isinstance(raw, Tensor) and free is False and raw.shape[-1:] == value.shape[-1:]
            handed = (
                (raw if raw.dtype == torch.long else raw.to(value)).clone() if keep_shape else value.clone()
            )
            node.stand_in = None if inherited else handed.clone()
        if inherited and free is not False:
            raise refusal(name, "is observed at a value that is computed from other sites, and holds NaN.")
        if DECLARATION in msg["infer"] and free is False and not inherited:
            self._summarize(node, *msg["infer"][DECLARATION])
        dependence.mark(handed, inherited | {name})
        if isinstance(raw, Tensor) and not inherited and not node.is_factor:
            dependence.mark(raw, frozenset({RAW + name}))
        self.nodes[name], self.handed[name] = node, handed
        msg["value"], msg["done"] = handed, True

    def _value(self, msg: Any, fn: Unwrapped) -> tuple[Tensor, Tensor | bool]:
        """A complete value of the site's full shape, and which entries of it were not observed."""
        name, observed = msg["name"], msg["value"]
        if observed is None:
            return msg["fn"]().detach().clone(), True
        rbm = fn.base if isinstance(fn.base, RBMDistribution) else None
        layer = rbm.visible if rbm else fn.given[0].hidden if fn.given else None
        label = f"The value of site {name!r}"
        value = as_values(observed, layer, self.allow, label) if layer else torch.as_tensor(observed)
        own = msg["fn"].batch_shape + msg["fn"].event_shape
        try:
            value = value.expand(torch.broadcast_shapes(value.shape, own)).clone()
        except RuntimeError:
            raise refusal(name, f"has shape {tuple(own)}, and its data {tuple(value.shape)}.") from None
        missing = value.isnan()
        if missing.any():
            filler = msg["fn"].expand(value.shape[: value.ndim - msg["fn"].event_dim]).sample()
            value = torch.where(missing, filler, value)
        if layer is None and value.numel():
            self._check_support(name, fn, value, strict=bool(missing.any()))
        return value, (True if missing.all() else missing) if missing.any() else False

    def _check_support(self, name: str, fn: Unwrapped, value: Tensor, strict: bool) -> None:
        support = fn.base.support
        if constraints.is_dependent(support) or self._bounded_by(fn):
            return
        if not (strict or vars(fn.base).get("_validate_args", True)):
            return
        if support is constraints.boolean and self.allow.soft and not strict:
            support = constraints.unit_interval
        inside = support.check(value)
        if not (inside if fn.mask is None else inside | ~fn.mask).all():
            raise refusal(name, f"is observed at values outside the support of {type(fn.base).__name__}.")

    def _bounded_by(self, fn: Unwrapped) -> frozenset[str]:
        support = fn.base.support
        while hasattr(support, "base_constraint"):
            support = support.base_constraint
        return self.dependence.of(vars(support)) & self.nodes.keys()

    def _site_of(self, tensor: Tensor) -> Node | None:
        """The site that returned this very tensor, unless the model has written to it since."""
        name = next((name for name, handed in self.handed.items() if handed is tensor), None)
        return None if name is None or tensor._version else self.nodes[name]

    def _find_layer(self, node: Node) -> None:
        if node.is_rbm:
            node.layer = node.fn.base.machine.visible
            if not self._varies(node.fn.base.machine.tensors()):
                node.fn.base.machine.check_values()
        elif node.fn.given:
            machine, visible = node.fn.given[0].machine, self._site_of(node.fn.given[1])
            node.layer = machine.hidden
            if (
                visible is not None
                and visible.is_rbm
                and visible.value.shape[:-1] == node.value.shape[:-1]
                and all(other.hidden_of != visible.name for other in self.nodes.values())
                and self._same(machine, visible.fn.base.machine)
            ):
                node.hidden_of = visible.name

    def _varies(self, *tensors: Any) -> bool:
        labels = self.dependence.of(tensors)
        return any(name in labels and node.is_latent for name, node in self.nodes.items())

    def _same(self, first: Machine, second: Machine) -> bool:
        if first is second:
            return True
        varies = self._varies(first.tensors(), second.tensors()) or any(
            self.nodes[name].is_latent for name in self.dependence.escaped & self.nodes.keys()
        )
        return not varies and first.fingerprint() == second.fingerprint()

    def _summarize(self, node: Node, likelihood: Callable[[Tensor], Any], units: Tensor) -> None:
        subject = self._site_of(units)
        if subject is None or subject.layer is None:
            return
        terms = summarize(likelihood, units, subject.layer, node.fn, node.value)
        # The summary holds for good only if no latent site went into it, by way of a closure or of `obs`.
        labels = self.dependence.of(terms) | (node.parents - {subject.name}) | self.dependence.escaped
        if terms is not None and not any(n in labels and other.is_latent for n, other in self.nodes.items()):
            with self.dependence.paused():
                check_declaration(node.name, likelihood, units, subject.layer, node.value)
            node.evidence_for = subject.name, terms


def _check_weights(node: Node, shape: torch.Size) -> None:
    for kind, weight in (("mask", node.fn.mask), ("scale", node.fn.scale)):
        if isinstance(weight, Tensor) and (
            weight.ndim > len(shape) or any(a not in (1, b) for a, b in zip(weight.shape[::-1], shape[::-1]))
        ):
            batch = shape[: len(shape) - node.fn.summed]
            raise refusal(
                node.name,
                f"has a {kind} that does not fit its batch shape {tuple(batch)}, so Pyro would count it many "
                "times. Masks, obs_mask too, select whole rows. Mark missing units with NaN instead.",
            )
