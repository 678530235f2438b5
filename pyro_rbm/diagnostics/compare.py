"""Do a model's samples look like a second sample of its data?"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .._util.checks import positive_count
from .._util.modes import ordinary_torch
from .comparison import Check, Comparison, SideBySide
from .features import Features, features_of, spread_out

_FOLDS, _SPLITS = 32, 64  # of the data, whose differences show the sampling noise
_SIGMAS, _LEEWAY = 4, 1.5  # a gap fails if it is so many deviations above the usual one, and so many times it
_COMPONENTS, _MOST_CLUSTERS, _PLAIN_CLUSTERS = (
    24,
    24,
    4,
)  # more would see finer errors, and add sampling noise
_CLUSTERED_ROWS, _PAIRED_FEATURES, _QUERIES = 1500, 1024, 1000  # the cost of the first two is quadratic
_LOOSE, _TIGHT = (
    0.22,
    0.8,
)  # silhouettes: below the first a peak may be chance, and above the second none is needed
_COPY = 1 / 3  # of the squared distance from a row to its nearest neighbour
_sums = partial(np.sum, axis=0)


@ordinary_torch()
def compare(data: Any, samples: Any, *, clusters: int | None = None) -> Comparison:
    """Compare samples with the data in their clusters' shares, means and pair covariances, and look for copies.

    Each measure stands beside what a second sample of the data, as large as `samples`, would give. The result
    depends on the arguments alone. Of a large input, a fixed choice of rows and units is used.

    >>> import torch
    >>> data = torch.tensor([[0.0, 0, 0], [1, 1, 1]]).repeat(50, 1)
    >>> round(compare(data, torch.ones(100, 3)).cluster_distance, 2)
    0.5

    Args:
        data: The training rows, as a tensor, an array or a DataFrame. It may have gaps.
        samples: Independent draws, in the same form. Two DataFrames are matched by column name, and may hold labels.
        clusters: How many clusters to cut the data into. By default, as many as stand apart.
    """
    if clusters is not None:
        positive_count(clusters, "clusters", 2)
    features = features_of(data, samples)
    x, y = features.data, features.samples
    if not np.isnan(y).any():  # gaps move a row, so the samples get the same ones
        y = np.where(np.isnan(x)[np.random.default_rng(0).integers(len(x), size=len(y))], np.nan, y)
    by_cluster, shares, components = _clusters(x, y, clusters)
    by_mean, means = _means(features)
    by_pair, covariances = _pairs(features)
    by_copy, distances = _copies(x, y)
    checks = {"clusters": by_cluster, "means": by_mean, "pairs": by_pair, "copies": by_copy}
    return Comparison(checks, shares, means, covariances, distances, components)


def _averages(
    x: np.ndarray, y: np.ndarray, total: Callable[[np.ndarray], np.ndarray], norm: Callable[[np.ndarray], Any]
) -> tuple[SideBySide, float, bool]:
    """Averages over the data and over the samples, the `norm` of their usual gap, and whether theirs is usual.

    `total` sums products of a row's entries over rows. The noise in the data's averages is seen by giving its folds
    random signs. The gap to an independent sample of m rows is larger by the root of 1 + n / m.
    """
    n, m = (total(np.isfinite(rows).astype(np.float32)) for rows in (x, y))
    folds = np.array_split(np.random.default_rng(0).permutation(len(x)), min(_FOLDS, len(x)))
    parts = np.stack([total(np.nan_to_num(x[fold])) for fold in folds]) / n.clip(1)
    both = SideBySide(parts.sum(0), np.where(m, total(np.nan_to_num(y)) / m.clip(1), parts.sum(0)))
    parts -= np.outer(np.array([len(fold) / len(x) for fold in folds], np.float32), both.data)
    parts *= np.sqrt((1 + n / m.clip(1)) * (m > 0) * len(folds) / (len(folds) - 1))
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (_SPLITS, len(folds)))
    gaps = np.array([norm(sign @ parts) for sign in signs])
    limit = max(gaps.mean() + _SIGMAS * gaps.std(), _LEEWAY * gaps.mean()) + 1e-6
    return both, float(gaps.mean()), bool(norm(both.samples - both.data) <= limit)


def _components(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Both sets of rows on the data's principal components, and the rows of the data to find clusters in.

    Rows spread further along components that were fitted to them. So the components come from one half of the
    data, and count only if the other half spreads along them too. The first two are always returned.
    """
    from sklearn.utils.extmath import randomized_svd

    x, y = (np.nan_to_num(rows) / np.isfinite(rows).mean(1, keepdims=True).clip(0.1) for rows in (x, y))
    first, second = np.array_split(np.random.default_rng(1).permutation(len(x)), 2)
    axes = randomized_svd(x[first], min(_COMPONENTS, len(first), x.shape[1]), random_state=0)[2].T
    x, y = (np.pad(rows @ axes, ((0, 0), (0, int(axes.shape[1] < 2)))) for rows in (x, y))
    real = x[second].var(0) > x[first].var(0) / 2
    real[:2] = True
    return x[:, real], y[:, real], x[second[:_CLUSTERED_ROWS]][:, real]


def _labels(points: np.ndarray, count: int | None) -> np.ndarray:
    """Ward's clusters. By default, the most whose silhouette is within a tenth of the best.

    Unless those are tight, there are at least `_PLAIN_CLUSTERS`, since too few clusters would hide an error.
    """
    from scipy.cluster.hierarchy import fcluster, linkage
    from sklearn.metrics import pairwise_distances, silhouette_score

    tree = linkage(points := points.round(4), "ward")  # rounded, so that equal rows are equal points
    plain = fcluster(tree, min(count or _PLAIN_CLUSTERS, len(points)), "maxclust")
    if count or plain.max() == 1:
        return plain
    cuts = [fcluster(tree, k, "maxclust") for k in range(2, min(_MOST_CLUSTERS, len(points) // 2) + 1)]
    score = partial(silhouette_score, pairwise_distances(points), metric="precomputed")
    scores = np.array([score(cut) if cut.max() > 1 else 0 for cut in cuts])
    best = cuts[np.flatnonzero(scores >= scores.max() - abs(scores.max()) / 10)[-1]]
    stands_out = scores.max() > _LOOSE and scores.min() < 0.7 * scores.max()
    return best if scores.max() > _TIGHT or (stands_out and best.max() > _PLAIN_CLUSTERS) else plain


def _clusters(x: np.ndarray, y: np.ndarray, count: int | None) -> tuple[Check, SideBySide, SideBySide]:
    """The shares fail on their total variation, or on one cluster alone, as a small one is lost in that sum."""
    from sklearn.metrics import pairwise_distances_argmin

    x, y, points = _components(x, y)
    labels = _labels(points, count)
    centres = np.stack([points[labels == label].mean(0) for label in np.unique(labels)])
    nearest = [pairwise_distances_argmin(rows, centres) for rows in (x, y)]
    order = np.argsort(-np.bincount(nearest[0], minlength=len(centres)), kind="stable")
    ours, theirs = ((found[:, None] == order).astype(np.float32) for found in nearest)
    shares, usual, passed = _averages(ours, theirs, _sums, lambda gap: abs(gap).sum() / 2)

    def root_gaps(gap: np.ndarray) -> np.ndarray:
        """The square root of a share has about the same sampling noise whatever its size."""
        return abs(np.sqrt((shares.data + gap).clip(0)) - np.sqrt(shares.data))

    passed &= _averages(ours, theirs, _sums, lambda gap: root_gaps(gap).max())[2]
    gaps = shares.samples - shares.data
    worst = root_gaps(gaps).argmax()
    held = f"{shares.data[worst]:.1%} of the data and {shares.samples[worst]:.1%} of the samples"
    fault = f"The shares are off: cluster {worst + 1} holds {held}."
    verdict = "The clusters have their shares of the samples." if passed else fault
    check = Check(
        "total variation between clusters' shares", float(abs(gaps).sum() / 2), usual, passed, verdict
    )
    return check, shares, SideBySide(x[:, :2], y[:, :2])


def _means(features: Features) -> tuple[Check, SideBySide]:
    means, usual, passed = _averages(features.data, features.samples, _sums, lambda gap: abs(gap).max())
    gaps = means.samples - means.data
    worst = abs(gaps).argmax()
    fault = (
        f"The means are off: that of {features.names[worst]} is too {'high' if gaps[worst] > 0 else 'low'}."
    )
    verdict = "The units' means agree." if passed else fault
    check = Check("largest gap between means", float(abs(gaps[worst])), usual, passed, verdict)
    return check, SideBySide(*(side + features.centre for side in means))


def _rms(values: np.ndarray) -> float:
    return math.sqrt((values**2).mean())


def _pairs(features: Features) -> tuple[Check, SideBySide]:
    chosen = spread_out(len(features.columns), _PAIRED_FEATURES)
    x, y, columns = features.data[:, chosen], features.samples[:, chosen], features.columns[chosen]
    pairs, measure = columns[:, None] < columns, "correlation between pair covariances"
    value = second = math.nan
    if not pairs.any():
        return Check(measure, value, second, True, "One column has no pairs."), SideBySide(x[0, :0], y[0, :0])
    both, usual, passed = _averages(x, y - np.nanmean(y, 0), lambda rows: (rows.T @ rows)[pairs], _rms)
    ours, theirs = (side.astype(float) - side.mean(dtype=float) for side in both)
    if (variance := ours.var()) > 1e-14:
        value = float(np.clip((ours * theirs).mean() / math.sqrt(variance * theirs.var() + 1e-30), -1, 1))
        # Each set of covariances is the true ones plus noise, whose variance falls as one over the rows.
        noise = usual**2 * len(y) / (len(x) + len(y))
        signal = max(variance - noise, 0)
        second = signal / math.sqrt(variance * (signal + usual**2 - noise))
    gap = _rms(both.samples - both.data)
    fault = f"The covariances are off, by {gap:.2g} in root mean square where noise would give {usual:.2g}."
    return Check(measure, value, second, passed, "The pairs' covariances agree." if passed else fault), both


def _nearest(queries: np.ndarray, x: np.ndarray, *skipped: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each query's nearest row of `x`, other than its `skipped` ones, and the squared distance to it.

    With gaps, that is scaled up from the units that both rows have, which must be half of the query's.
    """
    known, x = np.isfinite(x).astype(np.float32), np.nan_to_num(x)
    squares, complete, found = x**2, known.all() and np.isfinite(queries).all(), []
    for rows in np.array_split(np.arange(len(queries)), -(-len(queries) // 128)):
        has, q = np.isfinite(queries[rows]).astype(np.float32), np.nan_to_num(queries[rows])
        if complete:
            table = (q**2).sum(1, keepdims=True) + squares.sum(1) - 2 * q @ x.T
        else:
            shared = has @ known.T
            table = (q**2 @ known.T + has @ squares.T - 2 * q @ x.T) * x.shape[1] / shared.clip(1)
            table[2 * shared <= has.sum(1, keepdims=True)] = np.inf
        for skip in skipped:
            table[np.arange(len(rows)), skip[rows]] = np.inf
        found.append((table.argmin(1), table.min(1).clip(0)))
    index, distance = map(np.concatenate, zip(*found))
    return index, distance


def _copies(x: np.ndarray, y: np.ndarray) -> tuple[Check, SideBySide]:
    """A copy is much nearer to a row of the data than any other row is. So a row that recurs has no copies.

    Each row of the data, left out in turn, plays the part of a second sample.
    """
    own, rounding = spread_out(len(x), _QUERIES), 1e-5 * x.shape[1]
    copied, distances = [], []
    for queries, skipped in ((x[own], [own]), (y[spread_out(len(y), _QUERIES)], [])):
        nearest, distance = _nearest(queries, x, *skipped)
        copied.append(distance + rounding < _COPY * _nearest(x[nearest], x, nearest, *skipped)[1])
        distances.append(np.sqrt(distance[np.isfinite(distance)]))
    usual, value = (float(flags.mean()) for flags in copied)
    pooled = (np.concatenate(copied).sum() + 1) / (sum(map(len, copied)) + 2)
    # Near neighbours in the data come in pairs, which doubles the variance of their share.
    passed = value - usual <= _SIGMAS * math.sqrt(pooled * (1 - pooled) * (2 / len(own) + 1 / len(copied[1])))
    fault = f"The samples copy the training rows: {value:.0%} of them repeat one, or nearly."
    verdict = "The samples do not copy the training rows." if passed else fault
    return Check("share of near copies", value, usual, passed, verdict), SideBySide(*distances)
