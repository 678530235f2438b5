import numpy as np
import pyro.distributions as dist
import pytest
import torch
from custom import PoissonLayer
from hypothesis import given
from hypothesis import strategies as st
from oracle import FAMILIES, Truth, as_numpy, random_rbm

from pyro_rbm import RBM, BernoulliLayer, CategoricalLayer, GaussianLayer, Layer, RBMDistribution
from pyro_rbm.layers import as_layer

families = st.sampled_from(list(FAMILIES))
discrete = st.sampled_from(["bernoulli", "spin", "categorical", "mixed"])


@given(families, discrete, st.floats(0.5, 3), st.integers(0, 100), st.booleans())
def test_energies_and_conditionals_match_their_definitions(first, second, temperature, seed, swap):
    layers = (second, first) if swap else (first, second)
    rbm = random_rbm(*layers, spread=0.5, seed=seed, dtype=torch.float64, temperature=temperature)
    truth = Truth(rbm, points=61)
    v, h = torch.tensor(truth.v[::7]), torch.tensor(truth.h[::5])
    np.testing.assert_allclose(as_numpy(rbm.energy(v[:, None], h)), truth.energy[::7, ::5], atol=1e-9)
    np.testing.assert_allclose(as_numpy(rbm.free_energy(v)), truth.free_energy[::7], atol=1e-6)
    joint = -truth.energy[::7, ::5] / temperature - truth.log_partition
    by_factors = rbm.distribution().log_prob(v)[:, None] + rbm.hidden_given(v[:, None]).log_prob(h)
    np.testing.assert_allclose(as_numpy(by_factors), joint, atol=1e-6)
    leftover = joint - as_numpy(rbm.visible_given(h).log_prob(v[:, None]))  # log p(h), the same for every v
    assert np.ptp(leftover, axis=0).max() < 1e-6


@given(families, st.integers(0, 100))
def test_a_layer_is_an_exponential_family(family, seed):
    layer = random_rbm(family, 1, seed=seed, dtype=torch.float64).machine().visible
    field = torch.randn(4, layer.width, dtype=torch.float64)
    x = layer.draw(field)
    density = -layer.energy(x) + (field * layer.statistic(x)).sum(-1) - layer.log_normalizer(field)
    torch.testing.assert_close(layer.conditional(field).log_prob(x), density)
    torch.testing.assert_close(layer.mean(field), Layer.mean(layer, field))
    torch.testing.assert_close(layer.value(layer.statistic(x)), x)
    torch.testing.assert_close(layer.tilted(field).mean(0 * field), layer.mean(field))
    torch.testing.assert_close(layer.matching(layer.mean(field[0])).mean(0 * field[0]), layer.mean(field[0]))
    assert layer.contains(x).all()


def test_a_users_layer_can_be_matched_to_means():
    mean = torch.tensor([0.01, 3.0, 900.0])
    torch.testing.assert_close(PoissonLayer(3).matching(mean).bias.exp(), mean)


def test_the_gaussian_conditional_is_as_documented():
    rbm = random_rbm("gaussian", 3, temperature=2.0)
    h, scale = torch.tensor([1.0, 0.0, 1.0]), rbm.visible.scale
    torch.testing.assert_close(rbm.visible_given(h).mean, rbm.visible_bias + scale * (rbm.weight @ h))
    torch.testing.assert_close(rbm.visible_given(h).variance, 2 * scale**2)


@pytest.mark.parametrize("family", ["bernoulli", "spin", "categorical"])
def test_weights_of_sixty_are_stable(family):
    rbm = random_rbm(family, family)
    rbm.weight.data = 60 * rbm.weight.data.sign()
    truth = Truth(rbm)
    v = torch.tensor(truth.v)
    log_prob = rbm.distribution().log_prob(v)
    np.testing.assert_allclose(as_numpy(log_prob), truth.log_prob, rtol=1e-5, atol=1e-4)
    log_prob.sum().backward()
    assert rbm.weight.grad.isfinite().all()
    assert rbm.hidden_given(v).log_prob(torch.tensor(truth.h[0]).float()).isfinite().all()


def test_conditionals_carry_logits_and_not_clipped_probabilities():
    rbm = RBM.from_weights([[30.0]], [0.0], [0.0])
    assert rbm.hidden_given([1.0]).base_dist.logits.item() == 30


def test_distributions_stand_for_layers():
    logits = torch.randn(2, 3)
    layer = as_layer(
        [
            dist.Bernoulli(logits=torch.ones(4)).to_event(1),
            dist.Normal(torch.ones(2), 3.0),
            dist.Categorical(logits=logits),
        ]
    )
    assert repr(layer) == "MixedLayer([BernoulliLayer(4), GaussianLayer(2), CategoricalLayer(2, 3)])"
    torch.testing.assert_close(
        layer.mean(torch.zeros(12))[4:], torch.cat([torch.ones(2) / 3, logits.softmax(1).flatten()])
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: BernoulliLayer(0), "whole number of at least 1"),
        (lambda: RBM(7.5, 2), "whole number"),
        (lambda: GaussianLayer(2, scale=0.0), "positive"),
        (lambda: CategoricalLayer(2, [3]), "one for each of 2 units"),
        (lambda: as_layer(dist.Poisson(torch.ones(2))), "Layer subclass"),
        (lambda: as_layer(dist.Bernoulli(0.5)), "expand"),
        (lambda: as_layer(dist.OneHotCategorical(torch.ones(2, 3))), "dist.Categorical"),
        (lambda: RBM(2, 2, temperature=0), "temperature must be"),
        (lambda: RBMDistribution(3, 2, torch.zeros(2, 3)), "transpose"),
        (lambda: RBMDistribution(BernoulliLayer(3), 2, torch.zeros(3, 2).double()), "one dtype and device"),
        (
            lambda: RBMDistribution(BernoulliLayer(3), 2, torch.zeros(3, 2, device="meta")),
            "one dtype and device",
        ),
        (lambda: RBM.from_weights([[np.nan]], [0], [0]), "weight holds NaN or infinite"),
        (lambda: RBM.from_weights([[0]], [np.inf], [0]), "visible_bias holds NaN or infinite"),
        (lambda: RBMDistribution(GaussianLayer(2), GaussianLayer(2), torch.eye(2)), "improper"),
        (lambda: RBMDistribution([2, GaussianLayer(1)], GaussianLayer(1), torch.ones(3, 1)), "improper"),
        (lambda: RBM(10**6, 10**6), "GiB"),
        (lambda: RBM(10**11, 2), "GiB"),
        (lambda: GaussianLayer(10**12), "GiB"),
        (lambda: CategoricalLayer(10**12, 2), "GiB"),
        (lambda: CategoricalLayer(2, 10**12), "GiB"),
        (lambda: RBM(2, 2).distribution().sample([10**12]), "GiB"),
    ],
)
def test_a_bad_model_is_refused(build, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        build()


def test_finite_weights_are_accepted_though_their_sum_overflows():
    rbm = RBM.from_weights(torch.ones(400, 400), [0] * 400, [0] * 400).half()
    assert rbm.machine().weight.sum().isinf()


@pytest.mark.parametrize("soft", [False, True])
def test_bits_may_be_booleans_or_integers(soft):
    layer = BernoulliLayer(3)
    assert layer.contains(torch.tensor([True, False, True]), soft).all()
    assert layer.contains(torch.tensor([1, 2, -1]), soft).tolist() == [True, False, False]
