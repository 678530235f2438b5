"""The accuracy of RBMTransformer against BernoulliRBM, and of DBNClassifier against an MLPClassifier."""

import warnings

import numpy as np
from scipy.io import loadmat
from sklearn.datasets import load_breast_cancer, load_digits, load_wine, make_moons
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score, train_test_split
from sklearn.neural_network import BernoulliRBM, MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from pyro_rbm import datasets
from pyro_rbm.estimators import DBNClassifier, RBMTransformer

from .common import parser, table

SETTINGS = [{}, {"n_components": 100, "learning_rate": 0.06}, {"batch_size": 100}]
TRANSFORMERS = (BernoulliRBM, RBMTransformer)


def digits():
    images, labels = load_digits(return_X_y=True)
    return images / 16, labels


def describe(settings):
    return ", ".join(f"`{name}={value}`" for name, value in settings.items()) or "defaults"


def features(folder):
    def accuracy(kind, settings, strength):
        pipeline = make_pipeline(
            kind(random_state=0, **settings), LogisticRegression(C=strength, max_iter=1000)
        )
        folds = StratifiedKFold(5, shuffle=True, random_state=1)
        return f"{100 * cross_val_score(pipeline, *digits(), cv=folds).mean():.1f}"

    table(
        ["Settings", "`C`", "`BernoulliRBM`, %", "`RBMTransformer`, %"],
        (
            (describe(settings), strength, *(accuracy(kind, settings, strength) for kind in TRANSFORMERS))
            for settings in SETTINGS
            for strength in (1, 100)
        ),
    )


def tasks(folder):
    """Each data set, and whether the MLP needs it standardised."""
    news, mnist = loadmat(folder / "text/20news_w100.mat"), datasets.mnist(folder / "mnist")
    words = news["documents"].T.tocsr().astype(np.float32)
    yield "digits", digits(), False
    yield "two moons", make_moons(2000, noise=0.25, random_state=1), True
    yield "wine", load_wine(return_X_y=True), True
    yield "breast cancer", load_breast_cancer(return_X_y=True), True
    yield "a quarter of 20 newsgroups (sparse)", (words[::4], news["newsgroups"].ravel()[::4]), False
    yield "6,000 of MNIST", (mnist.train_images[:6000].numpy(), mnist.train_labels[:6000].numpy()), False


def classifiers(folder):
    def rows():
        for name, (data, labels), scaled in tasks(folder):
            train, test, known, truth = train_test_split(
                data, labels, test_size=0.5, stratify=labels, random_state=1
            )
            mlp = MLPClassifier(DBNClassifier().hidden_sizes, random_state=0)
            models = make_pipeline(StandardScaler(), mlp) if scaled else mlp, DBNClassifier(random_state=0)
            yield name, len(truth), *(f"{100 * x.fit(train, known).score(test, truth):.1f}" for x in models)

    table(["Data", "Test rows", "`MLPClassifier`, %", "`DBNClassifier`, %"], rows())


def main():
    parts = {part.__name__: part for part in (features, classifiers)}
    arguments = parser(__doc__)
    arguments.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options = arguments.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    for name in options.parts:
        parts[name](options.data)


if __name__ == "__main__":
    main()
