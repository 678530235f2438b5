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

from pyro_rbm import RBM, GaussianLayer, impute, load, log_likelihood, log_partition, sample, save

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
