import json
import os
from pathlib import Path

import pandas as pd
import pytest
import safetensors
import safetensors.torch
import torch
from custom import BinomialLayer
from oracle import FAMILIES, random_rbm

from pyro_rbm import DBN, RBM, GaussianLayer, impute, load, log_likelihood, log_partition, sample, save
from pyro_rbm.core.machine import Landmarks, Machine

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize(
    "visible",
    [*FAMILIES, GaussianLayer(2, torch.tensor([1.0, 2.0]), learn_scale=False), BinomialLayer(2, trials=7)],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_model_comes_back_whole(visible, dtype, path):
    rbm = random_rbm(visible, "categorical", dtype=dtype, temperature=1.5, name="prior")
    save(rbm, path)
    state = torch.get_rng_state()
    loaded = load(str(path))
    assert torch.equal(state, torch.get_rng_state())
    assert (repr(loaded), loaded.name, loaded.weight.dtype) == (repr(rbm), "prior", dtype)
    assert dict(loaded.named_parameters()).keys() == dict(rbm.named_parameters()).keys()
    torch.testing.assert_close(loaded.state_dict(), rbm.state_dict(), rtol=0, atol=0)
    assert log_partition(loaded) == log_partition(rbm)


def test_a_tables_columns_come_back(path):
    frame = pd.DataFrame(
        {"a": ["x", "é", "<b>"], 7: [True, False, True], ("c", 1): pd.Categorical([2, 1, 1], ordered=True)}
    )
    rbm = RBM.for_data(frame, 2)
    save(rbm, path)
    assert load(path).schema == rbm.schema
    pd.testing.assert_series_equal(sample(load(path), 5).dtypes, frame.dtypes)


def test_a_file_of_format_one_opens():
    rbm = load(FIXTURE)
    assert (
        repr(rbm) == "RBM(MixedLayer([GaussianLayer(1), BernoulliLayer(1), CategoricalLayer(1, 3)]), "
        "SpinLayer(2), temperature=2.0)"
    )
    assert rbm.weight.flatten().tolist() == [n / 8 for n in range(10)]
    assert (rbm.name, rbm.schema.names, rbm.schema.columns[2].labels) == (
        "old",
        ["mass", "tame", "kind"],
        ("cat", "hen", "owl"),
    )


def test_trained_models_of_format_one_behave_as_they_did():
    rbm, table, dbn = (load(FIXTURE.with_stem(f"format-1-{kind}")) for kind in ("rbm", "table", "dbn"))
    frame = pd.DataFrame({"year": [2007, 2008, 2009, 2008] * 5, "dose": 0.5, "kind": list("abcab") * 4})
    # The figures are those of the release that wrote the files.
    assert log_likelihood(rbm, [[1, 1, 0, 0]]).value == pytest.approx(-2.7051676)
    assert log_likelihood(table, frame).value == pytest.approx(-2.0455862)
    assert impute(table, frame.head(1).assign(year=None)).year[0] == pytest.approx(2008.0082)
    assert dbn.features([[1, 1, 0, 0]], 1)[0].tolist() == pytest.approx([0.3711365, 0.7468174, 0.9671112])
    assert [model.initialized for model in (rbm, table, *dbn.rbms)] == [True, True, True, False]


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o400])
def test_saving_over_a_file_keeps_its_permissions(mode, path, monkeypatch):
    path.touch()
    path.chmod(mode)
    drafts = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: drafts.append(os.fstat(descriptor).st_mode & 0o777))
    save(RBM(3, 2), path)
    assert path.stat().st_mode & 0o777 == mode
    assert drafts[0] & ~mode == 0


def rewritten(path, **changes):
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["pyro_rbm"]) | changes
    safetensors.torch.save_file(
        safetensors.torch.load(path.read_bytes()), path, {"pyro_rbm": json.dumps(header)}
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-5]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: torch.save({"weight": torch.ones(2)}, path), "not a safetensors file"),
        (lambda path: safetensors.torch.save_file({"w": torch.ones(2)}, path), "did not write"),
        (lambda path: rewritten(path, format=3), "format 3.*Upgrade"),
        (lambda path: rewritten(path, format=1, config={}), "damaged"),
        (rewritten, "checksum"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4] + bytes(4)), "checksum"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b" 1.0", b" 2.0", 1)), "checksum"),
        (
            lambda path: rewritten(
                path, format=1, config={"visible": {"layer": "Odd", "args": [], "kwargs": {}}}
            ),
            "Odd. Define",
        ),
        (Path.unlink, "no file"),
    ],
)
def test_a_bad_file_gets_a_clear_error(damage, message, path):
    save(RBM(3, 2), path)
    damage(path)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load(path)


def test_a_failed_save_leaves_the_old_file_and_no_litter(path, monkeypatch):
    save(RBM(3, 2), path)
    before = path.read_bytes()

    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        save(RBM(30, 20), path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def with_landmarks(rbm):
    v = torch.eye(rbm.visible.size, dtype=torch.uint8)
    rbm.landmarks = Landmarks(v, Landmarks.key_of(rbm.machine()))
    return rbm


@pytest.mark.parametrize("temperature", [1.0, 1.5])
def test_landmarks_are_saved_until_a_parameter_changes(temperature, path):
    rbm = with_landmarks(random_rbm(4, 3, temperature=temperature))
    save(rbm, path)
    loaded = load(path)
    assert torch.equal(loaded.machine().known_states(), torch.eye(4))
    assert loaded.landmarks.v.dtype == torch.uint8
    loaded.hidden_bias.data[0] += 1
    assert loaded.machine().known_states() is None
    save(loaded, path)
    assert load(path).landmarks is None


def test_a_dbn_keeps_the_landmarks_of_its_rbms(path):
    save(DBN.from_rbms([random_rbm(5, 4), with_landmarks(random_rbm(4, 3))]), path)
    stack = load(path).double().stack()
    assert torch.equal(stack.top.known_states(), torch.eye(4).double())
    assert stack.generative[0].known_states() is None


@pytest.mark.parametrize("call", [lambda dbn: sample(dbn, 4), lambda dbn: log_likelihood(dbn, torch.eye(5))])
def test_a_dbns_samplers_read_the_top_landmarks(call, monkeypatch):
    dbn, read = DBN.from_rbms([random_rbm(5, 40, 0.1), with_landmarks(random_rbm(40, 40, 0.1))]), []
    known_states = Machine.known_states
    monkeypatch.setattr(Machine, "known_states", lambda self: read.append(known_states(self)) or read[-1])
    call(dbn)
    assert any(v is not None and torch.equal(v, torch.eye(40)) for v in read)
