"""From scikit-learn's arrays and random states to layers and random streams."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from scipy import sparse

from .._util.randomness import seeded
from ..data.inspection import are_probabilities
from ..data.rows import Rows
from ..layers import BernoulliLayer, GaussianLayer, Layer
from ..training.batches import Shuffled

FLOATS = (np.float64, np.float32)
_ROUNDING = 1e-6  # MinMaxScaler can return a little more than 1
_FAR = 1000  # standard deviations from zero, beyond which float32 blurs a feature


def stream(random_state: np.random.RandomState) -> AbstractContextManager[None]:
    """Inside the block, torch's random numbers follow from this state alone."""
    return seeded(int(random_state.randint(2**31 - 1)), torch.device("cpu"))


def layer_for(X: Any, visible: str) -> Layer:
    """Bernoulli units for bits and grey levels, and otherwise Gaussian units with the features' own spread."""
    if visible not in ("auto", "bernoulli", "gaussian"):
        raise ValueError(f"visible must be 'auto', 'bernoulli' or 'gaussian', not {visible!r}.")
    if visible == "bernoulli" or (visible == "auto" and are_probabilities(X, _ROUNDING)):
        return BernoulliLayer(X.shape[1]).map(torch.Tensor.float)
    plain = GaussianLayer(X.shape[1]).map(torch.Tensor.double)
    matched = Shuffled(Rows(X, plain), X.shape[0]).moments(plain).independent
    log_scale = matched.parameters["log_scale"]
    layer = GaussianLayer(X.shape[1], learn_scale=False).replace(log_scale=log_scale)
    far = matched.natural.abs().max() > _FAR or log_scale.abs().max() > 30
    return layer.map(torch.Tensor.double if far else torch.Tensor.float)


def within(X: Any, layer: Layer, visible: str) -> Any:
    """`X` with values that the layer can take."""
    if layer.continuous or (excess := max(-X.min(), X.max() - 1)) <= 0:
        return X
    if visible == "auto" and excess > _ROUNDING:
        raise ValueError(
            "The first batch lay in [0, 1] and got Bernoulli units, and this one does not. Start again with "
            "visible='gaussian', or with visible='bernoulli' to clip the values."
        )
    if not sparse.issparse(X):
        return X.clip(0, 1)
    return type(X)((X.data.clip(0, 1), X.indices, X.indptr), X.shape)
