import numpy as np
import pytest
import torch
from oracle import FAMILIES, SIGNIFICANCE, Truth, as_numpy, p_value, random_rbm
from planted import two_modes

from pyro_rbm import RBM, NotConvergedError, classify, fit, fit_exact, gibbs, impute, log_likelihood, sample
from pyro_rbm.partition import incomplete_rows
from pyro_rbm.sampling import imputation

NAN = float("nan")


@pytest.fixture(params=["enumeration", "annealing"])
def route(request, monkeypatch):
    if request.param == "annealing":
        monkeypatch.setattr(incomplete_rows, "_ENUMERATED", 0)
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
    monkeypatch.setattr(incomplete_rows, "_ENUMERATED", 0)
    assert (impute(rbm, rows) - exact).abs().max() < 4 * 0.01
    monkeypatch.setattr(imputation, "_BUDGET", 1000)
    with pytest.raises(NotConvergedError, match="larger tolerance"):
        impute(rbm, rows)


@pytest.mark.parametrize("visible", ["bernoulli", "mixed", "table"])
def test_the_likelihood_of_an_incomplete_row_is_that_of_its_known_units(visible):
    rbm = random_rbm(visible, "categorical", temperature=1.2)
    truth = Truth(rbm)
    state, measure = truth.p_v.argmax(), (truth.p_v / np.exp(truth.log_prob)).max()
    size = truth.v.shape[1]
    rows = np.where((np.arange(2**size - 1)[:, None] >> np.arange(size)) % 2, NAN, truth.v[state])
    masses = [truth.p_v[(np.isnan(row) | np.isclose(truth.v, row)).all(1)].sum() for row in rows]
    expected = np.log(masses / np.where(np.isnan(rows[:, 0]), 1, measure))  # the first unit may be on a grid
    np.testing.assert_allclose([log_likelihood(rbm, row).value for row in rows], expected, atol=1e-4)
    with_a_blank = np.vstack([rows, np.full(size, NAN)])
    assert log_likelihood(rbm, with_a_blank).value == pytest.approx(expected.mean(), abs=1e-4)
    annealed = log_likelihood(rbm, rows, "ais")
    assert annealed.lower < expected.mean() < annealed.upper


def test_incomplete_rows_are_refused_where_they_have_no_exact_likelihood():
    with pytest.raises(ValueError, match="complete rows"):
        log_likelihood(RBM(3, 40), [[NAN, 0, 1]])
    with pytest.raises(ValueError, match="Every cell"):
        log_likelihood(RBM(2, 2), [[NAN, NAN]])


def test_incomplete_rows_serve_exact_training_and_validation():
    source = random_rbm("table", 2, spread=1.5)
    data, rbm = sample(source, 3000), RBM(FAMILIES["table"](), 2)
    gappy = data.clone()
    gappy[(data[:, 1] == 0) & (torch.rand(3000) < 0.7), 0] = NAN  # missing at random, not completely so
    history = fit_exact(rbm, gappy, iterations=100)
    assert history["log_likelihood"][-1] == pytest.approx(log_likelihood(rbm, gappy).value, abs=1e-4)
    assert log_likelihood(rbm, data).value > log_likelihood(source, data).value - 0.01
    history = fit(rbm, gappy, validation=gappy, updates=2, learning_rate=0)
    assert history["validation"][-1] == pytest.approx(log_likelihood(rbm, gappy).value, abs=1e-4)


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


@pytest.mark.parametrize("label", [0, 1])
def test_classification_sums_out_the_gaps(label, route):
    rbm = random_rbm("mixed", 3, spread=1.5)
    truth, rows = Truth(rbm), np.array([[NAN, NAN, 1], [1, 2, NAN], [0, 1, -1]])
    hidden = np.where(np.arange(3) == label, NAN, rows)
    expected = [np.bincount(truth.v[:, label].astype(int), conditional(truth, row)) for row in hidden]
    allowed = 5 * 0.02 if route == "annealing" else 1e-5
    np.testing.assert_allclose(classify(rbm, rows, label, tolerance=0.02), expected, atol=allowed)


def test_a_request_that_cannot_fit_is_refused():
    with pytest.raises(MemoryError, match="GiB.*fewer"):
        sample(RBM(784, 10), 10**10)
