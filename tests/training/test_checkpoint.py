import pytest
import torch
from oracle import FAMILIES, random_rbm
from pyro.nn import PyroParam
from torch.distributions import constraints
from torch.utils.data import DataLoader, WeightedRandomSampler

from pyro_rbm import CD, DBN, RBM, Tempered, fit, load, log_likelihood, sample
from pyro_rbm.models import storage

# The same column means, and opposite correlations.
ALIKE = torch.tensor([[0.0, 0], [1, 1]]).repeat(25, 1)
OPPOSITE = torch.tensor([[0.0, 1], [1, 0]]).repeat(25, 1)


def interrupt_at(share):
    def schedule(spent):
        if spent == share and schedule.armed:
            raise KeyboardInterrupt
        return 1 - spent

    schedule.armed = True
    return schedule


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": Tempered(rungs=3)},
        {"method": CD(1), "optimizer": torch.optim.RMSprop, "validation": True},
    ],
    ids=["default", "tempered", "own optimiser"],
)
def test_an_interrupted_fit_resumes_to_the_same_bits(options, tmp_path):
    data = sample(random_rbm("table", 2), 300)
    options = (
        options
        | {"epochs": 40}
        | ({"validation": data[:50], "patience": None} if "validation" in options else {})
    )
    schedule, path = interrupt_at(85 / 120), tmp_path / "run.safetensors"

    def fresh(seed):
        torch.manual_seed(seed)
        return RBM(FAMILIES["table"](), 3, temperature=1.5)

    stopped = fresh(1)
    with pytest.raises(KeyboardInterrupt):
        fit(stopped, data, checkpoint=path, schedule=schedule, **options)
    assert log_likelihood(stopped, data).value > log_likelihood(fresh(1), data).value
    assert isinstance(load(path), RBM)
    schedule.armed = False
    whole = fresh(1)
    expected = fit(whole, data, schedule=schedule, **options)
    for resumed in (fresh(2), stopped):  # the second finds the run finished
        assert fit(resumed, data, checkpoint=path, schedule=schedule, **options) == expected
        assert all(map(torch.equal, resumed.parameters(), whole.parameters()))


def test_the_checkpoint_of_another_run_is_refused_and_kept(tmp_path):
    path = tmp_path / "run.safetensors"
    fit(RBM(6, 3), torch.eye(6), epochs=2, checkpoint=path)
    saved = path.read_bytes()
    for rbm, data, epochs, cause in [
        (RBM(6, 4), torch.eye(6), 2, "model"),
        (RBM(6, 3), torch.eye(6), 3, "updates"),
        (RBM(6, 3), torch.eye(6).flip(0).triu(), 2, "data"),
    ]:
        with pytest.raises(ValueError, match=f"differs in {cause}"):
            fit(rbm, data, epochs=epochs, checkpoint=path)
    assert path.read_bytes() == saved


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({}, {"data": OPPOSITE}, "data"),
        ({}, {"data": ALIKE.flip(0)}, "data"),
        ({"sample_weight": [1, 1, 2, 2, 1] * 10}, {"sample_weight": [2, 2, 1, 1, 1] * 10}, "data"),
        ({"hidden": ALIKE}, {"hidden": OPPOSITE}, "data"),
        ({"validation": ALIKE}, {"validation": OPPOSITE}, "validation"),
        ({"data": DataLoader(ALIKE, 10)}, {"data": DataLoader(ALIKE.flip(0), 10)}, "data"),
    ],
)
def test_a_checkpoint_knows_its_data_by_content(first, second, cause, tmp_path):
    common = {"data": ALIKE, "updates": 2, "checkpoint": tmp_path / "run"}
    assert fit(RBM(2, 2), **common | first) == fit(RBM(2, 2), **common | first)
    with pytest.raises(ValueError, match=f"differs in {cause}"):
        fit(RBM(2, 2), **common | second)


@pytest.mark.parametrize("model", [lambda: RBM(2, 2), lambda: DBN([2, 3, 2])], ids=["rbm", "dbn"])
@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"shuffle": True, "drop_last": True, "generator": torch.Generator()},
        {"sampler": WeightedRandomSampler(range(50), 30)},
    ],
    ids=["shuffled", "own generator", "sampled"],
)
def test_a_random_loader_is_known_by_its_content(model, options, tmp_path):
    def run(rows):
        return fit(model(), DataLoader(rows, 15, **options), updates=4, checkpoint=tmp_path / "run")

    assert run(ALIKE) == run(ALIKE)
    with pytest.raises(ValueError, match="differs in data"):
        run(OPPOSITE)


def test_a_constrained_run_resumes_and_knows_its_frozen_parameters(tmp_path):
    def run(frozen=0.5, **options):
        torch.manual_seed(0)
        rbm = RBM(2, 2)
        rbm.weight = PyroParam(torch.rand(2, 2), constraints.positive)
        rbm.hidden_bias.requires_grad_(False).fill_(frozen)
        fit(rbm, DataLoader(ALIKE, 10, shuffle=True), epochs=6, **options)
        return rbm.weight

    path = tmp_path / "run"
    run(checkpoint=path, callbacks=[lambda rbm, history: True])
    assert torch.equal(run(checkpoint=path), run())
    assert torch.equal(load(path).weight, run())
    with pytest.raises(ValueError, match="differs in frozen parameters"):
        run(0.7, checkpoint=path)


@pytest.mark.parametrize(
    ("notes", "words"), [(None, "not a checkpoint"), ({"signature": {}}, "another version")]
)
def test_any_other_file_is_refused_and_kept(notes, words, tmp_path):
    path = tmp_path / "run"
    storage.write(path, storage.Contents(RBM(2, 2), notes, {}))
    saved = path.read_bytes()
    with pytest.raises(ValueError, match=f"{words}.*load"):
        fit(RBM(2, 2), ALIKE, checkpoint=path)
    assert path.read_bytes() == saved
