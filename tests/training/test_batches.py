import copy
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

from pyro_rbm import DBN, PCD, RBM, GaussianLayer, Tempered, fit, up_down
from pyro_rbm._util.distributed import Ranks
from pyro_rbm.training.batches import batches_for
from pyro_rbm.training.moments import Moments
from pyro_rbm.training.options import FitOptions


def test_an_epoch_has_each_row_as_often_as_its_weight_says():
    weights = torch.rand(40) * (torch.arange(40) % 5 > 0) * 1e30
    options = FitOptions(batch_size=7, sample_weight=weights)
    shares = [
        list(batches_for(RBM(40, 2), torch.eye(40), options, Ranks(rank, 2)).epoch(3)) for rank in (0, 1)
    ]
    counts = sum(v.sum(0) for share in shares for v, _ in share)
    assert (counts - 40 * weights / weights.sum()).abs().max() < 1
    assert not counts[::5].any()
    assert {len(a) + len(b) for (a, _), (b, _) in zip(*shares)} == {6, 7}


@pytest.mark.parametrize(
    ("sizes", "train", "name"),
    [
        (1, fit, "sample_weight"),
        (1, fit, "hidden"),
        ([3, 2], fit, "sample_weight"),
        ([3, 2], up_down, "sample_weight"),
    ],
)
def test_a_series_is_matched_to_a_frame_by_index(sizes, train, name):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((30, 3)) < 0.5, index=rng.permutation(30) + 100, columns=list("abc"))
    start, given = (RBM if sizes == 1 else DBN).for_data(frame, sizes), frame["a"].astype(float)

    def trained(values):
        torch.manual_seed(0)
        train(model := copy.deepcopy(start), frame, updates=3, **{name: values})
        return model.state_dict()

    by_position = given.to_numpy()[:, None] if name == "hidden" else given.to_numpy()
    torch.testing.assert_close(trained(given.sort_index()), trained(by_position), atol=0, rtol=0)
    with pytest.raises(ValueError, match="matched to the data by index"):
        trained(given.reset_index(drop=True))


def test_a_batch_size_beyond_the_data_means_all_rows():
    assert fit(RBM(6, 3), torch.eye(6), batch_size=10**9, epochs=2)["update"] == [1, 2]


@pytest.mark.parametrize("method", [PCD(chains=10**12), Tempered(rungs=10**10)])
def test_more_chains_than_memory_are_refused(method):
    with pytest.raises(MemoryError, match="chains would take"):
        fit(RBM(6, 3), torch.eye(6), method=method)


def test_an_empty_column_is_named():
    frame = pd.DataFrame({"age": [1.0, 2.5, 4.0], "pay": [3.0, 1.5, 2.0]})
    with pytest.raises(ValueError, match="missing column 'pay'"):
        fit(RBM.for_data(frame, 2), frame.assign(pay=np.nan))


@pytest.mark.parametrize("batch_size", [1, 7])
@pytest.mark.parametrize(
    ("hidden", "train", "options"),
    [(2, fit, {}), ([3, 2], fit, {}), ([3, 2], fit, {"layers": [None, {}]}), ([3, 2], up_down, {})],
)
def test_a_loaders_column_must_be_resolved(batch_size, hidden, train, options):
    def run(rows):
        model = RBM(GaussianLayer(2), hidden) if hidden == 2 else DBN([GaussianLayer(2), *hidden])
        train(model, DataLoader(rows, batch_size), method=PCD(1), updates=1, **options)

    rows = torch.randn(20, 2, dtype=torch.float64)
    rows[0, 1] = torch.nan
    with pytest.raises(ValueError, match="unit 1, which a torch.float32 model cannot resolve"):
        run(rows + torch.tensor([0, 1.7e9]))
    rows[:10, 1] = 5 + 1e-9 * torch.arange(10).double()  # only the first batches are so narrow
    run(rows)


def test_pooled_moments_include_the_spread_between_shards():
    rows, layer = torch.randn(20, 2) + 9 * (torch.arange(20) >= 10)[:, None], GaussianLayer(2)
    whole, own, other = (Moments.of(layer, [(v, None)]) for v in (rows, rows[:10], rows[10:]))
    ranks = SimpleNamespace(gather=lambda mine: [mine, (other.mean, other.variance, other.rows, False)])
    pooled = own.pooled(ranks)
    torch.testing.assert_close(
        (pooled.mean, pooled.variance), (whole.mean, whole.variance), atol=1e-4, rtol=0
    )
    assert pooled.rows == 20
