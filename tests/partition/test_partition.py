import numpy as np
import pytest
import torch
from custom import BinomialLayer, PoissonLayer
from oracle import FAMILIES, SIGNIFICANCE, Truth, as_numpy, p_value, random_rbm
from planted import side_by_side, two_modes
from scipy import stats

from pyro_rbm import (
    AIS,
    RBM,
    GaussianLayer,
    log_likelihood,
    log_partition,
    pseudo_log_likelihood,
    sample,
    use_backend,
)
from pyro_rbm.partition import bracket, enumeration, exact

PAIRINGS = [
    (v, h)
    for v in FAMILIES
    for h in ("bernoulli", "categorical", "gaussian")
    if (v, h) != ("table", "gaussian")
]


@pytest.fixture(params=["direct", "numba", "reference"])
def route(request, monkeypatch):
    """Each way in which an exact answer is computed."""
    if request.param != "direct":
        monkeypatch.setattr(exact, "_DIRECT", 0)
        monkeypatch.setattr(
            exact,
            "_enumeration",
            lambda m, progress=False: enumeration.Enumeration(m.map(torch.Tensor.double)),
        )
        monkeypatch.setattr(enumeration, "_TABLE", 6)
        monkeypatch.setattr(enumeration, "_SECOND_FIELDS", 12)
    with use_backend(None if request.param == "direct" else request.param):
        yield


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize(("visible", "hidden"), PAIRINGS)
def test_exact_answers(visible, hidden):
    rbm = random_rbm(visible, hidden, spread=0.7, temperature=1.4)
    truth, z = Truth(rbm), log_partition(rbm)
    assert z.exact
    assert z.lower == z.value == z.upper == pytest.approx(truth.log_partition, abs=1e-5)
    likely = truth.p_v.argsort()[-5:]
    assert log_likelihood(rbm, truth.v[likely]).value == pytest.approx(
        truth.log_prob[likely].mean(), abs=1e-5
    )
    v = as_numpy(sample(rbm, 20_000))
    if rbm.visible.levels:
        assert p_value(v, truth.v, truth.p_v) > SIGNIFICANCE
    for moment in (lambda x: x, lambda x: x * x[:, ::-1]):
        error = moment(v).std(0) / np.sqrt(len(v)) + 1e-9
        assert (np.abs(moment(v).mean(0) - truth.p_v @ moment(truth.v)) < 4.5 * error).all()


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize(
    ("visible", "hidden"), [("table", "spin"), ("bernoulli", "gaussian"), ("gaussian", "gaussian")]
)
def test_log_z_has_first_and_second_derivatives(visible, hidden):
    machine = random_rbm(visible, hidden, dtype=torch.float64).machine()
    names, tensors = zip(*machine.map(lambda x: x.clone().requires_grad_()).tensors().items())

    def log_z(*values):
        return exact.exact_log_partition(machine.with_tensors(dict(zip(names, values))))

    assert torch.autograd.gradcheck(log_z, tensors, fast_mode=True)
    assert torch.autograd.gradgradcheck(log_z, tensors, fast_mode=True)


@pytest.mark.parametrize("sizes", [(6, 5), (5, 6)])
def test_twenty_five_units_in_either_layer_are_exact(sizes):
    pieces = [random_rbm(*sizes, seed=seed, spread=8.0) for seed in range(5)]
    truths, rbm = [Truth(piece) for piece in pieces], side_by_side(pieces)
    assert log_partition(rbm).exact
    assert log_partition(rbm).value == pytest.approx(sum(truth.log_partition for truth in truths), abs=1e-8)
    v = sample(rbm, 5000).split(sizes[0], 1)
    assert all(p_value(part, truth.v, truth.p_v) > SIGNIFICANCE for part, truth in zip(v, truths))
    rbm.distribution().log_partition().backward()
    np.testing.assert_allclose(
        rbm.visible_bias.grad, np.concatenate([t.p_v @ t.v for t in truths]), atol=1e-6
    )


def test_an_enumeration_past_the_limit_is_refused_at_once():
    with pytest.raises(ValueError, match="method='ais'"):
        log_partition(RBM(100, 100), method="exact")
    with pytest.raises(ValueError, match="method must be"):
        log_partition(RBM(2, 2), method="best")


def test_a_users_layer_is_enumerated():
    rbm = random_rbm(BinomialLayer(2, trials=3), PoissonLayer(2), spread=0.2)
    states = torch.cartesian_prod(torch.arange(4.0), torch.arange(4.0))
    assert rbm.distribution().log_prob(states).exp().sum().item() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("visible", ["bernoulli", "mixed"])
def test_pseudo_likelihood(visible):
    rbm = random_rbm(visible, "gaussian", spread=0.5, temperature=1.3)
    truth = Truth(rbm)
    agree = truth.v[:, None] == truth.v
    total = sum(np.log(truth.p_v / (np.delete(agree, unit, 2).all(2) @ truth.p_v)) for unit in range(3))
    assert pseudo_log_likelihood(rbm, truth.v) == pytest.approx(total.mean(), abs=1e-4)
    with pytest.raises(ValueError, match="cannot be enumerated"):
        pseudo_log_likelihood(RBM(GaussianLayer(2), 2), [[0, 0]])


# Annealing


def test_intervals_cover_the_truth_on_many_models():
    models = [random_rbm(30, 10, spread=0.3 + 0.1 * seed, seed=seed) for seed in range(20)]
    models += [two_modes(30, 10, 0.5 + seed / 8, seed - 10, seed) for seed in range(20)]
    models += [random_rbm(v, h, seed=1, temperature=0.8) for v, h in PAIRINGS]
    models += [random_rbm(PoissonLayer(3), 4, spread=0.3)]
    misses = 0
    for index, rbm in enumerate(models):
        data = sample(rbm, 300) if index % 2 else None
        z, truth = log_partition(rbm, "ais", data=data), log_partition(rbm).value
        assert not z.exact
        assert z.lower <= z.value <= z.upper < z.lower + 0.31
        assert abs(z.value - truth) < 0.2
        misses += not z.lower <= truth <= z.upper
    assert stats.binomtest(misses, len(models), 0.01, alternative="greater").pvalue > 0.01


def narrow_heavy_mode():
    """Nearly all the mass is on one pattern, whose basin annealing from the broad mode never enters."""
    pattern = torch.tensor([1.0, -1.0]).repeat(30)
    return RBM.from_weights(8 * pattern[:, None], torch.zeros(60), [-8.0 * 30 + 60]), (pattern + 1) / 2


@pytest.mark.parametrize("regions", [False, True])
def test_a_mode_that_one_path_misses_gets_a_region_or_shows_as_a_wide_interval(regions):
    rbm, pattern = narrow_heavy_mode()
    truth, data = (
        log_partition(rbm).value,
        torch.cat([pattern[None].expand(10, -1), torch.rand(190, 60).round()]),
    )
    z = log_partition(rbm, AIS(max_sweeps=200) if regions else AIS(sweeps=200), data=data)
    assert z.width < 0.3 if regions else z.forward < truth - 10
    assert z.lower <= truth <= z.upper


def test_dispersed_reverse_starts_find_that_mode_without_data():
    rbm, _ = narrow_heavy_mode()
    z = log_partition(rbm, AIS(max_sweeps=1000))
    assert z.lower <= log_partition(rbm).value <= z.upper


def test_reverse_runs_in_a_negligible_mode_do_not_drag_the_estimate_down():
    forward = 100 + 0.1 * torch.randn(100, dtype=torch.float64)
    z = bracket.bracket(forward, torch.cat([forward[:50] + 0.01, forward[50:] - 40]), forward - torch.inf)
    assert z.lower < 100 < z.upper
    assert z.value == pytest.approx(100, abs=0.05)


def test_the_effort_grows_until_the_interval_is_tight():
    rbm = random_rbm(60, 16, spread=1.0)
    poor, tight = log_partition(rbm, AIS(sweeps=5)), log_partition(rbm, AIS(width=0.1))
    assert poor.upper - poor.lower > 2
    assert tight.upper - tight.lower <= 0.1
    assert tight.lower <= log_partition(rbm).value <= tight.upper


def test_a_large_models_likelihood_carries_the_interval():
    pieces = [random_rbm(5, 5, seed=seed) for seed in range(8)]
    rbm, data = side_by_side(pieces), torch.cat([sample(piece, 100) for piece in pieces], 1)
    truth = sum(log_likelihood(piece, part).value for piece, part in zip(pieces, data.split(5, 1)))
    score = log_likelihood(rbm, data)
    assert not score.exact
    assert score.lower <= truth <= score.upper < score.lower + 0.31
