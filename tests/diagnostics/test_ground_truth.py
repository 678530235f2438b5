import math

import numpy as np
import pytest
import torch
from mixing_models import two_modes
from oracle import SIGNIFICANCE, Truth, p_value, random_rbm, state_index
from scipy import stats

from pyro_rbm import RBM, GaussianLayer, coupling_bound, exact_mixing
from pyro_rbm.diagnostics import transition_matrix
from pyro_rbm.diagnostics.coupling import _draw_together


@pytest.mark.parametrize(
    ("visible", "hidden"), [(4, 2), (2, 4), ("categorical", "spin"), ("mixed", "bernoulli")]
)
def test_exact_mixing_agrees_with_enumeration(visible, hidden):
    rbm = random_rbm(visible, hidden, 3.0, temperature=1.3, dtype=torch.float64)
    truth, exact = Truth(rbm), exact_mixing(rbm)
    order = state_index(exact.states, truth.v)
    transition, stationary = truth.transition()[np.ix_(order, order)], truth.p_v[order]
    np.testing.assert_allclose(exact.transition, transition, atol=1e-12)
    np.testing.assert_allclose(exact.stationary, stationary, atol=1e-12)
    assert exact.spectral_gap == pytest.approx(1 - np.sort(np.linalg.eigvals(transition).real)[-2])
    for start in range(len(order)):
        expected = [
            abs(np.linalg.matrix_power(transition, n)[start] - stationary).sum() / 2 for n in range(6)
        ]
        distances = exact.total_variation(300, exact.states[start])
        np.testing.assert_allclose(distances[:6], expected, atol=1e-12)
        if distances[-1] < 0.02:
            assert exact.mixing_time(exact.states[start], 0.02) == (distances >= 0.02).sum()


@pytest.mark.parametrize("scale", [0.0, 1.0, 8.0])
@pytest.mark.parametrize("sizes", [(6, 7), (7, 6)])
def test_a_large_model_has_its_gap_without_the_whole_spectrum(sizes, scale, monkeypatch):
    rbm = random_rbm(*sizes, scale, dtype=torch.float64)
    whole = exact_mixing(rbm)
    gap, transition = whole.spectral_gap, whole.transition
    monkeypatch.setattr(transition_matrix, "_DENSE_STATES", 8)
    monkeypatch.setattr(transition_matrix, "_MULTIPLY_ADDS", 2**16)
    monkeypatch.setattr(torch.linalg, "eigvalsh", None)
    assert exact_mixing(rbm).spectral_gap == pytest.approx(gap, abs=1e-12)
    torch.testing.assert_close(exact_mixing(rbm).transition, transition)


def test_separated_modes_take_long():
    exact = exact_mixing(two_modes(4))
    expected = exact.relaxation_time * math.log(0.5 / 0.05)
    assert exact.mixing_time(torch.zeros(6)) == pytest.approx(expected, rel=0.01)
    assert expected > 10**6
    assert exact.mixing_time() < 5  # a uniform start is symmetric already
    assert exact_mixing(two_modes(60)).mixing_time(torch.zeros(6)) == math.inf


@pytest.mark.parametrize("rbm", [RBM(784, 500), RBM(GaussianLayer(2), 2)])
def test_a_model_that_cannot_be_listed_is_refused(rbm):
    with pytest.raises(ValueError, match="coupling_bound"):
        exact_mixing(rbm)


@pytest.mark.parametrize("lag", [5, 200])
def test_the_coupling_bound_lies_above_the_truth_and_near_it(lag):
    rbm, start, pairs = two_modes(1.2), torch.zeros(6), 2000
    bound, exact = coupling_bound(rbm, start, pairs=pairs, lag=lag), exact_mixing(rbm)
    error = 4 * max(1, exact.relaxation_time / lag) / pairs**0.5
    assert (bound.total_variation(60) > exact.total_variation(60, start) - error).all()
    assert exact.mixing_time(start) * 0.8 < bound.mixing_time() < exact.mixing_time(start) * 3


def test_coupled_draws_keep_their_own_laws():
    fields = torch.tensor([[0.0], [1.0]])[:, None].expand(2, 5000, 1)
    first, second = _draw_together(GaussianLayer(1), fields)[..., 0]
    assert stats.kstest(first, "norm").pvalue > SIGNIFICANCE < stats.kstest(second - 1, "norm").pvalue
    assert stats.binomtest(int((first == second).sum()), 5000, 2 * stats.norm.cdf(-0.5)).pvalue > SIGNIFICANCE
    for bits, field in zip(_draw_together(RBM(1, 1).visible, fields), (0, 1)):
        assert p_value(bits, np.array([[0], [1]]), np.exp([0, field])) > SIGNIFICANCE


def test_real_units_meet_too():
    assert coupling_bound(random_rbm("gaussian", "gaussian"), lag=20).mixing_time() < 20


def test_pairs_that_do_not_meet_give_no_bound():
    bound = coupling_bound(two_modes(6), pairs=20, lag=10, max_sweeps=50)
    assert (bound.met, bound.mixing_time()) == (False, None)
    assert (bound.total_variation(100) == 1).all()
    assert "did not meet in 50 sweeps" in str(bound)
