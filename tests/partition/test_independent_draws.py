"""Large models whose modes no Gibbs chain crosses between."""

import numpy as np
import pytest
import torch
from planted import side_by_side, switches
from scipy.special import expit, softmax

from pyro_rbm import RBM, NotConvergedError, impute, log_partition, sample
from pyro_rbm.partition import ais, draws
from pyro_rbm.sampling.clusters import nearest
from pyro_rbm.sampling.importance import systematic, weighted_draws
from pyro_rbm.sampling.regions import Regions, find_regions

ODDS = torch.tensor([1.5, -2.0])


def settings(v):
    return v[:, :80].unflatten(1, (2, 40)).mean(2) > 0.5


def assert_right_odds(on, odds=ODDS):
    # Resampling doubles the variance of independent draws at most.
    error = (2 * odds.sigmoid() * (-odds).sigmoid() / len(on)).sqrt()
    assert ((on.float().mean(0) - odds.sigmoid()).abs() < 4 * error).all()


def test_sample_needs_no_options():
    rbm, _ = switches(ODDS.tolist())
    assert_right_odds(settings(sample(rbm, 3000)))
    assert_right_odds(settings(rbm.distribution().sample((1000,))))


def test_single_draws_are_right_too():
    rbm, _ = switches(ODDS.tolist())
    assert_right_odds(settings(torch.cat([sample(rbm, 1) for _ in range(150)])))


def test_a_condition_keeps_the_odds_of_the_other_modes():
    rbm, _ = switches(ODDS.tolist())
    on = settings(sample(rbm, 1000, given=dict.fromkeys(range(30), 0)))
    assert not on[:, 0].any()
    assert_right_odds(on[:, 1:], ODDS[1:])


def test_log_z_is_tight_and_right():
    rbm, truth = switches(ODDS.tolist())
    z = log_partition(rbm)
    assert z.lower <= truth <= z.upper
    assert z.width <= 0.3


def test_regions_are_the_modes():
    machine = switches(ODDS.tolist())[0].machine()
    corners = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]]).repeat_interleave(40, 1)
    corners = torch.nn.functional.pad(corners, (0, 1))
    regions = find_regions(machine, corners[:3].repeat(30, 1), corners[3:]).merged()
    assert len(regions) == len(regions.of(machine, corners).unique()) == 4


def test_any_regions_give_an_unbiased_z():
    rbm = RBM.from_weights(0.7 * torch.randn(8, 5), torch.randn(8), torch.randn(5))
    machine, members = rbm.machine(), sample(rbm, 200)
    centres = members.unique(dim=0)[::7][:3]
    arbitrary = Regions(centres, torch.arange(3), members, nearest(members, centres), torch.eye(3))
    made = weighted_draws(machine, arbitrary, 20_000, 5)
    assert made.moves.trace() < 0.8 * len(made.v)
    assert abs(made.log_partition - log_partition(rbm).value) < 4 * made.error < 0.2


def test_systematic_resampling_is_right_within_one():
    probabilities = torch.rand(50)
    counts = torch.bincount(systematic(probabilities, 1000), minlength=50)
    assert (counts - 1000 * probabilities / probabilities.sum()).abs().max() < 1


def test_a_model_that_nothing_can_sample_is_refused(monkeypatch):
    monkeypatch.setattr(draws, "_WIDEST", 1e-9)
    monkeypatch.setattr("pyro_rbm.sampling.draws._TEMPERED_BUDGET", 32)
    monkeypatch.setattr(draws, "affordable_sweeps", lambda *_: 256)
    rbm, _ = switches([0.3, -0.2, 0.1])
    with pytest.raises(NotConvergedError, match=r"data=.*ParallelTempering.*sweeps="):
        sample(rbm, 1)
    with pytest.raises(NotConvergedError, match="annealing did not agree"):
        impute(rbm, torch.full((1, 121), torch.nan))
    assert sample(rbm, 3, sweeps=5).shape == (3, 121)


@pytest.mark.parametrize("seed", [1, 2, 3, 4, 5])
def test_impute_on_a_cold_model_is_right_or_refused(seed):
    random, hidden = np.random.default_rng(seed), (np.arange(32)[:, None] >> np.arange(5)) & 1
    pieces, right = [], []
    for _ in range(8):
        w = np.clip(300 * random.normal(size=(6, 5)), -600, 600)
        b, c = 5 * random.normal(size=6) - w.sum(1) / 2, 5 * random.normal(size=5) - w.sum(0) / 2
        pieces.append(RBM.from_weights(w, b, c))
        right.append(softmax(hidden @ c + np.logaddexp(0, hidden @ w.T + b).sum(1)) @ expit(hidden @ w.T + b))
    try:
        means = impute(side_by_side(pieces).float(), torch.full((1, 48), torch.nan))[0].numpy()
    except NotConvergedError:
        return
    assert abs(means - np.concatenate(right)).max() < 0.05


def test_a_heap_of_light_modes_does_not_widen_the_interval():
    rbm, truth = switches([-8.0] * 6)
    machine = rbm.machine()
    patterns = torch.nn.functional.pad(torch.eye(7)[:, 1:].repeat_interleave(40, 1), (0, 1))
    labels = torch.tensor([0] + [1] * 6)
    heaped = Regions(patterns, labels, patterns.repeat(8, 1), labels.repeat(8), torch.eye(2).long())
    z = ais._both_ways(machine, heaped, 200, 32, None, lambda sweeps: None).estimate
    assert z.lower <= truth <= z.upper < z.lower + 1
