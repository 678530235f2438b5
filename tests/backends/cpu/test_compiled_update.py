import copy
from dataclasses import dataclass
from functools import partial

import numba
import pytest
import torch
from oracle import FAMILIES, SIGNIFICANCE, Truth, p_value, random_rbm

from pyro_rbm import CD, PCD, RBM, CategoricalLayer, GaussianLayer, Redrawn, SpinLayer, Tempered, fit
from pyro_rbm._util.distributed import Ranks
from pyro_rbm.backends.cpu import learner
from pyro_rbm.data.arrays import ANYTHING
from pyro_rbm.estimators.updates import fused_steps
from pyro_rbm.training.base import TrainingData
from pyro_rbm.training.batches import Shuffled
from pyro_rbm.training.fused import FusedTrainer
from pyro_rbm.training.loop import trainer_for
from pyro_rbm.training.negative import NegativePhase
from pyro_rbm.training.options import FitOptions
from pyro_rbm.training.positive import Samples
from pyro_rbm.training.trainer import Trainer


def new_trainer(rbm, data, chains, make=trainer_for, **options):
    machine, batches = rbm.machine(), Shuffled(rbm.rows(data, ANYTHING), chains)
    batches.size, settings = chains, FitOptions(**options).completed(machine, len(data), 1)
    result = make(
        rbm, machine, TrainingData(batches, batches.moments(machine.visible), data), settings, Ranks()
    )
    result.prepare(0, data)
    return result


@dataclass(frozen=True)
class Given(NegativePhase):
    v: torch.Tensor = None

    def sample(self, machine, data, state):
        return Samples(self.v, machine.hidden.mean(machine.hidden_field(self.v)))


def rows_for(rbm, count):
    return rbm.visible.draw(rbm.weight.new_zeros(count, rbm.visible.width) - 1).detach()


@pytest.mark.parametrize(
    ("dtype", "gaps"), [(torch.float32, False), (torch.float64, False), (torch.float64, True)]
)
@pytest.mark.parametrize(
    ("visible", "hidden", "rows", "options"),
    [
        (3, 2, 1, {"method": CD(1)}),
        (70, 33, 37, {"method": CD(2), "sparsity": 0.1, "sparsity_cost": 0.5, "weight_decay": 0.01}),
        (131, 70, 20, {"method": PCD(1, chains=41, restart=0.3), "centring": False}),
        (SpinLayer(65), 17, 50, {"method": PCD(3)}),
        ([40, CategoricalLayer(3, 11)], 500, 100, {"method": PCD(1)}),
        (GaussianLayer(70, scale=2.0), 40, 50, {"method": CD(1), "sparsity": 0.2}),
        ([3, GaussianLayer(2), CategoricalLayer(2, 3), GaussianLayer(1, 0.5, False)], 8, 50, {}),
    ],
)
def test_it_makes_the_textbook_update(visible, hidden, rows, options, dtype, gaps):
    """In float64 both draw from one seed, and so see the same fantasies.

    In float32, rounding can flip a draw, and Adam turns the rounding of a zero gradient into a whole step. So there the
    textbook is given the kernel's fantasies, and both begin each update at the same parameters.
    """
    rbm = RBM(visible, hidden).to(dtype)
    rbm.weight.data.normal_(0, 0.1)
    data = rows_for(rbm, 4 * rows)
    if gaps:
        data[1::2][torch.rand(data[1::2].shape) < 0.5] = torch.nan
    ours, theirs = (
        new_trainer(rbm, data, rows, make, learning_rate=1e-3, **options) for make in (trainer_for, Trainer)
    )
    assert isinstance(ours, FusedTrainer)
    for batch in (data[1 : rows + 1], data[: 2 * rows], data[rows:][: max(rows - 1, 1)]):
        theirs.restore(copy.deepcopy(ours.state()))
        with torch.random.fork_rng():
            ours.step((batch, None))
        if dtype == torch.float32:
            theirs.negative = Given(v=ours._kernel.visible())
        theirs.step((batch, None))
        found, expected = ours.state(), theirs.state()
        if dtype == torch.float32:
            expected |= {f"chains/{name}": x for name, x in ours.chains.items()}
            for number, name in enumerate(
                ours.parameters.tensors
            ):  # steps whose gradient is more than rounding
                clear, key = expected[f"optimizer/{number}/exp_avg_sq"] > 1e-9, f"parameters/{name}"
                found[key], expected[key] = found[key][clear], expected[key][clear]
        torch.testing.assert_close(found, expected)
    assert (ours.parameters.tensors["weight"] - rbm.weight).abs().max() > 1e-3


@pytest.mark.parametrize("updates", [1, 2])
def test_its_chains_follow_the_gibbs_transition(updates):
    rbm = random_rbm(5, 3, 1.5)
    truth = Truth(rbm)
    data = torch.tensor(truth.v).float()
    run = new_trainer(rbm, data, 4096, method=PCD(1), learning_rate=0.0)
    ends = []
    for _ in range(5):
        run.chains["v"] = data[2].expand(4096, 5)
        for _ in range(updates):
            run.step((data, None))
        ends.append(run.chains["v"])
    laws = [torch.tensor(truth.transition()).matrix_power(n)[2].numpy() for n in (updates, updates + 1)]
    assert isinstance(run, FusedTrainer)
    assert (
        p_value(torch.cat(ends), truth.v, laws[0]) > SIGNIFICANCE > p_value(torch.cat(ends), truth.v, laws[1])
    )


@pytest.mark.parametrize("updates", [1, 2])
def test_the_transformers_chains_carry_on_between_updates(updates):
    rbm = random_rbm(5, 3, 1.5)
    truth = Truth(rbm)
    starts = torch.tensor(truth.v[2]).float().expand(20_001, 5)
    kernel = partial(learner.Learner, most=len(starts))
    _, v = fused_steps(rbm.machine(), starts, torch.zeros(updates, 1, 5), 0.0, kernel)
    laws = [torch.tensor(truth.transition()).matrix_power(n)[2].numpy() for n in (updates, updates + 1)]
    assert p_value(v, truth.v, laws[0]) > SIGNIFICANCE > p_value(v, truth.v, laws[1])


@pytest.mark.skipif(numba.config.NUMBA_NUM_THREADS < 2, reason="numba is allowed only one thread.")
def test_the_number_of_threads_changes_nothing(monkeypatch):
    start = RBM(200, 70)
    data, weights = rows_for(start, 300), []
    for workers in (1, 2):
        monkeypatch.setattr(learner, "workers_for", lambda tasks, work, count=workers: count)
        torch.manual_seed(0)
        run = new_trainer(start, data, 100, method=CD(1))
        for batch in data.split(100):
            run.step((batch, None))
        weights.append(run.parameters.tensors["weight"])
    assert torch.equal(*weights)


@pytest.mark.parametrize(
    ("visible", "hidden", "options"),
    [
        ("gaussian", "bernoulli", {"centring": False}),
        ("bernoulli", "spin", {}),
        ("bernoulli", "bernoulli", {"method": Tempered()}),
        ("bernoulli", "bernoulli", {"optimizer": torch.optim.SGD}),
    ],
)
def test_other_updates_stay_in_torch(visible, hidden, options):
    rbm = RBM(FAMILIES[visible](), FAMILIES[hidden]())
    assert type(new_trainer(rbm, rows_for(rbm, 20), 10, **options)) is Trainer


def test_an_interrupted_fit_resumes_to_the_same_bits(tmp_path):
    def interrupt(rbm, history):
        if len(history) == 7:
            raise KeyboardInterrupt

    stopped = RBM(70, 9)
    data, whole = rows_for(stopped, 250), copy.deepcopy(stopped)
    torch.manual_seed(1)
    fit(whole, data, method=Redrawn(), epochs=20)
    torch.manual_seed(1)
    with pytest.raises(KeyboardInterrupt):
        fit(stopped, data, method=Redrawn(), epochs=20, checkpoint=tmp_path / "run", callbacks=[interrupt])
    assert not torch.equal(stopped.weight, whole.weight)
    fit(stopped, data, method=Redrawn(), epochs=20, checkpoint=tmp_path / "run")
    assert all(map(torch.equal, stopped.parameters(), whole.parameters()))
