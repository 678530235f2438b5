import copy
import pickle

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from dbn_oracle import DeepTruth, random_dbn
from oracle import SIGNIFICANCE, Truth, p_value
from pyro.infer import MCMC, SVI, Predictive, Trace_ELBO, TraceGraph_ELBO
from scipy import sparse

from pyro_rbm import (
    AIS,
    DBN,
    RBM,
    BlockGibbs,
    Estimate,
    GaussianLayer,
    VectorizedMCMC,
    diagnose,
    fit,
    load,
    log_likelihood,
    sample,
    save,
)

DISCRETE = ["bernoulli", "spin", "categorical", "mixed"]
SITES = ["v", "h1", "h2", "h3"]


@pytest.mark.parametrize("bottom", DISCRETE)
@pytest.mark.parametrize("sweeps", [None, 30])
def test_samples_follow_the_model_and_not_its_first_rbm(bottom, sweeps):
    dbn = random_dbn(bottom, untied=True)
    truth, draws = DeepTruth(dbn), sample(dbn, 20_000, sweeps=sweeps)
    assert p_value(draws, truth.states[0], truth.marginals[0]) > SIGNIFICANCE
    assert p_value(draws, truth.states[0], Truth(dbn.rbms[0]).p_v) < SIGNIFICANCE


def test_gaussian_samples_have_the_right_mean():
    dbn = random_dbn("gaussian")
    truth, draws = DeepTruth(dbn), sample(dbn, 20_000).numpy()
    assert (abs(draws.mean(0) - truth.marginals[0] @ truth.states[0]) < 4 * draws.std(0) / 20_000**0.5).all()


def test_chains_start_from_data_passed_upward():
    dbn = random_dbn(hidden=(3, 3), untied=True, spread=2.0)
    truth = DeepTruth(dbn)
    expected = truth.down[0] @ (truth.up[0][5] @ Truth(dbn.rbms[1]).transition())
    draws = sample(dbn, 20_000, sweeps=1, data=truth.states[0][5:6])
    assert p_value(draws, truth.states[0], expected) > SIGNIFICANCE
    assert p_value(draws, truth.states[0], truth.marginals[0]) < SIGNIFICANCE


def test_a_large_top_rbm_is_sampled_by_tested_chains():
    assert sample(DBN([5, 40, 40]), 7, data=torch.ones(3, 5)).shape == (7, 5)


@pytest.mark.parametrize("bottom", ["bernoulli", "categorical"])
def test_predictive_gives_every_layers_marginal(bottom):
    dbn = random_dbn(bottom)
    truth, draws = DeepTruth(dbn), Predictive(dbn, num_samples=10_000, parallel=True)()
    for site, states, marginal in zip(SITES, truth.states, truth.marginals, strict=True):
        assert p_value(draws[site], states, marginal) > SIGNIFICANCE


def test_render_model_shows_the_directed_chain_without_annealing():
    graph = pyro.render_model(DBN([20, 300, 300, 300], name="net")).source.replace('"', "")
    edges = {line.strip() for line in graph.splitlines() if "->" in line}
    assert edges == {"net.h2 -> net.h3", "net.h2 -> net.h1", "net.h1 -> net.v"}


def test_block_gibbs_runs_the_top_rbm_and_draws_the_rest():
    dbn = random_dbn()
    truth, kernel = DeepTruth(dbn), BlockGibbs(dbn, sweeps=20)
    mcmc = VectorizedMCMC(kernel, num_samples=200, warmup_steps=20, num_chains=32, disable_progbar=True)
    mcmc.run()
    for site, states, marginal in zip(SITES, truth.states, truth.marginals, strict=True):
        assert p_value(mcmc.get_samples()[site], states, marginal) > SIGNIFICANCE
    assert diagnose(mcmc).converged
    stock = MCMC(BlockGibbs(dbn), num_samples=10, warmup_steps=2, disable_progbar=True)
    stock.run()
    assert sorted(stock.get_samples()) == sorted(SITES)


@pytest.mark.parametrize("bottom", [*DISCRETE, "gaussian", "table"])
@pytest.mark.parametrize("untied", [False, True])
def test_the_bound_rises_from_the_elbo_to_the_likelihood(bottom, untied):
    dbn = random_dbn(bottom, untied=untied)
    truth = DeepTruth(dbn)
    rows, index = truth.draws(400)
    elbo, exact = truth.elbo[index].mean(), truth.log_prob[index].mean()
    loose, tight = log_likelihood(dbn, rows.repeat(10, 1), samples=1), log_likelihood(dbn, rows, samples=1000)
    assert loose.lower < elbo < loose.upper < exact
    assert elbo < tight.lower < exact < tight.upper < exact + 0.05
    assert tight.bound
    assert not tight.exact
    assert "lower bound" in str(tight)


@pytest.mark.parametrize("samples", [1, 20])
def test_the_interval_matches_the_scatter_of_repeated_calls(samples):
    dbn = random_dbn()
    rows, _ = DeepTruth(dbn).draws(100)
    bounds = [log_likelihood(dbn, rows, samples=samples) for _ in range(100)]
    claimed = np.mean([(bound.upper - bound.lower) / 6 for bound in bounds])
    assert 0.75 < claimed / np.std([bound.value for bound in bounds]) < 1.6  # the jackknife errs upward


def test_the_bound_takes_the_cautious_end_of_log_z():
    dbn = random_dbn(hidden=(3,))
    truth, rows = Truth(dbn.rbms[0]), torch.zeros(1, 3)
    log_z = truth.log_partition
    bound = dbn.stack().bound(dbn.rows(rows), Estimate(log_z, log_z - 1, log_z + 2, exact=False), 5)
    assert (bound.value, bound.upper) == pytest.approx(
        (truth.log_prob[0] - 2, truth.log_prob[0] + 1), abs=1e-5
    )


def test_the_annealed_bound_brackets_the_truth():
    dbn = random_dbn()
    truth = DeepTruth(dbn)
    rows, index = truth.draws(200)
    bound = log_likelihood(dbn, rows, AIS(sweeps=200), samples=500)
    assert bound.value < truth.log_prob[index].mean() < bound.upper < bound.value + 0.2


def test_samples_beyond_one_chunk_are_pooled(monkeypatch):
    monkeypatch.setattr("pyro_rbm.models.stack.CHUNK", 60)
    dbn = random_dbn()
    truth = DeepTruth(dbn)
    bound = log_likelihood(dbn, truth.states[0], samples=510)
    assert truth.elbo.mean() < bound.lower < truth.log_prob.mean() < bound.upper


def test_pyros_elbo_with_the_guide_is_the_variational_bound():
    dbn = random_dbn(untied=True)
    truth = DeepTruth(dbn)
    rows, index = truth.draws(2000)
    losses = np.array([Trace_ELBO().loss(dbn, dbn.guide, rows) / len(rows) for _ in range(20)])
    assert abs(losses.mean() + truth.elbo[index].mean()) < 5 * losses.std() / 20**0.5


def test_svi_trains_every_parameter_of_the_right_dbn():
    first, second = random_dbn(untied=True), random_dbn(untied=True)
    rows, before = DeepTruth(first).draws(50)[0], copy.deepcopy(first.state_dict())
    Trace_ELBO().loss(first, first.guide, rows)  # which takes the names in Pyro's store
    SVI(second, second.guide, pyro.optim.Adam({"lr": 0.01}), TraceGraph_ELBO()).step(rows)
    for name, value in before.items():
        assert torch.equal(first.state_dict()[name], value)
        assert not torch.equal(second.state_dict()[name], value), name


@pytest.mark.parametrize("untied", [False, True])
def test_saving_pickling_and_copying_keep_everything(tmp_path, untied):
    dbn = random_dbn("table", untied=untied, name="net").double()
    save(dbn, tmp_path / "dbn.safetensors")
    for again in (load(tmp_path / "dbn.safetensors"), pickle.loads(pickle.dumps(dbn)), copy.deepcopy(dbn)):
        assert (again.tied, again.name, repr(again)) == (not untied, "net", repr(dbn))
        torch.testing.assert_close(again.state_dict(), dbn.state_dict(), rtol=0, atol=0)


def test_features_and_reconstructions_pass_means():
    dbn, v = random_dbn(untied=True), torch.rand(5, 3)
    p = dbn.state_dict()
    first = (v @ p["recognition_weight_0"] + p["rbms.0.hidden_bias"]).sigmoid()
    second = (first @ p["recognition_weight_1"] + p["rbms.1.hidden_bias"]).sigmoid()
    torch.testing.assert_close(dbn.features(v, 1), first)
    torch.testing.assert_close(dbn.features(sparse.csr_array(v.numpy()), -2), second)
    torch.testing.assert_close(
        dbn.features(v), (second @ p["rbms.2.weight"] + p["rbms.2.hidden_bias"]).sigmoid()
    )
    down = (second @ p["rbms.1.weight"].T + p["rbms.1.visible_bias"]).sigmoid()
    expected = (down @ p["rbms.0.weight"].T + p["rbms.0.visible_bias"]).sigmoid()
    torch.testing.assert_close(dbn.reconstruct(v, 2), expected)


def test_a_table_goes_in_and_comes_out(tmp_path):
    frame = pd.DataFrame({"mass": [3700.0, 5000.0, None, 4100.0], "isle": ["a", "b", "c", "a"]})
    dbn = DBN.for_data(frame, [4, 3])
    fit(dbn, frame, updates=5)
    save(dbn, tmp_path / "dbn.safetensors")
    drawn = sample(load(tmp_path / "dbn.safetensors"), 200)
    assert set(drawn["isle"]) == {"a", "b", "c"}
    assert 3700 < drawn["mass"].mean() < 5000
    assert list(dbn.reconstruct(frame.dropna()).columns) == ["mass", "isle"]
    assert log_likelihood(dbn, frame.dropna()).bound


def test_from_rbms_copies_and_keeps_a_temperature():
    rbm = RBM.from_machine(random_dbn().rbms[0].machine(), temperature=2.0)
    dbn = DBN.from_rbms([rbm])
    np.testing.assert_allclose(DeepTruth(dbn).log_prob, Truth(rbm).log_prob, atol=1e-6)
    assert dbn.rbms[0].weight.data_ptr() != rbm.weight.data_ptr()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: DBN([5]), ValueError, "two layers or more"),
        (lambda: DBN(784, 500), ValueError, "two layers or more"),
        (lambda: DBN([5, 0]), ValueError, "whole number"),
        (lambda: DBN([5, GaussianLayer(3)]), ValueError, "hidden layers are Bernoulli"),
        (lambda: DBN.from_rbms([RBM(5, 4), RBM(3, 2)]), ValueError, "cannot stand on"),
        (lambda: DBN.from_rbms(RBM(5, 4)), TypeError, "list of RBMs"),
        (lambda: DBN([3, 2, 2]).features(torch.ones(1, 3), 0), ValueError, "from 1 to 2"),
        (lambda: DBN([3, 2, 2]).features(torch.ones(1, 4)), ValueError, "last dimension"),
        (lambda: sample(DBN([3, 2, 2]), 10**13), MemoryError, "fewer"),
        (lambda: log_likelihood(DBN([3, 2, 2]), [[0.5, 0, 1]]), ValueError, "0 or 1"),
        (lambda: log_likelihood(DBN([3, 2, 2]), [[np.nan, 0, 1]]), ValueError, "complete rows"),
        (lambda: log_likelihood(DBN([3, 2, 2]), [[0, 0, 1]], samples=0), ValueError, "samples"),
        (lambda: log_likelihood(DBN([3, 2, 2]), [[0, 0, 1]], samples=10**13), MemoryError, "fewer"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
