"""A DBN classifier with scikit-learn's interface."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from .._util.checks import positive_count
from .._util.distributed import local
from .._util.modes import ordinary_torch
from ..data.rows import CHUNK, Rows, any_numbers
from ..models.dbn import DBN
from ..training.dbn.classifier import UNLABELLED, ClassifierOptions, fit_classifier
from ..training.dbn.layerwise import fit_dbn
from ..training.negative import CD
from .inputs import FLOATS, layer_for, stream, within


@dataclass(repr=False, eq=False)
class DBNClassifier(ClassifierMixin, BaseEstimator):
    """A sigmoid network that is pre-trained as a deep belief net, and then fine-tuned on the labels.

    >>> from sklearn.datasets import load_iris
    >>> flowers = load_iris()
    >>> names = flowers.target_names[flowers.target]
    >>> model = DBNClassifier((20,), pretrain_epochs=20, epochs=100, random_state=0).fit(flowers.data, names)
    >>> model.predict(flowers.data[:1]).tolist()
    ['setosa']

    Args:
        hidden_sizes: The units in each hidden layer.
        pretrain_epochs: The passes over all rows for each layer. By default 10, or 1,000 updates if more.
        epochs: The passes over the labelled rows. By default 30, or as many as make 2,000 updates.
        batch_size: The rows in an update.
        pretrain_learning_rate: Adam's rate in pre-training. By default it follows from each layer's size.
        learning_rate: AdamW's rate in fine-tuning.
        sparsity: The mean activity that pre-training pulls each hidden unit towards, or None.
        dropout: The share of each hidden layer that fine-tuning drops.
        input_dropout: Likewise for the features. By default 0.2, or less if there are under 40 of them.
        label_smoothing: The share of each label that is spread over all classes.
        validation_fraction: The share of each class that is held out for early stopping, or None.
        unlabeled: The label, such as -1, that marks rows for pre-training only. By default there is none.
        visible: As in `RBMTransformer`.
        verbose: Whether to show progress bars.
        random_state: A seed, a `RandomState` or None.

    Attributes:
        classes_: The labels, in the order of `predict_proba`'s columns.
        dbn_: The pre-trained `DBN`.
        network_: The fine-tuned torch network, in float64.
        history_: The `History` of fine-tuning.
    """

    hidden_sizes: Sequence[int] = (500, 500)
    _: KW_ONLY
    pretrain_epochs: int | None = None
    epochs: int | None = None
    batch_size: int = 100
    pretrain_learning_rate: float | None = None
    learning_rate: float = 0.01
    sparsity: float | None = 0.1
    dropout: float = 0.1
    input_dropout: float | None = None
    label_smoothing: float = 0.0
    validation_fraction: float | None = None
    unlabeled: Any = None
    visible: str = "auto"
    verbose: bool = False
    random_state: Any = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @ordinary_torch()
    def fit(self, X: Any, y: Any) -> Self:
        """Train on `X`, a dense or sparse `(n_samples, n_features)` matrix, and labels of any kind."""
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=FLOATS)
        classes, numbers = self._numbered(y)
        sizes: Any = [self.hidden_sizes] if np.isscalar(self.hidden_sizes) else self.hidden_sizes
        tuning: dict[str, Any] = {
            "epochs": self.epochs,
            "batch_size": self.batch_size,
            "learning_rate": self.learning_rate,
            "label_smoothing": self.label_smoothing,
            "validation": self.validation_fraction,
            "progress": bool(self.verbose),
        }
        dropped = min(X.shape[1] / 200, 0.2) if self.input_dropout is None else self.input_dropout
        with stream(check_random_state(self.random_state)), local():
            layer = layer_for(X, self.visible)
            X, dbn = within(X, layer, self.visible), DBN([layer, *sizes])
            ClassifierOptions(**tuning)  # bad settings are found before the pre-training, not after it
            dbn.to_classifier(len(classes), self.dropout, dropped)
            self._pretrain(dbn, X)
            network = dbn.to_classifier(len(classes), self.dropout, dropped)
            self.history_ = fit_classifier(network, X, numbers, **tuning)
        # In float32, a row's probabilities would depend a little on the rows beside it.
        self.classes_, self.dbn_, self.network_ = classes, dbn, network.double()
        return self

    def _numbered(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        labelled = np.full(len(y), True) if self.unlabeled is None else y != self.unlabeled
        if not labelled.any():
            raise ValueError(f"Every label is {self.unlabeled!r}, which means unlabeled. Label some rows.")
        check_classification_targets(y[labelled])
        numbers = np.full(len(y), UNLABELLED)
        classes, numbers[labelled] = np.unique(y[labelled], return_inverse=True)
        return classes, numbers

    def _pretrain(self, dbn: DBN, X: Any) -> None:
        for rbm in dbn.rbms:  # small weights leave the sigmoids linear, and fine-tuning can stall there
            rbm.weight.data.normal_(0, 2 / sum(rbm.weight.shape) ** 0.5)
            rbm.initialized = False
        per_epoch = -(-X.shape[0] // self.batch_size)
        epochs = max(10, -(-1000 // per_epoch)) if self.pretrain_epochs is None else self.pretrain_epochs
        if positive_count(epochs, "pretrain_epochs", 0):
            fit_dbn(
                dbn,
                X,
                feed="means",
                method=CD(1),
                epochs=epochs,
                batch_size=self.batch_size,
                learning_rate=self.pretrain_learning_rate,
                sparsity=self.sparsity,
                progress=bool(self.verbose),
            )

    @ordinary_torch()
    @torch.no_grad()
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The log-probability of each class: shape `(n_samples, n_classes)`."""
        check_is_fitted(self, "network_")
        X = validate_data(self, X, accept_sparse="csr", dtype=FLOATS, reset=False)
        step = max(CHUNK // max(layer.size for layer in self.dbn_.layers), 1)
        chunks = Rows(X, any_numbers(X.shape[1], next(self.network_.parameters()))).chunks(step)
        return torch.cat([self.network_(x).log_softmax(1) for x in chunks]).numpy()

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class: shape `(n_samples, n_classes)`."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest label of each row."""
        likeliest = self.predict_log_proba(X).argmax(1)
        return self.classes_[likeliest]
