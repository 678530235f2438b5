"""An RBM with the interface of scikit-learn's `BernoulliRBM`."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
import torch
from sklearn.neural_network import BernoulliRBM
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from .._util.modes import ordinary_torch
from ..core.machine import Machine
from ..core.weights import Dense
from ..data.arrays import SOFT, as_tensor
from ..data.rows import CHUNK, Rows, any_numbers
from ..layers import BernoulliLayer, GaussianLayer, Layer
from ..models.rbm import RBM
from ..partition.likelihood import pseudo_log_likelihoods
from ..training.negative import require_chains
from .inputs import FLOATS, layer_for, stream, within
from .updates import start, trained


@dataclass(repr=False, eq=False)
class RBMTransformer(BernoulliRBM):
    r"""Features $p(h_j = 1 \mid v) = \sigma(c_j + w_j^\top v)$ of an RBM. It stands in for `BernoulliRBM`.

    It trains as that does, by stochastic gradient steps with persistent chains, but on shuffled rows and
    from a better start.

    >>> from pyro_rbm import datasets
    >>> images, _ = datasets.digits()
    >>> RBMTransformer(n_components=16, n_iter=1, random_state=0).fit_transform(images.numpy()).shape
    (1797, 16)

    Args:
        n_components: The number of hidden units.
        learning_rate: The step along the mean gradient. Gaussian units take a tenth of it.
        batch_size: The rows in an update, and the number of chains.
        n_iter: The passes over the data.
        verbose: Whether to show a progress bar.
        random_state: A seed, a `RandomState` or None.
        visible: `"auto"` gives Bernoulli units to bits and grey levels, which span a fair part of [0, 1], and
            Gaussian units to any other data.
            `"bernoulli"` clips the training data to [0, 1], and `"gaussian"` takes it as it is.

    Attributes:
        components_: The weights, of shape `(n_components, n_features)`, in the features' own units.
        intercept_hidden_: Shape `(n_components,)`.
        intercept_visible_: Shape `(n_features,)`.
        h_samples_: The chains' hidden states, of shape `(batch_size, n_components)`.
        scale_: Each Gaussian unit's standard deviation given the hidden layer, or None for Bernoulli units.
    """

    n_components: int = 256
    _: KW_ONLY
    learning_rate: float = 0.1
    batch_size: int = 10
    n_iter: int = 10
    verbose: int = 0
    random_state: Any = None
    visible: str = "auto"

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train from the start on `X`, a dense or sparse matrix of shape `(n_samples, n_features)`."""
        self.random_state_ = check_random_state(self.random_state)
        return self._train(X, afresh=True, batch_size=self.batch_size, epochs=self.n_iter)

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """One update on all of `X`, from the fitted attributes. The first call chooses the visible units."""
        return self._train(X, afresh=not hasattr(self, "components_"), batch_size=None, epochs=1)

    @ordinary_torch()
    def gibbs(self, v: Any) -> np.ndarray:
        """The visible layer after one sweep from each row of `v`: booleans, or numbers for Gaussian units."""
        machine = self._machine()
        rows = Rows(v, any_numbers(machine.visible.size, machine.weight), name="v")
        with self._stream():
            h = machine.hidden.draw(machine.hidden_field(rows.chunk(0, len(rows))))
            drawn = machine.visible.draw(machine.visible_field(h)).numpy()
        drawn = drawn if machine.visible.continuous else drawn.astype(bool)
        return drawn[0] if np.ndim(v) == 1 else drawn

    @ordinary_torch()
    def score_samples(self, X: Any) -> np.ndarray:
        r"""The pseudo-log-likelihood $\sum_i \log p(v_i \mid v_{-i})$ of each row.

        `BernoulliRBM` estimates this sum from one random term. For Gaussian units the score is $-F(v)$, the
        log density up to a constant that all rows share.
        """
        machine = self._machine().map(Tensor.double)
        X = validate_data(self, X, accept_sparse="csr", dtype=FLOATS, reset=False)
        rows = Rows(X, any_numbers(machine.visible.size, machine.weight))
        chunks = rows.chunks(max(CHUNK // 16 // machine.hidden.size, 1))  # small enough to stay in cache
        if machine.visible.continuous:
            return -torch.cat([machine.free_energy(v) for v in chunks]).numpy()
        return torch.cat([pseudo_log_likelihoods(machine, v) for v in chunks]).numpy()

    @ordinary_torch()
    def to_rbm(self) -> RBM:
        """A copy of the fitted model, for `sample`, `log_likelihood` and the rest of pyro_rbm."""
        return RBM.from_machine(self._machine())

    def _stream(self) -> Any:
        if not hasattr(self, "random_state_"):
            self.random_state_ = check_random_state(self.random_state)
        return stream(self.random_state_)

    @ordinary_torch()
    @torch.no_grad()
    def _train(self, X: Any, afresh: bool, batch_size: int | None, epochs: int) -> Self:
        self._validate_params()
        X = validate_data(self, X, accept_sparse="csr", dtype=FLOATS, reset=afresh)
        machine = None if afresh else self._machine()
        layer = layer_for(X, self.visible) if machine is None else machine.visible
        rows = Rows(within(X, layer, self.visible), layer, SOFT, "X")
        with self._stream():
            machine = machine or start(rows, self.n_components)
            if afresh or not hasattr(self, "h_samples_"):
                require_chains(machine, self.batch_size)
                h = machine.hidden.draw(machine.hidden_field(rows.pick(self.batch_size)))
            else:
                h = as_tensor(self.h_samples_, machine.weight)
            result = trained(
                machine, h, rows, self.learning_rate, batch_size or len(rows), epochs, bool(self.verbose)
            )
        # Features so far from zero that they were trained in float64 need it in their attributes too.
        dtype = np.float64 if layer.bias.dtype == torch.float64 else X.dtype
        self._keep(*result, dtype if afresh else self.components_.dtype)
        return self

    def _keep(self, machine: Machine, h: Tensor, dtype: Any) -> None:
        weight, self.scale_ = machine.weights.matrix().T, None
        if machine.visible.continuous:
            scale = machine.visible.parameters["log_scale"].exp()
            weight, self.scale_ = weight / scale, scale.numpy().astype(dtype)
        self.components_ = weight.numpy().astype(dtype)
        self.intercept_hidden_ = machine.hidden.bias.numpy().astype(dtype)
        self.intercept_visible_ = machine.visible.bias.numpy().astype(dtype)
        self.h_samples_ = h.numpy().astype(dtype)
        self._n_features_out = machine.hidden.size

    def _machine(self) -> Machine:
        """The attributes are the model, since users of `BernoulliRBM` read and set them."""
        check_is_fitted(self, "components_")
        like = torch.empty(0, dtype=torch.float32 if self.components_.dtype == np.float32 else torch.float64)
        weight = as_tensor(self.components_.T, like)
        visible: Layer = BernoulliLayer(len(weight))
        if getattr(self, "scale_", None) is not None:
            scale = as_tensor(self.scale_, like)
            visible = GaussianLayer(len(weight), learn_scale=False).replace(log_scale=scale.log())
            weight = weight * scale[:, None]
        hidden = BernoulliLayer(weight.shape[1]).replace(bias=as_tensor(self.intercept_hidden_, like))
        return Machine(visible.replace(bias=as_tensor(self.intercept_visible_, like)), hidden, Dense(weight))
