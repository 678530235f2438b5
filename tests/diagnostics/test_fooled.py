"""The ways in which plain R-hat and ESS mislead. Each test shows ArviZ's answer, and then ours."""

import math

import pytest
import torch
from mixing_models import autoregressive, finished, two_modes
from oracle import random_rbm
from pyro.infer import MCMC

from pyro_rbm import RBM, BlockGibbs, diagnose, nested_rhat
from pyro_rbm.diagnostics.bridge import rank_rhat
from pyro_rbm.sampling.convergence import examine


def failed(series, superchains):
    return {check for check, mask in examine(series, superchains).failures.items() if mask.any()}


def overwrite(mcmc, unit, value):
    for _, draws in mcmc.finished.stretches:
        draws.sites["v"][..., unit] = value


@pytest.mark.parametrize("driver", ["vectorized", "stock"])
def test_two_modes_with_every_chain_started_in_one(driver):
    rbm, start = two_modes(0.6, 20, 20), torch.zeros(20)
    if driver == "stock":
        mcmc = MCMC(BlockGibbs(rbm), 1000, 100, initial_params={"v": start}, disable_progbar=True)
        mcmc.run()
    else:
        mcmc = finished(rbm, 1000, 100, 4, initial_params={"v": start})
    report = diagnose(mcmc)
    assert mcmc.get_samples()["v"].mean() < 0.01  # the truth is 0.5
    assert not report.series["free_energy"].rhat > 1.01
    assert report.series["free_energy"].ess > 700
    assert (report.converged, report.burn_in) == (False, None)
    assert "dispersed starts" in report.problems[0]
    assert "ParallelTempering" in report.advice


def test_different_starts_in_one_mode_are_no_better():
    starts = (torch.rand(64, 20) < 0.15).float()
    assert not diagnose(finished(two_modes(0.6, 20, 20), initial_params={"v": starts})).converged


def test_a_constant_unit_is_saturated_only_if_its_conditional_says_so():
    rbm = random_rbm(5, 3, 0.3)
    rbm.visible_bias.data[0] = -60
    mcmc = finished(rbm)
    assert math.isnan(rank_rhat(mcmc.get_samples(group_by_chain=True)["v"][..., 0]))
    report = diagnose(mcmc)
    assert (report.converged, report.saturated_units, report.stuck_units) == (True, {"v": [0]}, {})
    overwrite(mcmc, 3, 1)
    report = diagnose(mcmc)
    assert (report.converged, report.stuck_units) == (False, {"v": [3]})


def test_one_flip_in_4000_draws():
    rbm = random_rbm(5, 3, 0.3)
    rbm.visible_bias.data[0] = -9
    mcmc = finished(rbm, 1000, 10, 4)
    for unit, harmless in ((0, True), (1, False)):
        overwrite(mcmc, unit, 0)
        mcmc.finished.stretches[-1][1].sites["v"][2, 500, unit] = 1
        assert rank_rhat(mcmc.get_samples(group_by_chain=True)["v"][..., unit]) < 1.001
        assert diagnose(mcmc).converged is harmless


@pytest.mark.parametrize("chains", [2, 4, 64])
def test_chains_frozen_at_different_values(chains):
    starts = (torch.arange(chains) % 2)[:, None].expand(-1, 6)
    report = diagnose(finished(two_modes(20), chains=chains, initial_params={"v": starts}))
    assert (report.converged, report.stuck_units["v"]) == (False, list(range(6)))
    assert "ParallelTempering" in report.advice


def test_one_chain_in_256_stuck_far_away():
    series, superchains = torch.randn(256, 200, 1), torch.arange(256) // 8
    assert not failed(series, superchains)
    series[77] += 3
    assert rank_rhat(series[..., 0]) < 1.02
    assert nested_rhat(series[..., 0], superchains) < 1.01
    assert failed(series, superchains) == {"memory", "outlier"}

    starts = torch.zeros(256, 20)
    starts[77] = 1
    report = diagnose(finished(two_modes(0.6, 20, 20), chains=len(starts), initial_params={"v": starts}))
    assert "memory" in report.series["visible_mean"].failed


def test_nested_rhat_with_arbitrary_groups():
    mode = torch.arange(1024) % 2
    series, arbitrary = torch.randn(1024, 20, 1) + 10 * mode[:, None, None], torch.arange(1024) // 128
    assert nested_rhat(series[..., 0], arbitrary) < 1.001
    assert "memory" in failed(series, arbitrary)
    assert "starts" in failed(series, mode)
    report = diagnose(finished(two_modes(0.6, 20, 20), 20, 20, 256))
    assert report.series["visible_mean"].nested_rhat > 2


def test_many_short_stationary_chains_raise_no_alarm():
    series = autoregressive(1024, 50, 0.9)
    assert rank_rhat(series[..., 0]) > 1.3
    assert not failed(series, torch.arange(1024) // 16)
    report = diagnose(finished(two_modes(1.3), 20, 300, 1024))
    assert report.series["visible_mean"].rhat > 1.3
    assert report.converged


def test_a_common_drift_is_seen_although_all_chains_agree():
    series = torch.randn(256, 200, 1) + torch.linspace(0, 0.2, 200)[:, None]
    assert rank_rhat(series[..., 0]) < 1.01
    assert failed(series, torch.arange(256) // 8) == {"drift"}


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_nan_never_passes(bad):
    def once(sites):
        return sites["v"].sum(1).index_fill(0, torch.tensor(len(sites["v"]) - 1), bad)

    mcmc = finished(RBM(5, 3))
    assert diagnose(mcmc).converged
    for function in (once, lambda sites: sites["v"][:, 0] + bad):
        report = diagnose(mcmc, series={"mine": function})
        assert (report.converged, report.burn_in, report.series["mine"].failed) == (False, None, ("finite",))
