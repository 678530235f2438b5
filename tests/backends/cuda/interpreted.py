"""Tests that need Triton's interpreter. test_triton_interpreted.py runs them in a process of their own."""

import mmap
from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from contract import PAIRINGS, Contract
from device_checks import trained_by_default
from fake_graphs import FakeCuda
from kernel_checks import EVERYTHING, TRAININGS, KernelChecks, tiled, trained
from oracle import SIGNIFICANCE, Truth, p_value, random_rbm
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime import interpreter

from pyro_rbm import backends, gibbs
from pyro_rbm.backends import Record
from pyro_rbm.backends.cuda import graphs, layers, limbs, resident, self_check, tiles
from pyro_rbm.backends.cuda.chains import TritonChains
from pyro_rbm.backends.cuda.families import bernoulli
from pyro_rbm.training import loop, trainer

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in (exp2|multiply)")  # saturated units


@pytest.fixture
def cuda(monkeypatch):
    """Stand-in graphs, which record kernel launches too."""
    fake, run = FakeCuda(monkeypatch), interpreter.InterpretedFunction.run

    def launch(*args, **options):
        if fake.capturing:
            fake.capturing.nodes.append(partial(run, *args, **options))
        else:
            with _disable_current_modes():
                run(*args, **options)

    monkeypatch.setattr(interpreter.InterpretedFunction, "run", launch)
    monkeypatch.setattr(graphs, "can_capture", lambda device: fake.capturing is None)
    return fake


@pytest.fixture
def tall_tiles(monkeypatch):
    """The interpreter's time goes by the number of programs, so each one takes every chain."""

    def rows(chains):
        return max(tiles.power_of_two(chains), 16)

    def product_tile(chains, inner, columns, extras=0):
        return tiles.Tile(rows(chains), 64, 64, 4, 2).within(inner, columns)

    pick_tile = tiles.pick_tile
    monkeypatch.setattr(tiles, "product_tile", product_tile)
    monkeypatch.setattr(tiles, "resident_tile", lambda chains, *sizes: {"ROWS": rows(chains)})
    monkeypatch.setattr(tiles, "pick_tile", lambda *sizes: pick_tile(*sizes) | {"ROWS": Interpreted.chains})


@pytest.mark.usefixtures("tall_tiles")
class Interpreted(Contract):
    backend = "triton"
    chains = 4096
    burn_in = 7


class TestResident(Interpreted):
    @pytest.mark.parametrize(("visible", "hidden"), PAIRINGS)
    def test_one_sweep_and_the_stationary_law(self, visible, hidden):
        # By the exact transition, these need up to 21 sweeps before the start adds under 0.3 to chi-square.
        if "spin" in (visible, hidden) and {visible, hidden} <= {"spin", "gaussian", "table"}:
            self.burn_in = 21
        super().test_one_sweep_and_the_stationary_law(visible, hidden)


class TestTiled(Interpreted):
    @pytest.fixture(autouse=True)
    def nothing_fits_on_chip(self, monkeypatch):
        tiled(monkeypatch)

    @pytest.mark.parametrize(("visible", "hidden"), [("mixed", "gaussian"), ("table", "categorical")])
    def test_one_sweep_and_the_stationary_law(self, visible, hidden):
        """Every family once: the kernels share their draw, and are tested to draw alike."""
        super().test_one_sweep_and_the_stationary_law(visible, hidden)


@pytest.mark.usefixtures("tall_tiles")
def test_the_default_fit_makes_every_sweep_in_triton(monkeypatch):
    names, run = set(), backends.Chains.run

    def watched(chains, *arguments, **options):
        names.add(chains.name)
        return run(chains, *arguments, **options)

    monkeypatch.setattr(backends.Chains, "run", watched)
    with backends.use_backend("triton"):
        trained_by_default("cpu", monkeypatch)
    assert names == {"triton"}


@triton.jit
def upside_down(x, u, parameters):
    return (u * tl.exp(x) < 1.0 - u).to(tl.float32)


@triton.jit
def without_last_step(total, xs, ws, LENGTH: tl.constexpr, STRIDE: tl.constexpr, DEPTH: tl.constexpr):
    for step in range(LENGTH // DEPTH - 1):
        total = tl.dot(tl.load(xs + step * DEPTH), tl.load(ws + step * DEPTH * STRIDE), total)
    return total


@triton.jit
def no_rates(layer, field, rows, columns, UP: tl.constexpr):
    return tl.zeros_like(field)


class TestKernelsCheckThemselves:
    @pytest.fixture(autouse=True)
    def new_process_with_a_gpu(self, monkeypatch):
        monkeypatch.setattr(self_check, "_passed", set())
        monkeypatch.setattr(self_check, "_faults", {})
        monkeypatch.setitem(backends._BY_DEVICE, "cpu", "triton")
        monkeypatch.setattr(layers, "_families", layers._families.__wrapped__)

    def test_a_broken_draw_gives_way_to_torch_and_says_why(self, monkeypatch):
        monkeypatch.setattr(bernoulli, "draw", upside_down)
        rbm = random_rbm("bernoulli", "bernoulli", spread=0.5)
        with pytest.warns(
            RuntimeWarning, match=r"plain torch.* of its .* draws of BernoulliLayer\(3\) differ"
        ):
            v, _ = gibbs(rbm, torch.zeros(4000, 3), 30)
        truth = Truth(rbm)
        assert p_value(v, truth.v, truth.p_v) > SIGNIFICANCE
        assert backends.choose(rbm.machine()).name == "reference"
        with pytest.raises(RuntimeError, match="failed its check"):
            gibbs(rbm, v, backend="triton")

    @pytest.mark.parametrize("call", [lambda chains: chains.run(1), lambda chains: chains.hidden_field()])
    def test_a_broken_product_is_found_though_the_models_weights_are_zero(self, monkeypatch, call):
        monkeypatch.setattr(limbs, "_accumulate", without_last_step)
        with backends.use_backend("triton"):
            chains = backends.start(random_rbm(200, 70, spread=0.0).machine(), torch.zeros(1, 200))
        with pytest.raises(
            RuntimeError, match="triton backend cannot run this model: a kernel failed its check"
        ):
            call(chains)

    def test_a_variant_that_is_first_needed_in_mid_run_is_checked_then(self, monkeypatch):
        monkeypatch.setattr(resident, "rates", no_rates)
        chains = backends.start(random_rbm(5, 4).machine(), torch.zeros(9, 5))
        chains.run(2)
        assert chains.name == "triton"
        with pytest.warns(RuntimeWarning, match="record of slope is off"):
            kept = chains.run(2, record=EVERYTHING)
        expected = backends.observe(chains.machine, *chains.state(), None, EVERYTHING)
        torch.testing.assert_close(kept["slope"][:, 0], expected["slope"])

    def test_a_check_is_made_once_and_takes_nothing_from_the_seed(self, monkeypatch):
        checks, check = [], self_check._check_sweeps
        monkeypatch.setattr(self_check, "_check_sweeps", lambda *given: checks.append(check(*given)))
        rbm, draws = random_rbm(20, 9, spread=0.3), []
        for _ in range(2):
            torch.manual_seed(0)
            draws.append((*gibbs(rbm, torch.zeros(7, 20), 2), torch.rand(1)))
        assert len(checks) == 1
        torch.testing.assert_close(*draws, rtol=0, atol=0)


class TestKernels(KernelChecks):
    device = "cpu"

    def test_replayed_sweeps_equal_launched_ones(self, monkeypatch, request):
        tiled(monkeypatch)
        monkeypatch.setattr(graphs, "_BLOCK", 3)
        monkeypatch.setattr(graphs, "_PAYS", 3)
        machine, betas = self.machine(5, 4), torch.rand(16, 3)

        def records():
            torch.manual_seed(0)
            chains = TritonChains(machine, torch.rand(3, 5))
            return [chains.run(8, part, EVERYTHING) for part in betas.split(8)]

        expected, cuda = records(), request.getfixturevalue("cuda")
        torch.testing.assert_close(records(), expected, rtol=0, atol=0)
        assert [graph.replays for graph in cuda.graphs] == [4, 1]

    @pytest.mark.parametrize("name", TRAININGS)
    def test_replayed_training_equals_eager_training(self, monkeypatch, request, name):
        class AsOnGpu(trainer.Trainer):
            def __init__(self, *args):
                super().__init__(*args)
                self.capturable, self.optimizer.param_groups[0]["lr"] = True, torch.zeros(())

        monkeypatch.setattr("pyro_rbm.sampling.completion._SWEEPS", 1)
        expected, cuda = trained(name, "cpu"), request.getfixturevalue("cuda")
        monkeypatch.setattr(loop, "Trainer", AsOnGpu)
        torch.testing.assert_close(trained(name, "cpu"), expected)
        assert [graph.replays for graph in cuda.graphs] == [2, 2]

    def test_offsets_past_two_to_the_31(self, monkeypatch, tmp_path):
        """The last program of 2**27 + 16 chains, whose states lie in sparse files."""
        tiled(monkeypatch)
        machine, count = self.machine(16, 16, 1e4), 2**27 + 16
        chains = TritonChains(machine, torch.rand(16, 16))
        up, ends = chains.engine.up, []
        for side in (up.source, up.target):
            near = side.state.limbs
            with open(tmp_path / str(len(ends)), "w+b") as file:
                file.truncate(count * near[0].nbytes)
                memory = mmap.mmap(file.fileno(), 0)
            ends.append(torch.frombuffer(memory, dtype=near.dtype, offset=len(memory) - near.nbytes))
            ends[-1].copy_(near.flatten())
            side.state = side.drawn = side.state._replace(
                limbs=torch.frombuffer(memory, dtype=near.dtype, count=1)
            )
        expected = machine.hidden_field(chains.state()[0]) > 0

        builder = interpreter.interpreter_builder
        monkeypatch.setattr(
            builder, "set_grid_idx", lambda *index: setattr(builder, "grid_idx", (2**23, 0, 0))
        )
        up.count, up.grid = count, (1,)
        buffers = chains._buffers(chains._needs(1, None, Record()))
        up.launch(chains.engine.weight, buffers, buffers.hidden, 0)
        assert torch.equal(ends[1].view(16, 16), expected.half())
