import io
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from oracle import random_rbm

from pyro_rbm import (
    CD,
    RBM,
    CategoricalLayer,
    GaussianLayer,
    SpinLayer,
    classify,
    fit,
    gibbs,
    impute,
    log_likelihood,
    sample,
)
from pyro_rbm.data.arrays import ANYTHING

BITS = np.random.default_rng(0).integers(0, 2, (40, 6))


def read_only(array):
    array = array.astype(np.float32)
    array.flags.writeable = False
    return array


FORMS = {
    "bool": lambda x: x.astype(bool),
    "uint8": lambda x: x.astype(np.uint8),
    "float16": lambda x: x.astype(np.float16),
    "float64": lambda x: x.astype(float),
    "big-endian": lambda x: x.astype(">f4"),
    "object": lambda x: x.astype(object),
    "read-only": read_only,
    "column-major": np.asfortranarray,
    "reversed": lambda x: x[::-1].copy()[::-1],
    "list": np.ndarray.tolist,
    "bool tensor": lambda x: torch.tensor(x).bool(),
    "strided tensor": lambda x: torch.tensor(x).T.contiguous().T.float().requires_grad_(),
    "sparse tensor": lambda x: torch.tensor(x).to_sparse(),
    "csr": scipy.sparse.csr_matrix,
    "coo": scipy.sparse.coo_array,
    "frame": pd.DataFrame,
    "nullable frame": lambda x: pd.DataFrame(x).astype("Int8"),
}


def results(data):
    torch.manual_seed(0)
    rbm = RBM(6, 3)
    fit(rbm, data, method=CD(1), epochs=2, batch_size=16)
    return (
        rbm.weight,
        gibbs(rbm, data, 2)[0],
        torch.tensor(log_likelihood(rbm, data).value),
        rbm.free_energy(data),
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_same_data_gives_the_same_result(form):
    # Not bit for bit: a product with a strided matrix adds its terms in another order.
    torch.testing.assert_close(results(FORMS[form](BITS)), results(torch.tensor(BITS).float()))


@pytest.mark.parametrize("call", [fit, gibbs, log_likelihood, impute])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (BITS[:, :5], "must be the 6 units"),
        (BITS.reshape(40, 2, 3), "Flatten"),
        (BITS * 255, "value 255 in unit .* by 255"),
        (BITS[:0], "empty"),
        (np.where(BITS, np.inf, 0), "value inf"),
        (torch.zeros(4, 6, device="meta"), "is on meta, but the model is on cpu"),
        (pd.DataFrame(np.where(BITS, "y", "n")), "RBM.for_data"),
    ],
)
def test_bad_data_is_refused_and_the_model_is_untouched(call, data, message):
    rbm = RBM(6, 3)
    before = rbm.weight.detach().clone()
    with pytest.raises((ValueError, TypeError), match=message):
        call(rbm, data)
    assert torch.equal(rbm.weight, before)


def test_grey_levels_train_but_have_no_likelihood():
    rbm, grey = RBM(6, 3), np.full((50, 6), 0.2)
    fit(rbm, grey, updates=300)
    assert sample(rbm, 20_000).mean().item() == pytest.approx(0.2, abs=0.01)
    for score in (lambda: log_likelihood(rbm, grey), lambda: rbm.distribution().log_prob(torch.tensor(grey))):
        with pytest.raises(ValueError, match="no likelihood"):
            score()


def test_other_families_name_their_values():
    with pytest.raises(ValueError, match="2 \\* x - 1"):
        fit(RBM(SpinLayer(6), 2), BITS)
    with pytest.raises(ValueError, match="unit 1, which must be a category number from 0 to 2"):
        fit(RBM([1, CategoricalLayer(1, 3)], 2), [[0, 3]])
    with pytest.raises(ValueError, match="impute"):
        log_likelihood(RBM(2, 40), [[0, np.nan]])


def test_one_hot_rows_mean_the_same_as_category_numbers():
    rbm = random_rbm([1, CategoricalLayer(2, [3, 2])], 2)
    assert log_likelihood(rbm, [[1, 0, 0, 1, 1, 0]]) == log_likelihood(rbm, [[1, 2, 0]])
    with pytest.raises(ValueError, match="not one-hot"):
        log_likelihood(rbm, [[1, 0, 1, 1, 1, 0]])


@pytest.mark.parametrize("form", ["memory map", "sparse"])
def test_big_data_is_read_a_batch_at_a_time(form, tmp_path):
    shape = (200_000, 200)
    if form == "sparse":
        data = scipy.sparse.random_array(shape, density=0.002, format="csr", rng=0).ceil()
    else:
        data = np.lib.format.open_memmap(tmp_path / "rows.npy", "w+", np.uint8, shape)
    fit(RBM(200, 8), data[:200], method=CD(1), updates=2)
    tracemalloc.start()
    fit(RBM(200, 8), data, method=CD(1), updates=20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < shape[0] * shape[1] / 4


# Tables

CSV = """kind,mass,wings,tame,votes,note
cat,4.1,0,True,y,a
hen,2.0,1,True,n,
hen,,1,False,,b
cat,3.9,0,False,y,c
owl,1.1,1,,n,a
"""


@pytest.fixture
def frame():
    frame = pd.read_csv(io.StringIO(CSV)).set_axis(list("vwxyz"))
    return frame.assign(size=pd.Categorical([1, 3, 2, 1, None], categories=[3, 2, 1], ordered=True))


@pytest.fixture
def model(frame):
    rbm = RBM.for_data(frame, 3)
    fit(rbm, frame, updates=30)
    return rbm


def test_a_table_comes_back_with_its_columns_and_labels(frame, model):
    expected = (
        "MixedLayer([CategoricalLayer(1, 3), GaussianLayer(1), BernoulliLayer(3), CategoricalLayer(2, 3)])"
    )
    assert repr(model.visible) == expected
    draws = sample(model, 200)
    pd.testing.assert_series_equal(draws.dtypes, frame.dtypes)
    for name in frame.columns.drop("mass"):
        assert set(draws[name]) == set(frame[name].dropna())
    assert np.isfinite(log_likelihood(model, draws).value)


def test_imputing_a_table_changes_only_its_empty_cells(frame, model):
    original = frame.assign(other="kept")[["other", *frame.columns[::-1]]]
    given = original.copy()
    filled = impute(model, given)
    pd.testing.assert_frame_equal(given, original)
    assert filled.notna().all().all()
    pd.testing.assert_frame_equal(filled.where(original.notna()), original)
    pd.testing.assert_frame_equal(filled[frame.columns], impute(model, frame))


@pytest.mark.parametrize(
    "change",
    [
        lambda f: f.convert_dtypes(),
        lambda f: f.astype(dict.fromkeys(f.columns[:-1], object)),
        lambda f: f.astype({"kind": "category", "wings": bool}),
        lambda f: f.assign(kind=" " + f.kind + " ", note=f.note.fillna("")),
    ],
)
def test_a_table_held_another_way_encodes_the_same(frame, model, change):
    torch.testing.assert_close(
        model.encode(change(frame), ANYTHING), model.encode(frame, ANYTHING), equal_nan=True
    )
    assert repr(RBM.for_data(change(frame), 3).visible) == repr(model.visible)


def test_blank_rows_of_a_table_change_nothing(frame):
    weights = []
    for table in (frame, frame.reindex([*"vw", "blank", *"xyz"])):
        torch.manual_seed(0)
        rbm = RBM.for_data(table, 3)
        fit(rbm, table, updates=5)
        weights.append(rbm.weight)
    assert torch.equal(*weights)


def test_a_table_is_classified_and_generated_by_name(frame, model):
    complete = impute(model, frame)
    probabilities = classify(model, complete.drop(columns="kind"), "kind")
    assert (list(probabilities.columns), list(probabilities.index)) == (["cat", "hen", "owl"], list("vwxyz"))
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, rtol=1e-5)
    assert set(sample(model, 20, given={"kind": "owl"}).kind) == {"owl"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.replace("owl", "emu"), "Column 'kind' has the value 'emu'"),
        (lambda f: f.assign(mass="?"), "Column 'mass' has the value '\\?'.* a number"),
        (lambda f: f.rename(columns={"mass": "Mass"}), "lacks the model's columns \\['mass'\\]"),
        (lambda f: pd.concat([f, f.mass], axis=1), "more than once"),
    ],
)
def test_a_table_that_does_not_match_is_refused(frame, model, change, message):
    with pytest.raises(ValueError, match=message):
        impute(model, change(frame))


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([f"user{i}" for i in range(3000)], "'x' has 3,000 distinct values, like an identifier"),
        (np.arange(1, 3001), "'x' numbers the rows"),
        ([*map(str, range(20)), "?"], "'x' is text that looks like numbers, such as '\\?'"),
        ([f"{i},5" for i in range(20)], "decimal"),
        (["4.1", "2.25", "3.9", "#DIV/0!"], "looks like numbers, such as '#DIV/0!'"),
        (["Yes", "yes", "no"], "both 'Yes' and 'yes'"),
        (["New York", "New\u00a0York"], "both 'New York' and"),
        ([f"cat;{i};1" for i in range(30)], "check sep"),
        ([f"user{i}" for i in range(300)] * 2, "max_categories"),
        ([None, None], "'x' has no values"),
        (pd.date_range("2020", periods=3), "'x' holds Timestamp"),
    ],
)
def test_an_ambiguous_column_is_named(column, message):
    with pytest.raises(ValueError, match=message):
        RBM.for_data(pd.DataFrame({"x": column}), 2)


def test_a_file_read_with_the_wrong_separator_is_refused():
    with pytest.raises(ValueError, match="sep=';'"):
        RBM.for_data(pd.read_csv(io.StringIO(CSV.replace(",", ";"))), 2)


def test_an_array_gets_the_layer_that_its_values_need():
    assert repr(RBM.for_data(BITS / 2, 2).visible) == "BernoulliLayer(6)"
    assert isinstance(RBM.for_data(BITS * 255, 2).visible, GaussianLayer)
