"""The ready-made RBM."""

from collections.abc import Callable
from dataclasses import asdict, replace
from numbers import Integral
from typing import Any, Self

import pyro
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

from .._util.hashing import digest
from .._util.memory import require_memory
from .._util.modes import ordinary_torch
from .._util.private import pyro_context
from ..core.machine import Landmarks, Machine
from ..core.weights import Dense
from ..data.arrays import ANYTHING, SOFT, STRICT, Allow, as_tensor, as_values, is_frame
from ..data.inspection import are_probabilities, needs_float64, require_resolved
from ..data.rows import Rows
from ..data.tables import MAX_CATEGORIES, Schema
from ..layers import BernoulliLayer, GaussianLayer, Layer, LayerLike, as_layer
from .distribution import RBMDistribution, check_temperature
from .module import Module

_INITIAL_WEIGHT = 0.01


class RBM(Module):
    r"""A restricted Boltzmann machine that owns its parameters. Calling it runs the Pyro model $p(v) p(h \mid v)$.

    >>> rbm = RBM(6, 4)
    >>> v, h = rbm()
    >>> v.shape, h.shape
    (torch.Size([6]), torch.Size([4]))

    Args:
        visible: A `Layer`, a list of layers side by side, or a number of Bernoulli units.
        hidden: Likewise.
        temperature: $T$ in $p \propto \exp(-E / T)$.
        name: A prefix for the sites and parameters, as in `"prior.v"`.

    Attributes:
        weight: Shape `(visible, hidden)`.
        visible_bias: $b$. A Gaussian layer also has `visible_log_scale`.
        hidden_bias: $c$.
        schema: The columns of the table that `for_data` built the model for, or None.
        landmarks: States in each mode, which the default `fit` leaves for later samplers, or None.
    """

    weight: Tensor
    visible_bias: Tensor
    hidden_bias: Tensor
    landmarks: Landmarks | None = None

    @ordinary_torch(default_device=True)
    def __init__(
        self, visible: LayerLike, hidden: LayerLike, temperature: float = 1.0, name: str | None = None
    ) -> None:
        super().__init__(name)
        self._visible = as_layer(visible).map(Tensor.detach)
        self._hidden = as_layer(hidden, self._visible.bias).map(Tensor.detach)
        self.temperature = check_temperature(temperature)
        self.schema: Schema | None = None
        shape, like = (self._visible.width, self._hidden.width), self._visible.bias
        size = 2 * shape[0] * shape[1] * like.element_size()
        require_memory(size, like.device, f"A {shape[0]:,} × {shape[1]:,} weight", "Use smaller layers.")
        spread = min(_INITIAL_WEIGHT, 0.25 / max(shape) ** 0.5)  # keeps a Gaussian-Gaussian model proper
        self.hold("weight", like.new_empty(shape).normal_(0, spread))
        self.own("visible", self._visible)
        self.own("hidden", self._hidden.map(lambda tensor: tensor.to(like)))
        self.initialized = self.has_biases()  # biases that the layers brought along are the user's choice
        self.register_load_state_dict_post_hook(_mark_initialized)

    @classmethod
    def from_weights(cls, weight: Any, visible_bias: Any, hidden_bias: Any, **options: Any) -> "RBM":
        """A binary RBM with copies of these parameters, in the weight's dtype if that is float64.

        >>> RBM.from_weights([[1.0], [2.0]], [0.0, 0.0], [-1.0]).energy([1, 1], [1]).item()
        -2.0
        """
        double = str(getattr(weight, "dtype", "")).endswith("float64")
        device = weight.device if isinstance(weight, Tensor) else None
        like = torch.empty(0, dtype=torch.float64 if double else None, device=device)
        weight = as_tensor(weight, like, "weight")
        biases = as_tensor(visible_bias, like, "visible_bias"), as_tensor(hidden_bias, like, "hidden_bias")
        visible, hidden = (BernoulliLayer(bias.numel()).replace(bias=bias.flatten()) for bias in biases)
        if weight.ndim != 2:
            raise ValueError(f"weight has shape {tuple(weight.shape)}. Pass a (visible, hidden) matrix.")
        return cls.from_machine(Machine(visible, hidden, Dense(weight)), **options)

    @classmethod
    def from_machine(cls, machine: Machine, **options: Any) -> "RBM":
        """An RBM with copies of a machine's parameters, and its landmarks."""
        machine.check_shapes()
        machine.check_values()
        with torch.random.fork_rng(devices=[]):
            rbm = cls(machine.visible, machine.hidden, **options)
        rbm.weight.data.copy_(machine.weights.matrix())
        rbm.initialized, rbm.landmarks = True, machine.landmarks
        return rbm

    @classmethod
    def for_data(
        cls, data: Any, hidden: LayerLike, max_categories: int = MAX_CATEGORIES, **options: Any
    ) -> "RBM":
        """An untrained RBM whose visible layer suits the data.

        In a DataFrame, a column of numbers becomes a Gaussian unit, a boolean, 0/1 or two-valued text column
        a Bernoulli unit, and other text a categorical unit. The model then takes and returns DataFrames.
        An array gets Bernoulli units if it holds bits or grey levels, and Gaussian units otherwise. The model is
        float64 if float32 would blur a column, as it does epoch seconds.

        >>> import pandas as pd
        >>> RBM.for_data(pd.DataFrame({"mass": [3.7, 5.0, None], "isle": ["a", "b", "c"]}), 4).visible
        MixedLayer([GaussianLayer(1), CategoricalLayer(1, 3)])
        """
        schema = Schema.of(data, max_categories) if is_frame(data) else None
        if schema:
            visible, measurements = schema.layer(), torch.from_numpy(schema.encode(data))
        else:
            rows = Rows.of_numbers(data)
            family = BernoulliLayer if are_probabilities(rows.source) else GaussianLayer
            visible, measurements = family(rows.layer.size), rows.overview()
        if visible.continuous_rows and needs_float64(measurements):
            visible = visible.map(Tensor.double)
        rbm = cls(visible, hidden, **options)
        rbm.schema = schema
        return rbm

    def config(self) -> dict[str, Any]:
        columns = [asdict(column) for column in self.schema.columns] if self.schema else None
        layers = {"visible": self._visible, "hidden": self._hidden}
        return {**layers, "temperature": self.temperature, "name": self.name, "columns": columns}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        rbm = cls(config["visible"], config["hidden"], config["temperature"], config["name"])
        rbm.schema = Schema.from_json(config["columns"]) if config["columns"] else None
        return rbm

    def extra_repr(self) -> str:
        temperature = "" if self.temperature == 1 else f", temperature={self.temperature}"
        return f"{self._visible}, {self._hidden}{temperature}"

    @property
    def visible(self) -> Layer:
        return self.bound("visible", self._visible)

    @property
    def hidden(self) -> Layer:
        return self.bound("hidden", self._hidden)

    def distribution(self) -> RBMDistribution:
        """p(v) at the current parameters. SVI trains the module through it."""
        with self.visible_to_pyro():
            marginal = RBMDistribution(self.visible, self.hidden, self.weight, self.temperature)
        marginal.machine = replace(marginal.machine, landmarks=self.landmarks)
        return marginal

    def _untempered(self) -> Machine:
        if self.priors() and not pyro_context(self).active:
            raise ValueError(
                f"This RBM's {self.priors()[0]} has a prior, and this call needs a value for it. Set it to a tensor, "
                "or use the model through Pyro: Predictive, NUTS, or SVI(..., loss=ContrastiveDivergence())."
            )
        return Machine(self.visible, self.hidden, Dense(self.weight)).detach()

    def machine(self) -> Machine:
        """The checked, detached model at temperature one. It shares memory with the parameters."""
        machine = self._untempered()
        machine.check_shapes()
        machine.check_values()
        return replace(machine.tempered(self.temperature), landmarks=self.landmarks)

    @torch.no_grad()
    def assign(self, machine: Machine) -> None:
        """Set the parameters, through their constraints, so that `machine()` returns this one."""
        values = machine.tempered(1 / self.temperature).tensors()
        if frozen := self.frozen():  # undoing a temperature or a constraint would round them
            old, new = self._untempered().tempered(self.temperature).tensors(), machine.tensors()
            for name in frozen & values.keys():
                if torch.equal(old[name], new[name].to(old[name])):
                    del values[name]
        self.write(values)
        self.initialized = True

    # Whether the parameters mean anything yet

    @property
    def initialized(self) -> bool:
        """False while the parameters are those that the constructor made up, and True once any has changed.

        `fit` starts an uninitialised model from the data's means and spreads, and any other from where it is.
        Set this to False to have it do so after you have chosen the starting weights.
        """
        return self._initial_digest is None or self._initial_digest != digest(self.leaves())

    @initialized.setter
    def initialized(self, value: bool) -> None:
        self._initial_digest = None if value else digest(self.leaves())

    def has_biases(self) -> bool:
        """Whether any bias is not zero. It stands in for `initialized` where that was not recorded."""
        biases = (tensor for name, tensor in self.leaves().items() if name.endswith("_bias"))
        return any(not bias.is_meta and bool(bias.any()) for bias in biases)

    @ordinary_torch()
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        initialized = self.initialized  # `.to()` changes the parameters' bytes, but not their meaning
        super()._apply(fn, recurse)
        self.initialized = initialized
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_initial_digest" not in state:
            self.initialized = self.has_biases()

    # The Pyro models

    def forward(self, data: Any = None) -> tuple[Tensor, Tensor]:
        """The model, with sites `"v"` and `"h"`. With `data`, `"v"` is observed in a plate over its rows."""
        rbm, observed = self.distribution(), self._observed(data)
        with self.plate(observed):
            v = pyro.sample(self.site("v"), rbm, obs=observed)
            return v, pyro.sample(self.site("h"), rbm.hidden_given(v))

    def marginal(self, data: Any = None) -> Tensor:
        """The model without the `"h"` site, for NUTS, autoguides and an empty guide."""
        rbm, observed = self.distribution(), self._observed(data)
        with self.plate(observed):
            return pyro.sample(self.site("v"), rbm, obs=observed)

    def guide(self, data: Any = None) -> Tensor:
        """The exact posterior of the model's latent sites, with which the ELBO is the log-likelihood."""
        rbm, observed = self.distribution(), self._observed(data)
        with self.plate(observed):
            v = pyro.sample(self.site("v"), rbm) if observed is None else observed
            return pyro.sample(self.site("h"), rbm.hidden_given(v))

    @ordinary_torch()
    def _observed(self, data: Any) -> Tensor | None:
        return None if data is None else self.encode(data, ANYTHING)

    # Energies and conditionals

    def energy(self, v: Any, h: Any) -> Tensor:
        """$E(v, h)$, with shape `(...)`."""
        return self.distribution().energy(self._unframed(v), h)

    def free_energy(self, v: Any) -> Tensor:
        r"""$F(v) = -T \log \sum_h \exp(-E(v, h) / T)$, with shape `(...)`."""
        return self.distribution().free_energy(self._unframed(v))

    def hidden_given(self, v: Any) -> TorchDistribution:
        r"""$p(h \mid v)$. Its `.mean` gives the features of the rows `v`."""
        return self.distribution().hidden_given(self._unframed(v))

    def visible_given(self, h: Any) -> TorchDistribution:
        r"""$p(v \mid h)$."""
        return self.distribution().visible_given(h)

    # Data

    def _unframed(self, data: Any) -> Any:
        return self.schema.encode(data) if self.schema and is_frame(data) else data

    def _template(self) -> Layer:
        """The visible layer's family on the model's device, without reading a parameter through Pyro."""
        like = next(self.parameters(), None)
        return self._visible if like is None else self._visible.map(lambda tensor: tensor.to(like))

    def encode(self, data: Any, allow: Allow = SOFT, name: str = "data") -> Tensor:
        """`data` as a checked tensor of visible values."""
        return as_values(self._unframed(data), self._template(), allow, name, names_of(self))

    def rows(self, data: Any, allow: Allow = STRICT, name: str = "data") -> Rows:
        """`data` as rows of visible values that are read a batch at a time."""
        if isinstance(data, Rows):
            return data
        rows = Rows(self._unframed(data), self._template(), allow, name, names_of(self))
        if not (self.schema and self.initialized):  # a table's model was given a dtype that suits it
            require_resolved(rows, lambda: self.visible if self.initialized else None)
        return rows

    def decode(self, v: Tensor) -> Any:
        """Rows of visible values as a DataFrame if the model was built for one, and unchanged otherwise."""
        return self.schema.decode(v) if self.schema else v


def _mark_initialized(rbm: RBM, incompatible_keys: Any) -> None:
    rbm.initialized = True


def machine_of(model: RBM | RBMDistribution) -> Machine:
    """The checked, detached machine of an RBM in either form."""
    if isinstance(model, RBMDistribution):
        model.machine.check_values()
        return model.machine.detach()
    if not isinstance(model, RBM):
        raise TypeError(f"Expected an RBM or an RBMDistribution, not {type(model).__name__}.")
    return RBM.machine(model)


def single_machine(model: RBM | RBMDistribution) -> Machine:
    """`machine_of`, for a call that cannot take a batch of RBMs."""
    machine = machine_of(model)
    if machine.batch_shape:
        raise ValueError(
            f"This is a batch of RBMs of shape {tuple(machine.batch_shape)}, and this call takes one. Index its "
            "parameters, or use the distribution's own sample, log_prob and log_partition."
        )
    return machine


def schema_of(model: RBM | RBMDistribution) -> Schema | None:
    return model.schema if isinstance(model, RBM) else None


def names_of(model: RBM | RBMDistribution) -> list[Any]:
    """The names of the model's columns, or none if it was not built for a table."""
    return schema.names if (schema := schema_of(model)) else []


def values_of(model: RBM | RBMDistribution, data: Any, allow: Allow, name: str = "data") -> Tensor:
    if isinstance(model, RBM):
        return model.encode(data, allow, name)
    return as_values(data, model.visible, allow, name)


def rows_of(model: RBM | RBMDistribution, data: Any, allow: Allow = STRICT) -> Rows:
    if isinstance(model, RBM):
        return model.rows(data, allow)
    rows = Rows(data, model.machine.detach().visible, allow)
    require_resolved(rows, lambda: rows.layer)
    return rows


def unit_of(model: RBM | RBMDistribution, key: Any) -> int:
    """The visible unit with this column name, or failing that, this number."""
    names, size = names_of(model), model.visible.size
    if key in names:
        return names.index(key)
    if isinstance(key, Integral) and -size <= int(key) < size:
        return int(key) % size
    choices = f"one of {names}" if names else f"a number below {size}"
    raise ValueError(f"The model has no visible unit {key!r}. Give {choices}.")
