import pyro
import pytest
import torch
from mixing_models import two_modes
from oracle import SIGNIFICANCE, Truth, p_value, random_rbm

from pyro_rbm import RBM, backends, sample
from pyro_rbm.backends import Clamp
from pyro_rbm.partition.draws import independent_draws
from pyro_rbm.sampling import draws
from pyro_rbm.sampling.burn_in import settle
from pyro_rbm.sampling.starts import dispersed


def test_tested_draws_follow_the_model_where_a_few_sweeps_do_not():
    rbm = two_modes(1.4, tilt=0.3)
    truth = Truth(rbm)
    tested, hasty = draws.tested_draws(rbm.machine(), 3000, False, None, False), sample(rbm, 3000, sweeps=3)
    assert p_value(tested, truth.v, truth.p_v) > SIGNIFICANCE > p_value(hasty, truth.v, truth.p_v)


def test_single_draws_are_independent_and_repeatable():
    rbm = two_modes(1.1, 3, 2, tilt=0.2)
    truth, runs = Truth(rbm), []
    for _ in range(2):  # the first pays for the test, and the second does not
        pyro.set_rng_seed(3)
        runs.append(torch.cat([draws.tested_draws(rbm.machine(), 1, False, None, False) for _ in range(400)]))
    assert torch.equal(*runs)
    assert p_value(runs[0], truth.v, truth.p_v) > SIGNIFICANCE


def test_chains_that_do_not_mix_give_no_draws_unless_they_are_tempered():
    machine = two_modes(0.5, 41, 40).machine()
    assert draws.tested_draws(machine, 1, False, None, False) is None
    on = draws.tested_draws(machine, 200, True, None, False).mean(1) > 0.5
    assert abs(on.sum() - 100) < 4 * 200**0.5 / 2


def test_an_easy_large_model_passes_within_a_small_budget(monkeypatch):
    monkeypatch.setattr(draws, "_BUDGET", 64)
    assert draws.tested_draws(RBM(200, 100).machine(), 2, False, None, False).shape == (2, 200)


def test_explicit_sweeps_start_from_the_data():
    assert independent_draws(two_modes(20).machine(), 9, sweeps=1, data=torch.ones(2, 6)).all()


def test_too_many_draws_are_refused():
    with pytest.raises(MemoryError, match="fewer"):
        independent_draws(RBM(784, 500).machine(), 10**11)


@pytest.mark.parametrize("hidden", ["bernoulli", "gaussian"])
@pytest.mark.parametrize("visible", ["spin", "categorical", "gaussian", "table"])
def test_starts_are_values_of_the_layer(visible, hidden):
    machine = random_rbm(visible, hidden).machine()
    v = dispersed(machine, 40)
    assert machine.visible.contains(v).all()
    assert len(v.unique(dim=0)) > 3


def test_one_stuck_row_among_many_is_noticed():
    machine, rows, copies = two_modes(6).machine(), 20, 32
    for free_rows, passes in (([], True), ([7], False)):
        mask = torch.tensor([True] * 4 + [False] * 2).repeat(copies, rows, 1)
        mask[:, free_rows] = False
        v = dispersed(machine, copies * rows).masked_fill(mask.flatten(0, 1), 1)
        chains = backends.start(machine, v, clamp=Clamp(mask.flatten(0, 1)))
        assert (settle(chains, rows, budget=256) is not None) is passes
