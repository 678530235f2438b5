import pytest
import torch
from mixing_models import finished, narrow_mode, two_modes
from oracle import SIGNIFICANCE, Truth, p_value

from pyro_rbm import ParallelTempering, diagnose
from pyro_rbm.backends import NO_CLAMP
from pyro_rbm.sampling.annealing import base_from
from pyro_rbm.sampling.tempered_chains import Path, TemperedChains
from pyro_rbm.sampling.tempering import Ladder


def test_ladders_that_are_resumed_at_every_sweep_cross_between_modes():
    rbm = two_modes(3, tilt=0.2)
    machine, truth = rbm.machine().detach(), Truth(rbm)
    path = Path.even(base_from(machine, torch.tensor([[0.0] * 6, [1.0] * 6])), 8)
    chains = TemperedChains(machine, torch.zeros(500, 6, dtype=rbm.weight.dtype), None, NO_CLAMP, path)
    for _ in range(600):
        ladder = Ladder.from_state_dict(chains.ladder.state_dict())
        chains = TemperedChains(machine, chains.rungs.state()[0], None, NO_CLAMP, path, ladder=ladder)
        chains.run(1)
    assert chains.ladder.rounds == 600
    torch.testing.assert_close(chains.hidden_field(), machine.hidden_field(chains.state()[0]))
    assert p_value(chains.state()[0], truth.v, truth.p_v) > SIGNIFICANCE


@pytest.mark.parametrize("size", [100, 300])
def test_tempering_weighs_a_narrow_mode_rightly_or_says_that_it_has_not(size):
    mcmc = finished(ParallelTempering(narrow_mode(size=size)), 300, 300, 16)
    assert not diagnose(mcmc).converged or abs(mcmc.get_samples()["h"].mean() - 0.9) < 0.1
