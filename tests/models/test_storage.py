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

from pyro_rbm import RBM, GaussianLayer, load, log_partition, sample, save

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
        (lambda path: rewritten(path, format=2), "format 2.*Upgrade"),
        (lambda path: rewritten(path, config={}), "damaged"),
        (
            lambda path: rewritten(path, config={"visible": {"layer": "Odd", "args": [], "kwargs": {}}}),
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
