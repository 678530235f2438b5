"""Negative phases: where the model's half of the likelihood gradient gets its samples."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from .. import backends
from .._util.checks import positive_count
from .._util.memory import require_memory
from ..backends import NO_CLAMP, Base, Chains
from ..core.machine import Machine
from ..partition.exact import fresh_draws, within
from ..sampling.annealing import base_from
from ..sampling.importance import systematic, weighted_draws
from ..sampling.regions import find_regions
from ..sampling.starts import from_rows
from ..sampling.tempered_chains import Path, TemperedChains
from ..sampling.tempering import Ladder
from .positive import Samples

_EXACT_TERMS = 2**30  # the largest enumeration that is repeated during training
_FEWEST_SWEEPS, _MOST_SWEEPS = 25, 800
_WORST_SPREAD = 2.0  # of annealing's log weights

State = dict[str, Tensor]  # all that a method carries between updates, and so all that a checkpoint needs


@dataclass(frozen=True)
class NegativePhase(ABC):
    """A way to sample the model that makes `k` sweeps an update."""

    k: int = 1
    capturable: ClassVar[bool] = True  # whether every update does the same work, in place, on the device

    def __post_init__(self) -> None:
        positive_count(self.k, "k")

    def begin(self, machine: Machine, chains: int) -> State:
        """The state before the first update."""
        return {}

    @abstractmethod
    def sample(self, machine: Machine, data: Tensor, state: State) -> Samples:
        """Samples that stand for the model, given the complete rows of a batch. `state` changes in place."""

    def renew(  # noqa: B027
        self, machine: Callable[[], Machine], data: Callable[[], Tensor], state: State, update: int
    ) -> None:
        """Occasional work between two updates, in place. The arguments give the model and some complete rows."""


def require_chains(machine: Machine, count: int) -> None:
    """Refuse more chains than an update has memory for."""
    size = 6 * count * sum(machine.weights.shape) * machine.weight.element_size()
    require_memory(size, machine.weight.device, f"{count:,} chains", "Use fewer, or a smaller batch_size.")


def _samples(chains: Chains) -> Samples:
    return Samples(chains.state()[0], chains.machine.hidden.mean(chains.hidden_field()))


@dataclass(frozen=True)
class CD(NegativePhase):
    """Contrastive divergence (Hinton 2002): `k` sweeps from each row of the batch.

    It is quick and biased: it shapes the energy near the data, and leaves the rest alone.
    """

    def sample(self, machine: Machine, data: Tensor, state: State) -> Samples:
        chains = backends.start(machine, data)
        chains.run(self.k)
        return _samples(chains)


@dataclass(frozen=True)
class PCD(NegativePhase):
    """Persistent contrastive divergence (Tieleman 2008): chains that carry on from one update to the next.

    Attributes:
        k: The sweeps in an update.
        chains: How many. By default, as many as a batch has rows.
        restart: The probability that a chain starts again from a row of the batch, at each update. A little
            keeps every mode of the data supplied with chains when they no longer cross between modes.
    """

    chains: int | None = None
    restart: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        positive_count(1 if self.chains is None else self.chains, "chains")
        if not 0 <= self.restart <= 1:
            raise ValueError(f"restart is a probability, not {self.restart!r}.")

    def begin(self, machine: Machine, chains: int) -> State:
        count = self.chains or chains
        require_chains(machine, count)
        h = machine.hidden.draw(machine.weight.new_zeros(count, machine.hidden.width))
        return {"v": machine.visible.draw(machine.visible_field(h))}

    def sample(self, machine: Machine, data: Tensor, state: State) -> Samples:
        chains = backends.start(machine, self.starts(data, state))
        chains.run(self.k)
        samples = _samples(chains)
        state["v"].copy_(samples.v)
        return samples

    def starts(self, data: Tensor, state: State) -> Tensor:
        """Where this update's chains begin."""
        v = state["v"]
        if not self.restart:
            return v
        if data.shape != v.shape:
            data = data[torch.randint(len(data), (len(v),), device=data.device)]
        return torch.where(torch.rand(v.shape[0], 1, device=v.device) < self.restart, data, v)


@dataclass(frozen=True)
class Redrawn(PCD):
    """Persistent chains that are replaced by fresh draws every `every` updates.

    Chains that have stopped crossing between modes tell training nothing about the modes' weights, which then
    drift by tens of nats or far more. Fresh draws weigh the modes rightly. They are exact if the model is small.
    Otherwise they are annealed from each of its regions and resampled, in at most 800 sweeps. If those draws
    are poor, and the chains are not surely in the wrong modes, the chains carry on and the next attempt waits longer.
    """

    k: int = 10
    restart: float = 0.002
    every: int = 25

    def __post_init__(self) -> None:
        super().__post_init__()
        positive_count(self.every, "every")

    def begin(self, machine: Machine, chains: int) -> State:
        counters = {"due": self.every, "wait": self.every, "sweeps": _FEWEST_SWEEPS}
        return super().begin(machine, chains) | {
            name: torch.tensor(n, device="cpu") for name, n in counters.items()
        }

    def renew(
        self, machine: Callable[[], Machine], data: Callable[[], Tensor], state: State, update: int
    ) -> None:
        if update < int(state["due"]):
            return
        model, count, sweeps = machine(), len(state["v"]), int(state["sweeps"])
        if within(model, _EXACT_TERMS):
            v, spread, surplus = fresh_draws(model, count), 0.0, 0.0
        else:
            regions = find_regions(model, from_rows(data(), 256), state["v"][:256]).merged()
            draws = weighted_draws(model, regions, 128, sweeps)
            v, spread = draws.v[systematic(draws.weights, count)], draws.spread
            # The log of the largest ratio of a region's share of the chains to its probability.
            occupied = regions.totals(regions.of(model, state["v"]))
            surplus = float((occupied / regions.totals(draws.labels, draws.weights)).nan_to_num().log().max())
        works = spread <= _WORST_SPREAD or surplus > 3 * spread
        if works:
            state["v"].copy_(v)
        state["sweeps"].fill_(
            min(max(round(sweeps * min(max(spread**2, 0.5), 2)), _FEWEST_SWEEPS), _MOST_SWEEPS)
        )
        state["wait"].fill_(
            self.every if works else min(2 * int(state["wait"]), max(4 * self.every, update // 16))
        )
        state["due"].fill_(update + int(state["wait"]))


@dataclass(frozen=True)
class Equilibrium:
    """The default method: chains whose modes are weighed by annealing, and natural gradient steps.

    It chooses the weight decay, keeps a running log Z, stops when the model no longer improves, and checks the
    weights of the model's modes against the data.

    Attributes:
        k: The most sweeps in an update. A model that mixes quickly within its modes gets fewer.
        chains: How many. A model with many modes gets up to twice as many.
    """

    k: int = 20
    chains: int = 128

    def __post_init__(self) -> None:
        positive_count(self.k, "k")
        if positive_count(self.chains, "chains", 8) > 2048:
            raise ValueError(
                "Equilibrium takes at most 2,048 chains, since its step is cubic in them. Raise k instead."
            )


@dataclass(frozen=True)
class Tempered(PCD):
    """Parallel tempering (Desjardins and others 2010): each chain is the cold end of a ladder.

    The hot end is a model of independent units that follows the data, and the rungs are moved every hundred
    updates so that all swaps are equally likely. An update costs about `rungs` times that of `PCD`.

    Attributes:
        k: The rounds of one sweep and one swap in an update.
        rungs: The temperatures in a ladder.
    """

    k: int = 2
    rungs: int = 10
    capturable: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        positive_count(self.rungs, "rungs", 2)
        if self.restart:
            raise ValueError(
                "Tempered chains are renewed from the hot end, not from the data. Leave restart at 0."
            )

    def begin(self, machine: Machine, chains: int) -> State:
        require_chains(machine, (self.chains or chains) * self.rungs)
        v = super().begin(machine, chains)["v"]
        ladder = Ladder.new(torch.linspace(0, 1, self.rungs).to(v), len(v))
        base = base_from(machine, v)
        return {"v": v.repeat_interleave(self.rungs, 0), **ladder.state_dict(), **_naturals(machine, base)}

    def sample(self, machine: Machine, data: Tensor, state: State) -> Samples:
        ladder = Ladder.from_state_dict(state)
        for name, natural in _naturals(machine, base_from(machine, data)).items():
            state[name].lerp_(natural, 0.05)
        base = Base(
            state["hot_visible"] - machine.visible.natural, state["hot_hidden"] - machine.hidden.natural
        )
        chains = TemperedChains(machine, state["v"], None, NO_CLAMP, Path(base, ladder.betas), ladder=ladder)
        chains.run(self.k)
        if ladder.rounds >= 100 * self.k:
            ladder.tune()
        state.update(v=chains.rungs.state()[0], **ladder.state_dict())
        return _samples(chains)


def _naturals(machine: Machine, base: Base) -> State:
    return {
        "hot_visible": machine.visible.natural + base.visible,
        "hot_hidden": machine.hidden.natural + base.hidden,
    }
