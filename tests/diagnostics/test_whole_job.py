"""Every kernel through the driver, the bridge, the report and the dashboard, on each device."""

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import pytest
import torch
from mixing_models import finished, two_modes

from pyro_rbm import (
    DBN,
    GibbsNUTS,
    ParallelTempering,
    RBMDistribution,
    coupling_bound,
    diagnose,
    exact_mixing,
    plots,
    to_arviz,
)
from pyro_rbm.partition.draws import independent_draws

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_everything_follows_the_models_device(device):
    easy, hard = two_modes(0.8).to(device), two_modes(6).to(device)
    mcmc = finished(easy, 200, "auto", 8, series={"first": lambda sites: sites["v"][:, 0]})
    assert mcmc.get_samples(5)["v"].device.type == device
    assert diagnose(mcmc).converged
    assert to_arviz(mcmc).posterior["first"].shape == (8, 200)
    mcmc.summary()
    for figure in (plots.dashboard(mcmc), plots.film_strip(mcmc), plots.energy_landscape(easy)):
        plt.close(figure)
    assert not diagnose(finished(hard)).converged
    assert diagnose(finished(ParallelTempering(hard), 200, 200)).converged
    assert abs(independent_draws(hard.machine(), 400, tempering=True).mean() - 0.5) < 0.1
    assert coupling_bound(easy, [0] * 6, lag=50).mixing_time() >= exact_mixing(easy).mixing_time([0] * 6) - 1


def test_a_belief_net():
    mcmc = finished(DBN([6, 5, 4]), 50, "auto", 8)
    assert diagnose(mcmc).converged
    assert to_arviz(mcmc).posterior["v"].shape == (8, 50, 6)


def test_discrete_and_continuous_sites_together():
    def model():
        bias = pyro.sample("bias", dist.Normal(0.0, 0.3))
        pyro.sample("v", RBMDistribution(dist.Bernoulli(logits=bias.expand(3)), 2, torch.zeros(3, 2)))

    mcmc = finished(GibbsNUTS(model), 10, 10, 4)
    report = diagnose(mcmc)
    assert "too few to tell" in " ".join(report.problems)
    assert {"energy", "bias", "v_0"} < report.series.keys()
    assert to_arviz(mcmc).sample_stats["acceptance_rate"].shape == (4, 10)
