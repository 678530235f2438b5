"""Pyro's handlers, its parameter store and its JIT, and torch's modes, on the ready-made models."""

import copy
import pickle
import sys
from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch
from oracle import random_rbm
from pyro import poutine
from pyro.infer import SVI, JitTrace_ELBO, Trace_ELBO
from pyro.infer.mcmc.util import initialize_model
from pyro.nn import PyroParam, PyroSample
from torch.distributions import constraints

from pyro_rbm import (
    DBN,
    RBM,
    CategoricalLayer,
    GaussianLayer,
    RBMDistribution,
    classify,
    impute,
    load,
    log_likelihood,
    save,
)

ROWS = torch.tensor([[1.0, 1, 0, 0], [1, 0, 0, 0], [1, 1, 1, 0]])


def no_guide(rows):
    pass


def observed_score(model):
    pyro.set_rng_seed(1)
    site = poutine.trace(model).get_trace(ROWS).nodes["v"]
    return site["fn"].log_prob(site["value"])


def trained(model, guide=no_guide, steps=5):
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.1}), Trace_ELBO())
    for _ in range(steps):
        svi.step(ROWS)


def replayed(model, name, value):
    value.unconstrained = lambda: value
    return poutine.replay(model, params={name: value})


@pytest.mark.parametrize(
    "handler",
    [
        lambda model, name, value: poutine.substitute(model, data={name: value}),
        lambda model, name, value: poutine.lift(model, prior={name: dist.Delta(value, event_dim=2)}),
        replayed,
    ],
)
@pytest.mark.parametrize("deep", [False, True])
def test_a_handler_replaces_a_parameter(handler, deep):
    model, name = (DBN([4, 2, 2]), "dbn.rbms.0.weight") if deep else (RBM(4, 2), "rbm.weight")
    edited, weight = copy.deepcopy(model), torch.randn(4, 2)
    edited.get_parameter(name.split(".", 1)[1]).data.copy_(weight)
    before = copy.deepcopy(model.state_dict())
    torch.testing.assert_close(observed_score(handler(model, name, weight)), observed_score(edited))
    torch.testing.assert_close(model.state_dict(), before)


def positive_rbm():
    rbm = RBM(4, 2)
    rbm.weight = PyroParam(torch.rand(4, 2) + 0.1, constraints.positive)
    return rbm


@pytest.mark.parametrize("build", [lambda: RBM(4, 2), positive_rbm, lambda: DBN([4, 3, 2]).untie()])
def test_a_restored_store_restores_each_model_and_training_goes_on(build):
    first, second = build(), build()
    for model in (first, second):
        trained(model, model.guide)
    right, state = (
        [copy.deepcopy(model.state_dict()) for model in (first, second)],
        copy.deepcopy(pyro.get_param_store().get_state()),
    )
    trained(second, second.guide)
    pyro.clear_param_store()
    pyro.get_param_store().set_state(state)
    fresh = build()
    for model in (second, fresh):  # the second keeps its number, although it now runs first
        Trace_ELBO().loss(model, model.guide, ROWS)
    torch.testing.assert_close([fresh.state_dict(), second.state_dict()], right)
    trained(fresh, fresh.guide)
    assert not torch.equal(next(fresh.parameters()), next(first.parameters()))


def test_a_stored_value_of_another_shape_is_refused():
    pyro.param("rbm.weight", torch.zeros(5, 5))
    with pytest.raises(ValueError, match="'rbm.weight' with shape"):
        RBM(4, 2)()


def test_svi_leaves_a_frozen_parameter_alone():
    rbm = RBM([4, GaussianLayer(1, learn_scale=False)], 2)
    assert rbm.frozen() == {"visible_log_scale_1"}
    rbm = RBM(4, 2)
    before = rbm.weight.requires_grad_(False).clone()
    trained(rbm.marginal)
    assert rbm.frozen() == {"weight"}
    assert torch.equal(rbm.weight, before)
    assert rbm.visible_bias.any()


def test_assign_writes_through_a_constraint_or_changes_nothing():
    rbm, target = positive_rbm(), random_rbm(4, 2).machine()
    assert rbm.constraints() == {"weight": constraints.positive}
    with pytest.raises(ValueError, match="weight breaks its constraint"):
        rbm.assign(target)
    assert not rbm.visible_bias.any()
    rbm.assign(target.map(torch.abs))
    torch.testing.assert_close(rbm.machine().tensors(), target.map(torch.abs).tensors())


def test_a_dbn_is_assigned_through_constraints():
    source, dbn = (
        DBN.from_rbms([random_rbm(4, 3, seed=seed), random_rbm(3, 2, seed=seed)]).untie() for seed in (0, 1)
    )
    source.recognition_weight_0.data.abs_()
    dbn.recognition_weight_0 = PyroParam(torch.ones(4, 3), constraints.positive)
    dbn.assign(source.stack())
    torch.testing.assert_close(dbn.features(ROWS), source.features(ROWS))
    torch.testing.assert_close(dbn.reconstruct(ROWS), source.reconstruct(ROWS))


def test_a_call_that_needs_a_value_refuses_a_prior(tmp_path):
    dbn = DBN([4, 3, 2])
    dbn.rbms[0].weight = PyroSample(dist.Normal(0.0, 1.0).expand([4, 3]).to_event(2))
    assert poutine.trace(dbn).get_trace(ROWS).nodes["dbn.rbms.0.weight"]["type"] == "sample"
    for call in (lambda: log_likelihood(dbn.rbms[0], ROWS), lambda: dbn.features(ROWS)):
        with pytest.raises(ValueError, match="weight has a prior"):
            call()
    with pytest.raises(ValueError, match="weight is a PyroSample"):
        save(dbn, tmp_path / "model")


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    "layers",
    [(4, 2), ([1, CategoricalLayer(2, [2, 3]), GaussianLayer(1)], 2), (GaussianLayer(4), 20)],
    ids=str,
)
def test_a_traced_loss_follows_the_parameters(layers):
    rbm, traced = random_rbm(*layers, spread=0.2), JitTrace_ELBO(ignore_jit_warnings=True)
    for _ in range(2):
        results = []
        for elbo in (traced, Trace_ELBO()):
            rbm.zero_grad()
            results.append((torch.tensor(elbo.loss_and_grads(rbm.marginal, no_guide, ROWS)), rbm.weight.grad))
        torch.testing.assert_close(*results)
        rbm.weight.data += 0.1


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_traced_draws_follow_the_parameters():
    @pyro.ops.jit.trace(ignore_warnings=True)
    def draws(bias):
        return RBMDistribution(dist.Bernoulli(logits=bias), 20, torch.zeros(20, 20)).sample([3])

    assert draws(torch.full((20,), 40.0)).all()
    assert not draws(torch.full((20,), -40.0)).any()


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_traced_potential_takes_a_model_with_both_priors_and_parameters():
    rbm = random_rbm(4, 2)
    rbm.weight = PyroSample(dist.Normal(0.0, 1.0).expand([4, 2]).to_event(2))
    traced, plain = (
        initialize_model(rbm.marginal, (ROWS,), jit_compile=jit, skip_jit_warnings=True)[1]
        for jit in (True, False)
    )
    for weight in torch.randn(3, 4, 2):
        torch.testing.assert_close(traced({"rbm.weight": weight}), plain({"rbm.weight": weight}))


def everything(path):
    """The results of each call that this package's models offer, from a fixed seed."""
    pyro.set_rng_seed(0)
    rbm, dbn = load(path / "rbm"), load(path / "dbn")
    gaps = ROWS.index_fill(1, torch.tensor(0, device="cpu"), torch.nan)
    return [
        rbm.distribution().log_prob(ROWS),
        rbm.free_energy(ROWS),
        rbm.hidden_given(ROWS).mean,
        rbm.distribution().sample([5]),
        impute(rbm, gaps),
        classify(rbm, gaps, 1),
        dbn.features(ROWS),
        dbn.reconstruct(ROWS),
        dbn.to_classifier(2)[-3].weight,
        torch.tensor(dbn.log_likelihood(ROWS).value, device="cpu"),
    ]


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")]
)
def test_torch_modes_change_nothing(mode, tmp_path):
    rbm = random_rbm([1, CategoricalLayer(2, [2, 11]), GaussianLayer(1)], 3)
    save(rbm, tmp_path / "rbm")
    save(DBN.from_rbms([rbm, random_rbm(3, 2)]), tmp_path / "dbn")
    with mode():
        inside = everything(tmp_path)
    torch.testing.assert_close(inside, everything(tmp_path), rtol=0, atol=0)


def test_a_model_made_in_inference_mode_can_be_trained_later():
    with torch.inference_mode():
        rbm = RBM(CategoricalLayer(4, [2, 3, 5, 13]), 2).double()
        rbm.free_energy(ROWS)
    trained(rbm.marginal)
    assert rbm.visible_bias.any()


def test_a_layer_given_as_a_number_follows_the_weight():
    weight = torch.zeros(3, 2, dtype=torch.float64)
    normal = dist.Normal(weight[0, :1], 1.0)
    assert RBMDistribution([2, normal], 2, weight).sample().dtype == torch.float64
    assert RBMDistribution(3, 2, weight.to("meta")).visible.bias.is_meta


def test_a_new_model_goes_to_the_default_device():
    sys.path.insert(0, str(Path(__file__).parents[1] / "backends" / "cuda"))
    from fake_device import second_device

    with second_device() as device, device:
        for model in (RBM(4, 2), DBN([4, 3, 2]), RBM.for_data(ROWS.numpy(), 2)):
            assert {parameter.device for parameter in model.parameters()} == {device}
            assert model()[0].device == device


def saved_and_loaded(rbm, path):
    save(rbm, path)
    return load(path)


@pytest.mark.parametrize(
    "carry",
    [
        lambda rbm, path: rbm.double(),
        lambda rbm, path: rbm.half(),
        lambda rbm, path: copy.deepcopy(rbm),
        lambda rbm, path: pickle.loads(pickle.dumps(rbm)),
        lambda rbm, path: DBN.from_rbms([rbm]).rbms[0],
        saved_and_loaded,
    ],
)
def test_initialized_is_carried_along(carry, tmp_path):
    assert not carry(RBM(4, 2), tmp_path / "model").initialized
    assert carry(RBM.from_weights(torch.ones(4, 2), [0] * 4, [0] * 2), tmp_path / "model").initialized


@pytest.mark.parametrize(
    "change",
    [
        lambda rbm: rbm.weight.data[0, 0].neg_(),
        lambda rbm: rbm.assign(rbm.machine()),
        lambda rbm: rbm.load_state_dict(rbm.state_dict()),
        lambda rbm: trained(rbm.marginal, steps=1),
    ],
)
def test_any_change_initializes_a_model(change):
    rbm = RBM(4, 2)
    rbm(ROWS)
    assert not rbm.initialized
    change(rbm)
    assert rbm.initialized


@pytest.mark.parametrize("bias", [0.0, 1.0])
def test_a_pickle_without_the_flag_is_judged_by_its_biases(bias):
    rbm = RBM.from_weights([[1.0]], [0.0], [bias])
    del vars(rbm)["_initial_digest"]
    assert pickle.loads(pickle.dumps(rbm)).initialized == bool(bias)
