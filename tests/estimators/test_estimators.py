import copy

import numpy as np
import pytest
import torch
from oracle import SIGNIFICANCE, Truth, p_value, random_rbm, state_index
from scipy import sparse
from scipy.special import expit
from sklearn.datasets import load_digits, load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.neural_network import BernoulliRBM
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from pyro_rbm import log_likelihood, pseudo_log_likelihood, use_backend
from pyro_rbm.backends.cpu.learner import Learner
from pyro_rbm.estimators import DBNClassifier, RBMTransformer

X, Y = load_digits(return_X_y=True)
X = X / 16
QUICK = {"hidden_sizes": (16, 8), "pretrain_epochs": 3, "epochs": 40, "learning_rate": 0.03, "dropout": 0.0}


@parametrize_with_checks([RBMTransformer(), DBNClassifier(**QUICK)])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def with_parameters(estimator, rbm):
    estimator.components_ = rbm.weight.detach().double().numpy().T.copy()
    estimator.intercept_visible_ = rbm.visible_bias.detach().double().numpy()
    estimator.intercept_hidden_ = rbm.hidden_bias.detach().double().numpy()
    return estimator


@pytest.mark.parametrize(("visible", "hidden", "rows"), [(3, 2, 1), (15, 17, 7), (70, 33, 7)])
def test_an_update_is_bernoulli_rbms_when_no_draw_is_in_doubt(visible, hidden, rows):
    rbm, batch = random_rbm(visible, hidden, 0.3), np.random.default_rng(0).random((rows, visible))
    rbm.visible_bias.data = 60 * rbm.visible_bias.data.sign()
    rbm.weight.data /= 10
    ours, theirs = (
        with_parameters(kind(hidden, batch_size=rows), rbm) for kind in (RBMTransformer, BernoulliRBM)
    )
    for estimator in (ours, theirs):
        for _ in range(3):
            estimator.partial_fit(batch)
    assert abs(ours.components_ - rbm.weight.detach().numpy().T).max() > 0.01
    for name in ("components_", "intercept_hidden_", "intercept_visible_"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=2e-5)


def test_it_has_bernoulli_rbms_arguments_and_attributes():
    assert BernoulliRBM().get_params().items() <= RBMTransformer().get_params().items()
    ours, theirs = (kind(12, n_iter=1).fit(X[:95]) for kind in (RBMTransformer, BernoulliRBM))
    for name, value in vars(theirs).items():
        assert np.shape(getattr(ours, name)) == np.shape(value), name
    np.testing.assert_allclose(ours.transform(X), expit(X @ ours.components_.T + ours.intercept_hidden_))
    assert (ours.gibbs(X[:3]).dtype, ours.gibbs(X[0]).shape) == (bool, (64,))
    assert ours.get_feature_names_out()[-1] == "rbmtransformer11"


def test_gibbs_makes_one_sweep():
    rbm = random_rbm(3, 2, 2.0)
    truth = Truth(rbm)
    drawn = with_parameters(RBMTransformer(2, random_state=0), rbm).gibbs(truth.v[[5] * 20_000])
    assert p_value(drawn, truth.v, truth.transition()[5]) > SIGNIFICANCE
    assert p_value(drawn, truth.v, truth.p_v) < SIGNIFICANCE


def test_score_samples_is_the_sum_that_bernoulli_rbm_estimates():
    rbm = random_rbm(3, 2)
    truth, ours = Truth(rbm), with_parameters(RBMTransformer(2), rbm)
    flips = [truth.p_v[state_index(abs(truth.v - unit), truth.v)] for unit in np.eye(3)]
    np.testing.assert_allclose(
        ours.score_samples(truth.v), np.log(truth.p_v / (truth.p_v + flips)).sum(0), 1e-6
    )
    grey = np.array([[0.2, 0.9, 0.4]])
    noisy = with_parameters(BernoulliRBM(2, random_state=0), rbm).score_samples(grey.repeat(10_000, 0))
    assert abs(ours.score_samples(grey)[0] - noisy.mean()) < 4 * noisy.std() / 100


def test_features_are_at_least_as_good_as_bernoulli_rbms():
    train, test, train_labels, test_labels = train_test_split(X, Y, random_state=0)
    ours, theirs = (
        make_pipeline(kind(100, random_state=0), LogisticRegression(max_iter=500))
        .fit(train, train_labels)
        .score(test, test_labels)
        for kind in (RBMTransformer, BernoulliRBM)
    )
    assert ours >= theirs > 0.7


@pytest.mark.parametrize("gain", [1, 16])
def test_partial_fit_learns_from_a_stream(gain):
    estimator = RBMTransformer(12, random_state=0)
    rows = X > 0.5 if gain == 1 else np.random.default_rng(0).normal(gain * X)
    scores = []
    for batches in (rows[None, :200], rows[:1700].reshape(-1, 10, 64)):
        for batch in batches:
            estimator.partial_fit(batch)
        scores.append(log_likelihood(estimator.to_rbm(), rows).value)
    assert scores[1] > scores[0] + 1


def test_a_stream_that_leaves_the_unit_interval_is_refused():
    estimator = RBMTransformer(4).partial_fit(X[:10] * (1 + 1e-9))
    assert estimator.scale_ is None
    with pytest.raises(ValueError, match="visible='gaussian'"):
        estimator.partial_fit(16 * X[:10])
    assert RBMTransformer(4, visible="bernoulli").fit(sparse.csr_array(16 * X[:10])).scale_ is None


@pytest.mark.parametrize("gain", [1, 16])
def test_sparse_and_dense_data_give_one_model_and_the_seed_is_private(gain):
    state = torch.get_rng_state()
    dense, thin, other = (
        RBMTransformer(8, n_iter=1, random_state=seed).fit(form(gain * X[:200])).components_
        for form, seed in ((np.array, 0), (sparse.csc_matrix, 0), (np.array, 1))
    )
    np.testing.assert_allclose(dense, thin)
    assert not np.allclose(dense, other)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("gain", "offset"), [(1e-6, -1e-5), (1e-6, 0), (1e3, 1e12), (1e20, 0)])
def test_real_features_are_free_of_their_units(gain, offset):
    """Both sets are far enough from zero, or both near enough, to be trained in one dtype and so on the same draws."""
    wine = load_wine().data
    plain, moved = (
        RBMTransformer(8, n_iter=1, random_state=0).fit(rows).transform(rows)
        for rows in (wine + 1e6 * (gain > 1), gain * wine + offset)
    )
    np.testing.assert_allclose(moved, plain, atol=0.01)
    assert plain.std(0).mean() > 0.05


@pytest.mark.parametrize(("gain", "offset"), [(1e-6, 0), (1, 1.7e9), (1e20, 0)])
def test_the_classifier_is_free_of_the_features_units(gain, offset):
    rows, labels = load_wine(return_X_y=True)
    plain, moved = (
        DBNClassifier(**QUICK, random_state=0).fit(x, labels).predict_proba(x)
        for x in (rows + 1e6 * (gain >= 1), gain * rows + offset)
    )
    np.testing.assert_allclose(moved, plain, atol=0.01)
    assert (plain.argmax(1) == labels).mean() > 0.9


def test_the_transformer_runs_on_the_chosen_back_end(monkeypatch):
    rbm, batch = random_rbm(7, 4, 0.3), np.random.default_rng(0).random((5, 7))
    rbm.visible_bias.data = 60 * rbm.visible_bias.data.sign()  # so that no draw is in doubt
    fused = with_parameters(RBMTransformer(4), rbm).partial_fit(batch)
    monkeypatch.delattr(Learner, "update")
    with use_backend("reference"):
        plain = with_parameters(RBMTransformer(4), rbm).partial_fit(batch)
    np.testing.assert_allclose(plain.components_, fused.components_, atol=1e-6)
    with use_backend("triton"), pytest.raises(RuntimeError, match="triton"):
        RBMTransformer(4).fit(X[:10])


def test_gaussian_units_take_the_same_steps_on_every_back_end():
    rows = np.random.default_rng(0).normal(size=(2000, 2)) @ [[1, 2, 0], [0, 1, 3]] + [5, -40, 0]
    start = RBMTransformer(4, batch_size=2000, n_iter=0, learning_rate=3.0, random_state=0).fit(rows)

    def changes(backend, seed):
        estimator = copy.deepcopy(start)
        estimator.random_state_ = np.random.RandomState(seed)
        with use_backend(backend):
            for _ in range(3):
                estimator.partial_fit(rows)
        names = ("components_", "intercept_visible_", "intercept_hidden_")
        return np.concatenate([(getattr(estimator, x) - getattr(start, x)).ravel() for x in names])

    fused, plain = (np.array([changes(name, seed) for seed in range(20)]) for name in ("numba", "reference"))
    error = np.sqrt((fused.var(0, ddof=1) + plain.var(0, ddof=1)) / 20)
    assert (abs(fused.mean(0) - plain.mean(0)) < 6 * error).all()
    assert (abs(plain.mean(0)) > 30 * error).any()


def test_many_rows_of_bits_score_as_they_do_a_few_at_a_time():
    rbm, bits = random_rbm(9, 70, 0.3), (torch.rand(1000, 9) < 0.5).double()
    scores = with_parameters(RBMTransformer(70), rbm).score_samples(bits.numpy())
    assert pseudo_log_likelihood(rbm.double(), bits) == pytest.approx(scores.mean())


def test_a_transformer_that_diverges_says_so():
    with pytest.raises(FloatingPointError, match="Lower learning_rate"):
        RBMTransformer(8, learning_rate=1e6, n_iter=2).fit(16 * X[:200])


def test_more_chains_than_memory_are_refused():
    with pytest.raises(MemoryError, match="smaller batch_size"):
        RBMTransformer(batch_size=10**11).fit(X[:10])


def test_a_search_over_a_pipeline_with_text_labels_and_sparse_rows():
    names = np.array(list("abcdefghij"))[Y[:300]]
    pipeline = make_pipeline(RBMTransformer(32, random_state=0), DBNClassifier(**QUICK, random_state=0))
    search = GridSearchCV(pipeline, {"dbnclassifier__hidden_sizes": [1, (32,)]}, cv=2)
    search.fit(sparse.csr_matrix(X[:300]), names)
    assert search.best_params_ == {"dbnclassifier__hidden_sizes": (32,)}
    assert search.score(X[:300], names) > 0.8


def test_unscaled_real_features_and_unlabelled_rows():
    wine = load_wine()
    names = wine.target_names[wine.target].astype(object)
    given = np.where(np.arange(len(names)) % 3 == 0, names, -1)
    model = DBNClassifier(**QUICK, unlabeled=-1, random_state=0).fit(wine.data, given)
    assert list(model.classes_) == list(wine.target_names)
    assert model.score(wine.data[given == -1], names[given == -1]) > 0.9
    assert model.dbn_.layers[0].bias[-1] > 100  # proline, in its own units


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"hidden_sizes": ()}, "two layers or more"),
        ({"dropout": 1.0}, "dropout"),
        ({"epochs": 0}, "epochs"),
        ({"pretrain_epochs": -1}, "pretrain_epochs"),
        ({"batch_size": 0}, "batch_size"),
        ({"visible": "poisson"}, "visible"),
        ({"unlabeled": 0}, "Label some rows"),
    ],
)
def test_bad_settings_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        DBNClassifier(**options).fit(X[:10], np.zeros(10))
