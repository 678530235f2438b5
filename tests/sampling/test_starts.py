import math

import pytest
import torch
from mixing_models import finished, narrow_mode
from planted import side_by_side

from pyro_rbm import RBM, diagnose
from pyro_rbm.backends import Clamp
from pyro_rbm.core.machine import Machine
from pyro_rbm.partition.draws import independent_draws
from pyro_rbm.sampling import draws
from pyro_rbm.sampling.convergence import examine
from pyro_rbm.sampling.starts import dispersed, dispersed_given, settled


def switched_on(machine, v, unit=0):
    return machine.hidden.mean(machine.hidden_field(settled(machine, v, 5)))[:, unit] > 0.5


@pytest.mark.parametrize("mass", [0.02, 0.9])
@pytest.mark.parametrize("switches", [1, 4])
@pytest.mark.parametrize("family", ["bernoulli", "spin", "gaussian", "categorical"])
def test_a_few_starts_reach_a_narrow_mode_and_the_broad_one(family, switches, mass):
    machine = narrow_mode(family, 300, switches, mass, others=5).machine().detach()
    assert switched_on(machine, dispersed(machine, 6)[-2:]).sum() == 1


def test_the_switch_may_be_a_visible_unit():
    machine = narrow_mode(others=5).machine().detach().transposed()
    assert settled(machine, dispersed(machine, 6)[-2:], 5)[:, 0].sum() == 1


def test_the_switch_is_found_among_stronger_units():
    rbm = narrow_mode(size=300)
    loud = 3 * torch.randn(300, 300)  # and always off
    bias = torch.cat([rbm.hidden_bias.data, -loud.abs().sum(0)])
    machine = (
        RBM.from_weights(torch.cat([rbm.weight.data, loud], 1), torch.zeros(300), bias).machine().detach()
    )
    assert switched_on(machine, dispersed(machine, 6)[-2:]).sum() == 1


@pytest.mark.parametrize("chains", [4, 64, 256])
def test_a_narrow_mode_is_not_missed_by_any_number_of_chains(chains):
    rbm = narrow_mode(others=5)
    for start in (None, {"v": torch.zeros(200)}):
        assert not diagnose(finished(rbm, 200, 50, chains, initial_params=start)).converged


@pytest.mark.parametrize(("mass", "on"), [(1e-9, 0), (1 - 1e-9, 1)])
def test_a_mode_of_negligible_mass_holds_no_chain(mass, on):
    rbm = narrow_mode(mass=mass, others=5)
    mcmc = finished(rbm, 100, 50, 128)
    assert (mcmc.get_samples()["h"][:, 0] == on).all()
    assert diagnose(mcmc).converged
    assert (switched_on(rbm.machine().detach(), independent_draws(rbm.machine(), 50)) == on).all()


def test_an_unfinished_search_does_not_gather_the_chains_in_a_wrong_mode():
    machine = side_by_side([narrow_mode(size=60, mass=1 - 1e-12, strength=3.0) for _ in range(12)]).machine()
    h = machine.hidden_field(settled(machine, dispersed(machine, 32), 5)) + machine.hidden.bias > 0
    assert h.all() or len(h.unique(dim=0)) > 1


def test_evidence_can_make_a_negligible_mode_matter():
    rbm = narrow_mode(mass=1e-9)
    machine, row = rbm.machine().detach(), (rbm.weight.data.T > 0).float()
    known = torch.arange(200)[None] < round(math.log(1e9) / math.log(2 * 0.881))  # sigmoid(2) against a half
    v = dispersed_given(machine, 6, 1, Clamp(known), (row, None))[-2:, 0]
    assert switched_on(machine, row.where(known, v)).sum() == 1

    mcmc = finished(rbm, 4, 0, 128)
    mcmc.num_samples, mcmc.warmup_steps = 100, 50
    mcmc.run(row.where(known, torch.nan))
    assert not diagnose(mcmc).converged


@pytest.mark.parametrize("rows", [3, 20])
@pytest.mark.parametrize("family", ["bernoulli", "categorical"])
def test_each_row_of_a_plate_gets_starts_in_both_modes(family, rows):
    machine = narrow_mode(family, others=2).machine().detach()
    hidden = machine.hidden.tilted(0.1 * torch.randn(rows, 3))
    known = torch.eye(rows, 200, dtype=torch.bool)  # more evidence could make a mode negligible
    clamp = Clamp(known, torch.tensor([False, False, True]))
    values = torch.zeros(rows, 200), torch.ones(rows, 3)
    v = dispersed_given(Machine(machine.visible, hidden, machine.weights), 100, rows, clamp, values)
    on = switched_on(machine, v.flatten(0, 1)).view(100, rows)
    assert (on.any(0) & ~on.all(0)).all()


def test_plain_chains_give_no_draws_of_a_narrow_mode_that_they_cannot_cross():
    assert draws.tested_draws(narrow_mode(others=5).machine().detach(), 10, False, None, False) is None


@pytest.mark.parametrize("chains", [64, 1024, 16384])
def test_one_stuck_chain_counts_among_any_number(chains):
    series, superchains = torch.randn(chains, 64, 1), torch.arange(chains)
    assert not examine(series, superchains).failures["outlier"].any()
    series[7] += 4
    assert not examine(series, superchains).passed


def test_one_chain_with_a_stuck_unit_counts_among_thousands():
    mcmc = finished(RBM.from_weights(torch.zeros(3, 2), [-60.0, 0, 0], [0.0, 0]), 20, 20, 4096)
    for _, kept in mcmc.finished.stretches:
        kept.sites["v"][7, :, 0] = 1
    assert diagnose(mcmc).stuck_units == {"v": [0]}
