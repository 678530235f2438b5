"""Data is neither changed nor blurred, whatever its units and however it is held."""

import math

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

from pyro_rbm import DBN, RBM, GaussianLayer, classify, fit, impute, log_likelihood, sample
from pyro_rbm.data.inspection import are_probabilities

NOISE = np.random.default_rng(0).normal(size=(300, 2)) @ [[1, 0.8], [0, 0.6]]
UNITS = [(1.7e9, 20), (51.5, 1e-4), (0, 1e-6), (0, 1e20), (0, 1e-30)]


def fitted(data, updates=100, hidden=3):
    rbm = RBM.for_data(data, hidden)
    fit(rbm, data, updates=updates, progress=False)
    return rbm


@pytest.mark.parametrize("form", [np.asarray, pd.DataFrame])
@pytest.mark.parametrize(("offset", "spread"), UNITS)
def test_units_and_offsets_only_shift_the_density(form, offset, spread):
    data = form(NOISE * [spread, 1] + [offset, 0])
    rbm = fitted(data)
    # Between the likelihoods of the best independent and the best correlated normals, less some slack.
    score = log_likelihood(rbm, data).value + math.log(spread)
    entropy = math.log(2 * math.pi * math.e)
    assert (
        -entropy - np.log(NOISE.std(0)).sum() - 0.05
        < score
        < -entropy - np.linalg.slogdet(np.cov(NOISE.T))[1] / 2 + 0.05
    )
    draws = (np.asarray(sample(rbm, 4000), float)[:, 0] - offset) / spread
    assert (draws.mean(), draws.std()) == pytest.approx((NOISE[:, 0].mean(), NOISE[:, 0].std()), abs=0.2)


def test_float64_is_taken_only_where_it_is_needed():
    assert RBM.for_data(NOISE + 50, 2).weight.dtype == torch.float32
    assert DBN.for_data(pd.DataFrame(NOISE + 1e9), [2, 2]).rbms[1].weight.dtype == torch.float64


@pytest.mark.parametrize("form", [np.asarray, np.ndarray.tolist, torch.tensor])
@pytest.mark.parametrize(("offset", "spread"), [UNITS[i] for i in (0, 1, 3, 4)])
def test_an_array_that_the_dtype_would_blur_is_refused(form, offset, spread):
    with pytest.raises(ValueError, match=r"unit 1, which a torch.float32 model cannot resolve.*\.double\(\)"):
        fit(RBM(GaussianLayer(2), 2), form(NOISE * [1, spread] + [0, offset]))


def test_a_trained_model_is_judged_by_its_own_scales():
    assert math.isfinite(log_likelihood(fitted(NOISE, 2), [[1, 1], [1 + 1e-9, 1]]).value)
    with pytest.raises(ValueError, match="cannot resolve"):
        log_likelihood(fitted(NOISE + 1e9, 2).float(), NOISE + 1e9)
    with pytest.raises(ValueError, match="cannot resolve"):
        log_likelihood(RBM(GaussianLayer(2), 2).distribution(), NOISE + 1e9)


@pytest.mark.parametrize("value", [1e-6, 7, 1.7e9, 1e20])
def test_a_constant_column_stays_constant(value):
    frame = pd.DataFrame({"dose": value, "y": NOISE[:, 0]})
    assert (sample(fitted(frame, 5), 50).dose == value).all()
    draws = sample(fitted(frame.to_numpy(), 300), 500)[:, 0].double() / value
    assert abs(draws.mean() - 1) < 0.01
    assert draws.std() < 0.01


@pytest.mark.parametrize("form", [np.asarray, torch.tensor, scipy.sparse.csr_array])
def test_small_measurements_are_not_probabilities(form):
    grey = np.random.default_rng(0).random((50, 4))
    assert are_probabilities(form(grey))
    assert are_probabilities(form(grey > 0.9))
    assert are_probabilities(form(0 * grey))
    assert not any(are_probabilities(form(x)) for x in (1e-3 * grey, 0.5 + 1e-6 * grey, grey - 0.5, 2 * grey))


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (np.array([[0.1, np.nan], [20240131, 1e-9]]), torch.float64),
        (torch.tensor([[0.1, np.nan], [3, 4]], dtype=torch.float16), torch.float16),
        ([[0.1, np.nan], [20240131, 4]], torch.float64),
        (np.ma.masked_equal([[20240131, -1], [3, 4]], -1), torch.float64),
        (np.array([[2**53 + 1, 2], [3, 4]]), torch.int64),
    ],
)
def test_impute_keeps_an_arrays_known_cells(data, dtype):
    rbm = RBM(GaussianLayer(2), 2)
    filled = impute(rbm, data)
    assert filled.dtype == dtype
    assert filled.isfinite().all()
    assert [filled[0, 0].item(), *filled[1].tolist()] == [data[0][0], *data[1]]


def test_impute_keeps_a_frames_known_cells_and_dtypes():
    train = pd.DataFrame({"kind": pd.Categorical(list("abc") * 5), "day": np.arange(15, dtype="float32")})
    rbm = RBM.for_data(train.assign(mass=train.day / 7, flag=train.day > 6, tag=train.kind), 2)
    rows = pd.DataFrame(
        {
            "kind": [None, "b ", "c"],
            "day": pd.array([None, 2**53 + 1, 3], "Int64"),
            "mass": [0.1, None, 1 / 3],
            "flag": [1.0, 0.0, None],
            "tag": pd.Categorical([None, "c", None]),
        },
        index=[5, 5, 2],
    )
    numbers = rows[["day", "mass"]]
    for given, filled in ((rows, impute(rbm, rows)), (numbers, impute(RBM(GaussianLayer(2), 2), numbers))):
        assert filled.notna().all().all()
        assert list(map(str, filled.dtypes)) == list(map(str, given.dtypes))
        for name, cells in given.items():
            assert filled[name][cells.notna().to_numpy()].tolist() == cells.dropna().tolist()


def as_arrow(frame):
    pa = pytest.importorskip("pyarrow")
    table = pa.Table.from_pandas(frame)
    table = table.set_column(3, "tag", table["tag"].dictionary_encode())
    return table.to_pandas(types_mapper=pd.ArrowDtype)


def as_sparse(frame):
    dtypes = {
        "mass": pd.SparseDtype(float, 0.0),
        "bit": "Sparse[float]",
        "tag": "Sparse[object]",
        "n": "Sparse[int]",
    }
    return frame.astype(dtypes)


@pytest.mark.parametrize("hold", [as_arrow, as_sparse])
def test_arrow_and_sparse_columns_are_like_any_others(hold):
    frame = pd.DataFrame(
        {
            "kind": ["cat", " hen", None, "owl"],
            "mass": [0.0, None, 2.5, 0.1],
            "bit": [0, 1, 1, None],
            "tag": ["x", None, "y", "x"],
            "n": [0, 0, 4, 9],
            "tame": pd.array([True, None, False, True]),
        }
    )
    held = hold(frame)
    rbm = fitted(held, 2)
    assert repr(rbm) == repr(RBM.for_data(frame, 3))
    filled = impute(rbm, held)
    pd.testing.assert_series_equal(filled.dtypes, held.dtypes)
    assert torch.equal(rbm.encode(filled), rbm.encode(impute(rbm, frame)))
    assert math.isfinite(log_likelihood(rbm, sample(rbm, 5)).value)
    assert classify(rbm, held, "tag").columns.tolist() == ["x", "y"]


def test_a_number_column_between_label_columns():
    frame = pd.DataFrame({"age": NOISE[:, 0], "job": pd.Categorical(np.arange(300) % 40), "pay": NOISE[:, 1]})
    assert sample(RBM.for_data(frame, 18), 3).columns.tolist() == ["age", "job", "pay"]


@pytest.mark.parametrize("classes", [2, 3])
def test_a_label_that_is_coded_by_numbers(classes):
    label = np.arange(300) % classes + 1
    frame = pd.DataFrame(NOISE + 6 * label[:, None], columns=["a", "b"]).assign(label=label)
    probabilities = classify(
        fitted(frame, 1000, 8), frame.assign(a=frame.a.where(frame.index % 5 > 0)), "label"
    )
    assert (probabilities.idxmax(axis=1) == label).mean() > 0.8


def test_errors_name_the_column():
    frame = pd.DataFrame({"age": NOISE[:, 0], "pay": NOISE[:, 1]})
    for call in (
        lambda: classify(RBM.for_data(frame, 2), frame, "pay"),
        lambda: log_likelihood(RBM.for_data(frame, 40), frame.assign(pay=None)),
        lambda: RBM.for_data(frame, 2).encode(frame.assign(pay=np.inf)),
        lambda: fit(RBM(2, 2), frame.assign(age=0)),
    ):
        with pytest.raises(ValueError, match="column 'pay'"):
            call()
