"""The negative phase of the default method, and the surveys that keep it in equilibrium."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...core.machine import Machine
from ...partition.estimate import Estimate
from ...partition.exact import exact_log_partition, fresh_draws, is_small, within
from ...sampling.importance import WeightedDraws, systematic, weighted_draws
from ...sampling.regions import Regions, find_regions, recombined
from ...sampling.starts import dispersed, from_rows
from ..base import group, prefixed
from ..centring import Tensors
from ..negative import PCD, Equilibrium, require_chains
from ..positive import Samples
from .balance import distance, noise, tilt
from .chains import WeightedChains

_EVERY_UPDATE, _EVERY_SURVEY, _AT_THE_END = (
    2**20,
    2**26,
    2**30,
)  # terms of an enumeration that can be afforded
_SEEDS, _SEARCHES = 384, 128  # rows of the data and recombined states from which regions are found
_RUNS, _THOROUGH_RUNS = 512, 4096  # of annealing, if there are several regions; an eighth if there is one
_SWEEPS = 8, 256  # of a run, at least and at most
_WORST_SPREAD = 1.5  # of log weights that still weigh the regions better than plain chains do
_SHARE = 0.5  # the surveys' sweeps over those of the chains
_SOONEST = 25  # updates between two surveys
_BALANCED = 0.02  # the distance, beyond noise, at which the regions' weights count as right


@dataclass(frozen=True)
class Survey:
    """A model's regions, weighted draws from them, and the data's `shares` of them among so many `rows`."""

    machine: Machine
    regions: Regions
    draws: WeightedDraws
    shares: Tensor
    rows: int
    interval: int  # updates until the next is due

    @property
    def log_partition(self) -> Estimate:
        value, error = self.draws.log_partition, 3.5 * self.draws.error
        return Estimate(value, value - error, value + error, exact=not error)

    @property
    def weighs_regions(self) -> bool:
        return len(self.regions) > 1 and self.draws.spread <= _WORST_SPREAD

    @property
    def distance(self) -> float:
        """Between the regions' probabilities and the data's shares, or 0 if it could not be measured."""
        masses = self.regions.totals(self.draws.labels, self.draws.weights)
        return distance(masses, self.shares) if self.weighs_regions else 0.0

    @property
    def balanced(self) -> bool:
        return self.distance <= _BALANCED + noise(self.shares, self.rows, self.draws.effective)

    def correction(self) -> Tensor | None:
        """The visible field that balances the regions, if they were weighed."""
        return tilt(self.machine, self.draws, self.shares) if self.weighs_regions else None

    def tilted(self, field: Tensor) -> "Survey":
        """This survey, reweighted for the model with a further field on its visible units."""
        log_weights = self.draws.log_weights + _gain(self.machine, self.draws.v, field)
        return replace(self, draws=replace(self.draws, log_weights=log_weights))


def _gain(machine: Machine, v: Tensor, field: Tensor) -> Tensor:
    """The change in each row's $-F$ when `field` is folded into the visible bias."""
    visible = machine.visible.map(Tensor.double)
    return visible.energy(v.double()) - visible.tilted(field.double()).energy(v.double())


class Sampler:
    """Exact draws if the model is tiny, weighted chains if it has far-apart modes, and plain chains otherwise.

    Attributes:
        chains: The present samples and their weights.
        sweeps: The length of the next survey's runs, which aims at log weights with a spread of one.
        landmarks: States from every region of the last survey, unless the model is small enough to need none.
    """

    def __init__(self, method: Equilibrium, machine: Machine, rows: Tensor) -> None:
        require_chains(machine, method.chains)
        self.method, self.exact = method, within(machine, _EVERY_UPDATE)
        self.chains, self.sweeps = WeightedChains.plain(from_rows(rows, method.chains)), _SWEEPS[0]
        self.landmarks: Tensor | None = None

    def sample(self, machine: Machine, data: Tensor) -> Samples:
        if self.exact:
            v = self.chains.v = fresh_draws(machine, self.method.chains)
            return Samples(v, machine.hidden.mean(machine.hidden_field(v)))
        # A plain chain now and then restarts from the data, so that no mode is left without chains.
        persistent = PCD(self.method.k, restart=0 if self.chains.regions else 0.002)
        return persistent.sample(machine, data, {"v": self.chains.v})

    def survey(self, machine: Machine, rows: Tensor, done: int, thorough: bool = False) -> Survey:
        """Find the regions, weigh them, and renew the chains from the draws if those are good."""
        machine = machine.map(Tensor.clone)  # training changes its tensors in place
        if self.exact and not thorough:
            regions = Regions.whole(machine, self.chains.v)
            return Survey(
                machine,
                regions,
                self._exact_draws(machine, regions, 2),
                rows.new_ones(1),
                len(rows),
                2 * _SOONEST,
            )
        exact = within(machine, _AT_THE_END if thorough else _EVERY_SURVEY)
        candidates = [self.chains.v.nan_to_num(0, 0, 0), recombined(machine, rows, _SEARCHES)]
        if exact:
            candidates.append(fresh_draws(machine, _SEARCHES))
        elif thorough:
            candidates += [dispersed(machine, _SEARCHES), recombined(machine, rows, 8 * _SEARCHES)]
        regions = find_regions(machine, from_rows(rows, _SEEDS * (1 + thorough)), torch.cat(candidates))
        shares = regions.totals(regions.of(machine, rows))

        runs = _RUNS if len(regions) > 1 else _RUNS // 8
        if thorough and exact:
            draws = self._exact_draws(machine, regions, 8 * _THOROUGH_RUNS)
        elif thorough:  # it may take a tenth of all the sweeps so far
            sweeps = min(2 * self.sweeps, 8 * _SWEEPS[1])
            affordable = done * self.method.chains * self.method.k // (10 * sweeps)
            draws = weighted_draws(
                machine, regions, min(max(affordable, 4 * runs), runs * _THOROUGH_RUNS // _RUNS), sweeps
            )
        else:
            draws = self._annealed_draws(machine, regions, runs)
        cost = len(draws.v) * self.sweeps / (self.method.chains * self.method.k)
        survey = Survey(machine, regions, draws, shares, len(rows), max(int(cost / _SHARE), _SOONEST))

        count = min(max(self.method.chains, 4 * len(regions)), 2 * self.method.chains)
        if survey.weighs_regions and not self.exact:
            self.chains = WeightedChains.resampled(machine, regions, shares, draws, count)
        elif self.chains.regions or not done:
            weights, v = (self.chains.log_weights.exp(), self.chains.v) if done else (draws.weights, draws.v)
            self.chains = WeightedChains.plain(v[systematic(weights, self.method.chains)])
        self.landmarks = None if is_small(machine) else self.chains.v.clone()
        return survey

    def state(self) -> Tensors:
        chains = self.chains
        state = {"v": chains.v, "log_weights": chains.log_weights, "sweeps": torch.tensor(self.sweeps)}
        if chains.regions and chains.shares is not None:
            state |= prefixed("regions", vars(chains.regions)) | {"shares": chains.shares}
        return state

    def restore(self, state: Tensors, machine: Machine) -> None:
        regions = Regions(**group("regions", state)) if "shares" in state else None
        self.chains = WeightedChains(
            state["v"], state["log_weights"], regions, machine.map(Tensor.clone), state.get("shares")
        )
        self.sweeps = int(state["sweeps"])

    def _annealed_draws(self, machine: Machine, regions: Regions, runs: int) -> WeightedDraws:
        """The variance of the log weights falls as one over the sweeps, so one try tells how many are needed."""
        while True:
            draws, tried = weighted_draws(machine, regions, runs, self.sweeps), self.sweeps
            wanted = tried * min(max(draws.spread**2, 0.5), 16)
            self.sweeps = min(max(math.ceil(wanted), _SWEEPS[0]), _SWEEPS[1] * _RUNS // runs)
            if draws.spread <= _WORST_SPREAD or self.sweeps < 2 * tried:
                return draws

    @staticmethod
    def _exact_draws(machine: Machine, regions: Regions, count: int) -> WeightedDraws:
        count = min(count, max(2**24 // machine.visible.width, 2))
        v, log_partition = fresh_draws(machine, count), exact_log_partition(machine)
        return WeightedDraws(v, regions.of(machine, v), (log_partition - math.log(count)).expand(count), 0.0)
