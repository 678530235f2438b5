"""Tests that need Triton's interpreter. test_triton_interpreted.py runs them in a process of their own."""

import mmap
from functools import partial

import pytest
import torch
from contract import PAIRINGS, Contract
from fake_graphs import FakeCuda
from kernel_checks import EVERYTHING, TRAININGS, KernelChecks, tiled, trained
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime import interpreter

from pyro_rbm.backends import Record
from pyro_rbm.backends.cuda import graphs, tiles
from pyro_rbm.backends.cuda.chains import TritonChains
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


class Interpreted(Contract):
    backend = "triton"
    chains = 4096
    burn_in = 7

    @pytest.fixture(autouse=True)
    def tall_tiles(self, monkeypatch):
        """The interpreter's time goes by the number of programs, so each one takes every chain."""

        def rows(chains):
            return max(tiles.power_of_two(chains), 16)

        def product_tile(chains, inner, columns, extras=0):
            return tiles.Tile(rows(chains), 64, 64, 4, 2).within(inner, columns)

        pick_tile = tiles.pick_tile
        monkeypatch.setattr(tiles, "product_tile", product_tile)
        monkeypatch.setattr(tiles, "resident_tile", lambda chains, *sizes: {"ROWS": rows(chains)})
        monkeypatch.setattr(tiles, "pick_tile", lambda *sizes: pick_tile(*sizes) | {"ROWS": self.chains})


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
        plan = chains._plan(chains._needs(1, None, Record())[1])
        up.launch(chains.engine.weight, plan, plan.hidden, 0)
        assert torch.equal(ends[1].view(16, 16), expected.half())
