"""When graphs are captured and replayed, against a stand-in for torch.cuda."""

import gc
from collections import Counter
from typing import NamedTuple

import pytest
import torch
from fake_graphs import FakeCuda, NoHostTraffic
from oracle import FAMILIES, random_rbm

from pyro_rbm.backends import Clamp
from pyro_rbm.backends.cuda.graphs import SweepGraphs, capture
from pyro_rbm.backends.reference import ReferenceChains
from pyro_rbm.training.graph import graphed

CUDA = torch.device("cuda")


@pytest.fixture
def cuda(monkeypatch):
    return FakeCuda(monkeypatch)


def test_every_call_makes_one_update_with_its_own_batch(cuda):
    total, streams = torch.zeros((), dtype=torch.float64), []

    def step(batch):
        rows, weights = batch
        streams.append(cuda.current.name)
        total.mul_(1.5).add_(rows.sum() if weights is None else rows.sum(1) @ weights)

    call, expected = graphed(step), 0.0
    for i in range(30):
        rows = torch.rand(2 if i % 3 == 2 else 5, 3, dtype=torch.float64)
        weights = torch.rand(2, dtype=torch.float64) if i % 6 == 5 else None
        call((rows, weights))
        expected = 1.5 * expected + (rows.sum() if weights is None else rows.sum(1) @ weights)
        torch.testing.assert_close(total, expected)
    assert sorted(graph.replays for graph in cuda.graphs) == [2, 2, 17]
    assert Counter(streams) == {"side": 9, "own": 3}  # three warm-ups and a capture for each of three shapes
    assert cuda.waits == [wait for name in streams for wait in ((name, "default"), ("default", name))]


def test_a_graph_that_may_use_cublas_shares_its_stream_with_no_other(cuda):
    """Even after torch's pool of streams has gone round, and among the short-lived graphs of sweeps."""
    total = torch.zeros(())
    lasting = capture(lambda: total.add_(1), CUDA)
    for _ in range(70):
        cuda.graphs.clear()
        sweeps_done([100])
        capture(lambda: total.add_(1), CUDA)
        assert len({graph.stream for graph in (lasting, *cuda.graphs)}) == 3


def test_a_named_batch_keeps_its_names_and_is_left_untouched(cuda):
    class Batch(NamedTuple):
        rows: torch.Tensor

    call, rows = graphed(lambda batch: batch.rows.zero_()), torch.ones(2)
    for _ in range(5):
        call(Batch(rows))
    assert rows.tolist() == [1, 1]


def test_a_step_that_reads_a_value_fails_and_the_capture_is_closed(cuda):
    call = graphed(lambda batch: float(batch[0].sum()))
    for _ in range(3):
        call((torch.ones(2),))
    with pytest.raises(RuntimeError, match="wait for each other"):
        call((torch.ones(2),))
    assert (cuda.capturing, cuda.current.name, gc.isenabled()) == (None, "default", True)


def sweeps_done(runs):
    done, replays = torch.zeros((), dtype=torch.long), SweepGraphs(CUDA)
    for sweeps in runs:
        replays.run(done.add_, sweeps)
    return done


@pytest.mark.parametrize(
    ("runs", "replays"),
    [([1], []), ([20], []), ([1] * 20, []), ([1] * 100, [77]), ([1003], [125]), ([10] * 50, [48, 39])],
)
def test_sweeps_are_captured_only_once_that_pays(cuda, runs, replays):
    assert sweeps_done(runs) == sum(runs)
    assert [graph.replays for graph in cuda.graphs] == replays


def test_nothing_is_captured_inside_an_outer_capture(cuda):
    done, replays = torch.zeros((), dtype=torch.long), SweepGraphs(CUDA)
    replays.run(done.add_, 100)
    outer = capture(lambda: replays.run(done.add_, 100), CUDA)
    outer.replay()
    assert (done, len(cuda.graphs)) == (200, 2)


@pytest.mark.parametrize("visible", FAMILIES)
def test_the_reference_sweep_can_be_captured(visible):
    """A training update is still captured if the kernels fail their check during its warm-up."""
    machine = random_rbm(visible, "bernoulli").machine().detach()
    v = machine.visible.draw(torch.zeros(4, machine.visible.width))
    chains = ReferenceChains(machine, v, clamp=Clamp(torch.rand_like(v) < 0.5))
    chains.run(1)
    with NoHostTraffic():
        chains.run(2)
        field = chains.hidden_field()
    torch.testing.assert_close(field, machine.hidden_field(chains.state()[0]))
