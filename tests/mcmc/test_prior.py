"""An RBM as the prior of other sites."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from oracle import SIGNIFICANCE, Truth, random_rbm
from posterior import bits, fit_of, joined, pairs, run, z_score
from pyro import poutine

from pyro_rbm import BlockGibbs, RBMDistribution, evidence

NAN = torch.nan


def states_of(rbm):
    """Every (v, h) as one table, its two halves, and the log prior."""
    truth = Truth(rbm)
    states = torch.tensor(pairs(truth)).float()
    return (
        states,
        states[:, : rbm.visible.size],
        states[:, rbm.visible.size :],
        torch.tensor(truth.joint).log().flatten(),
    )


def blur(units):
    return dist.Normal(units, 0.8)


@pytest.mark.parametrize(
    ("visible", "hidden"),
    [("bernoulli", "spin"), ("spin", "categorical"), ("categorical", "mixed"), ("mixed", 2)],
)
@pytest.mark.parametrize("declared", [True, False])
def test_evidence_on_both_layers(visible, hidden, declared):
    rbm = random_rbm(visible, hidden, temperature=1.5)
    y, z = torch.linspace(-0.5, 1.5, rbm.visible.size), torch.linspace(1.3, 0.4, rbm.hidden.size)
    y[0] = NAN

    def model():
        for name, units, obs in zip("yz", rbm(), (y, z)):
            if declared:
                evidence(name, blur, units, obs=obs)
            else:
                pyro.sample(name, blur(units.float()).to_event(1), obs=obs)

    kernel, draws = run(model)
    states, v, h, prior = states_of(rbm)
    mass = prior + blur(v[:, 1:]).log_prob(y[1:]).sum(1) + blur(h).log_prob(z).sum(1)
    assert (kernel.target is not None) == declared
    assert fit_of(joined(draws, "v", "h"), states, mass) > SIGNIFICANCE
    assert fit_of(joined(draws, "v", "h"), states, prior) < SIGNIFICANCE
    if not declared:
        assert kernel.stats["acceptance_rate"].min() > 0.999
        assert z_score((draws["y"][:, 0] - draws["v"][:, 0]) ** 2, 0.64) < 4
        assert (draws["y"][:, 1:] == y[1:]).all()


def test_declared_evidence_honours_plates_scales_and_masks():
    rbm, y = random_rbm(3, 2), torch.tensor([[1.0, 0.0, 1.0], [0.0, NAN, 1.0], [1.0, 1.0, 1.0]])
    scale, mask = torch.tensor([2.0, 0.5, 1.0]), torch.tensor([True, True, False])

    def flip(v):
        return dist.Bernoulli(0.2 + 0.7 * v)

    def model():
        with pyro.plate("images", 3):
            v = rbm.marginal()
            with poutine.scale(scale=scale), poutine.mask(mask=mask):
                evidence("y", flip, v, obs=y)

    kernel, draws = run(model)
    assert kernel.target.rows == 3
    for row in range(3):
        likelihood = (flip(bits(3)).log_prob(y[row].nan_to_num()) * ~y[row].isnan()).sum(1)
        mass = torch.tensor(Truth(rbm).log_prob) + scale[row] * mask[row] * likelihood
        assert fit_of(draws["v"][:, row], bits(3), mass) > SIGNIFICANCE


@pytest.mark.parametrize(("gain", "fast"), [(None, True), (2.0, False)])
def test_noisy_gaussian_units_match_quadrature(gain, fast):
    rbm, y = random_rbm("gaussian", 2, temperature=0.8), torch.tensor([1.0, -0.5])

    def likelihood(v):
        return dist.Normal(v if gain is None else gain * v, 1.5)

    kernel, draws = run(lambda: evidence("y", likelihood, rbm.marginal(), obs=y))
    truth = Truth(rbm, points=101)
    v = torch.tensor(truth.v)
    mass = (torch.tensor(truth.p_v).log() + likelihood(v).log_prob(y).sum(1)).softmax(0)
    assert (kernel.target is not None) == fast
    assert max(z_score(draws["v"] ** p, mass @ v**p) for p in (1, 2)) < 4


def test_a_mixed_layer_of_real_and_categorical_units():
    rbm, y = random_rbm("table", 2), torch.tensor(1.5)
    _, draws = run(lambda: pyro.sample("y", blur(rbm.marginal().sum()), obs=y), sweeps=40)
    truth = Truth(rbm, points=201)
    v = torch.tensor(truth.v)
    mass = (torch.tensor(truth.p_v).log() + blur(v.sum(1)).log_prob(y)).softmax(0)
    assert max(z_score(draws["v"] ** p, mass @ v**p) for p in (1, 2)) < 4


def test_missing_cells_of_a_mixed_directed_site_are_summed_out():
    top, below = random_rbm(2, 2), random_rbm("table", 2, seed=1)
    _, draws = run(
        lambda: pyro.sample("x", below.visible_given(top.marginal()), obs=torch.tensor([NAN, 2.0]))
    )
    real, category = below.visible_given(bits(2)).parts
    mass = torch.tensor(Truth(top).log_prob) + category.log_prob(torch.tensor([2])).detach()
    assert fit_of(draws["v"], bits(2), mass) > SIGNIFICANCE
    assert z_score(draws["x"][:, 0], mass.softmax(0) @ real.mean[:, 0].double()) < 4


def test_a_false_declaration_is_refused():
    rbm = random_rbm(8, 2)
    with pytest.raises(ValueError, match="'y' is declared as evidence, but"):
        run(lambda: evidence("y", lambda v: blur(v.roll(1)), rbm.marginal(), obs=torch.ones(8)))
    with pytest.raises(ValueError, match="'y' needs one scalar distribution for each of 8"):
        run(lambda: evidence("y", lambda v: blur(v[:3]), rbm.marginal(), obs=torch.ones(3)))


def test_evidence_that_depends_on_another_latent_site_is_not_folded():
    rbm, y = random_rbm(3, 2), torch.tensor([1.0, 0.0, 1.0])

    def model():
        shift = pyro.sample("shift", dist.Bernoulli(0.5))
        evidence("y", lambda v: blur(v - shift), rbm.marginal(), obs=y)

    kernel, draws = run(model)
    s = bits(4)
    mass = torch.tensor(Truth(rbm).log_prob).repeat(2) + blur(s[:, 1:] - s[:, :1]).log_prob(y).sum(1)
    assert kernel.target is None
    assert fit_of(joined(draws, "shift", "v"), s, mass) > SIGNIFICANCE


def test_an_observation_of_all_units_together():
    rbm = random_rbm(3, 2)

    def model():
        v, h = rbm()
        pyro.sample("count", dist.Poisson(0.2 + v.sum() + 2 * v[0] * h[1]), obs=torch.tensor(3.0))

    _, draws = run(model, sweeps=40)
    states, v, h, prior = states_of(rbm)
    mass = prior + dist.Poisson(0.2 + v.sum(1) + 2 * v[:, 0] * h[:, 1]).log_prob(torch.tensor(3.0))
    assert fit_of(joined(draws, "v", "h"), states, mass) > SIGNIFICANCE


def test_undeclared_evidence_on_a_wide_layer_is_accepted_whole():
    rbm, y = random_rbm(200, 30, spread=0.2), torch.rand(5, 200).round()

    def model():
        with pyro.plate("images", 5):
            pyro.sample("y", dist.Bernoulli(0.01 + 0.98 * rbm.marginal()).to_event(1), obs=y)

    kernel, draws = run(model, chains=8, sweeps=4)
    assert kernel.stats["acceptance_rate"].min() > 0.99
    assert (draws["v"] == y).float().mean() > 0.95


@pytest.mark.parametrize("scale", [0.5, 2.0])
def test_a_scaled_rbm_site_is_its_density_to_that_power(scale):
    rbm = random_rbm("mixed", 2)
    _, draws = run(poutine.scale(rbm.marginal, scale), sweeps=40)
    assert fit_of(draws["v"], Truth(rbm).v, scale * Truth(rbm).log_prob) > SIGNIFICANCE


@pytest.mark.parametrize("other", ["weights", "input", "in place"])
def test_a_site_that_only_looks_like_the_hidden_layer_is_not_taken_for_it(other):
    rbm, second, h = random_rbm(3, 2), random_rbm(3, 2, seed=1), torch.tensor([1.0, 0.0])

    def conditional(v):
        if other == "weights":
            return second.hidden_given(v)
        return rbm.hidden_given(1 - v if other == "input" else v.neg_().add_(1))

    kernel, draws = run(lambda: pyro.sample("h", conditional(rbm.marginal()), obs=h))
    assert kernel.target is None
    mass = torch.tensor(Truth(rbm).log_prob) + conditional(bits(3)).log_prob(h)
    assert fit_of(draws["v"], bits(3), mass) > SIGNIFICANCE


def through_a_view(v):
    buffer = torch.zeros(4)
    view = buffer[:3]
    buffer[1:] = v
    return view.sum()


@pytest.mark.parametrize(
    "route",
    [
        through_a_view,
        lambda v: v.detach().long().sum().float(),
        lambda v: 1.0 if v.all() else 0.0,
        lambda v: float(v.numpy().sum()),
        lambda v: float(len(v.nonzero())),
        lambda v: float(len(torch.ones(3)[v > 0])),
        lambda v: torch.tensor([v[0], v[1]]).sum(),
        lambda v: float(torch.equal(v, torch.ones(3))),
    ],
)
def test_an_observation_is_seen_to_depend_on_v_by_any_route(route):
    rbm = random_rbm(3, 2)
    kernel = BlockGibbs(lambda: pyro.sample("y", blur(route(rbm.marginal())), obs=torch.tensor(1.0)))
    kernel.setup(0)
    assert kernel.target is None
    unrelated = BlockGibbs(
        lambda: pyro.sample("y", blur(route(torch.ones_like(rbm.marginal()))), obs=torch.tensor(1.0))
    )
    unrelated.setup(0)
    assert unrelated.target is not None


def test_a_hidden_layer_that_is_observed_at_a_function_of_v_is_not_clamped():
    rbm = random_rbm(3, 2)

    def model():
        v = rbm.marginal()
        pyro.sample("h", rbm.hidden_given(v), obs=v[:2])

    _, draws = run(model)
    mass = torch.tensor(Truth(rbm).log_prob) + rbm.hidden_given(bits(3)).log_prob(bits(3)[:, :2])
    assert fit_of(draws["v"], bits(3), mass) > SIGNIFICANCE


def test_a_discrete_site_may_choose_a_small_rbms_parameters():
    rbms = [random_rbm(3, 2), random_rbm(3, 2, seed=1)]
    data = torch.tensor([1.0, NAN, 0.0])

    def model():
        z = pyro.sample("z", dist.Bernoulli(0.5))
        b, c, w = (
            torch.lerp(*(getattr(r, n) for r in rbms), z) for n in ("visible_bias", "hidden_bias", "weight")
        )
        pyro.sample("v", RBMDistribution(dist.Bernoulli(logits=b), dist.Bernoulli(logits=c), w), obs=data)

    _, draws = run(model, sweeps=40, chains=2000)
    mass = np.concatenate([Truth(rbm).log_prob for rbm in rbms])
    mass[((bits(4)[:, 1:] - data).abs() > 0).any(1)] = -np.inf
    assert fit_of(joined(draws, "z", "v"), bits(4), mass) > SIGNIFICANCE


class TestBeliefNet:
    top = random_rbm(3, 2)
    middle, bottom = (
        2 * torch.randn(*s, generator=torch.Generator().manual_seed(1)) for s in ((3, 2), (2, 3))
    )

    def model(self, data=None):
        with pyro.plate("rows", 2):
            v, _ = self.top()
            m = pyro.sample("m", dist.Bernoulli(logits=v @ self.middle - 0.5).to_event(1))
            pyro.sample("x", dist.Bernoulli(logits=m @ self.bottom).to_event(1), obs=data)

    def log_mass(self, v, m, x):
        prior = torch.tensor(Truth(self.top).log_prob)[(v @ torch.tensor([4.0, 2.0, 1.0])).long()]
        below = dist.Bernoulli(logits=v @ self.middle - 0.5).log_prob(m).sum(1)
        return prior + below + dist.Bernoulli(logits=m @ self.bottom).log_prob(x).sum(1)

    def test_directed_sites_are_drawn_below_the_fast_chains(self):
        kernel, draws = run(self.model, chains=6000)
        assert (kernel.target.visible, kernel.target.hidden) == ("v", "h")
        s = bits(8)
        last = torch.cat([draws[name][:, 1] for name in "vmx"], 1)
        assert fit_of(last, s, self.log_mass(*s.split([3, 2, 3], 1))) > SIGNIFICANCE
        only = kernel.sampler(kernel.starts(4)).advance(3, ["x"], False)
        assert list(only.sites) == ["x"]
        assert only.series["free_energy"].shape == (4, 3)

    def test_hidden_layers_given_data(self):
        data = torch.tensor([[1.0, 0.0, 1.0], [0.0, 1.0, 1.0]])
        _, draws = run(self.model, data, sweeps=40)
        s = bits(5)
        for row in range(2):
            last = torch.cat([draws[name][:, row] for name in "vm"], 1)
            assert fit_of(last, s, self.log_mass(*s.split([3, 2], 1), data[row])) > SIGNIFICANCE

    def test_a_compiled_backend_is_not_silently_dropped(self):
        with pytest.raises(RuntimeError, match="not one RBM"):
            BlockGibbs(self.model, backend="numba").setup(0, torch.ones(2, 3))


def test_a_model_of_directed_sites_alone_is_drawn_forwards():
    _, draws = run(
        lambda: pyro.sample("n", dist.Poisson(pyro.sample("rate", dist.Gamma(3.0, 2.0)))), sweeps=2
    )
    assert z_score(draws["n"] * draws["rate"], 3.0) < 4
