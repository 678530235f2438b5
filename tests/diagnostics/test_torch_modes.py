"""The caller's torch modes change no diagnosis and break no picture."""

import sys
from contextlib import contextmanager
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import torch
from mixing_models import finished, two_modes
from pyro.infer import MCMC

from pyro_rbm import BlockGibbs, compare, coupling_bound, diagnose, exact_mixing, nested_rhat, plots, to_arviz
from pyro_rbm._util.randomness import seeded

sys.path.append(str(Path(__file__).parents[1] / "backends/cuda"))
from fake_device import second_device


@contextmanager
def default_device():
    with second_device() as device, torch.device(device):
        yield


@pytest.mark.parametrize("mode", [default_device, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_results_do_not_depend_on_the_mode(mode):
    rbm, rows = two_modes(0.7), torch.rand(40, 6).round()
    mcmc, stock = finished(rbm, 100, 30, 8), MCMC(BlockGibbs(rbm), 30, 10, disable_progbar=True)
    stock.run()

    def results():
        with seeded(1, torch.device("cpu")):
            bound, exact = coupling_bound(rbm, pairs=10, lag=10), exact_mixing(rbm)
        idata = to_arviz(mcmc)
        return [
            str(diagnose(mcmc)),
            str(bound),
            str(compare(rows, rows[:20])),
            exact.total_variation(3, [0] * 6).tolist(),
            exact.transition.tolist(),
            exact.mixing_time(),
            to_arviz(stock).posterior["energy"].values.tolist(),
            nested_rhat(idata.posterior["energy"], [0, 1] * 4),
        ]

    expected = results()
    with mode():
        assert results() == expected
        for figure in (
            plots.dashboard(mcmc),
            plots.film_strip(mcmc),
            plots.filters(rbm),
            plots.samples(rows.tolist()),
            plots.principal_components(rows, rows),
            plots.energy_landscape(rbm),
        ):
            plt.close(figure)
