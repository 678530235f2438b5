"""What `compare` found, for a terminal, a notebook and a figure."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .canvas import subplots
from .features import spread_out
from .report import Printable, cell

_POINTS = 3000  # in a scatter plot


class Check(NamedTuple):
    """One measure of the samples, beside the value that a second sample of the data would typically give."""

    measure: str
    value: float
    second_sample: float
    passed: bool
    verdict: str


class SideBySide(NamedTuple):
    data: np.ndarray
    samples: np.ndarray


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Printable):
    """The result of `compare`. Print it, show it in a notebook or `plot` it. It is true if every check passed.

    Attributes:
        checks: The `Check` of `"clusters"`, `"means"`, `"pairs"` and `"copies"`.
        shares: Each cluster's share of the `.data` and of the `.samples`, the data's largest first.
        means: Each unit's mean, likewise.
        covariances: Each pair's covariance.
        distances: From some rows of each to the nearest other row of the data.
        components: The rows on the data's leading principal components.
    """

    checks: dict[str, Check]
    shares: SideBySide
    means: SideBySide
    covariances: SideBySide
    distances: SideBySide
    components: SideBySide

    @property
    def cluster_distance(self) -> float:
        """The total variation between the clusters' shares: 0 if they are equal, and at most 1."""
        return self.checks["clusters"].value

    @property
    def pair_correlation(self) -> float:
        """The Pearson correlation between the data's and the samples' pair covariances."""
        return self.checks["pairs"].value

    def __bool__(self) -> bool:
        return all(check.passed for check in self.checks.values())

    @property
    def headline(self) -> str:
        failed = ", ".join(name for name, check in self.checks.items() if not check.passed)
        sizes = f"{len(self.components.samples):,} samples against {len(self.components.data):,} rows."
        if failed:
            return f"Unlike a second sample of the data ({failed}): {sizes}"
        return f"Like a second sample of the data: {sizes}"

    def _lines(self) -> list[tuple[str, str]]:
        return [(name.capitalize(), check.verdict) for name, check in self.checks.items()]

    def _tables(self) -> list[list[list[str]]]:
        checks = [[c.measure, cell(c.value), cell(c.second_sample)] for c in self.checks.values()]
        shares = [[str(k + 1), *map(cell, pair)] for k, pair in enumerate(zip(*self.shares))]
        return [[["measure", "samples", "second sample"], *checks], [["cluster", "data", "samples"], *shares]]

    def plot(self) -> Any:
        """A Matplotlib figure: the leading components, and a panel for each check."""
        figure, axes = subplots(2, 3, (13, 7.5))
        rows, shares, means, spare, pairs, copies = axes.flat
        spare.remove()
        rows.set_subplotspec(rows.get_gridspec()[:, 0])
        places = np.arange(len(self.shares.data)) + 1
        finite = np.concatenate(self.distances)
        bins = np.linspace(0, np.quantile(finite, 0.995) * 1.05 or 1, 41) if len(finite) else 1
        for k, label in enumerate(("data", "samples")):
            style = {"color": f"C{k}", "label": label}
            rows.scatter(*_thinned(self.components[k]).T, s=7, alpha=0.5, linewidths=0, **style)
            shares.bar(places + 0.4 * k - 0.2, self.shares[k], 0.4, **style)
            found = self.distances[k]
            copies.hist(found, bins, weights=np.ones_like(found) / max(len(found), 1), alpha=0.6, **style)
        rows.set(xlabel="component 1", ylabel="component 2", title="the data's principal components")
        rows.legend(markerscale=3)
        shares.set(xlabel="cluster", ylabel="share", xticks=places[:: len(places) // 13 + 1])
        copies.set(xlabel="distance to the nearest other row of the data", ylabel="share")
        for panel, values, noun in ((means, self.means, "mean"), (pairs, self.covariances, "covariance")):
            panel.scatter(*map(_thinned, values), s=10, alpha=0.5, linewidths=0, color="0.2")
            middle = values.data.mean() if len(values.data) else 0
            panel.axline((middle, middle), slope=1, color="0.6", zorder=0)
            panel.set(xlabel=f"{noun} in the data", ylabel=f"{noun} in the samples")
        for panel, check in zip((shares, means, pairs, copies), self.checks.values()):
            title = f"{check.measure}\n{check.value:.3f} (a second sample: {check.second_sample:.3f})"
            panel.set_title(title, color="black" if check.passed else "crimson")
        figure.suptitle(self.headline, fontweight="bold")
        return figure


def _thinned(values: np.ndarray) -> np.ndarray:
    return values[spread_out(len(values), _POINTS)]
