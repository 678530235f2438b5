import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from mixing_models import autoregressive, finished, two_modes
from oracle import random_rbm
from pyro.infer import MCMC, RandomWalkKernel

from pyro_rbm import RBM, BlockGibbs, RBMDistribution, VectorizedMCMC, diagnose, exact_mixing
from pyro_rbm.sampling.convergence import correlation_times, standardized


@pytest.mark.parametrize("chains", [1, 4, 100, 257])
@pytest.mark.parametrize("family", ["bernoulli", "gaussian", "categorical"])
def test_an_easy_model_converges(family, chains):
    report = diagnose(finished(random_rbm(family, "spin", 0.3), 100 + 6000 // chains, 50, chains))
    assert report.converged is True
    assert report.burn_in < 10
    assert report.thinning <= 3


@pytest.mark.parametrize("sweeps", [1, 4])
def test_burn_in_and_autocorrelation_time_are_near_the_truth(sweeps):
    rbm, start = two_modes(1.5), torch.zeros(6)
    exact = exact_mixing(rbm)
    report = diagnose(
        finished(BlockGibbs(rbm, sweeps), 600 // sweeps, 600 // sweeps, 256, initial_params={"v": start})
    )
    assert report.converged
    assert 1 / 2 < report.burn_in / exact.mixing_time(start) < 2
    assert 1 / 1.5 < report.autocorrelation_time / (2 * exact.relaxation_time) < 1.5
    assert report.burn_in % sweeps == report.thinning % sweeps == 0


def test_the_summary_and_the_report_give_the_same_effective_sample_sizes(capsys):
    mcmc = finished(two_modes(1.2), 200, 400, 8)
    mcmc.summary()
    printed = {words[0]: words[-2] for words in map(str.split, capsys.readouterr().out.splitlines()) if words}
    for name, row in diagnose(mcmc).series.items():
        assert printed[name] == f"{row.ess:.2f}"


def test_correlation_times_of_a_known_process():
    time, relaxation = correlation_times(standardized(autoregressive(200, 1000, 0.9) + 1e3))
    assert time.item() == pytest.approx(19, rel=0.15)
    assert relaxation.item() == pytest.approx(10, rel=0.3)


def test_a_short_warm_up_is_named_and_its_advice_works():
    mcmc = finished(two_modes(1.3), 250, 0, 512, initial_params={"v": torch.zeros(6)})
    report = diagnose(mcmc)
    assert not report.converged
    assert report.burn_in > 20
    assert "mcmc.extend(250, discard=True)" in report.advice
    mcmc.extend(250, discard=True)
    assert diagnose(mcmc).converged


@pytest.mark.parametrize(("draws", "chains"), [(1, 500), (3, 500), (20, 1)])
def test_a_run_that_cannot_tell_says_so(draws, chains):
    report = diagnose(finished(RBM(5, 3), draws, 0, chains))
    assert not report.converged
    assert not report
    assert "to tell" in str(report)


def test_one_draw_after_a_long_warm_up_is_enough():
    assert diagnose(finished(RBM(5, 3), 1, 50, 200)).converged


def test_series_alone_give_a_verdict():
    assert diagnose(finished(two_modes(0.5), save_params=[])).converged
    assert not diagnose(finished(two_modes(6), save_params=[])).converged


def test_a_mode_that_only_single_units_reveal():
    weight = torch.block_diag(3 * torch.eye(3).repeat_interleave(400, 0), torch.tensor([[30.0]]))
    visible_bias = torch.cat([torch.zeros(1200), torch.tensor([-15.0])])
    rbm = RBM.from_weights(weight, visible_bias, [0.0, 0, 0, -15])
    assert diagnose(finished(rbm, 40, 10)).stuck_units == {"v": [1200], "h": [3]}


def test_a_model_with_one_likely_state_converges():
    rbm = RBM.from_weights(torch.full((4, 3), 60.0), torch.full((4,), 60.0), torch.full((3,), 60.0))
    report = diagnose(finished(rbm, chains=4))
    assert report.converged
    assert report.saturated_units == {"v": [0, 1, 2, 3], "h": [0, 1, 2]}


@pytest.mark.parametrize("names", [None, ["v"], ["h"]])
def test_stock_draws_get_a_burn_in_and_leave_the_random_numbers_alone(names):
    mcmc = MCMC(BlockGibbs(two_modes(0.7)), 600, 50, disable_progbar=True, save_params=names)
    mcmc.run()
    before, report = torch.get_rng_state(), diagnose(mcmc)
    assert report.converged
    assert 1 <= report.burn_in < 20
    assert torch.equal(before, torch.get_rng_state())
    assert str(diagnose(mcmc)) == str(report)


def test_a_kernel_that_is_reused_for_parallel_chains_is_judged_by_its_latest_model(monkeypatch):
    if torch.cuda.is_initialized():
        pytest.skip("CUDA does not survive a fork")
    monkeypatch.setattr(torch.multiprocessing, "cpu_count", lambda: 3)

    def model(bias):
        pyro.sample("v", RBMDistribution(dist.Bernoulli(logits=torch.full((3,), bias)), 2, torch.zeros(3, 2)))

    kernel = BlockGibbs(model)
    for bias in (-1.0, 1.0):
        mcmc = MCMC(kernel, 300, 20, num_chains=2, mp_context="fork", disable_progbar=True)
        mcmc.run(bias)
    report = diagnose(mcmc)
    expected = -bias * mcmc.get_samples()["v"].sum(1).mean() - 2 * math.log(2)
    assert report.series["free_energy"].mean == pytest.approx(float(expected), abs=1e-4)
    assert "which agree" in str(report)


@pytest.mark.parametrize(("coupling", "mixes"), [(0.5, True), (6, False)])
def test_missing_units_in_a_plate(coupling, mixes):
    data = torch.full((3, 6), torch.nan)
    data[0, :2], data[1, 3:] = torch.tensor([0.0, 1]), 1
    mcmc = VectorizedMCMC(BlockGibbs(two_modes(coupling)), 100, 100, num_chains=32)
    mcmc.run(data)
    report = diagnose(mcmc)
    assert report.converged is mixes
    assert not {0, 1, 9, 10, 11} & {*report.saturated_units.get("v", ()), *report.stuck_units.get("v", ())}


@pytest.mark.parametrize(("coupling", "mixes"), [(0.3, True), (4, False)])
def test_a_hand_written_energy(coupling, mixes):
    def model():
        a = pyro.sample("a", dist.Bernoulli(logits=torch.zeros(6)).to_event(1))
        b = pyro.sample("b", dist.Bernoulli(logits=torch.zeros(5)).to_event(1))
        pyro.factor("pairs", coupling * (a - 0.5).sum(-1) * (b - 0.5).sum(-1) + 0.1 * a[..., :3].prod(-1))

    report = diagnose(finished(model, 60, 30, 32, save_params=[]))
    assert report.converged is mixes
    assert {"energy", "a_mean"} < report.series.keys()


def test_one_chain_of_another_packages_kernel_cannot_be_checked():
    mcmc = MCMC(
        RandomWalkKernel(lambda: pyro.sample("x", dist.Normal(0.0, 1.0)), 2.4), 1500, 0, disable_progbar=True
    )
    mcmc.run()
    report = diagnose(mcmc)
    assert not report.converged
    assert "missed a mode" in report.problems[-1]


def test_the_report_prints_and_escapes_names():
    report = diagnose(finished(two_modes(6)), series={"<b>&": lambda sites: sites["v"][:, 0]})
    text, html = str(report), report._repr_html_()
    assert text.startswith("Not converged: 64 chains of 100 draws")
    assert "<b>&" in text
    assert "&lt;b&gt;&amp;" in html
    assert "<b>" not in html


def test_a_short_run_in_the_main_mode_has_not_seen_a_slow_minor_one():
    rbm = two_modes(2.1, tilt=0.6)
    assert exact_mixing(rbm).relaxation_time > 100
    report = diagnose(finished(rbm, 80, 0, 4, initial_params={"v": torch.ones(6)}))
    assert not report.converged
    assert "fresh chains" in report.problems[0]
