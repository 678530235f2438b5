import copy
import pickle

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from oracle import SIGNIFICANCE, Truth, as_numpy, chi_square, p_value, random_rbm, state_index
from planted import side_by_side
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.nn import PyroModule, PyroSample

from pyro_rbm import RBM, RBMDistribution, log_likelihood, sample
from pyro_rbm.models import distribution


def joint_p_value(v, h, truth):
    return chi_square(state_index(v, truth.v) * len(truth.h) + state_index(h, truth.h), truth.joint.ravel())


@pytest.mark.parametrize("visible", ["bernoulli", "mixed"])
def test_calling_the_model_in_a_plate_draws_from_the_joint(visible):
    rbm = random_rbm(visible, "spin")
    with pyro.plate("outer", 100, dim=-2), pyro.plate("inner", 200, dim=-1):
        v, h = rbm()
    assert v.shape == (100, 200, 3)
    assert joint_p_value(v, h, Truth(rbm)) > SIGNIFICANCE


@pytest.mark.parametrize(("parallel", "count"), [(True, 10_000), (False, 600)])
def test_predictive(parallel, count):
    rbm = random_rbm(3, 2)
    draws = Predictive(rbm, num_samples=count, parallel=parallel)()
    assert joint_p_value(draws["v"], draws["h"], Truth(rbm)) > SIGNIFICANCE


def test_conditioning_on_v():
    rbm = random_rbm(3, 2)
    truth = Truth(rbm)
    with pyro.plate("copies", 10_000):
        _, h = pyro.condition(rbm, {"v": torch.tensor(truth.v[5]).float()})()
    assert p_value(h, truth.h, truth.joint[5]) > SIGNIFICANCE


@pytest.mark.parametrize("visible", ["bernoulli", "table"])
def test_the_elbo_with_the_exact_guide_is_the_log_likelihood(visible):
    rbm = random_rbm(visible, 2)
    truth = Truth(rbm)
    rows = truth.p_v.argsort()[-6:]
    expected = pytest.approx(-truth.log_prob[rows].sum(), abs=1e-4)
    assert Trace_ELBO().loss(rbm, rbm.guide, truth.v[rows]) == expected
    assert Trace_ELBO().loss(rbm.marginal, lambda data: None, truth.v[rows]) == expected


def test_a_batch_of_rbms_scores_and_samples_each_member():
    members = [random_rbm(3, 2, seed=seed) for seed in range(2)]
    weight, b, c = (
        torch.stack([getattr(m, name) for m in members])[:, None]
        for name in ("weight", "visible_bias", "hidden_bias")
    )
    batch = RBMDistribution(dist.Bernoulli(logits=b), dist.Bernoulli(logits=c), weight).expand([2, 8])
    assert isinstance(batch, RBMDistribution)
    draws = batch.sample([1000])
    assert draws.shape == (1000, 2, 8, 3)
    for i, truth in enumerate(map(Truth, members)):
        np.testing.assert_allclose(
            as_numpy(batch.log_prob(torch.tensor(truth.v))[i]), truth.log_prob, atol=1e-5
        )
        assert p_value(draws[:, i], truth.v, truth.p_v) > SIGNIFICANCE


def test_nuts_over_a_weight_matches_quadrature():
    data = torch.tensor([[1.0, 1.0]] * 9 + [[0.0, 1.0]] * 2 + [[0.0, 0.0]] * 4)

    def rbm_at(w):
        return RBMDistribution(dist.Bernoulli(logits=-torch.ones(2)), 1, w * torch.ones(2, 1))

    def model():
        rbm = rbm_at(pyro.sample("w", dist.Normal(0.0, 1.0)))
        with pyro.plate("data", len(data)):
            pyro.sample("v", rbm, obs=data)

    grid = np.linspace(-4, 6, 101)
    truths = (Truth(RBM.from_weights([[w], [w]], [-1, -1], [0])) for w in grid)
    posterior = np.exp([t.log_prob[state_index(data, t.v)].sum() for t in truths] - grid**2 / 2)
    mean, spread = np.average(grid, weights=posterior), np.sqrt(np.cov(grid, aweights=posterior))
    mcmc = MCMC(NUTS(model), num_samples=300, warmup_steps=100, disable_progbar=True)
    mcmc.run()
    assert abs(mcmc.get_samples()["w"].mean() - mean) < 4 * spread / mcmc.diagnostics()["w"]["n_eff"].sqrt()


def test_svi_trains_the_rbm_used_in_a_plain_function_and_no_other():
    first, second, data = RBM(3, 2), RBM(3, 2), sample(random_rbm(3, 2, spread=2.0), 200)
    first()
    untouched, before = first.weight.detach().clone(), log_likelihood(second, data).value

    def model():
        rbm = second.distribution()
        with pyro.plate("data", len(data)):
            pyro.sample("v", rbm, obs=data)

    svi = SVI(model, lambda: None, pyro.optim.Adam({"lr": 0.1}), Trace_ELBO())
    for _ in range(60):
        svi.step()
    assert log_likelihood(second, data).value > before + 0.3
    assert torch.equal(first.weight, untouched)
    assert pyro.param("rbm_2.weight").data_ptr() == second.weight.data_ptr()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda rbm: pickle.loads(pickle.dumps(rbm))])
def test_a_copy_has_its_own_parameters(duplicate):
    rbm = RBM(3, 2, name="prior")
    twin = duplicate(rbm)
    sites = [poutine.trace(model).get_trace().nodes for model in (rbm, twin)]
    assert {"prior.v", "prior.h", "prior.weight"} <= sites[0].keys()
    assert sites[1]["prior_2.weight"]["value"].data_ptr() == twin.weight.data_ptr() != rbm.weight.data_ptr()


def test_an_rbm_is_a_submodule_and_takes_priors():
    class Outer(PyroModule):
        def __init__(self):
            super().__init__()
            self.top = RBM(3, 2)
            self.top.weight = PyroSample(dist.Normal(0.0, 1.0).expand([3, 2]).to_event(2))

        def forward(self, data):
            return self.top.marginal(data)

    sites = poutine.trace(Outer()).get_trace(torch.ones(4, 3)).nodes
    assert sites["top.weight"]["value"].shape == (3, 2)
    assert sites["top.visible_bias"]["type"] == "param"


def test_render_model_pays_for_no_burn_in_and_no_annealing(monkeypatch):
    monkeypatch.setattr(distribution, "independent_draws", None)
    monkeypatch.setattr(distribution, "explore", None)
    rbm = RBM(784, 500)
    assert "v -> h" in pyro.render_model(rbm).source
    assert "cluster_data" in pyro.render_model(rbm, (torch.zeros(5, 784),), render_params=True).source


def test_a_large_log_prob_is_normalised_once_and_has_no_gradient(monkeypatch):
    pieces = [random_rbm(5, 5, seed=10 + seed) for seed in range(8)]
    rbm, v, runs = side_by_side(pieces), torch.rand(3, 40).round(), []
    anneal = distribution.explore
    monkeypatch.setattr(distribution, "explore", lambda *a: runs.append(1) or anneal(*a))
    expected = sum(piece.distribution().log_prob(part) for piece, part in zip(pieces, v.split(5, 1)))
    for _ in range(2):
        log_prob = rbm.distribution().log_prob(v)
    torch.testing.assert_close(log_prob, expected, atol=0.15, rtol=0)
    assert len(runs) == 1
    with pytest.raises(RuntimeError, match="ContrastiveDivergence"):
        log_prob.sum().backward()
    rbm.visible_bias.data += 1
    rbm.distribution().log_prob(v)
    assert len(runs) == 2
    with pytest.raises(ValueError, match="batch of large RBMs"):
        RBMDistribution(dist.Bernoulli(logits=v), 40, rbm.weight).log_prob(v)


def test_a_large_model_is_sampled_by_gibbs():
    pieces = [random_rbm(5, 5, seed=seed) for seed in range(8)]
    rbm = side_by_side(pieces)
    for draws in (sample(rbm, 3000), rbm.distribution().sample([3000]), sample(rbm, 3000, sweeps=50)):
        for piece, part in zip(pieces[:3], draws.split(5, 1)):
            truth = Truth(piece)
            assert p_value(part, truth.v, truth.p_v) > SIGNIFICANCE
