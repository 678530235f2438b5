import numpy as np
import pytest
import torch
from oracle import SIGNIFICANCE, Truth, as_numpy, p_value, random_rbm
from test_partition import two_modes

from pyro_rbm import RBM, NotConvergedError, classify, gibbs, impute, predict, sample
from pyro_rbm.sampling import imputation

NAN = float("nan")


@pytest.fixture(params=["enumeration", "annealing"])
def route(request, monkeypatch):
    if request.param == "annealing":
        monkeypatch.setattr(predict, "_ENUMERATED", 0)
    return request.param


def conditional(truth, row):
    law = truth.p_v * (np.isnan(row) | np.isclose(truth.v, row)).all(1)
    return law / law.sum()


@pytest.mark.parametrize("visible", ["bernoulli", "spin", "gaussian"])
def test_means_match_enumeration_for_every_pattern(visible, route):
    rbm = random_rbm(visible, 3, temperature=1.2)
    truth = Truth(rbm)
    size = truth.v.shape[1]
    rows = np.where((np.arange(2**size)[:, None] >> np.arange(size)) % 2, NAN, truth.v[truth.p_v.argmax()])
    laws = np.array([conditional(truth, row) for row in rows])
    means = laws @ truth.v
    unit = 2 * np.sqrt(laws @ truth.v**2 - means**2 + 1e-9) if visible == "gaussian" else 1
    allowed = 1e-4 + (4 * 0.01 * unit if route == "annealing" else 0)
    assert (np.abs(as_numpy(impute(rbm, rows)) - means) <= allowed).all()


@pytest.mark.usefixtures("route")
def test_draws_follow_the_conditional_and_labels_are_the_likeliest():
    rbm, row = random_rbm("mixed", 3), np.array([NAN, NAN, -1.0])
    truth = Truth(rbm)
    law = conditional(truth, row)
    assert p_value(impute(rbm, np.tile(row, (2000, 1)), draw=True), truth.v, law) > SIGNIFICANCE
    assert impute(rbm, row)[1] == np.bincount(truth.v[:, 1].astype(int), law).argmax()


def test_modes_that_clamped_chains_cannot_cross_are_weighed_rightly(monkeypatch):
    rbm = two_modes(30, 8, 2.0, 1.0, seed=0)
    rows = sample(rbm, 1).repeat(2, 1)
    rows[:, 1:], rows[0, 0] = NAN, NAN
    exact = impute(rbm, rows)
    assert 0.1 < exact[0, 1] < 0.45 or 0.55 < exact[0, 1] < 0.9
    monkeypatch.setattr(predict, "_ENUMERATED", 0)
    assert (impute(rbm, rows) - exact).abs().max() < 4 * 0.01
    monkeypatch.setattr(imputation, "_BUDGET", 1000)
    with pytest.raises(NotConvergedError, match="larger tolerance"):
        impute(rbm, rows)


def test_gibbs_clamps_what_is_known():
    rbm, row = random_rbm("mixed", 3), np.array([NAN, 2.0, NAN])
    truth = Truth(rbm)
    by_nan, _ = gibbs(rbm, np.tile(row, (20_000, 1)), 30)
    by_mask, _ = gibbs(rbm, torch.tensor([0, 2, 1]).expand(100, 200, 3), 30, clamp=[False, True, False])
    assert by_mask.shape == (100, 200, 3)
    for draws in (
        by_nan,
        by_mask,
        sample(rbm, 20_000, given={1: 2}),
        sample(rbm, 20_000, given=row, sweeps=30),
    ):
        assert p_value(draws, truth.v, conditional(truth, row)) > SIGNIFICANCE
    with pytest.raises(ValueError, match="boolean mask"):
        gibbs(rbm, [0, 2, 1], clamp=[1, 2])


def test_classification_is_exact():
    rbm = random_rbm("mixed", "gaussian", spread=0.5, temperature=1.5)
    truth = Truth(rbm)
    expected = [
        np.bincount(truth.v[:, 1].astype(int), conditional(truth, [a, NAN, b])) for a, _, b in truth.v
    ]
    np.testing.assert_allclose(classify(rbm, truth.v, label=1), expected, atol=1e-5)
    np.testing.assert_allclose(classify(rbm, truth.v[:, [0, 2]], label=1), expected, atol=1e-5)
    with pytest.raises(ValueError, match="no visible unit 7"):
        classify(rbm, truth.v, label=7)


def test_a_request_that_cannot_fit_is_refused():
    with pytest.raises(MemoryError, match="GiB.*fewer"):
        sample(RBM(784, 10), 10**10)
