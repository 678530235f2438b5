"""Planted mixtures: does the default `fit` give each cluster its share?"""

import argparse
import math
import warnings
from dataclasses import dataclass

import numpy as np
import pyro
import torch
from torch import Tensor

from pyro_rbm import (
    RBM,
    BernoulliLayer,
    CategoricalLayer,
    GaussianLayer,
    Layer,
    NotConvergedError,
    fit,
    log_likelihood,
    sample,
)

from .common import table, timed

_LEVELS = 4  # of a categorical unit


@dataclass
class Mixture:
    """Independent units around each of several random patterns. `fields` gives each cluster's law."""

    layer: Layer
    fields: Tensor
    shares: Tensor

    @staticmethod
    def planted(family: str, units: int, shares: Tensor, noise: float) -> "Mixture":
        """`noise` is the chance of a wrong value, or a Gaussian's spread over that of the patterns."""
        shape = len(shares), units
        if family == "binary":
            signs = torch.randint(2, shape) * 2.0 - 1
            return Mixture(BernoulliLayer(units), signs * math.log(1 / noise - 1), shares)
        if family == "gaussian":
            return Mixture(GaussianLayer(units), torch.randn(shape) / noise, shares)
        layer = CategoricalLayer(units, _LEVELS)
        odds = (1 / noise - 1) * (_LEVELS - 1)
        return Mixture(layer, layer.statistic(torch.randint(_LEVELS, shape)) * math.log(odds), shares)

    def draw(self, count: int) -> Tensor:
        return self.layer.draw(self.fields[torch.multinomial(self.shares, count, replacement=True)])

    def log_probs(self, v: Tensor) -> Tensor:
        """(rows, clusters) the log density of each row in each cluster."""
        layer = self.layer
        return (
            layer.statistic(v) @ self.fields.T - layer.log_normalizer(self.fields) - layer.energy(v)[:, None]
        )

    def log_likelihood(self, v: Tensor) -> float:
        return float((self.log_probs(v) + self.shares.log()).logsumexp(1).mean())

    def distance(self, v: Tensor) -> float:
        """The total variation between the true shares and those of the rows `v`."""
        counts = torch.bincount(self.log_probs(v).argmax(1), minlength=len(self.shares))
        return float((counts / len(v) - self.shares).abs().sum() / 2)


@torch.no_grad()
def own_masses(rbm: RBM, mixture: Mixture, runs: int = 200, sweeps: int = 100) -> Tensor:
    """The log of each cluster's part of Z, by annealing from its true law, in plain torch and with no regions."""
    visible, hidden, weight = rbm.visible, rbm.hidden, rbm.weight
    masses = []
    for cluster, field in enumerate(mixture.fields):
        t = visible.statistic(mixture.layer.draw(field.expand(2000, -1)))
        start_v = visible.matching(t.mean(0), prior=0.002).natural - visible.natural
        start_h = hidden.matching(hidden.mean(t @ weight).mean(0), prior=0.002).natural - hidden.natural
        log_weights = (visible.log_normalizer(start_v) + hidden.log_normalizer(start_h)).double().repeat(runs)
        v, h = visible.draw(start_v.expand(runs, -1)), hidden.draw(start_h.expand(runs, -1))
        for beta in np.arange(1, sweeps + 1) / sweeps:
            t = visible.statistic(v)
            upward = t @ weight
            log_weights += (((upward - start_h) * h).sum(1) - t @ start_v) / sweeps
            h = hidden.draw(start_h.lerp(upward, beta))
            v = visible.draw(start_v.lerp(h @ weight.T, beta))
        stayed = mixture.log_probs(v).argmax(1) == cluster
        masses.append(log_weights[stayed].logsumexp(0) - math.log(runs))
    return torch.stack(masses)


def row(seed: int) -> list[object]:
    """One random problem: 3 to 20 clusters, 100 to 1,000 units, 12 to 200 hidden units and 10,000 rows."""
    random, family = np.random.default_rng(seed), ("binary", "categorical", "gaussian")[seed % 3]
    clusters = int(random.integers(3, 21))
    units, hidden = (round(math.exp(random.uniform(*np.log(ends)))) for ends in ((100, 1000), (12, 200)))
    noise = random.uniform(0.5, 1.5) if family == "gaussian" else random.uniform(0.1, 0.25)
    pyro.set_rng_seed(seed)
    mixture = Mixture.planted(family, units, (0.7 * torch.randn(clusters)).softmax(0), noise)
    rbm, train, test = RBM(mixture.layer, hidden), mixture.draw(10_000), mixture.draw(2000)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        seconds = timed(lambda: fit(rbm, train, progress=False))[1]
    try:
        sampled = f"{mixture.distance(sample(rbm, 10_000, progress=False)):.3f}"
    except NotConvergedError:
        sampled = "refused"
    annealed = (own_masses(rbm, mixture).softmax(0) - mixture.shares).abs().sum() / 2
    gap = log_likelihood(rbm, test, progress=False).value - mixture.log_likelihood(test)
    warned = "yes" if any("misplaced" in str(warning.message) for warning in caught) else ""
    return [
        family,
        clusters,
        units,
        hidden,
        sampled,
        f"{annealed:.3f}",
        f"{gap:.1f}",
        warned,
        f"{seconds:.0f}",
    ]


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument(
        "--seeds", nargs=2, type=int, default=(100, 121), help="the first, and one past the last"
    )
    header = (
        "Units",
        "Clusters",
        "Visible",
        "Hidden",
        "Distance, sampled",
        "Distance, annealed",
        "Nats from the truth",
    )
    table([*header, "Warned", "Seconds"], map(row, range(*arguments.parse_args().seeds)))
