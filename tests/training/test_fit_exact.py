import copy

import numpy as np
import pytest
import torch
from oracle import random_rbm

from pyro_rbm import RBM, GaussianLayer, fit_exact, log_likelihood, sample

DECAY = 0.01


@pytest.fixture(scope="module")
def problem():
    """Data, a model at a strict maximum, and a start near it."""
    torch.manual_seed(0)
    data, best = sample(random_rbm(5, 2, spread=2.5, seed=3), 500), RBM(5, 1).double()
    history = fit_exact(best, data, "newton", weight_decay=DECAY, tolerance=1e-12)
    near = copy.deepcopy(best)
    near.weight.data += 0.1 * torch.randn_like(near.weight)
    return data, history, near


def norms(problem, optimizer, **options):
    data, _, near = problem
    return np.array(
        fit_exact(copy.deepcopy(near), data, optimizer, weight_decay=DECAY, **options)["gradient_norm"]
    )


@pytest.mark.parametrize("optimizer", ["gradient", "newton", "sr1", "lbfgs"])
def test_every_optimiser_reaches_a_maximum(problem, optimizer):
    data, best, near = problem
    for rbm in (RBM(5, 1).double(), copy.deepcopy(near)):
        history = fit_exact(rbm, data, optimizer, weight_decay=DECAY, iterations=3000, tolerance=1e-5)
        assert history.stopped == "the tolerance"
        assert history["log_likelihood"][-1] == pytest.approx(log_likelihood(rbm, data).value, abs=1e-9)
        assert (np.diff(history["objective"]) > -1e-12).all()
    # A fresh start may find another local maximum; one near this maximum must not.
    assert history["objective"][-1] == pytest.approx(best["objective"][-1], abs=1e-6)


def test_the_history_shows_the_three_rates(problem):
    linear, superlinear, quadratic = (
        norms(problem, name, iterations=300) for name in ("gradient", "sr1", "newton")
    )
    ratios = linear[-50:] / linear[-51:-1]
    assert 0.9 < ratios.min() <= ratios.max() < ratios.min() + 0.002
    half = len(superlinear) // 2
    assert superlinear[-1] < 1e-7
    assert superlinear[-1] / superlinear[half] < 0.1 * superlinear[half] / superlinear[0]
    assert len(quadratic) <= 6
    assert np.log(quadratic[-1] / quadratic[-2]) / np.log(quadratic[-2] / quadratic[-3]) > 1.7


def test_gradient_ascent_diverges_just_beyond_the_critical_step(problem):
    critical = problem[1].critical_step
    assert norms(problem, "gradient", step_size=0.95 * critical, iterations=400)[-1] < 1e-4
    assert norms(problem, "gradient", step_size=1.05 * critical, iterations=400)[-1] > 1e-2


def test_raw_real_data_and_a_temperature():
    source = random_rbm("gaussian", 1, spread=2.0)
    data, rbm = 1000 + 50 * sample(source, 3000), RBM(GaussianLayer(2), 1, temperature=2.0)
    fit_exact(rbm, data)
    truth = log_likelihood(source, (data - 1000) / 50).value - 2 * np.log(50)
    assert truth - 1e-3 < log_likelihood(rbm, data).value < truth + 0.01


def test_a_gaussian_pair_stays_proper_and_finds_the_covariance():
    data = torch.randn(2000, 2) @ torch.tensor([[1.0, 0.9], [0.0, 0.5]])
    rbm = RBM(GaussianLayer(2), GaussianLayer(1))
    fit_exact(rbm, data, "newton")
    best = -np.log(np.linalg.det(2 * np.pi * np.e * np.cov(data.T, bias=True))) / 2
    assert log_likelihood(rbm, data).value == pytest.approx(best, abs=1e-4)


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ((100, 100), {}, "Use fit"),
        ((784, 8), {"optimizer": "newton"}, "lbfgs"),
        ((2, 2), {"optimizer": "adam"}, "must be"),
    ],
)
def test_refusals(sizes, options, message):
    with pytest.raises(ValueError, match=message):
        fit_exact(RBM(*sizes), torch.zeros(2, sizes[0]), **options)
