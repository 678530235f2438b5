"""Turn arrays into tensors that a layer accepts, or say what is wrong with them."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..layers import Layer


@dataclass(frozen=True)
class Allow:
    """What a use of data can take besides the layer's own values."""

    missing: bool = False  # NaN
    soft: bool = False  # means, such as grey levels for Bernoulli units


STRICT = Allow()
SOFT = Allow(soft=True)
ANYTHING = Allow(missing=True, soft=True)


def is_frame(data: Any) -> bool:
    return "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame)


def is_sparse(data: Any) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(data)


def as_tensor(data: Any, like: Tensor, name: str = "data") -> Tensor:
    """`data` in the dtype and on the device of `like`. It may share memory with `data`."""
    if isinstance(data, Tensor):
        if data.device != like.device and data.device.type != "cpu":
            raise ValueError(
                f"{name} is on {data.device}, but the model is on {like.device}. Move one of them with .to()."
            )
        return data.to_dense().to(like)
    if isinstance(data, str | PathLike):
        raise TypeError(f"{name} is text or a path. Read the file first, with pandas.read_csv or numpy.load.")
    dtype = np.float64 if like.dtype == torch.float64 else np.float32
    try:
        if is_frame(data):
            data = data.to_numpy(dtype=dtype, na_value=np.nan)
        elif is_sparse(data):
            data = data.astype(dtype).toarray()
        elif np.ma.isMaskedArray(data):
            data = np.ma.filled(data.astype(dtype), np.nan)
        array = np.require(data, dtype, ["C", "W", "E"])
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} is not an array of numbers ({error}). For a table with text columns, build the "
            "model with RBM.for_data(frame, hidden)."
        ) from None
    return torch.from_numpy(array).to(like)


def check_width(shape: tuple[int, ...], layer: Layer, name: str = "data") -> None:
    if not shape or shape[-1] not in (layer.size, layer.width):
        flat = len(shape) > 2 and int(np.prod(shape[1:])) == layer.size
        raise ValueError(
            f"{name} has shape {tuple(shape)}, but its last dimension must be the {layer.size} units of "
            f"{layer}." + (" Flatten each row with .reshape(len(data), -1)." if flat else "")
        )


def columns_of(data: Any, layer: Layer) -> list[Any]:
    """The names of the columns, if `data` is a DataFrame with one for each unit."""
    return data.columns.tolist() if is_frame(data) and data.shape[1] == layer.size else []


def describe(unit: int, columns: Sequence[Any] = ()) -> str:
    """Words for a unit in an error message: its column's name if it has one, and otherwise its number."""
    return f"column {columns[unit]!r}" if columns else f"unit {unit}"


def check_values(
    x: Tensor, layer: Layer, allow: Allow, name: str = "data", columns: Sequence[Any] = ()
) -> None:
    good = layer.contains(x, allow.soft)
    # The least byte is found faster than `all`, but the JIT's tracer cannot record the view.
    if not good.numel() or (good.all() if torch.jit.is_tracing() else good.view(torch.uint8).min()):
        return
    bad = ~(good | x.isnan()) if allow.missing else ~good
    if not bad.any():
        return
    where = bad.nonzero()[0].tolist()
    value, unit = x[tuple(where)].item(), where[-1]
    if value != value:
        raise ValueError(
            f"{name} has NaN in {describe(unit, columns)}, and this call needs complete rows. Drop those rows, "
            "or fill them with impute(rbm, data)."
        )
    raise ValueError(
        f"{name} has the value {value:g} in {describe(unit, columns)}, which must be {layer.expects(unit)}."
    )


def as_values(
    data: Any, layer: Layer, allow: Allow = STRICT, name: str = "data", columns: Sequence[Any] = ()
) -> Tensor:
    """Checked values of `layer`, with shape `(..., size)`. One-hot rows become category numbers."""
    x, columns = as_tensor(data, layer.bias, name), columns or columns_of(data, layer)
    check_width(x.shape, layer, name)
    if x.shape[-1] != layer.size:
        x = _from_one_hot(x, layer, name)
    check_values(x, layer, allow, name, columns)
    return x


def _from_one_hot(rows: Tensor, layer: Layer, name: str) -> Tensor:
    pieces = []
    for part, piece in zip(layer.parts, rows.split([part.width for part in layer.parts], -1)):
        values = piece if part.width == part.size else part.value(piece)
        if part.width != part.size and not torch.equal(part.statistic(values), piece):
            raise ValueError(
                f"{name} is as wide as the one-hot form of {layer}, but is not one-hot. Give each unit "
                f"exactly one 1, or pass {layer.size} columns of category numbers (NaN where missing)."
            )
        pieces.append(values)
    return torch.cat(pieces, -1)
