"""Read a layer from the ways that users write one."""

from collections.abc import Sequence
from functools import lru_cache
from numbers import Integral
from typing import Any, TypeAlias

import torch
from torch import Tensor, distributions

from .base import Layer
from .binary import BernoulliLayer, Spin, SpinLayer
from .categorical import CategoricalLayer
from .gaussian import GaussianLayer
from .mixed import MixedLayer

LayerLike: TypeAlias = "int | Layer | distributions.Distribution | Sequence[LayerLike]"


def as_layer(layer: LayerLike, like: Tensor | None = None) -> Layer:
    """A `Layer` from a number of Bernoulli units, a distribution over units, or a list of layers.

    A layer that is given as a number takes the dtype and device of `like`, or else of its neighbours in the list.
    """
    if isinstance(layer, Layer):
        return layer
    if isinstance(layer, distributions.Distribution):
        return _from_distribution(layer)
    if isinstance(layer, list | tuple):
        if like is None:
            like = next((as_layer(part).bias for part in layer if not isinstance(part, Integral)), None)
        parts = [as_layer(part, like) for part in layer]
        return parts[0] if len(parts) == 1 else MixedLayer(parts)
    bits = BernoulliLayer(layer)  # type: ignore[arg-type]
    return bits if like is None else bits.replace(bias=like.new_zeros(bits.size))


@lru_cache(maxsize=64)
def _blank(family: type[Layer], *sizes: int) -> Layer:
    with torch.device("cpu"):
        return family(*sizes)


def _from_distribution(units: Any) -> Layer:
    while isinstance(units, distributions.Independent):
        units = units.base_dist
    name = type(units).__name__
    if not units.batch_shape:
        raise ValueError(
            f"A layer is a vector of units, but this {name} is a single one: use .expand([units])."
        )
    size = int(units.batch_shape[-1])  # under the JIT's tracer a size is a tensor
    if isinstance(units, distributions.Bernoulli):
        return _blank(BernoulliLayer, size).replace(bias=units.logits)
    if isinstance(units, Spin):
        return _blank(SpinLayer, size).replace(bias=units.field)
    if isinstance(units, distributions.Normal):
        return _blank(GaussianLayer, size).replace(bias=units.loc, log_scale=_shared(units.scale).log())
    if isinstance(units, distributions.Categorical):
        logits = units.logits
        return _blank(CategoricalLayer, size, int(logits.shape[-1])).replace(bias=logits.flatten(-2))
    if isinstance(units, distributions.OneHotCategorical):
        raise TypeError(
            "Categorical units hold category numbers: pass dist.Categorical with the same logits."
        )
    raise TypeError(
        f"{name} is not a unit family that pyro_rbm knows. Pass a Bernoulli, Normal or Categorical "
        "distribution, or write a Layer subclass and pass that."
    )


def _shared(parameter: Tensor) -> Tensor:
    """Undo a broadcast over leading dimensions, so that one scale for all rows is seen to be one."""
    while parameter.ndim > 1 and parameter.stride(0) == 0:
        parameter = parameter[0]
    return parameter
