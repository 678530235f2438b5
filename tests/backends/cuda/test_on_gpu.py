"""What only a GPU can show. `make gpu` runs a few of these, and `make gpu-long` all. They fail without one."""

import pytest
import torch
from contract import Contract
from device_checks import DeviceChecks, vectorized
from kernel_checks import EVERYTHING, TRAININGS, KernelChecks, tiled, trained
from oracle import SIGNIFICANCE, random_rbm
from scipy import stats

import pyro_rbm as pr
from pyro_rbm import backends
from pyro_rbm.backends.cuda import graphs
from pyro_rbm.training import loop

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:Sampling goes on in plain torch")]


class TestResidentOnGpu(Contract):
    backend, device, chains = "triton", "cuda", 200_000


class TestTiledOnGpu(TestResidentOnGpu):
    @pytest.fixture(autouse=True)
    def nothing_fits_on_chip(self, monkeypatch):
        tiled(monkeypatch)


class TestDoubleOnGpu(Contract):
    backend, device, dtype = "reference", "cuda", torch.float64


class TestKernelsOnGpu(KernelChecks):
    device = "cuda"


class TestCallsOnGpu(DeviceChecks):
    @pytest.fixture
    def device(self):
        return torch.device("cuda")


@pytest.fixture
def replayed(monkeypatch):
    """A graph for each replay."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: seen.append(graph) or replay(graph))
    return seen


def test_the_dtype_picks_the_back_end():
    assert backends.choose(pr.RBM(3, 2).cuda().machine()).name == "triton"
    assert backends.choose(pr.RBM(3, 2).cuda().double().machine()).name == "reference"


@pytest.mark.parametrize(
    ("shape", "count"), [((784, 500), n) for n in (1, 100, 500, 1000, 20_000)] + [((2048, 2048), 2048)]
)
def test_every_tile_draws_from_the_conditional(shape, count):
    machine = random_rbm(*shape, spread=0.05).cuda().machine()
    chains = backends.start(machine, torch.rand(count, shape[0], device="cuda"))
    kept = chains.run(3, record=backends.Record(visible=True, hidden=True))
    v, h, exact = kept["visible"].double(), kept["hidden"].double(), machine.map(torch.Tensor.double)
    for layer, drawn, field in (
        (exact.hidden, h[:, 1:], exact.hidden_field(v[:, :-1])),
        (exact.visible, v, exact.visible_field(h)),
    ):
        p = layer.mean(field)  # the score of the coupling's strength, which a wrong product would shift
        score = ((drawn - p) * field).sum() / (p * (1 - p) * field**2).sum().sqrt()
        assert 2 * stats.norm.sf(score.abs().item()) > SIGNIFICANCE
    torch.testing.assert_close(
        chains.hidden_field().double(), exact.hidden_field(v[:, -1]), rtol=0, atol=5e-5
    )


def test_replayed_sweeps_equal_launched_ones_and_never_wait(monkeypatch, replayed):
    machine, betas = random_rbm(300, 200, spread=0.1).cuda().machine(), torch.rand(100, 9, device="cuda")

    def records():
        torch.manual_seed(0)
        chains = backends.start(machine, torch.rand(9, 300, device="cuda"))
        return [chains.run(100, betas, EVERYTHING)] + [chains.run(2, row[None], EVERYTHING) for row in betas]

    with monkeypatch.context() as patch:
        patch.setattr(graphs, "can_capture", lambda device: False)
        expected = records()
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = records()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert len(replayed) > 100


@pytest.mark.parametrize("name", TRAININGS)
def test_replayed_training_equals_eager_training(monkeypatch, replayed, name):
    found = trained(name, "cuda")
    monkeypatch.setattr(loop, "graphed", lambda step: step)
    torch.testing.assert_close(found, trained(name, "cuda"))
    assert len(replayed) == 4


def test_a_large_model_passes_its_diagnosis(replayed):
    mcmc = vectorized(pr.BlockGibbs(random_rbm(784, 500, spread=0.02).cuda(), sweeps=5), 200, 64)
    assert pr.diagnose(mcmc).converged
    assert replayed


def test_chains_past_two_to_the_31_elements():
    """Needs about 32 GiB."""
    rbm = pr.RBM.from_weights(120 * torch.eye(1024, 64), torch.full((1024,), -60.0), torch.full((64,), -60.0))
    machine, count = rbm.cuda().machine(), 2**21 + 5
    v = machine.weight.new_zeros(count, 1024)
    v[:, :64].bernoulli_(0.5)
    chains = backends.start(machine, v)
    chains.run(2)
    assert torch.equal(chains.state()[0], v)
