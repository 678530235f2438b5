"""The default `fit` on data that plain persistent chains get wrong, and on the binary density benchmarks."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyro
import torch
from sklearn.cluster import KMeans

from pyro_rbm import RBM, GaussianLayer, compare, fit, log_likelihood, sample

from .common import density, haplotypes, parser, table, timed
from .mixtures import Mixture

Rows = Iterator[list[object]]


def fitted(rbm: RBM, rows: object) -> str:
    return f"{timed(lambda: fit(rbm, rows, progress=False))[1]:.0f}"


def patterns(folder: Path) -> Rows:
    yield [
        "Hidden units",
        "Distance",
        "Nats from the truth",
        "Distance after 10 more updates",
        "Fit, s",
        "1,000 draws, s",
    ]
    for hidden in (64, 12):
        pyro.set_rng_seed(0)
        mixture = Mixture.planted("binary", 300, torch.tensor([0.4, 0.25, 0.15, 0.1, 0.07, 0.03]), 0.15)
        rbm, train, test = RBM(300, hidden), mixture.draw(10_000), mixture.draw(2000)
        seconds = fitted(rbm, train), f"{timed(lambda: sample(rbm, 1000))[1]:.1f}"  # noqa: B023
        distance, gap = (
            mixture.distance(sample(rbm, 20_000)),
            log_likelihood(rbm, test).value - mixture.log_likelihood(test),
        )
        fit(rbm, train, updates=10)
        yield [
            hidden,
            f"{distance:.3f}",
            f"{gap:.2f}",
            f"{mixture.distance(sample(rbm, 20_000)):.3f}",
            *seconds,
        ]


def snp(folder: Path) -> Rows:
    yield [
        "Hidden units",
        "Seed",
        "Largest error in a share",
        "Pair correlation",
        "Held-out log-likelihood",
        "Its width",
        "Fit, s",
        "Score, s",
        "1,000 draws, s",
    ]
    rows = np.random.default_rng(0).permutation(haplotypes(folder)).astype(np.float32)
    train, test = rows[:4000], rows[4000:]
    clusters = KMeans(4, n_init=5, random_state=0).fit(train)
    for hidden, seed in ((hidden, seed) for hidden in (50, 100) for seed in (1, 2, 3)):
        pyro.set_rng_seed(seed)
        seconds = fitted(rbm := RBM(805, hidden), train)
        score, scoring = timed(lambda: log_likelihood(rbm, test, progress=False))
        drawing = timed(lambda: sample(rbm, 1000, progress=False))[1]
        draws = sample(rbm, 5000, progress=False).numpy()
        error = abs(
            np.bincount(clusters.predict(draws)) / len(draws) - np.bincount(clusters.labels_) / len(train)
        ).max()
        correlation = compare(train, draws).pair_correlation
        yield [
            hidden,
            seed,
            f"{error:.3f}",
            f"{correlation:.3f}",
            f"{score.value:.1f}",
            f"{score.width:.2f}",
            seconds,
            f"{scoring:.1f}",
            f"{drawing:.1f}",
        ]


def few_rows(folder: Path) -> Rows:
    yield ["Rows", "Mean gain over independent units", "Worst of five"]
    for count in (1, 5, 20, 100, 1000):
        gains = []
        for seed in range(5):
            pyro.set_rng_seed(seed)
            rates = torch.rand(50)
            train, test = (rates.expand(n, -1).bernoulli() for n in (count, 5000))
            fit(rbm := RBM(50, 12), train, progress=False)
            independent = torch.distributions.Bernoulli((train.sum(0) + 0.5) / (count + 1)).log_prob(test)
            gains.append(log_likelihood(rbm, test).value - float(independent.sum(1).mean()))
        yield [count, f"{np.mean(gains):+.2f}", f"{min(gains):+.2f}"]


def tight_clusters(folder: Path) -> Rows:
    yield ["Seed", "Nats from the truth", "Distance"]
    for seed in (1, 2, 3):
        pyro.set_rng_seed(seed)
        mixture = Mixture(
            GaussianLayer(10, scale=5.0), torch.empty(4, 10).uniform_(-20, 20), torch.full((4,), 0.25)
        )
        fit(rbm := RBM(GaussianLayer(10), 8), mixture.draw(2000), progress=False)
        test = mixture.draw(5000)
        yield [
            seed,
            f"{log_likelihood(rbm, test).value - mixture.log_likelihood(test):.2f}",
            f"{mixture.distance(sample(rbm, 20_000)):.3f}",
        ]


def densities(folder: Path) -> Rows:
    yield ["Data", "Test log-likelihood", "Fit, s"]
    for name in ("mushrooms", "dna", "nips", "ocr_letters"):
        pyro.set_rng_seed(0)
        splits = density(folder, name)
        seconds = fitted(rbm := RBM(splits["train"].shape[1], 200), splits["train"])
        yield [name, log_likelihood(rbm, splits["test"], progress=False), seconds]


TABLES = {make.__name__: make for make in (patterns, snp, few_rows, tight_clusters, densities)}

if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--tables", nargs="+", default=list(TABLES), choices=list(TABLES))
    chosen = arguments.parse_args()
    for name in chosen.tables:
        rows = TABLES[name](chosen.data)
        table(next(rows), rows)
