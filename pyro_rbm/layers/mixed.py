"""Several layers side by side as one."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints

from .base import Layer
from .inheritance import LAW


def _join(pieces: Sequence[Tensor]) -> Tensor:
    """Concatenate along the units, broadcasting the leading dimensions."""
    shapes = {piece.shape[:-1] for piece in pieces}
    if len(shapes) > 1:
        shape = torch.broadcast_shapes(*shapes)
        pieces = [piece.expand(*shape, -1) for piece in pieces]
    return torch.cat(list(pieces), -1)


class Concatenated(TorchDistribution):
    """Independent vectors, joined end to end."""

    arg_constraints: dict[str, constraints.Constraint] = {}
    support = constraints.real_vector

    def __init__(self, parts: Sequence[TorchDistribution], dtype: torch.dtype) -> None:
        shape = torch.broadcast_shapes(*(part.batch_shape for part in parts))
        self.parts, self.dtype = [part.expand(shape) for part in parts], dtype
        self.sizes = [part.event_shape[0] for part in parts]
        super().__init__(shape, torch.Size([sum(self.sizes)]), validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Concatenated":
        return Concatenated([part.expand(batch_shape) for part in self.parts], self.dtype)

    @property
    def mean(self) -> Tensor:
        return _join([part.mean for part in self.parts])

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return _join([part.sample(sample_shape).to(self.dtype) for part in self.parts])

    def log_prob(self, value: Tensor) -> Tensor:
        return torch.stack([p.log_prob(x) for p, x in zip(self.parts, value.split(self.sizes, -1))]).sum(0)


class MixedLayer(Layer):
    """Layers side by side. A list of layers means the same wherever a layer is expected.

    The bias is the parts' biases joined. Any other parameter carries its part's position, as in
    `"log_scale_1"`.

    >>> from pyro_rbm import BernoulliLayer, CategoricalLayer
    >>> labelled = MixedLayer([BernoulliLayer(784), CategoricalLayer(1, 10)])
    >>> labelled.size, labelled.width
    (785, 794)
    """

    def __init_subclass__(cls) -> None:
        if any(getattr(cls, name) is not getattr(MixedLayer, name) for name in LAW):
            raise TypeError(
                f"{cls.__name__} changes the law of a MixedLayer, which is that of its parts. Subclass a part."
            )

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._parts = tuple(part for layer in layers for part in layer.parts)
        self._split: tuple[object, Sequence[Layer]] = None, ()  # `parts`, and the parameters that they are of
        self._sizes = [part.size for part in self._parts]
        self._widths = [part.width for part in self._parts]
        super().__init__(sum(self._sizes), sum(self._widths))
        self.parameters = self._of(self._parts).parameters
        self.fixed = frozenset(f"{name}_{i}" for i, part in enumerate(self._parts) for name in part.fixed)
        if all(part.levels for part in self._parts):
            self.levels = tuple(count for part in self._parts for count in part.levels or ())
        stores = {part.storage for part in self._parts}
        if stores <= {torch.uint8, torch.int8} and self.levels and max(self.levels) <= 128:
            stores = {torch.int8}
        self.storage = stores.pop() if len(stores) == 1 else None

    def __repr__(self) -> str:
        return f"MixedLayer({list(self._parts)})"

    @property
    def parts(self) -> Sequence[Layer]:
        if self._split[0] is self.parameters:
            return self._split[1]
        parts = []
        for i, (part, bias) in enumerate(zip(self._parts, self.bias.split_with_sizes(self._widths, -1))):
            own = {name: self.parameters[f"{name}_{i}"] for name in part.parameters if name != "bias"}
            parts.append(part.replace(bias=bias, **own))
        if not self.bias.requires_grad:  # views that autograd tracks belong to one graph
            self._split = self.parameters, parts
        return parts

    def _of(self, parts: Sequence[Layer]) -> Self:
        others = {
            f"{name}_{i}": value
            for i, part in enumerate(parts)
            for name, value in part.parameters.items()
            if name != "bias"
        }
        return self.replace(bias=_join([part.bias for part in parts]), **others)

    def _units(self, x: Tensor) -> Iterator[tuple[Layer, Tensor]]:
        return zip(self.parts, x.split_with_sizes(self._sizes, -1))

    def _rows(self, field: Tensor) -> Iterator[tuple[Layer, Tensor]]:
        return zip(self.parts, field.split_with_sizes(self._widths, -1))

    def conditional(self, field: Tensor) -> TorchDistribution:
        return Concatenated([part.conditional(f) for part, f in self._rows(field)], field.dtype)

    def log_normalizer(self, field: Tensor) -> Tensor:
        return _join([part.log_normalizer(f)[..., None] for part, f in self._rows(field)]).sum(-1)

    def energy(self, x: Tensor) -> Tensor:
        return _join([part.energy(piece)[..., None] for part, piece in self._units(x)]).sum(-1)

    def statistic(self, x: Tensor) -> Tensor:
        return _join([part.statistic(piece) for part, piece in self._units(x)])

    def value(self, statistic: Tensor) -> Tensor:
        return _join([part.value(piece) for part, piece in self._rows(statistic)])

    def draw(self, field: Tensor) -> Tensor:
        return _join([part.draw(f) for part, f in self._rows(field)])

    def mean(self, field: Tensor) -> Tensor:
        return _join([part.mean(f) for part, f in self._rows(field)])

    def unit_log_probs(self, x: Tensor, field: Tensor) -> Tensor:
        pieces = zip(self._units(x), self._rows(field))
        return _join([part.unit_log_probs(piece, f) for (part, piece), (_, f) in pieces])

    def from_levels(self, index: Tensor) -> Tensor:
        return _join([part.from_levels(piece) for part, piece in self._units(index)])

    def per_row(self, per_unit: Tensor) -> Tensor:
        return _join([part.per_row(piece) for part, piece in self._units(per_unit)])

    def contains(self, x: Tensor, soft: bool = False) -> Tensor:
        return _join([part.contains(piece, soft) for part, piece in self._units(x)])

    def expects(self, unit: int) -> str:
        part, unit, _ = self.locate(unit)
        return part.expects(unit)

    def matching(self, mean: Tensor, variance: Tensor | None = None, prior: float = 0.0) -> Self:
        variances = [None] * len(self._parts) if variance is None else variance.split(self._widths, -1)
        return self._of([part.matching(m, v, prior) for (part, m), v in zip(self._rows(mean), variances)])

    def floors(self) -> dict[str, Tensor]:
        return {
            f"{name}_{i}": low for i, part in enumerate(self.parts) for name, low in part.floors().items()
        }

    @property
    def natural(self) -> Tensor:
        return _join([part.natural for part in self.parts])

    def with_natural(self, natural: Tensor) -> Self:
        return self._of([part.with_natural(piece) for part, piece in self._rows(natural)])

    def tempered(self, temperature: float) -> tuple[Self, Tensor]:
        parts, gains = zip(*(part.tempered(temperature) for part in self.parts))
        return self._of(parts), _join(gains)
