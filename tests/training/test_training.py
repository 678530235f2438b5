import contextlib
import copy

import numpy as np
import pytest
import torch
from custom import BinomialLayer, PoissonLayer
from oracle import FAMILIES, Truth, as_numpy, random_rbm
from torch.utils.data import DataLoader, TensorDataset

from pyro_rbm import (
    CD,
    DBN,
    PCD,
    RBM,
    GaussianLayer,
    Redrawn,
    Tempered,
    datasets,
    fit,
    fit_classifier,
    fit_exact,
    impute,
    log_likelihood,
    sample,
    up_down,
)
from pyro_rbm.training import loop, negative
from pyro_rbm.training.trainer import Trainer


def one_plain_step(rbm, data, **options):
    """The change that one update makes with a rate of one, which is the estimated gradient."""
    trained = copy.deepcopy(rbm)
    plain = {"optimizer": torch.optim.SGD, "learning_rate": 1.0, "weight_decay": 0, "centring": False}
    fit(trained, data, updates=1, batch_size=len(data), **plain | options)
    return torch.cat(
        [(after - before).flatten() for after, before in zip(trained.parameters(), rbm.parameters())]
    )


def test_the_update_tends_to_the_exact_gradient_as_k_grows():
    rbm = random_rbm(4, 3, spread=2.5, seed=1)
    data = torch.tensor([[1.0, 0, 0, 1], [0, 1, 1, 0]]).repeat(100_000, 1)
    exact = torch.autograd.grad(rbm.distribution().log_prob(data[:2]).mean(), list(rbm.parameters()))
    exact = torch.cat([gradient.flatten() for gradient in exact])
    errors = [(one_plain_step(rbm, data, method=CD(k)) - exact).abs().max().item() for k in (1, 3, 100)]
    noise = 4 * 0.5 / len(data) ** 0.5
    assert errors[0] > errors[1] + noise > errors[2] + 2 * noise
    assert errors[2] < noise


@pytest.mark.parametrize("method", [CD(5), PCD(2), Tempered(rungs=4), None])
def test_every_method_learns_a_small_model(method):
    source = random_rbm(6, 3, spread=1.5)
    truth, rbm = Truth(source), RBM(6, 4)
    history = fit(rbm, sample(source, 20_000), method=method, updates=1000)
    assert truth.p_v @ (truth.log_prob - Truth(rbm).log_prob) < 0.02
    assert history["update"][-1] == 1000


@pytest.mark.parametrize(
    ("visible", "hidden"),
    [
        *((family, "bernoulli") for family in FAMILIES),
        ("bernoulli", "gaussian"),
        ("spin", "categorical"),
        ("gaussian", "gaussian"),
    ],
)
def test_every_family_learns_at_a_temperature(visible, hidden):
    source = random_rbm(visible, hidden, seed=2)
    data, rbm = sample(source, 20_000), RBM(FAMILIES[visible](), FAMILIES[hidden](), temperature=1.5)
    fit(rbm, data, updates=1000)
    assert log_likelihood(rbm, data).value > log_likelihood(source, data).value - 0.03


@pytest.mark.parametrize("layer", [PoissonLayer(4), BinomialLayer(4, trials=5)], ids=repr)
def test_a_users_layer_trains(layer):
    source = random_rbm(layer, 2, spread=0.8, seed=4)
    data, rbm = sample(source, 10_000), RBM(layer, 3)
    fit(rbm, data, updates=800)
    assert log_likelihood(rbm, data).value > log_likelihood(source, data).value - 0.03


def test_real_data_needs_no_standardising():
    data, scores = sample(random_rbm(GaussianLayer(3), 2, spread=1.5), 5000).double(), []
    for shift, scale in ((0.0, 1.0), (1e4, 300.0), (-5.0, 1e-3)):
        torch.manual_seed(0)
        rbm = RBM(GaussianLayer(3), 3).double()
        fit(rbm, shift + scale * data, updates=300)
        scores.append(log_likelihood(rbm, shift + scale * data).value + 3 * np.log(scale))
    assert np.ptp(scores) < 0.02
    np.testing.assert_allclose(sample(rbm, 20_000).std(0) / scale, data.std(0), rtol=0.1)


def test_a_constant_column_and_a_fixed_scale():
    data = torch.cat([torch.randn(500, 1), torch.full((500, 1), 7.0)], 1)
    learned, fixed = RBM(GaussianLayer(2), 2), RBM(GaussianLayer(2, scale=0.5, learn_scale=False), 2)
    for rbm in (learned, fixed):
        fit(rbm, data, updates=500)
    assert sample(learned, 100)[:, 1].sub(7).abs().max() < 0.2
    assert fixed.visible.scale.tolist() == [0.5, 0.5]


def test_centring_treats_inverted_data_alike():
    rbm, data = random_rbm(5, 3), (torch.rand(200_000, 5) < 0.2).float()
    mirror = RBM.from_weights(-rbm.weight, -rbm.visible_bias, rbm.hidden_bias + rbm.weight.sum(0))

    def asymmetry(centring):
        steps = (
            one_plain_step(*pair, method=CD(1), centring=centring)
            for pair in ((rbm, data), (mirror, 1 - data))
        )
        return sum(steps)[:15].abs().max()  # mirrored steps in the weight cancel

    noise = 4 * 0.5 * (2 / len(data)) ** 0.5
    assert asymmetry(True) < noise < 10 * noise < asymmetry(False)


@pytest.mark.parametrize("enumerable", [True, False])
def test_redraws_weigh_modes_that_chains_cannot_cross(enumerable, monkeypatch):
    if not enumerable:
        monkeypatch.setattr(negative, "_EXACT_TERMS", 0)
    centres = torch.eye(3).repeat_interleave(20, 1)
    labels = torch.arange(3).repeat_interleave(torch.tensor([1500, 900, 600]))
    data, rbm = (centres[labels] - (torch.rand(3000, 60) < 0.1).float()).abs(), RBM(60, 6)
    fit(rbm, data, updates=1000, batch_size=300, method=Redrawn(2, every=5), learning_rate=0.02)
    drawn = torch.cdist(sample(rbm, 20_000), centres).argmin(1).bincount(minlength=3) / 20_000
    assert (
        drawn - torch.tensor([0.5, 0.3, 0.2])
    ).abs().max() < 4 * 0.5 / 300**0.5 / 2  # 4 errors of four redraws


def test_sample_weights_act_like_repeated_rows():
    rbm, patterns, count = random_rbm(2, 2), torch.tensor([[1.0, 1], [0, 0], [1, 0]]), 120_000
    plain = patterns.repeat(count // 3, 1)
    weighted = one_plain_step(rbm, plain, method=CD(1), sample_weight=[3, 1, 0] * (count // 3))
    repeated = one_plain_step(rbm, patterns[[0, 0, 0, 1]].repeat(count // 4, 1), method=CD(1))
    noise = 5 * 0.5 * (2 / count) ** 0.5
    assert (weighted - repeated).abs().max() < noise
    assert (one_plain_step(rbm, plain, method=CD(1)) - repeated).abs().max() > 5 * noise


def test_observed_hidden_values_are_learned():
    source = random_rbm(4, "gaussian", spread=0.7)
    v = sample(source, 20_000)
    h = source.hidden_given(v).sample()
    h[torch.rand(h.shape) < 0.3] = torch.nan
    rbm = RBM(4, GaussianLayer(2))
    fit(rbm, v, hidden=h, updates=2000)
    torch.testing.assert_close(rbm.weight, source.weight, atol=0.1, rtol=0)
    torch.testing.assert_close(rbm.hidden.scale, source.hidden.scale, atol=0, rtol=0.05)


def test_incomplete_rows_train_without_bias():
    source = random_rbm("mixed", 2, spread=1.5)
    truth, data, rbm = Truth(source), sample(source, 20_000), RBM(FAMILIES["mixed"](), 3)
    data[(data[:, 0] == 1) & (torch.rand(len(data)) < 0.7), 1] = (
        torch.nan
    )  # missing at random, not completely so
    data[torch.rand(len(data)) < 0.3, 2] = torch.nan
    fit(rbm, data, updates=1000)
    assert truth.p_v @ (truth.log_prob - Truth(rbm).log_prob) < 0.01
    assert not impute(rbm, data[:50]).isnan().any()


def test_sparsity_decay_and_schedule_have_their_effects():
    data = (datasets.digits()[0] > 0.5).float()

    def trained(**options):
        torch.manual_seed(0)
        rbm = RBM(64, 16)
        fit(rbm, data, method=CD(1), updates=1500, **options)
        return rbm

    assert trained(sparsity=0.1).hidden_given(data).mean.mean().item() == pytest.approx(0.1, abs=0.03)
    assert trained(weight_decay=0.05).weight.norm() < 0.5 * trained().weight.norm()
    assert trained(schedule=lambda spent: 0.0).weight.abs().max() < 0.05


def test_a_data_loader_of_images_with_labels():
    source = random_rbm(4, 2, spread=1.5)
    data, rbm = sample(source, 2000), RBM(4, 3)
    loader = DataLoader(TensorDataset(data.view(-1, 1, 2, 2).bool(), torch.zeros(2000)), 200, shuffle=True)
    assert fit(rbm, loader, epochs=40)["update"][-1] == 400
    assert log_likelihood(rbm, data).value > log_likelihood(source, data).value - 0.03


@pytest.mark.parametrize("visible", ["bernoulli", "table"])
def test_a_rate_of_zero_leaves_a_model_as_it_is(visible):
    rbm = random_rbm(visible, 3, temperature=1.7)
    rbm.visible_bias.data.zero_(), rbm.hidden_bias.data.zero_()
    before = copy.deepcopy(rbm)
    fit(rbm, sample(rbm, 100), updates=3, learning_rate=0.0)
    assert all(map(torch.equal, rbm.parameters(), before.parameters()))


def test_a_trained_model_carries_on_from_where_it_is():
    rbm = random_rbm("table", 3, temperature=2.0)
    before = [as_numpy(p) for p in rbm.parameters()]
    fit(rbm, sample(rbm, 100) * torch.tensor([500, 1]), updates=3, learning_rate=1e-9)
    for old, new in zip(before, rbm.parameters()):
        np.testing.assert_allclose(as_numpy(new), old, atol=1e-4)


def test_early_stopping_keeps_the_best_model():
    data = (datasets.digits()[0] > 0.5).float()
    rbm = RBM(64, 12)
    history = fit(rbm, data[:30], validation=data[1000:], updates=1500, weight_decay=0, patience=3)
    assert history.stopped == "early stopping"
    assert history["update"][-1] < 1500
    assert log_likelihood(rbm, data[1000:]).value == pytest.approx(max(history["validation"]), abs=1e-4)


def test_a_callback_sees_the_current_model_and_can_stop():
    seen = []
    rbm = RBM(6, 3)
    history = fit(
        rbm,
        torch.eye(6),
        epochs=20,
        callbacks=[lambda m, h: seen.append(m.weight.sum().item()) or len(h) == 3],
    )
    assert (history.stopped, len(history), len(set(seen))) == ("a callback", 3, 3)
    assert seen[-1] == rbm.weight.sum().item()


def test_a_trainer_can_end_the_run(monkeypatch):
    class Hasty(Trainer):
        def update(self, batch, done):
            super().update(batch, done)
            self.finished = "convergence" if done == 6 else None

    monkeypatch.setattr(loop, "trainer_for", Hasty)
    history = fit(RBM(6, 3), torch.eye(6), method=CD(), batch_size=2, epochs=10)
    assert (history.stopped, history["update"]) == ("convergence", [3, 6, 7])


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")]
)
def test_torchs_modes_change_nothing(mode):
    data, results = torch.randn(40, 3), []
    for context in (contextlib.nullcontext, mode):
        torch.manual_seed(0)
        rbm, dbn = RBM(GaussianLayer(3), 2), DBN([GaussianLayer(3), 3, 2])
        net, labels = dbn.to_classifier(2), torch.arange(40) % 2
        with context():
            fit(rbm, data, updates=5, method=Tempered(rungs=3), validation=data)
            fit_exact(rbm, data, iterations=2)
            fit(dbn, data, updates=5)
            up_down(dbn, data, updates=5)
            fit_classifier(net, data, labels, epochs=2, validation=0.2)
        results.append([model.state_dict() for model in (rbm, dbn, net)])
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize("layer", [GaussianLayer(3), PoissonLayer(3)], ids=repr)
def test_divergence_is_named_and_leaves_finite_weights(layer):
    rbm = RBM(layer, 4)
    with pytest.raises(FloatingPointError, match="Lower learning_rate"):
        fit(
            rbm,
            torch.poisson(torch.full((200, 3), 4.0)),
            method=CD(1),
            optimizer=torch.optim.SGD,
            learning_rate=1e4,
        )
    assert all(parameter.isfinite().all() for parameter in rbm.parameters())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": 0.1}, "Did you mean 'learning_rate'"),
        ({"epochs": 0}, "epochs must be"),
        ({"epochs": 1, "updates": 1}, "not both"),
        ({"method": "pcd"}, "method must be"),
        ({"learning_rate": -1}, "at least 0"),
        ({"sample_weight": [1, 2]}, "one weight for each"),
        ({"hidden": torch.zeros(2, 3)}, "hidden has 2 rows"),
        ({"validation": torch.full((2, 6), 0.5)}, "validation has the value 0.5"),
        ({"checkpoint": "no/such/folder/file"}, "does not exist"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        fit(RBM(6, 3), torch.eye(6), **options)


def test_bad_methods():
    for build in (lambda: CD(0), lambda: PCD(restart=2), lambda: Tempered(rungs=1), lambda: Redrawn(every=0)):
        with pytest.raises(ValueError, match="must be|probability"):
            build()
