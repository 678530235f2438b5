"""Block Gibbs sampling as a Pyro MCMC kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._util.checks import positive_count
from ..backends import choose, use_backend
from ..sampling.starts import dispersed
from ..tracing.graph import ModelGraph, check_repeatable, read
from ..tracing.replay import forward_pass
from .ancestral import AncestralSampler
from .kernel import Kernel
from .machine_sampler import MachineSampler, tiled
from .metropolis.setup import Plan
from .sampler import Sampler, Target
from .sites import checked_start, describe
from .target import as_target

_WORK_AHEAD = 2**25  # weights times sweeps in one stretch of draws: milliseconds


class BlockGibbs(Kernel):
    r"""Draws whole layers in turn: $h \sim p(h \mid v)$, then $v \sim p(v \mid h)$.

    If the posterior is one RBM, the chains run on the fast back ends. That covers plates, observed and
    missing (NaN) units in either layer, declared `evidence`, and directed sites with nothing observed below
    them. Any other model of Bernoulli, categorical, one-hot, Normal and RBM sites gets layer-wise proposals
    with a Metropolis correction. A site that neither can sample is refused by name.

    >>> from pyro.infer import MCMC
    >>> from pyro_rbm import RBM
    >>> mcmc = MCMC(BlockGibbs(RBM(6, 4)), num_samples=100, warmup_steps=20, disable_progbar=True)
    >>> mcmc.run()
    >>> mcmc.get_samples()["v"].shape
    torch.Size([100, 6])

    Args:
        model: An `RBM`, a `DBN` or any Pyro model.
        sweeps: The sweeps between two draws.
        backend: `"reference"`, `"numba"` or `"triton"`, with an error if it cannot run the model. By default
            the model's device decides.

    Attributes:
        sites: After `setup`, the sites that are sampled.
        target: After `setup`, the posterior as one RBM, or None if it is not one.
    """

    def __init__(self, model: Callable[..., Any], sweeps: int = 1, backend: str | None = None) -> None:
        super().__init__(model, sweeps)
        with use_backend(backend):  # which checks the name
            self.backend = backend

    @property
    def reading(self) -> ModelGraph:
        return self._prepared[0]

    def prepare(self, call: Callable[[], Any]) -> None:
        reading = read(call)
        check_repeatable(reading)
        sites, target = describe(reading, self.model), as_target(reading)
        if target is not None:
            with use_backend(self.backend):
                choose(target.machine)
        elif self.backend not in (None, "auto", "reference"):
            raise RuntimeError(
                f"The {self.backend} backend cannot run this model, since its posterior over {list(sites)} "
                "is not one RBM. Use backend='auto', or declare observations with evidence()."
            )
        self._prepared = (reading, None if target else self.plan(reading))
        self.sites, self.target = sites, target

    def plan(self, reading: ModelGraph) -> Plan:
        """How to move a model that is not one RBM."""
        return Plan(reading, describe(reading, self.model))

    def lookahead(self) -> int:
        if self.target is None:
            return 1
        work = self.sweeps * self.target.rows * self.target.machine.weight.numel()
        return min(max(_WORK_AHEAD // work, 1), 256)

    def _ancestral(self) -> frozenset[str]:
        return self.reading.ancestral - {self.target.hidden if self.target else None}

    def starts(self, count: int, data: Tensor | None = None) -> dict[str, Tensor]:
        count, target = positive_count(count, "The number of chains"), self.target
        with use_backend(self.backend), torch.no_grad():
            values = (
                self._prepared[1].starts(count, data) if target is None else self._layers(target, count, data)
            )
        if names := self._ancestral():
            values |= forward_pass(self.reading, [n for n in self.sites if n in names])(values, count)
        return {name: values[name].to(site.dtype) for name, site in self.sites.items()}

    def _layers(self, target: Target, count: int, data: Tensor | None) -> dict[str, Tensor]:
        machine, _ = tiled(target, count)
        v = self._as_site(target.visible, dispersed(machine, count * target.rows, data))
        if target.hidden is None:
            return {target.visible: v}
        h = machine.hidden.draw(machine.hidden_field(v.flatten(0, -2)))
        return {target.visible: v, target.hidden: self._as_site(target.hidden, h)}

    def _as_site(self, name: str, rows: Tensor) -> Tensor:
        node = self.reading.nodes[name]
        return node.clamped(rows.reshape(-1, *node.value.shape))

    def complete(self, starts: dict[str, Tensor]) -> dict[str, Tensor]:
        """Checked copies of `starts`, with dispersed values for the sites that it omits."""
        self.check_names(starts, "the initial values")
        if not starts:
            raise ValueError(f"starts is empty. Give values for some of {sorted(self.sites)}.")
        first = next(iter(starts.values()))
        count, nodes, target = len(first), self.reading.nodes, self.target
        values = {name: checked_start(nodes[name], self.sites[name], x, count) for name, x in starts.items()}
        if target is None:
            return (
                values
                if values.keys() >= self.sites.keys() - self._ancestral()
                else self.starts(count) | values
            )
        if target.visible not in values:
            values = self._layers(target, count, None) | values
            if target.hidden in starts:  # a sweep begins with h, so it has to leave its mark on v
                machine = tiled(target, count)[0]
                v = machine.visible.draw(machine.visible_field(values[target.hidden].flatten(0, -2)))
                values[target.visible] = self._as_site(target.visible, v)
        return values

    def sampler(self, starts: dict[str, Tensor]) -> Sampler:
        values = self.complete(starts)
        with use_backend(self.backend):
            if self.target is None:
                chains = self._prepared[1].sampler(values, self.sweeps)
            else:
                chains = self.machine_sampler(self.target, values)
        if names := self._ancestral():
            return AncestralSampler(chains, len(next(iter(values.values()))), self.reading, names, self.sites)
        return chains

    def machine_sampler(self, target: Target, starts: dict[str, Tensor]) -> Sampler:
        """The chains of a posterior that is one RBM, from starts that are checked and complete."""
        return MachineSampler(target, starts, self.sweeps)
