import math
import random

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

from pyro_rbm import compare

SHARES = [0.4, 0.3, 0.15, 0.12, 0.03]
PATTERNS = torch.rand(5, 120, generator=torch.Generator().manual_seed(0)) < 0.5


def clustered(rows, shares=SHARES):
    labels = torch.multinomial(torch.tensor(shares), rows, replacement=True)
    return (PATTERNS[labels] ^ (torch.rand(rows, 120) < 0.1)).float(), labels


def table(rows, heavy=0.3):
    large = (torch.rand(rows) < heavy).numpy()
    return pd.DataFrame(
        {
            "<b>kind": np.where(large, "gentoo", np.where(torch.rand(rows) < 0.5, "adelie", "chinstrap")),
            "mass": 3500 + 1500 * large + 200 * torch.randn(rows).numpy(),
            "seen": 1.7e9 + large + torch.randn(rows).double().numpy(),
            "ringed": (torch.rand(rows) < 0.5).numpy(),
        }
    )


def failed(report):
    return {name for name, check in report.checks.items() if not check.passed}


def test_the_two_figures_follow_their_definitions():
    (data, ours), (samples, theirs) = clustered(2000), clustered(1000, [0.1, 0.3, 0.15, 0.12, 0.33])
    report = compare(data, samples)
    distance = (ours.bincount() / 2000 - theirs.bincount() / 1000).abs().sum() / 2
    assert compare(data, samples, clusters=5).cluster_distance == pytest.approx(float(distance), abs=1e-5)
    assert report.cluster_distance == pytest.approx(float(distance), abs=0.03)  # a cluster may be cut in two
    pairs = np.triu_indices(120, 1)
    correlation = np.corrcoef(np.cov(data.T)[pairs], np.cov(samples.T)[pairs])[0, 1]
    assert report.pair_correlation == pytest.approx(correlation, abs=1e-5)
    assert type(report.cluster_distance) is type(report.pair_correlation) is float
    assert failed(report) == {"clusters", "means", "pairs"}
    assert not report


@pytest.mark.parametrize("share", [0, 0.08])
@pytest.mark.parametrize(("count", "noise"), [(3, 0.1), (8, 0.05), (20, 0.1), (12, 0.2)])
def test_a_small_cluster_that_is_lost_or_overweighted_is_seen(count, noise, share):
    patterns = torch.rand(count, 120) < 0.5

    def rows(first):
        sizes = [round(2000 * first)] + [round(2000 * (1 - first) / (count - 1))] * (count - 1)
        labels = torch.repeat_interleave(torch.tensor(sizes))
        return patterns[labels] ^ (torch.rand(len(labels), 120) < noise)

    report = compare(rows(0.02), rows(share))
    # With few clusters a large one is cut in two, and the halves' shares have a standard error of 0.011.
    assert -0.003 < report.cluster_distance - abs(share - 0.02) < (0.05 if count == 3 else 0.01)
    assert "holds 2.0% of the data" in report.checks["clusters"].verdict


def test_the_second_sample_is_what_a_second_sample_gives():
    reports = [compare(clustered(600)[0], clustered(200)[0], clusters=5) for _ in range(16)]
    assert sum(map(bool, reports)) >= 14
    for name in ("clusters", "means", "pairs"):
        gaps = np.array([report.checks[name].value - report.checks[name].second_sample for report in reports])
        assert abs(gaps.mean()) < 5 * gaps.std(ddof=1) / len(gaps) ** 0.5


def test_right_means_with_no_dependence_fail_on_pairs():
    data = clustered(1000)[0]
    report = compare(data, torch.bernoulli(data.mean(0).expand(1000, -1)))
    assert failed(report) == {"clusters", "pairs"}
    assert abs(report.pair_correlation) < 0.1


@pytest.mark.parametrize("noise", [0, 0.01])
def test_copies_are_found_among_fresh_samples(noise):
    data = clustered(1000)[0]
    copies = (data[:100] - (torch.rand(100, 120) < noise).float()).abs()
    report = compare(data, torch.cat([copies, clustered(400)[0]]))
    assert "copies" in failed(report)
    assert report.checks["copies"].value == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize("bits", [1, 3, 10])
def test_duplicates_in_small_discrete_data_are_not_copies(bits):
    assert compare(torch.rand(1000, bits) < 0.5, torch.rand(1000, bits) < 0.5).checks["copies"].passed


def test_tables_match_by_name_and_may_have_gaps():
    data = table(800)
    data = data.mask((torch.rand(800, 4) < 0.1).numpy())
    same = table(500)
    report = compare(data, same.iloc[:, ::-1].assign(extra=1))
    assert str(report) == str(compare(data, same))
    assert report.cluster_distance < 4 * report.checks["clusters"].second_sample
    other = compare(data, table(500, heavy=0.8))
    assert {"clusters", "means"} <= failed(other)
    novel = compare(data, same.assign(**{"<b>kind": "emperor"}))
    assert "<b>kind = emperor is too high" in str(novel)
    assert "<b>" not in novel._repr_html_()
    assert "copies" in failed(compare(data, data.fillna(same.iloc[0])))


def test_every_form_gives_one_answer_and_leaves_the_random_streams_alone():
    data, samples = clustered(200)[0], clustered(100)[0]
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()  # noqa: NPY002
    report = compare(data, samples)
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()  # noqa: NPY002
    assert before[2] == random.getstate()
    for form in (torch.Tensor.numpy, torch.Tensor.bool, torch.Tensor.tolist, sparse.coo_array, pd.DataFrame):
        again = compare(form(data), form(samples))
        assert again.checks["pairs"].value == pytest.approx(report.pair_correlation)
        assert again.cluster_distance == pytest.approx(report.cluster_distance)
    assert str(compare(data, samples.view(4, 25, 120))) == str(report)


def test_a_huge_input_is_not_read_whole():
    endless = np.broadcast_to(np.float32([0, 1]), (10**10, 2))
    report = compare(endless, endless)
    assert (report.cluster_distance, bool(report)) == (0, True)
    assert math.isnan(report.pair_correlation)


@pytest.mark.parametrize("units", [1, 2, 120])
def test_the_figure_shows_the_shares(units):
    report = compare(clustered(300)[0][:, :units], clustered(100)[0][:, :units])
    figure = report.plot()
    assert [bar.get_height() for bar in figure.axes[1].patches] == np.concatenate(report.shares).tolist()
    plt.close(figure)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (torch.zeros(20, 3), "4 units and samples 3"),
        (torch.zeros(2, 4), "at least 10 rows"),
        (torch.full((20, 4), math.inf), "infinite"),
        (pd.DataFrame(np.zeros((20, 4)), columns=list("abcx")), r"lacks the columns \['d'\]"),
    ],
)
def test_bad_input_is_named(samples, message):
    with pytest.raises(ValueError, match=message):
        compare(pd.DataFrame(torch.randn(20, 4), columns=list("abcd")), samples)
