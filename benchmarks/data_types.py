"""Tables with missing cells, a protein alignment, and sparse word indicators."""

import gzip
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import torch
from scipy.io import loadmat
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer, SimpleImputer

from pyro_rbm import RBM, CategoricalLayer, Redrawn, fit, fit_exact, impute, sample

from .common import parser, table

HIDDEN_SHARE = 0.2


def by_rbm(hidden: int, train, frame: pd.DataFrame, **options) -> pd.DataFrame:
    rbm = RBM.for_data(frame, hidden)
    train(rbm, frame, progress=False, **options)
    return impute(rbm, frame, progress=False)


def by_sklearn(imputer, frame: pd.DataFrame) -> pd.DataFrame:
    """On standardised numbers and one-hot labels, taking the likeliest label.

    Each column's first label is left out: a regression would predict it from its siblings, which go missing with it.
    """
    numbers, filled = frame.select_dtypes("number"), frame.copy()
    blocks = {name: ((x - x.mean()) / x.std()).to_frame() for name, x in numbers.items()}
    dummies = {name: pd.get_dummies(frame[name], dtype=float) for name in frame.columns.drop(numbers.columns)}
    blocks |= {name: x.iloc[:, 1:].mask(frame[name].isna(), axis=0) for name, x in dummies.items()}
    matrix = pd.concat(blocks, axis=1)
    matrix[:] = imputer.fit_transform(matrix.to_numpy())
    for name, x in numbers.items():
        filled[name] = matrix[name, name] * x.std() + x.mean()
    for name, x in dummies.items():
        filled[name] = x.columns[np.column_stack([1 - matrix[name].sum(axis=1), matrix[name]]).argmax(1)]
    return filled


IMPUTERS = {
    "RBM, 12 hidden, `fit`": partial(by_rbm, 12, fit),
    # These settings were chosen on the penguins with masks 100 to 103.
    "RBM, 10 hidden, `fit_exact`": partial(by_rbm, 10, fit_exact, weight_decay=1.5e-3, iterations=500),
    "mean or mode": lambda frame: by_sklearn(SimpleImputer(), frame),
    "`IterativeImputer`": lambda frame: by_sklearn(IterativeImputer(max_iter=30, random_state=0), frame),
    "`KNNImputer`": lambda frame: by_sklearn(KNNImputer(), frame),
}


def errors(truth: pd.DataFrame, filled: pd.DataFrame, hidden: pd.DataFrame) -> list[float]:
    """The RMS error of hidden numbers in standard deviations, and the % wrong of hidden labels and of years."""
    numbers = truth.select_dtypes("number").columns
    labels = truth.columns.drop(numbers)
    squares = (((filled[numbers] - truth[numbers]) / truth[numbers].std()) ** 2).to_numpy()[
        hidden[numbers].to_numpy(bool)
    ]
    wrong = (filled[labels] != truth[labels]).to_numpy()[hidden[labels].to_numpy(bool)]
    years = (filled["year"] != truth["year"])[hidden["year"]].mean() if "year" in truth else np.nan
    return [np.sqrt(squares.mean()) if len(numbers) else np.nan, 100 * wrong.mean(), 100 * years]


def tables(folder: Path, seeds: range = range(10)) -> None:
    frames = {
        "penguins": pd.read_csv(folder / "tabular/penguins.csv").astype({"year": "category"}),
        "house votes": pd.read_csv(folder / "tabular/house-votes-84.data", na_values="?"),
    }

    def rows() -> Iterator[list]:
        for name, truth in frames.items():
            masks = [
                truth.notna() & (np.random.default_rng(seed).random(truth.shape) < HIDDEN_SHARE)
                for seed in seeds
            ]
            for method, imputer in IMPUTERS.items():
                pyro.set_rng_seed(0)
                scores = np.array([errors(truth, imputer(truth.mask(mask)), mask) for mask in masks])
                pairs = zip(scores.mean(0), scores.std(0, ddof=1) / len(masks) ** 0.5, (3, 1, 1))
                yield [name, method, *("" if np.isnan(m) else f"{m:.{n}f} ± {e:.{n}f}" for m, e, n in pairs)]

    table(
        ["Table", "Method", "Numbers: RMS error, in standard deviations", "Labels: % wrong", "`year` alone"],
        rows(),
    )


def protein(folder: Path) -> None:
    with gzip.open(folder / "bio/WW_domain_MSA.fasta.gz", "rt") as lines:
        letters = np.array([list(line.strip()) for line in lines if not line.startswith(">")])
    symbols, codes = np.unique(letters, return_inverse=True)
    pyro.set_rng_seed(0)
    rbm = RBM(CategoricalLayer(letters.shape[1], len(symbols)), 100)
    fit(rbm, codes, method=Redrawn(), progress=False)
    site = torch.arange(rbm.visible.width) // len(symbols)

    def connected(rows: object) -> torch.Tensor:
        return rbm.visible.statistic(torch.as_tensor(rows)).T.cov()[site[:, None] < site]

    pearson = np.corrcoef(connected(codes), connected(sample(rbm, 20_000, progress=False)))[0, 1]
    table(["Model", "Pearson correlation of the pairwise connected correlations"], [[rbm, f"{pearson:.3f}"]])


def topics(folder: Path) -> None:
    contents = loadmat(folder / "text/20news_w100.mat")
    posts, words = contents["documents"].T, np.array([word.item() for word in contents["wordlist"].ravel()])
    pyro.set_rng_seed(0)
    rbm = RBM(100, 12)
    fit(rbm, posts, sparsity=0.1, progress=False)
    # A hidden unit and its complement are the same feature, so each is read in its rarer state.
    activity = rbm.hidden_given(posts).mean.detach().numpy()
    activity = np.where(activity.mean(0) < 0.5, activity, 1 - activity)
    leading = np.argsort(-np.corrcoef(activity.T, posts.T.toarray())[:12, 12:])[:, :6]
    table(
        ["Hidden unit", "The words most correlated with it"],
        ([i, ", ".join(words[top])] for i, top in enumerate(leading)),
    )


PARTS = {part.__name__: part for part in (tables, protein, topics)}

if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", default=list(PARTS), choices=list(PARTS))
    chosen = arguments.parse_args()
    for part in chosen.only:
        PARTS[part](chosen.data)
