"""The interface of a unit family."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

from .._util.checks import positive_count
from .._util.memory import require_memory
from .inheritance import Family


def checked_size(size: Any) -> int:
    """The number of units in a layer, or of entries in its statistic, if so many fit in memory."""
    size = positive_count(size, "The number of units in a layer")
    require_memory(16 * size, torch.device("cpu"), f"A layer of {size:,} units", "Use a smaller one.")
    return size


class Layer(metaclass=Family):
    r"""Units that are independent given a field $f$.

    $$p(x \mid f) = \exp\big(-e(x) + f^\top t(x) - A(f)\big)$$

    Here $e$ is the layer's own `energy`, $t$ its `statistic` and $A$ its `log_normalizer`. A subclass
    writes `conditional` and `log_normalizer`. It overrides `energy` unless that is $-b^\top t(x)$, and
    `statistic` unless that is $x$. Sampling, annealing, training and saving follow from those. A subclass of
    a ready-made family that overrides any of the four loses its parent's shortcuts, such as `mean` and `draw`.

    A layer is an immutable value that holds plain tensors; the `RBM` module owns the trainable ones.
    Values have shape `(..., size)`, and fields and statistics `(..., width)`.

    >>> import pyro.distributions as dist
    >>> class PoissonLayer(Layer):
    ...     def conditional(self, field):
    ...         return dist.Poisson((self.bias + field).exp()).to_event(1)
    ...     def log_normalizer(self, field):
    ...         return (self.bias + field).exp().sum(-1)
    ...     def energy(self, x):
    ...         return ((x + 1).lgamma() - self.bias * x).sum(-1)
    >>> PoissonLayer(3).mean(torch.zeros(3))
    tensor([1., 1., 1.])

    Attributes:
        size: The number of units.
        width: The length of the statistic, which is the number of weight rows that the layer takes.
        parameters: The layer's tensors by name. `"bias"` is always one of them.
        fixed: The names of the parameters that training leaves alone.
        levels: How many values each unit takes, or None if they cannot be enumerated.
        storage: The smallest dtype that holds a value exactly, or None for the model's own.
        continuous: Whether the statistic is an unbounded real number, rather than a bit or a count.
        quadratic: Whether the statistic is `natural` + field + a standard normal, so that sums over the layer
            have Gaussian closed forms. A subclass does not inherit it.
        kernel: The name under which the compiled back ends know this family, or None to run it in torch. A
            subclass does not inherit it.
    """

    continuous: ClassVar[bool] = False
    quadratic: ClassVar[bool] = False
    kernel: ClassVar[str | None] = None

    fixed: frozenset[str] = frozenset()
    levels: tuple[int, ...] | None = None
    storage: torch.dtype | None = None
    arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __init__(self, size: int, width: int | None = None) -> None:
        self.size = checked_size(size)
        self.width = self.size if width is None else checked_size(width)
        self.parameters: dict[str, Tensor] = {"bias": torch.zeros(self.width)}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.size})"

    # The family

    @abstractmethod
    def conditional(self, field: Tensor) -> TorchDistribution:
        """$p(x \\mid f)$, as a Pyro distribution whose event is the whole layer."""

    @abstractmethod
    def log_normalizer(self, field: Tensor) -> Tensor:
        """$A(f)$, summed over the units: shape `(...)`."""

    def statistic(self, x: Tensor) -> Tensor:
        """$t(x)$, the quantity that the weights couple."""
        dtype = self.bias.dtype
        return x if x.dtype == dtype else x.to(dtype)  # a call of `to` costs more than the test

    def value(self, statistic: Tensor) -> Tensor:
        """The inverse of `statistic`. It also turns a mean statistic into a point estimate."""
        return statistic

    def energy(self, x: Tensor) -> Tensor:
        """$e(x)$, summed over the units: shape `(...)`."""
        return -(self.bias * self.statistic(x)).sum(-1)

    def draw(self, field: Tensor) -> Tensor:
        """One draw from `conditional`, in the field's dtype."""
        return self.conditional(field).sample().to(field.dtype)

    def mean(self, field: Tensor) -> Tensor:
        """The conditional mean of the statistic, which is the gradient of $A$."""
        field = field + torch.zeros_like(self.bias)
        return torch.func.grad(lambda f: self.log_normalizer(f).sum())(field)

    def unit_log_probs(self, x: Tensor, field: Tensor) -> Tensor:
        """$\\log p(x_i \\mid f)$ of each unit: shape `(..., size)`."""
        conditional: Any = self.conditional(field)
        return conditional.base_dist.log_prob(x)

    def from_levels(self, index: Tensor) -> Tensor:
        """The value of each unit's level number `index`, for layers with `levels`."""
        return index.to(self.bias.dtype)

    def per_row(self, per_unit: Tensor) -> Tensor:
        """Repeat a `(..., size)` tensor so that it lines up with the statistic."""
        return per_unit

    # Data

    def contains(self, x: Tensor, soft: bool = False) -> Tensor:
        """Which entries are values of their unit. With `soft`, means such as grey levels count too."""
        support: Any = self.conditional(torch.zeros_like(self.bias)).support
        inside = getattr(support, "base_constraint", support).check(x) & x.isfinite()
        if self.levels and self.width != self.size:  # the support of categories is that of the largest unit
            inside = inside & (x < x.new_tensor(self.levels))
        return inside

    def expects(self, unit: int) -> str:
        """Words for an error message: what this unit's values are, and what to do about others."""
        return f"a value in the support of {type(self).__name__}"

    def matching(self, mean: Tensor, variance: Tensor | None = None, prior: float = 0.0) -> Self:
        """The layer whose statistic has this mean at zero field.

        `variance` is that of the statistic, for families with a scale. `prior` in [0, 1) is the weight of
        a pull away from the edge of the support, which keeps the bias finite.
        """
        layer = self.with_natural(torch.zeros_like(mean)) if self.natural.shape != mean.shape else self
        field = torch.zeros_like(mean)
        mean = torch.lerp(mean, layer.mean(field), prior)
        for _ in range(100):  # damped Newton steps on a convex function of each unit's field
            curvature = torch.func.grad(lambda f: layer.mean(f).sum())(field)
            field = field + ((mean - layer.mean(field)) / curvature.clamp(min=1e-12)).clamp(-1, 1)
        return layer.tilted(field)

    def floors(self) -> dict[str, Tensor]:
        """Lower limits on parameters during training, asked of the layer that matches the data."""
        return {}

    # Parameters

    @property
    def bias(self) -> Tensor:
        return self.parameters["bias"]

    @property
    def natural(self) -> Tensor:
        """The bias in the units of a field."""
        return self.bias

    @property
    def kernel_parameters(self) -> tuple[Tensor, ...]:
        """All that a compiled kernel needs to draw the statistic, each with an entry for each weight row."""
        return (self.natural,)

    def with_natural(self, natural: Tensor) -> Self:
        return self.replace(bias=natural)

    def tilted(self, field: Tensor) -> Self:
        """The layer with a constant field folded into its bias."""
        return self.with_natural(self.natural + field)

    def tempered(self, temperature: float) -> tuple[Self, Tensor]:
        """The layer with its energy divided by T, and the old statistic over the new one for each row.

        A term of the energy that has no parameter, such as a Poisson's log factorial, belongs to the
        measure and is not tempered.
        """
        return self.replace(bias=self.bias / temperature), self.bias.new_ones(self.width)

    def replace(self, **parameters: Tensor) -> Self:
        """A copy with these parameters."""
        layer = object.__new__(type(self))
        layer.__dict__.update(self.__dict__, parameters={**self.parameters, **parameters})
        return layer

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """A copy with `function` applied to every parameter."""
        return self.replace(**{name: function(value) for name, value in self.parameters.items()})

    @property
    def parts(self) -> Sequence["Layer"]:
        """The single-family layers that stand side by side in this one."""
        return (self,)

    def locate(self, unit: int) -> tuple["Layer", int, slice]:
        """The part that holds this unit, the unit's number within it, and the part's entries of the statistic."""
        row = 0
        for part in self.parts:
            if unit < part.size:
                break
            unit, row = unit - part.size, row + part.width
        return part, unit, slice(row, row + part.width)

    @property
    def continuous_rows(self) -> list[int]:
        """The entries of the statistic that belong to `continuous` units."""
        flags = (part.continuous for part in self.parts for _ in range(part.width))
        return [row for row, flag in enumerate(flags) if flag]

    @property
    def batch_shape(self) -> torch.Size:
        shapes = [value.shape[:-1] for value in self.parameters.values() if value.ndim > 1]
        return torch.broadcast_shapes(*shapes) if shapes else torch.Size()
