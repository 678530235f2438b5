import time
from dataclasses import replace

import pytest
import torch
from contract import Contract
from oracle import random_rbm

from pyro_rbm import RBM, BernoulliLayer, CategoricalLayer, backends, gibbs, use_backend
from pyro_rbm.backends import Record
from pyro_rbm.core.weights import Dense


class TestReference(Contract):
    backend = "reference"


def test_the_device_picks_the_back_end_and_a_request_is_met_or_refused():
    class Own(BernoulliLayer):
        pass

    assert backends.choose(RBM(3, 2).machine()).name == "numba"
    assert backends.choose(RBM(Own(3), 2).machine()).name == "reference"
    assert backends.choose(RBM(3, 2).half().machine()).name == "reference"
    with use_backend("reference"):
        assert backends.choose(RBM(3, 2).machine()).name == "reference"
    with pytest.raises(RuntimeError, match="no kernel for Own"):
        gibbs(RBM(Own(3), 2), torch.zeros(1, 3), backend="numba")
    with pytest.raises(ValueError, match="Unknown backend 'fast'"):
        gibbs(RBM(3, 2), torch.zeros(1, 3), backend="fast")


def test_another_form_of_weights_runs_in_torch():
    class Doubled(Dense):
        def upward(self, visible):
            return 2 * super().upward(visible)

    machine = RBM(3, 2).machine()
    machine = replace(machine, weights=Doubled(machine.weight))
    assert backends.choose(machine).name == "reference"
    assert backends.accelerated(machine) is machine
    with use_backend("numba"), pytest.raises(RuntimeError, match="no kernel for Doubled weights"):
        backends.start(machine, torch.zeros(1, 3))


@pytest.mark.parametrize("backend", ["reference", "numba"])
@pytest.mark.parametrize("every", [None, 1, 3, 7, 30])
@pytest.mark.parametrize("longest", [1, 2, 5, 7])
def test_a_run_in_stretches_equals_a_whole_one(backend, every, longest):
    machine, betas = random_rbm("mixed", "gaussian", spread=0.5).machine(), torch.rand(23, 4)
    record, lengths = every and Record(every, visible=True, hidden=True, energies=True, slope=True), []

    def result(longest):
        torch.manual_seed(0)
        with use_backend(backend):
            chains = backends.start(machine, torch.tensor([[1.0, 2.0, -1.0]] * 4))
        chains._longest = lambda record: longest
        return chains.run(23, betas, record, lengths.append), chains.state()

    torch.testing.assert_close(result(longest), result(23), rtol=0, atol=0)
    assert max(lengths[:-1]) <= longest
    assert sum(lengths[:-1]) == lengths[-1] == 23


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("layers", "chains"), [((2, 2), 1), ((CategoricalLayer(300, 2), 2), 4), ((784, 500), 100)], ids=str
)
def test_ctrl_c_has_a_chance_within_two_seconds(layers, chains, dtype):
    """Python handles a signal between stretches. The time is this thread's own, so a busy machine adds none."""

    def interrupt(sweeps):
        raise KeyboardInterrupt

    machine = RBM(*layers).to(dtype).machine()
    chains = backends.start(machine, torch.zeros(chains, machine.visible.size, dtype=dtype))
    chains.run(2)
    start = time.thread_time()
    with pytest.raises(KeyboardInterrupt):
        chains.run(10**12, advance=interrupt)
    assert time.thread_time() - start < 2


def test_a_schedule_of_the_wrong_length_is_refused():
    with pytest.raises(ValueError, match=r"betas has shape \(5, 1\), not \(4 or 1, 2 or 1\)"):
        backends.start(RBM(3, 2).machine(), torch.zeros(2, 3)).run(4, torch.ones(5, 1))


def test_chains_that_cannot_fit_are_refused():
    with pytest.raises(MemoryError, match="fewer chains"):
        backends.start(RBM(3, 2).machine(), torch.zeros(1, 3).expand(10**13, 3))
