"""Frozen and constrained parameters, through every trainer."""

import copy

import pytest
import torch
from dbn_oracle import DeepTruth, random_dbn
from oracle import random_rbm
from pyro.nn import PyroParam
from torch.distributions import constraints

from pyro_rbm import PCD, RBM, GaussianLayer, fit, fit_classifier, fit_exact, log_likelihood, sample, up_down
from pyro_rbm.training.moments import Moments

NAMES = ["weight", "visible_bias", "hidden_bias", "visible_log_scale"]
OPTIONS = {"updates": 400, "learning_rate": 0.05, "weight_decay": 0, "method": PCD(3), "batch_size": 500}
TRAINERS = {
    "centred": lambda rbm, rows: fit(rbm, rows, **OPTIONS),
    "plain": lambda rbm, rows: fit(rbm, rows, **OPTIONS, centring=False),
    "exact": lambda rbm, rows: fit_exact(rbm, rows, iterations=60),
}


def disturbed(name):
    """A model, its own draws, and a copy in which every parameter but this one is off."""
    source = random_rbm("gaussian" if "scale" in name else 4, 2, temperature=1.3)
    rbm = copy.deepcopy(source)
    for other, parameter in rbm.named_parameters():
        parameter.data += 0.6 * (other != name)
    return source, sample(source, 4000), rbm


def shortfall(rbm, source, rows):
    return log_likelihood(source, rows).value - log_likelihood(rbm, rows).value


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("name", NAMES)
def test_a_frozen_parameter_stays_and_the_others_reach_their_optimum(name, trainer):
    source, rows, rbm = disturbed(name)
    getattr(rbm, name).requires_grad_(False)
    assert shortfall(rbm, source, rows) > 0.05
    TRAINERS[trainer](rbm, rows)
    assert torch.equal(getattr(rbm, name), getattr(source, name))
    assert shortfall(rbm, source, rows) < 0.005


@pytest.mark.parametrize("trainer", ["centred", "exact"])
@pytest.mark.parametrize("name", NAMES)
def test_a_constrained_parameter_reaches_its_optimum(name, trainer):
    source, rows, rbm = disturbed(name)
    truth = getattr(source, name).detach()
    setattr(rbm, name, PyroParam(truth + 0.5, constraints.interval(truth - 2, truth + 2)))
    before = getattr(rbm, name).detach()
    TRAINERS[trainer](rbm, rows)
    assert (getattr(rbm, name) - before).abs().max() > 0.02
    assert shortfall(rbm, source, rows) < 0.005


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("name", ["weight", "visible_bias"])
def test_a_constraint_holds_against_the_data(name, trainer):
    rbm, rows = RBM(2, 1), torch.tensor([[1.0, 0], [0, 1], [0, 0]]).repeat(30, 1)
    setattr(rbm, name, PyroParam(torch.full_like(getattr(rbm, name), 0.5).detach(), constraints.positive))
    TRAINERS[trainer](rbm, rows)
    assert getattr(rbm, name).min() >= 0
    assert (
        log_likelihood(rbm, rows).value > -1.32
    )  # independent units give -1.273, and the start -1.8 or less


@pytest.mark.parametrize("name", NAMES)
def test_the_start_from_the_data_spares_a_frozen_parameter(name):
    rbm = RBM(GaussianLayer(2), 2)
    before = getattr(rbm, name).requires_grad_(False).clone()
    fit(rbm, 3 + 2 * torch.randn(100, 2), updates=2)
    assert torch.equal(getattr(rbm, name), before)


def test_a_model_that_is_frozen_all_over_stays():
    rbm = random_rbm(3, 2).requires_grad_(False)
    before = copy.deepcopy(rbm)
    fit(rbm, torch.eye(3), updates=2)
    assert all(map(torch.equal, rbm.parameters(), before.parameters()))
    with pytest.raises(ValueError, match="frozen"):
        fit_exact(rbm, torch.eye(3))


@pytest.mark.parametrize("trainer", ["centred", "exact"])
@pytest.mark.parametrize("constrained", [False, True])
def test_a_scale_has_a_floor(trainer, constrained):
    rbm = RBM(GaussianLayer(2), 2)
    if constrained:
        rbm.visible_log_scale = PyroParam(torch.zeros(2), constraints.less_than(1.0))
    rows = torch.cat([torch.randn(200, 1), torch.zeros(200, 1)], 1)
    TRAINERS[trainer](rbm, rows)
    floor = Moments.of(GaussianLayer(2), [(rows, None)]).independent.floors()["log_scale"][1]
    assert floor - 1e-4 <= rbm.visible_log_scale[1] < floor + 0.5


@pytest.mark.parametrize("train", [fit, up_down])
def test_a_dbn_keeps_its_frozen_parameters_and_its_constraints(train):
    dbn = random_dbn(untied=True)
    rows, frozen = (
        DeepTruth(dbn).draws(100)[0],
        {"rbms.0.hidden_bias", "rbms.1.visible_bias", "rbms.2.weight", "recognition_weight_1"},
    )
    dbn.rbms[0].weight = PyroParam(dbn.rbms[0].weight.detach().abs() + 0.01, constraints.positive)
    before = copy.deepcopy(dbn.state_dict())
    for name in frozen:
        dbn.get_parameter(name).requires_grad_(False)
    train(dbn, rows, updates=30, learning_rate=0.1)
    same = {name for name, value in dbn.state_dict().items() if torch.equal(value, before[name])}
    assert same == frozen | ({"recognition_weight_0"} if train is fit else set())
    assert dbn.rbms[0].weight.min() > 0


def test_fine_tuning_spares_a_frozen_layer():
    net = random_dbn().to_classifier(2)
    first, last = net[0].requires_grad_(False).weight.clone(), net[-1].weight.clone()
    fit_classifier(net, torch.eye(3), [0, 1, 0], epochs=3)
    assert torch.equal(net[0].weight, first)
    assert not torch.equal(net[-1].weight, last)
