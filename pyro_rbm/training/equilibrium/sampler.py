"""The negative phase of the default method, and the surveys that keep it in equilibrium."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...core.machine import Machine
from ...partition.estimate import Estimate
from ...partition.exact import exact_log_partition, fresh_draws, is_small, within
from ...sampling.annealing import anneal_from, base_from
from ...sampling.importance import WeightedDraws, systematic, weighted_draws
from ...sampling.regions import Regions, find_regions, recombined
from ...sampling.starts import dispersed, from_rows
from ..base import group, prefixed
from ..centring import Tensors
from ..negative import PCD, Equilibrium, require_chains
from ..positive import Samples
from .balance import distance, noise
from .chains import WeightedChains

# The terms of an enumeration that can be afforded.
_EVERY_UPDATE, _EVERY_SURVEY, _AT_THE_END = 2**18, 2**26, 2**28
_SEEDS, _SEARCHES = 384, 128  # rows of the data and recombined states from which regions are found
_RUNS = 512  # of annealing, if there are several regions; an eighth as many if there is one
_THOROUGH = 16  # times as many runs in the last survey
_SHORTEST, _LONGEST = 8, 256  # sweeps in each of `_RUNS` runs
# The spreads of log weights that beat plain chains, and that beat plain chains which have failed.
_GOOD_SPREAD, _WORST_SPREAD = 1.5, 4.0
_SHARE = 0.3  # the surveys' sweeps over those of the chains: more keeps the modes' weights closer
_FEWEST_SWEEPS = 5  # in an update
_SOONEST = 25  # updates between two surveys
_LANDMARKS = 256


@dataclass(frozen=True)
class Survey:
    """A model's regions, weighted draws from them, and the data's `shares` of them among so many `rows`."""

    regions: Regions
    draws: WeightedDraws
    shares: Tensor
    rows: int
    weighed: bool  # whether there are several regions, and draws that are good enough to weigh them

    @property
    def log_partition(self) -> Estimate:
        value, error = self.draws.log_partition, 3.5 * self.draws.error
        return Estimate(value, value - error, value + error, exact=not error)

    @property
    def distance(self) -> float:
        """Between the regions' probabilities and the data's shares, or 0 if they were not weighed."""
        masses = self.regions.totals(self.draws.labels, self.draws.weights)
        return distance(masses, self.shares) if self.weighed else 0.0

    @property
    def excess(self) -> float:
        """The part of `distance` that noise does not explain."""
        # Mass where there are no data shows even in a few draws, unless the rows are too few to be everywhere.
        stray = float(self.draws.weights[self.shares[self.draws.labels] == 0].sum()) * self.weighed
        excess = self.distance - noise(self.shares, self.rows, self.draws.effective)
        return max(excess, stray / 2 - len(self.regions) / self.rows)


class Sampler:
    """Exact draws if the model is tiny, weighted chains if annealing can weigh its modes, and plain chains otherwise.

    Plain chains are the better choice for a model such as one of MNIST. Its annealing would need thousands of
    sweeps, and training itself pushes its chains from mode to mode.

    Attributes:
        chains: The present samples and their weights.
        sweeps: The length of the next survey's runs, which aims at log weights with a spread of one.
        interval: The updates until that survey is due.
        wary: Whether plain chains have failed on this model, so that even rough weights are better.
        landmarks: Draws from the last survey, unless the model is small enough to need none.
    """

    def __init__(self, method: Equilibrium, machine: Machine, rows: Tensor) -> None:
        require_chains(machine, method.chains)
        self.method, self.exact = method, within(machine, _EVERY_UPDATE)
        self.chains = WeightedChains.plain(from_rows(rows, method.chains))
        self.sweeps, self.interval, self.wary = _SHORTEST, 2 * _SOONEST, False
        self.landmarks: Tensor | None = None

    def sample(self, machine: Machine, data: Tensor) -> Samples:
        if self.exact:
            v = self.chains.v = fresh_draws(machine, self.method.chains)
            return Samples(v, machine.hidden.mean(machine.hidden_field(v)))
        # A model that anneals quickly also mixes quickly within its regions.
        k = min(self.method.k, max(self.sweeps // 2, _FEWEST_SWEEPS))
        # A plain chain now and then restarts from the data, so that no mode is left without chains.
        persistent = PCD(k, restart=0 if self.chains.regions else 0.002)
        return persistent.sample(machine, data, {"v": self.chains.v})

    def survey(self, machine: Machine, rows: Tensor, done: int, thorough: bool = False) -> Survey:
        """Find the regions, weigh them, and renew the chains from the draws if those are good."""
        machine = machine.map(Tensor.clone)  # training changes its tensors in place
        if self.exact and not thorough:
            regions = Regions.whole(machine, self.chains.v)
            return Survey(regions, _exact_draws(machine, regions, 1), rows.new_ones(1), len(rows), False)
        exact = within(machine, _AT_THE_END if thorough else _EVERY_SURVEY)
        candidates = [self.chains.v.nan_to_num(0, 0, 0), recombined(machine, rows, _SEARCHES)]
        if exact:
            candidates.append(fresh_draws(machine, _SEARCHES))
        else:  # annealing over the whole space weighs modes badly, but it does find the heavy ones
            count, betas = _SEARCHES * (1 + 3 * thorough), torch.linspace(0, 1, 32 * (1 + 3 * thorough))
            candidates.append(
                anneal_from(machine, base_from(machine, rows[:_SEEDS]), count, betas)[0].state()[0]
            )
        if thorough and not exact:
            candidates += [dispersed(machine, _SEARCHES), recombined(machine, rows, 8 * _SEARCHES)]
        regions = find_regions(machine, from_rows(rows, _SEEDS * (1 + thorough)), torch.cat(candidates))
        regions, sweeps, draws = self._annealed(machine, regions)

        work = self.method.chains * self.method.k  # of one update
        self.interval = max(int(len(draws.v) * sweeps / work / _SHARE), _SOONEST)
        if thorough and exact:
            draws = _exact_draws(machine, regions, 4 * _THOROUGH * _RUNS)
        elif thorough:  # it may take a third as many sweeps as the chains have made, if it can be of use
            runs = min(done * work // (6 * sweeps), _THOROUGH * _RUNS) * (draws.spread <= _GOOD_SPREAD)
            draws = weighted_draws(machine, regions, max(runs, 2 * len(draws.v)), 2 * sweeps, draws)
        good = draws.spread <= (_WORST_SPREAD if self.wary else _GOOD_SPREAD)
        self.interval *= 1 if good else 4  # such a survey gives only log Z
        survey = Survey(
            regions, draws, regions.totals(regions.of(machine, rows)), len(rows), good and len(regions) > 1
        )
        self._renew(machine, survey, first=not done)
        return survey

    def _annealed(self, machine: Machine, fine: Regions) -> tuple[Regions, int, WeightedDraws]:
        """Short runs in the fine regions if those will do, and otherwise longer runs in coarser ones."""
        regions = fine.merged()
        if len(fine) > len(regions):
            draws = weighted_draws(machine, fine, _RUNS, 2 * _SHORTEST)
            if draws.spread <= _GOOD_SPREAD and draws.effective >= _RUNS / 10:
                return fine, 2 * _SHORTEST, draws
        while True:
            runs, tried = _RUNS if len(regions) > 1 else _RUNS // 8, self.sweeps
            draws = weighted_draws(machine, regions, runs, tried)
            # The variance of the log weights falls as one over the sweeps, so one try tells how many are needed.
            wanted = math.ceil(tried * min(max(draws.spread**2, 0.5), 16))
            self.sweeps = min(max(wanted, _SHORTEST), _LONGEST * _RUNS // runs)
            good = draws.spread <= _GOOD_SPREAD
            if good and draws.moves.trace() < 0.6 * len(draws.v):  # runs that leave their region are wasted
                regions = regions.merged(0.7, draws.moves)
            elif good or self.sweeps < 2 * tried:
                return regions, tried, draws

    def _renew(self, machine: Machine, survey: Survey, first: bool) -> None:
        draws, chains, count = survey.draws, self.chains, self.method.chains
        if survey.weighed and not self.exact:
            count = min(max(count, 4 * len(survey.regions)), 2 * count)
            self.chains = WeightedChains.resampled(machine, survey.regions, survey.shares, draws, count)
        elif chains.regions or (first and draws.spread <= _GOOD_SPREAD):
            weights, v = (draws.weights, draws.v) if first else (chains.log_weights.exp(), chains.v)
            self.chains = WeightedChains.plain(v[systematic(weights, count)])
        if not is_small(machine):
            self.landmarks = (
                draws.v[systematic(draws.weights, _LANDMARKS)] if survey.weighed else self.chains.v.clone()
            )

    def state(self) -> Tensors:
        chains = self.chains
        state = {
            "v": chains.v,
            "log_weights": chains.log_weights,
            "sweeps": torch.tensor(self.sweeps),
            "wary": torch.tensor(self.wary),
        }
        if chains.regions and chains.shares is not None:
            state |= prefixed("regions", vars(chains.regions)) | {"shares": chains.shares}
        return state

    def restore(self, state: Tensors, machine: Machine) -> None:
        regions = Regions(**group("regions", state)) if "shares" in state else None
        self.chains = WeightedChains(
            state["v"], state["log_weights"], regions, machine.map(Tensor.clone), state.get("shares")
        )
        self.sweeps, self.wary = int(state["sweeps"]), bool(state["wary"])


def _exact_draws(machine: Machine, regions: Regions, count: int) -> WeightedDraws:
    count = min(count, max(2**24 // machine.visible.width, 1))
    v, log_weight = fresh_draws(machine, count), exact_log_partition(machine) - math.log(count)
    return WeightedDraws(v, regions.of(machine, v), log_weight.expand(count), 0.0, regions.moves)
