import copy

import numpy as np
import pyro
import pytest
import torch
from dbn_oracle import DeepTruth, random_dbn
from oracle import SIGNIFICANCE, Truth, p_value, state_index
from scipy import sparse
from torch.utils.data import DataLoader, TensorDataset

from pyro_rbm import CD, DBN, PCD, GaussianLayer, Tempered, datasets, fit, log_likelihood, sample, up_down
from pyro_rbm.models.stack import Upward

BARS = datasets.bars_and_stripes(3).repeat(10, 1)


def same(first, second):
    return all(torch.equal(value, second.state_dict()[name]) for name, value in first.state_dict().items())


def test_upward_rows_are_fresh_draws_or_means():
    dbn = random_dbn(untied=True)
    truth, machines = DeepTruth(dbn), dbn.stack().recognition
    rows, index = dbn.rows(truth.states[0]), torch.full((20_000,), 5)
    drawn = Upward(rows, machines, draw=True)
    assert p_value(drawn.take(index), truth.states[2], truth.up[0][5] @ truth.up[1]) > SIGNIFICANCE
    assert torch.equal(drawn.chunk(0, 8), drawn.chunk(0, 8))
    torch.testing.assert_close(Upward(rows, machines, draw=False).chunk(0, 8), dbn.features(rows, 2))


def test_a_second_layer_raises_the_bound_as_far_as_any_prior_can():
    dbn, rows = random_dbn(9, hidden=(4, 9)), BARS[:3].repeat(30, 1)
    first = Truth(dbn.rbms[0])
    index = state_index(rows, first.v)
    posterior = (first.joint / first.p_v[:, None])[index].mean(0)
    room = (posterior * np.log(posterior / first.p_h)).sum()
    fit(dbn, rows, layers=[None, {"updates": 500}], learning_rate=0.05, weight_decay=0)
    gain = (DeepTruth(dbn).elbo - first.log_prob)[index].mean()
    assert 0.4 < room - 0.05 < gain <= room


@pytest.mark.parametrize("width", [3, 7])
def test_a_transposed_start_keeps_the_bound(width):
    dbn = random_dbn(hidden=(4, width))
    first = Truth(dbn.rbms[0]).log_prob
    assert abs(DeepTruth(dbn).elbo - first).max() > 0.1
    histories = fit(dbn, torch.eye(3), layers=[None, {"transpose": True}], updates=1, learning_rate=0)
    np.testing.assert_allclose(DeepTruth(dbn).elbo, first, atol=1e-4)
    assert [len(history) for history in histories] == [0, 1]


def test_the_feed_decides_what_the_upper_rbm_learns():
    dbn, activity = DBN([3, 4, 2]), {}
    dbn.rbms[0].weight.data.fill_(0)  # every hidden mean is then one half, which an RBM reconstructs
    for feed in ("samples", "means"):
        history = fit(dbn, torch.eye(3).repeat(30, 1), layers=[None, {"feed": feed}], updates=2)[1]
        activity[feed] = history["reconstruction_error"][-1]
    assert activity == pytest.approx({"samples": 0.25, "means": 0}, abs=0.02)


def test_no_layer_is_computed_for_the_whole_data_set(monkeypatch):
    sizes, original = [], Upward.take
    monkeypatch.setattr(Upward, "take", lambda rows, index: sizes.append(len(index)) or original(rows, index))
    chunk = Upward.chunk
    monkeypatch.setattr(Upward, "chunk", lambda rows, a, b: sizes.append(b - a) or chunk(rows, a, b))
    fit(DBN([4, 500, 30]), np.ones((5000, 4), np.uint8), updates=3, method=CD())
    assert 0 < max(sizes) <= 1000


def with_gaps(rows):
    return torch.where(torch.rand_like(rows) < 0.2, torch.nan, rows)


@pytest.mark.parametrize(
    "form",
    [
        lambda rows: sparse.csr_array(rows.numpy()),
        lambda rows: DataLoader(TensorDataset(rows.view(-1, 3, 3), rows[:, 0]), 70, shuffle=True),
        with_gaps,
    ],
    ids=["sparse", "loader", "missing"],
)
def test_every_form_of_data_trains_every_layer(form):
    dbn, options = DBN([9, 10, 10]), {"updates": 250, "method": CD(2), "weight_decay": 0}
    fit(dbn, form(BARS), learning_rate=0.1, **options)
    greedy = log_likelihood(dbn, BARS)
    up_down(dbn, form(BARS), **options)
    # The best possible is -2.64, and independent bits give -6.2. A fifth of the cells missing costs a little.
    assert min(greedy.value, log_likelihood(dbn, BARS).value) > (-3.6 if form is with_gaps else -3.15)


def test_validation_and_checkpoints_work_for_each_layer(tmp_path):
    def interrupt(rbm, history):
        if rbm.hidden.size == 4 and len(history) == 1:
            raise KeyboardInterrupt

    def run(name, **options):
        pyro.set_rng_seed(0)
        dbn = DBN([9, 5, 4])
        path = tmp_path / f"{name}.safetensors"
        return dbn, fit(dbn, BARS, epochs=4, validation=BARS[:14], checkpoint=path, **options)

    whole, histories = run("whole")
    assert [len(history["validation"]) for history in histories] == [4, 4]
    with pytest.raises(KeyboardInterrupt):
        run("cut", callbacks=[interrupt])
    assert sorted(path.name for path in tmp_path.glob("cut*")) == ["cut.1.safetensors", "cut.2.safetensors"]
    assert same(whole, run("cut")[0])


def test_only_training_below_the_top_ties_the_weights_again():
    dbn = random_dbn(untied=True)
    fit(dbn, torch.eye(3), layers=[None, None, {}], updates=1)
    assert not dbn.tied
    fit(dbn, torch.eye(3), updates=1)
    assert dbn.tied


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"layers": [{}]}, ValueError, "each of this DBN's 2 RBMs"),
        ({"layers": [5, 4]}, ValueError, "each of this DBN's 2 RBMs"),
        ({"layers": [{}, {"epoch": 1}]}, TypeError, "Did you mean 'epochs'"),
        ({"feed": "mean"}, ValueError, "'samples' or 'means'"),
        ({"transpose": True}, ValueError, "widen"),
        ({"layers": [{}, {"transpose": True}]}, ValueError, "widen"),
        ({"hidden": torch.ones(140, 5)}, ValueError, "one RBM"),
    ],
)
def test_bad_options_are_refused_before_any_training(options, error, words):
    dbn = DBN([9, 5, 4])
    before = copy.deepcopy(dbn)
    with pytest.raises(error, match=words):
        fit(dbn, BARS, **options)
    assert same(dbn, before)


def test_a_layers_own_budget_replaces_the_shared_one():
    histories = fit(DBN([9, 5, 4]), BARS, layers=[{}, {"updates": 3}], epochs=1)
    assert [history["update"][-1] for history in histories] == [2, 3]


# Up-down


@pytest.mark.parametrize(
    ("bottom", "method"),
    [("bernoulli", CD(3)), ("mixed", PCD(3)), ("table", None), ("spin", Tempered(1, rungs=3))],
)
def test_up_down_learns_the_data_and_its_own_posterior(bottom, method):
    teacher, dbn = (
        DeepTruth(random_dbn(bottom, hidden=(2, 2), spread=1.5)),
        random_dbn(bottom, hidden=(3, 2, 3)),
    )
    rows, _ = teacher.draws(2000)
    before = log_likelihood(dbn, rows, samples=1)
    up_down(dbn, rows, updates=400, learning_rate=0.05, method=method)
    loose, tight = log_likelihood(dbn, rows, samples=1), log_likelihood(dbn, rows)
    best = teacher.log_prob[teacher.draws(2000)[1]].mean()
    assert before.upper < best - 0.4
    assert tight.lower > best - 0.1
    assert loose.lower > best - 0.25
    assert not torch.allclose(dbn.recognition_weight_0, dbn.rbms[0].weight, atol=0.05)


@pytest.mark.parametrize("bottom", ["bernoulli", "table"])
def test_up_down_starts_exactly_where_the_model_is(bottom):
    dbn = random_dbn(bottom, untied=True)
    before = copy.deepcopy(dbn.state_dict())
    up_down(dbn, DeepTruth(dbn).draws(200)[0], updates=3, learning_rate=0)
    torch.testing.assert_close(dbn.state_dict(), before, atol=1e-5, rtol=0)


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_up_down_is_free_of_the_datas_units(unit):
    rows = unit * (100 + torch.randn(500, 2) + 4 * torch.randint(2, (500, 1)))
    dbn = DBN([GaussianLayer(2), 4, 4])
    fit(dbn, rows, updates=200, learning_rate=0.05)
    up_down(dbn, rows, updates=200, learning_rate=0.02)
    assert log_likelihood(dbn, rows).value + 2 * np.log(unit) > -3.8  # the truth is -3.53, one Gaussian -3.94
    torch.testing.assert_close(sample(dbn, 2000).mean(0) / unit, rows.mean(0) / unit, atol=0.5, rtol=0)


def test_up_down_keeps_the_model_with_the_best_validation_bound():
    dbn = random_dbn()
    before, held_out = DeepTruth(dbn).elbo, DeepTruth(dbn).draws(500)[0]
    history = up_down(dbn, torch.zeros(50, 3), updates=100, learning_rate=0.3, validation=held_out)
    assert history["update"][0] == 0
    assert history["validation"][-1] < history["validation"][0] - 1
    np.testing.assert_allclose(DeepTruth(dbn).elbo, before)


def test_up_down_repeats_from_a_seed_and_obeys_a_callback():
    runs = []
    for _ in range(2):
        pyro.set_rng_seed(1)
        runs.append(random_dbn())
        history = up_down(
            runs[-1], torch.eye(3), updates=20, callbacks=[lambda dbn, history: len(history) == 2]
        )
    assert same(*runs)
    assert (history.stopped, history["update"]) == ("a callback", [2, 4])


def test_up_down_that_diverges_leaves_finite_parameters():
    dbn = random_dbn("gaussian")
    with pytest.raises(FloatingPointError, match="Lower learning_rate"):
        up_down(dbn, torch.randn(50, 2), updates=200, learning_rate=1e30, method=CD())
    assert all(value.isfinite().all() for value in dbn.state_dict().values())


def test_up_down_refuses_what_it_cannot_do():
    with pytest.raises(TypeError, match="two hidden layers"):
        up_down(DBN([9, 4]), BARS)
    with pytest.raises(TypeError, match="no option 'sparsity'"):
        up_down(DBN([9, 4, 4]), BARS, sparsity=0.1)
