import copy

import pytest
import torch
from dbn_oracle import DeepTruth, random_dbn
from scipy import sparse

from pyro_rbm import CD, DBN, datasets, fit, fit_classifier

IMAGES, LABELS = datasets.digits()


def error_rate(net, images, labels):
    return (net(images).argmax(1) != labels).double().mean().item()


@pytest.mark.parametrize("bottom", ["bernoulli", "spin", "categorical", "gaussian", "table"])
def test_the_network_starts_as_a_copy_of_the_recognition_pass(bottom):
    dbn = random_dbn(bottom, untied=True)
    rows, net = DeepTruth(dbn).draws(20)[0], dbn.to_classifier(4, dropout=0.5, input_dropout=0.1)
    torch.testing.assert_close(net[:-1](rows), dbn.features(rows))
    torch.testing.assert_close(net.double()[:-1](rows.double()).float(), dbn.features(rows))
    before = copy.deepcopy(dbn.state_dict())
    fit_classifier(net, rows, torch.arange(20) % 4, epochs=2)
    torch.testing.assert_close(dbn.state_dict(), before, atol=0, rtol=0)
    assert not net.training


def test_a_binary_network_has_only_torchs_own_modules():
    assert all(
        type(x).__module__.startswith("torch.") for x in DBN([4, 3, 2]).to_classifier(2, 0.1).modules()
    )


@pytest.mark.parametrize("bfloat16", [False, True])
def test_unlabelled_rows_pretrain_and_are_skipped_in_fine_tuning(bfloat16):
    dbn, labels = DBN([64, 64]), torch.where(torch.arange(len(LABELS)) % 6 == 0, LABELS, -1)
    fit(dbn, IMAGES, epochs=10, method=CD(), learning_rate=0.02)
    net = dbn.to_classifier(10)
    data = sparse.csr_array(IMAGES.numpy())
    history = fit_classifier(net, data, labels.numpy(), epochs=50, learning_rate=0.03, bfloat16=bfloat16)
    assert history["update"][-1] == 50 * 3
    assert error_rate(net, IMAGES[labels < 0], LABELS[labels < 0]) < 0.12


def test_early_stopping_keeps_the_best_network():
    net, noisy = DBN([64, 64]).to_classifier(10), LABELS[:200].clone()
    noisy[::2] = torch.randint(10, (100,))
    held_out = IMAGES[200:600], LABELS[200:600]
    history = fit_classifier(
        net, IMAGES[:200], noisy, epochs=500, learning_rate=0.03, validation=held_out, patience=4
    )
    errors = history["validation_error_rate"]
    assert history.stopped == "early stopping"
    assert error_rate(net, *held_out) == pytest.approx(min(errors))
    assert min(errors) < errors[-1]


def test_a_held_out_share_is_not_trained_on():
    net, rows, labels = DBN([50, 64]).to_classifier(2), torch.randn(80, 50), torch.arange(80) % 2
    history = fit_classifier(net, rows, labels, epochs=100, learning_rate=0.05, validation=0.5, patience=None)
    assert history["loss"][-1] < 0.05
    assert history["validation_error_rate"][-1] > 0.2


def test_divergence_is_an_error_and_leaves_the_network_usable():
    net = DBN([64, 8]).to_classifier(10)
    with pytest.raises(FloatingPointError, match="Lower learning_rate"):
        fit_classifier(net, IMAGES, LABELS, epochs=3, learning_rate=1e30)
    assert net(IMAGES).isfinite().all()


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"net": DBN([3, 2])}, TypeError, "to_classifier"),
        ({"labels": [0, 1]}, ValueError, "Give one each"),
        ({"labels": [0, 1, 2]}, ValueError, "from 0 to 1"),
        ({"labels": [0, 0.5, 1]}, ValueError, "class numbers"),
        ({"labels": ["a", "b", "a"]}, ValueError, "DBNClassifier"),
        ({"labels": [-1, -1, -1]}, ValueError, "unlabelled"),
        ({"data": torch.eye(3) / 0}, ValueError, "finite"),
        ({"data": torch.ones(3, 4)}, ValueError, "last dimension"),
        ({"validation": 0.01}, ValueError, "no row at all"),
        ({"validation": torch.eye(3)}, ValueError, "a pair"),
        ({"epochs": 0}, ValueError, "epochs"),
        ({"label_smoothing": 1}, ValueError, "label_smoothing"),
    ],
)
def test_bad_input_is_named(changes, error, words):
    arguments = {"net": DBN([3, 2]).to_classifier(2), "data": torch.eye(3), "labels": [0, 1, 0]}
    with pytest.raises(error, match=words):
        fit_classifier(**arguments | changes)
