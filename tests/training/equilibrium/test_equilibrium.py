import copy
import warnings

import pyro
import pytest
import torch
from planted import Mixture, switches

from pyro_rbm import (
    DBN,
    RBM,
    Equilibrium,
    GaussianLayer,
    fit,
    fit_exact,
    load,
    log_likelihood,
    sample,
    save,
    up_down,
)
from pyro_rbm.core.weights import Dense
from pyro_rbm.sampling.importance import weighted_draws
from pyro_rbm.sampling.regions import find_regions
from pyro_rbm.training.equilibrium import trainer
from pyro_rbm.training.equilibrium.balance import correction, tilted
from pyro_rbm.training.equilibrium.mixture import isolated_clusters
from pyro_rbm.training.equilibrium.natural_gradient import Jacobian, Metric, NaturalGradient
from pyro_rbm.training.equilibrium.schedule import Point, Schedule
from pyro_rbm.training.equilibrium.spectrum import Spectrum

SHARES = [0.5, 0.27, 0.15, 0.08]
# 4,000 rows and 4,000 draws are each about 0.011 from their law, with a deviation of 0.005.
CLOSE = 0.05


@pytest.fixture
def from_small_weights(monkeypatch):
    monkeypatch.setattr(trainer, "mixture_start", lambda machine, rows: (machine, 0))


def trained(family, units, hidden, **options):
    mixture = Mixture(family, units, SHARES)
    rbm, rows = RBM(mixture.layer, hidden), mixture.draw(4000)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        return mixture, rbm, rows, fit(rbm, rows, **options)


@pytest.mark.parametrize(
    ("family", "units", "hidden"), [("binary", 100, 32), ("categorical", 50, 8), ("gaussian", 10, 8)]
)
def test_clusters_keep_their_shares(family, units, hidden):
    mixture, rbm, rows, history = trained(family, units, hidden)
    held_out = mixture.draw(4000)
    assert history.stopped == "convergence"
    assert mixture.distance(sample(rbm, 4000)) < CLOSE
    assert log_likelihood(rbm, held_out).value > mixture.log_likelihood(held_out) - 0.5
    # The history's figure is for 1,000 of the rows, whose scores have a deviation of 7 at most.
    assert history["log_likelihood"][-1] == pytest.approx(log_likelihood(rbm, rows).value, abs=0.9)
    fit(rbm, rows, updates=10)
    assert mixture.distance(sample(rbm, 4000)) < CLOSE


def test_so_they_do_from_small_weights(from_small_weights):
    mixture, rbm, rows, _ = trained("binary", 100, 32)
    assert mixture.distance(sample(rbm, 4000)) < CLOSE
    assert log_likelihood(rbm, rows).value > mixture.log_likelihood(rows) - 0.5


def test_so_they_do_with_gaps_and_weights():
    mixture = Mixture("binary", 100, SHARES)
    even = copy.copy(mixture)
    even.shares = torch.full((4,), 0.25)
    rows, rbm = even.draw(4000), RBM(100, 32)
    labels = mixture.log_probs(rows).argmax(1)
    rows[torch.rand(rows.shape) < 0.2] = torch.nan
    fit(rbm, rows, sample_weight=(mixture.shares / labels.bincount())[labels], updates=300)
    assert mixture.distance(sample(rbm, 4000)) < CLOSE


def test_so_they_do_in_a_dbn():
    mixture, dbn = Mixture("binary", 60, SHARES), DBN([60, 30, 30])
    fit(dbn, mixture.draw(4000), updates=300)
    assert mixture.distance(sample(dbn, 4000)) < CLOSE


def test_a_model_too_small_for_the_clusters_says_so():
    mixture = Mixture("binary", 100, [0.1] * 10)
    with pytest.warns(RuntimeWarning, match=r"misplaced.*more hidden units"):
        fit(RBM(100, 3), mixture.draw(4000), updates=400)


@pytest.mark.parametrize("count", [1, 20, 100])
def test_few_rows_do_no_worse_than_independent_units(count):
    rates, rbm = torch.rand(50), RBM(50, 8)
    train, test = (rates.expand(n, -1).bernoulli() for n in (count, 5000))
    fit(rbm, train)
    independent = (
        torch.distributions.Bernoulli((train.sum(0) + 0.5) / (count + 1)).log_prob(test).sum(1).mean()
    )
    assert log_likelihood(rbm, test).value > independent - 0.3


def test_a_given_weight_decay_has_the_optimum_that_exact_training_finds():
    rows = sample(RBM.from_weights(2 * torch.randn(8, 1), torch.zeros(8), [0.0]), 5000)
    ours, exact = RBM(8, 3), RBM(8, 3)
    fit(ours, rows, weight_decay=0.01, updates=800)
    fit_exact(exact, rows, weight_decay=0.01)
    objectives = [
        log_likelihood(rbm, rows).value - 0.005 * rbm.weight.square().sum().item() for rbm in (ours, exact)
    ]
    assert objectives[0] == pytest.approx(objectives[1], abs=0.01)


def test_landmarks_stay_with_the_model_until_its_parameters_change(tmp_path):
    mixture, rbm, rows, _ = trained("binary", 100, 32, updates=50)
    save(rbm, tmp_path / "model")
    known = load(tmp_path / "model").double().machine().known_states()
    assert len(mixture.log_probs(known.float()).argmax(1).unique()) == len(SHARES)
    assert torch.cdist(known.float(), rows).min() > 0
    rbm.hidden_bias.data[0] -= 1
    assert rbm.machine().known_states() is None


def test_a_run_with_weighted_chains_resumes_to_the_same_bits(tmp_path):
    rows, models = Mixture("binary", 60, SHARES).draw(500), []

    def interrupt(rbm, history):
        if len(history) == 1:
            raise KeyboardInterrupt

    for name, attempts in (("whole", [()]), ("resumed", [[interrupt], ()])):
        for callbacks in attempts:
            pyro.set_rng_seed(1)
            rbm = RBM(60, 30)
            try:
                fit(rbm, rows, updates=60, callbacks=callbacks, checkpoint=tmp_path / name)
            except KeyboardInterrupt:
                continue
            models.append(rbm)
    assert all(map(torch.equal, *(model.parameters() for model in models)))


def test_a_rate_that_is_far_too_high_is_survived():
    rows, rbm = torch.randn(500, 4) * torch.tensor([1.0, 2, 3, 4]), RBM(GaussianLayer(4), 3)
    fit(rbm, rows, method=Equilibrium(), learning_rate=1e6, updates=100)
    independent = torch.distributions.Normal(rows.mean(0), rows.std(0)).log_prob(rows).sum(1).mean()
    assert log_likelihood(rbm, rows).value > independent - 1.1


def test_options_of_plain_steps_choose_them_or_are_refused():
    rows = torch.eye(6)
    assert "log_likelihood" in fit(RBM(6, 3), rows, updates=2).columns
    assert "log_likelihood" not in fit(RBM(6, 3), rows, updates=2, learning_rate=0.01).columns
    with pytest.raises(ValueError, match="do not go with optimizer"):
        fit(RBM(6, 3), rows, method=Equilibrium(), optimizer=torch.optim.SGD)
    with pytest.raises(ValueError, match="Only fit"):
        up_down(DBN([6, 4, 3]), rows, method=Equilibrium(), updates=1)


def test_the_step_among_rows_is_the_natural_gradient_among_parameters():
    x, y = torch.randn(30, 4, dtype=torch.float64), torch.randn(30, 3, dtype=torch.float64)
    signs, curvature = (
        torch.cat([torch.ones(15), -torch.ones(15)]).double() / 15,
        torch.full((30,), 1 / 30).double(),
    )
    metric, weights = Metric(Spectrum.of(x), Spectrum.of(y), 0.0), Dense(x.new_zeros(4, 3))
    tensors = {"weight": weights.tensor, "visible": x[0], "hidden": y[0]}
    step = NaturalGradient(tensors, 0).step(
        Jacobian(weights, {"visible": x, "hidden": y}), signs, curvature, {}, metric
    )

    rows = torch.cat([(x[:, :, None] * y[:, None]).flatten(1), x, y], 1)
    a, b = (metric.whiten(side, torch.eye(n).double()) for side, n in (("visible", 4), ("hidden", 3)))
    expected = torch.linalg.solve(
        rows.T.cov(correction=0) + torch.block_diag(torch.kron(a, b), a, b).inverse(), signs @ rows
    )
    torch.testing.assert_close(
        torch.cat([part.flatten() for part in step.values()]), expected, atol=1e-4, rtol=0
    )


def test_the_last_correction_balances_the_modes_and_keeps_log_z():
    rbm, _ = switches([1.5])
    machine, corners = rbm.machine(), torch.tensor([[0.0] * 41, [1.0] * 41])
    draws = weighted_draws(machine, find_regions(machine, corners.repeat(50, 1)), 4000, 20)
    directions = torch.nn.functional.pad(torch.full((40, 1), 40**-0.5), (0, 0, 0, 1))
    field = correction(machine, draws, torch.full((41,), 0.5), directions)
    off, on = (machine.visible.log_normalizer(field + torch.tensor([w] * 40 + [0.0])) for w in (0.0, 6.0))
    on += rbm.hidden_bias[0].item()
    assert (on - off).item() == pytest.approx(0, abs=0.05)
    right = torch.logaddexp(on, off).item() + 30 * torch.tensor(2.0).log().item()
    assert tilted(machine, draws, field).logsumexp(0).item() == pytest.approx(right, abs=0.05)


def test_only_isolated_clusters_count():
    line = torch.rand(2000, 1) * 50 + torch.randn(2000, 20)
    assert (
        len(isolated_clusters(line).unique()) == len(isolated_clusters(torch.randn(2000, 500)).unique()) == 1
    )
    mixture = Mixture("binary", 200, [0.6, 0.3, 0.09, 0.01])
    rows = mixture.draw(4000)
    pairs = torch.stack([isolated_clusters(rows), mixture.log_probs(rows).argmax(1)], 1)
    assert len(pairs.unique(dim=0)) == len(pairs[:, 0].unique()) == 4


def test_the_rate_holds_while_the_likelihood_rises():
    schedule = Schedule.within(10_000, open_ended=True)
    for done in range(0, 3000, 50):
        schedule.record(Point(done, min(done, 800) / 10, 1.0, 1e-3), 0.0)
    assert 1200 < schedule.start < 1800
    assert schedule.factor(schedule.start) == 1
    assert schedule.factor(schedule.end) == 0
    assert schedule.is_setback(Point(3000, 50.0, 1.0, 1e-3))
    assert not schedule.is_setback(Point(3000, 70.0, 1.0, 1e-3))
