"""The two phases of contrastive divergence for an energy that is written with `pyro.factor`."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from torch.distributions import Bernoulli

from ...mcmc.metropolis.proposals import GaussianMove
from ...mcmc.metropolis.sampler import Walk, distrust_coupled_rows
from ...mcmc.metropolis.target import BlockTarget
from ...tracing.graph import RAW, ModelGraph, read
from ...tracing.node import Node, refusal
from ...tracing.replay import Values

_SETTLING = 10  # the fewest sweeps for latent units that one sweep does not draw exactly
_RECHECK = 20  # steps between two checks that rows are independent


def energy_sites(reading: ModelGraph, guided: Collection[str]) -> tuple[list[str], list[str]]:
    """The sites that factors tie together, and those factors.

    A factor of parameters, of the guide's sites or of an RBM's layers alone is a penalty, not an energy.
    """
    plain = {
        name: node
        for name, node in reading.nodes.items()
        if not (node.is_factor or node.layer is not None or name in guided)
    }
    factors = [node for node in reading.nodes.values() if node.is_factor]
    tied = frozenset[str]().union(*(factor.parents for factor in factors))
    for name in plain:
        if RAW + name in tied and name not in tied:
            raise refusal(
                name,
                "has data that a factor reads directly, so a chain could not move it. Compute the factor "
                "from the value that pyro.sample returns.",
            )
    members = [name for name in plain if name in tied]
    factors = [factor for factor in factors if not factor.parents.isdisjoint(members)]
    if factors:
        _check_alike([*factors, *(plain[name] for name in members)])
    return members, [factor.name for factor in factors]


def _check_alike(nodes: list[Node]) -> None:
    """Raise unless the sites weigh each row equally, so that the weight multiplies the row's likelihood."""
    first, *others = nodes
    for node in others:
        own, theirs = (
            n.fn.weighted(torch.ones((1,) * n.fn.summed, device=n.value.device)).squeeze()
            for n in (node, first)
        )
        outside = first.plates.keys() - node.plates.keys() if node.is_latent else ()
        if outside or own.shape != theirs.shape or not torch.allclose(own.double(), theirs.double()):
            raise refusal(
                node.name,
                f"is part of one energy with {first.name!r}, but their plates, scales or masks differ. Put "
                "them in the same plate with one value of the factor for each row, or add it to the guide.",
            )


class Phases:
    """Runs chains given the data and then free of it. Between steps it keeps only the proposals' sizes."""

    def __init__(self, members: list[str], factors: list[str]) -> None:
        self.members, self.factors, self.steps = members, factors, 0
        self._dims: dict[str, list[int]] = {}
        self._tuning: dict[tuple[str, str], tuple[float, bool]] = {}

    @torch.no_grad()
    def __call__(self, call: Callable[[], Any], sweeps: int) -> tuple[Values, Values]:
        """The values of the tied sites in the positive phase and in the negative one."""
        clamped = read(call, soft=True)
        nodes = clamped.nodes
        floats = next(node.value.dtype for node in nodes.values() if node.is_factor)
        values = {name: nodes[name].value[None].to(floats) for name in self.members}
        latent = [name for name in self.members if nodes[name].is_latent]
        if latent:
            walk = self._walk("positive", clamped, latent, values)
            settled = len(walk.moves) == 1 and walk.moves[0].exact
            values |= self._run("positive", walk, 1 if settled else max(sweeps, _SETTLING))
        energy = {*self.members, *self.factors}
        freed = {
            name: replace(node, free=name in self.members)
            if name in energy
            else replace(node, parents=frozenset())
            for name, node in nodes.items()
        }
        start = {  # chains need bits where the data are grey levels
            name: x.bernoulli() if isinstance(nodes[name].fn.base, Bernoulli) else x
            for name, x in values.items()
        }
        walk = self._walk("negative", replace(clamped, nodes=freed), self.members, start)
        walk.moves.sort(key=lambda move: nodes[move.block.site].free is True)  # the data's layers go first
        negative = self._run("negative", walk, sweeps)
        self.steps += 1
        first, second = (
            {name: x[0].to(nodes[name].value.dtype) for name, x in v.items()} for v in (values, negative)
        )
        return first, second

    def _walk(self, phase: str, reading: ModelGraph, moving: list[str], values: Values) -> Walk:
        landscape = BlockTarget(reading, moving, weighted=False)
        if self.steps % _RECHECK == 0 or phase not in self._dims:
            distrust_coupled_rows(landscape, values, {})
            self._dims[phase] = landscape.dims
        landscape.dims = self._dims[phase]
        walk = Walk(landscape, values, {})
        for move in walk.moves:
            move.size, move.exact = self._tuning.get((phase, move.block.site), (1.0, True))
            if isinstance(move, GaussianMove):  # its scale may be a parameter, or part of a factor
                move.measure(walk.point)
        return walk

    def _run(self, phase: str, walk: Walk, sweeps: int) -> Values:
        for _ in range(sweeps):
            for move in walk.moves:
                walk.step(move, warmup=True)
        walk.check()
        self._tuning |= {(phase, move.block.site): (move.size, move.exact) for move in walk.moves}
        return walk.values()
