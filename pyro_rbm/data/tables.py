"""The columns of a table, and how they map to units."""

from dataclasses import dataclass
from decimal import Decimal
from itertools import groupby
from typing import TYPE_CHECKING, Any, Literal
from unicodedata import normalize

import numpy as np
from torch import Tensor

from ..layers import BernoulliLayer, CategoricalLayer, GaussianLayer, Layer, as_layer

if TYPE_CHECKING:
    import pandas as pd

MAX_CATEGORIES = 256
_MOST_CODES = 32  # distinct whole numbers up to which a column of numbers may be a label, for `classify`


@dataclass(frozen=True)
class Column:
    """One column, which is one unit. `labels` has the cell behind each level, or a real column's few codes."""

    name: Any
    kind: Literal["real", "binary", "categorical"]
    labels: tuple[Any, ...] = ()
    dtype: str = "float64"
    ordered: bool = False

    @staticmethod
    def of(series: "pd.Series", max_categories: int) -> "Column":
        name, values = series.name, _cells(series).dropna().infer_objects()
        if values.empty:
            raise ValueError(f"Column {name!r} has no values. Drop it.")
        declared, dtype = series.dtype.name == "category", _dtype_name(series)
        if values.dtype.kind in "iuf" and not declared:
            return Column._of_numbers(name, values, dtype, max_categories)
        if values.dtype.kind == "b" and not declared:
            return Column(name, "binary", (False, True), dtype)
        labels = series.cat.categories.tolist() if declared else sorted(values.unique().tolist(), key=str)
        if not all(isinstance(label, str | int | float) for label in labels):
            raise ValueError(
                f"Column {name!r} holds {type(labels[0]).__name__} values. Turn it into numbers or text, or drop it."
            )
        if not declared:
            _refuse_ambiguous_text(name, values, labels)
        if len(labels) > max_categories:
            raise ValueError(
                f"Column {name!r} has {len(labels):,} distinct values, like an identifier. Drop it, make it the "
                f"index, group its rare values, or raise max_categories (now {max_categories})."
            )
        kind: Any = "binary" if len(labels) == 2 else "categorical"
        return Column(name, kind, tuple(labels), dtype, declared and bool(series.cat.ordered))

    @staticmethod
    def _of_numbers(name: Any, values: "pd.Series", dtype: str, max_categories: int) -> "Column":
        import pandas as pd

        distinct = np.unique(values.to_numpy())
        if np.isin(distinct, [0, 1]).all():
            return Column(name, "binary", (0, 1), dtype)
        if not np.isfinite(distinct).all():
            raise ValueError(
                f"Column {name!r} has infinite values. Correct them, or leave those cells empty."
            )
        if len(distinct) == 1:  # a constant has no density, and a unit with one level keeps it exactly
            return Column(name, "categorical", tuple(distinct.tolist()), dtype)
        if len(values) == len(distinct) > max_categories and (np.diff(distinct) == 1).all():
            raise ValueError(
                f"Column {name!r} numbers the rows, like an identifier. Drop it, or make it the index."
            )
        coded = len(distinct) <= _MOST_CODES and (distinct == distinct.round()).all()
        codes = tuple(int(value) for value in distinct) if coded else ()
        return Column(name, "real", codes, dtype if pd.api.types.is_float_dtype(dtype) else "float64")

    def encode(self, series: "pd.Series") -> np.ndarray:
        import pandas as pd

        cells = _cells(series)
        if self.kind == "real":
            codes = pd.to_numeric(cells, errors="coerce")
        else:
            number = {label: i for i, label in enumerate(self.labels)}  # a dict takes True for 1
            codes = cells.astype(object).map(number.get)
        unknown = cells[codes.isna().to_numpy() & cells.notna().to_numpy()]
        if len(unknown):
            known = f"one of {list(self.labels[:12])}" if self.kind != "real" else "a number"
            raise ValueError(
                f"Column {self.name!r} has the value {unknown.tolist()[0]!r}, which the model has not seen: it "
                f"must be {known}. Correct it, leave the cell empty, or build the model from data that has it."
            )
        return codes.to_numpy(dtype=np.float64, na_value=np.nan)

    def encode_one(self, cell: Any) -> float:
        import pandas as pd

        return float(self.encode(pd.Series([cell]))[0])

    def _decoded(self, values: np.ndarray) -> np.ndarray:
        return values if self.kind == "real" else np.array(self.labels, object)[values.round().astype(int)]

    def decode(self, values: np.ndarray) -> "pd.Series":
        """A unit's values as cells, in the dtype that the column had."""
        import pandas as pd

        cells, declared = self._decoded(values), self.dtype == "category"
        dtype = pd.CategoricalDtype(list(self.labels), self.ordered) if declared else self.dtype
        return pd.Series(cells, dtype=cells.dtype).astype(dtype)

    def fill(self, series: "pd.Series", values: np.ndarray) -> "pd.Series":
        """The series with its empty cells taken from a unit's values."""
        empty = _cells(series).isna().to_numpy()
        if empty.all() and not (self.kind == "real" and series.dtype.kind in "iuf"):
            return self.decode(values).set_axis(series.index)  # an empty column has no dtype worth keeping
        return fill_cells(series, empty, self._decoded(values[empty]))


def fill_cells(series: "pd.Series", empty: np.ndarray, new: np.ndarray) -> "pd.Series":
    """A copy of the series with `new` in its `empty` cells, rounded if it holds integers. All else stays as it is."""
    import pandas as pd

    if not empty.any():
        return series
    dtype, cells = series.dtype, series.astype(object).to_numpy(copy=True)
    if isinstance(dtype, pd.CategoricalDtype):
        dtype = series.cat.add_categories([x for x in pd.unique(new) if x not in dtype.categories]).dtype
    elif dtype.kind == "b":
        new = new.astype(float) > 0.5
    elif dtype.kind in "iu" and new.dtype.kind == "f":
        limits = np.iinfo(getattr(dtype, "numpy_dtype", np.dtype("int64")))
        new = np.array([min(max(round(x), limits.min), limits.max) for x in new.tolist()], object)
    cells[empty] = new
    filled = pd.Series(cells, series.index, object)
    try:
        return filled.astype(dtype)
    except (TypeError, ValueError):  # the dtype cannot hold the new cells, as with Arrow's decimals
        return filled


def _dtype_name(series: "pd.Series") -> str:
    """The name of the series' dtype, or of a plain one where pandas could not read that name back."""
    import pandas as pd

    dtype = series.dtype.subtype if isinstance(series.dtype, pd.SparseDtype) else series.dtype
    try:
        pd.api.types.pandas_dtype(str(dtype))
    except (TypeError, NotImplementedError):  # Arrow's dictionaries and decimals
        return "object"
    return str(dtype)


def _cells(series: "pd.Series") -> "pd.Series":
    """The column in a dense dtype, with the spaces around its text removed, and blank text as missing."""
    import pandas as pd

    if isinstance(series.dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    if series.dtype.kind == "f":  # Arrow tells NaN from null, and we do not
        return pd.Series(series.to_numpy(np.float64, na_value=np.nan), series.index)
    if series.dtype.kind not in "OU" or isinstance(series.dtype, pd.CategoricalDtype):
        return series
    return series.astype(object).map(_cell)


def _cell(cell: Any) -> Any:
    if isinstance(cell, str):
        return cell.strip() or None
    return float(cell) if isinstance(cell, Decimal) else cell


def _refuse_ambiguous_text(name: Any, values: "pd.Series", labels: list[Any]) -> None:
    import pandas as pd

    for separator in ";\t|":
        if all(separator in str(text) for text in (name, *labels)):
            raise ValueError(
                f"Column {name!r} holds several fields. Pass sep={separator!r} to pandas.read_csv."
            )
    numbers = pd.to_numeric(pd.Series(labels).astype(str).str.replace(",", "."), errors="coerce").dropna()
    odd = values[pd.to_numeric(values, errors="coerce").isna()].tolist()
    # A few whole numbers may be grades or codes. A few fractions beside other text are a misread measurement.
    enough = 2 if odd and (numbers % 1).any() else 10
    if len(numbers) > max(enough, len(labels) / 2):
        raise ValueError(
            f"Column {name!r} is text that looks like numbers, such as {(odd or labels)[0]!r}. Read it as numbers (see "
            "na_values and decimal in pandas.read_csv), or declare it with .astype('category')."
        )
    if 20 <= len(labels) > 0.9 * len(values):
        raise ValueError(
            f"Column {name!r} has {len(labels):,} distinct values, like an identifier, such as {labels[0]!r}. If it "
            "holds numbers or several fields, check sep and thousands in pandas.read_csv. Otherwise drop it, make "
            "it the index, or declare it with .astype('category')."
        )
    spellings: dict[str, Any] = {}
    for label in labels:
        first = spellings.setdefault(" ".join(normalize("NFKC", str(label)).casefold().split()), label)
        if first != label:
            raise ValueError(
                f"Column {name!r} has both {first!a} and {label!a}. Spell them one way (.str.lower()), or "
                "declare them distinct with .astype('category')."
            )


@dataclass(frozen=True)
class Schema:
    """Numbers are Gaussian units, two-valued columns Bernoulli units and other text categorical units."""

    columns: tuple[Column, ...]

    @staticmethod
    def of(frame: "pd.DataFrame", max_categories: int = MAX_CATEGORIES) -> "Schema":
        if frame.empty:
            raise ValueError(f"data is empty (shape {frame.shape}). Pass at least one row and one column.")
        _refuse_repeats(frame)
        return Schema(tuple(Column.of(series, max_categories) for _, series in frame.items()))

    @staticmethod
    def from_json(columns: list[dict[str, Any]]) -> "Schema":
        fields = (
            {key: tuple(x) if isinstance(x, list) else x for key, x in entry.items()} for entry in columns
        )
        return Schema(tuple(Column(**entry) for entry in fields))  # type: ignore[arg-type]

    @property
    def names(self) -> list[Any]:
        return [column.name for column in self.columns]

    def layer(self) -> Layer:
        parts: list[Layer] = []
        for kind, run in groupby(self.columns, lambda column: column.kind):
            counts = [len(column.labels) for column in run]
            if kind == "categorical":
                parts.append(CategoricalLayer(len(counts), counts))
            else:
                parts.append((GaussianLayer if kind == "real" else BernoulliLayer)(len(counts)))
        return as_layer(parts)

    def encode(self, frame: "pd.DataFrame") -> np.ndarray:
        """A (rows, units) matrix with NaN for empty cells. Columns match by name; others are ignored."""
        _refuse_repeats(frame)
        absent = [name for name in self.names if name not in frame.columns]
        if absent:
            raise ValueError(
                f"data lacks the model's columns {absent}; it has {frame.columns.tolist()}. Rename them, "
                "or add them as empty columns to treat them as missing."
            )
        return np.stack([column.encode(frame[column.name]) for column in self.columns], axis=1)

    def decode(self, values: Tensor) -> "pd.DataFrame":
        import pandas as pd

        matrix = values.detach().cpu().double().numpy()
        return pd.DataFrame(
            {column.name: column.decode(matrix[:, i]) for i, column in enumerate(self.columns)}
        )

    def fill(self, frame: "pd.DataFrame", values: Tensor) -> "pd.DataFrame":
        """A copy of `frame` whose empty cells are taken from `values`. All else stays as it is."""
        filled = frame.copy()
        for column, unit in zip(self.columns, values.cpu().double().numpy().T):
            filled[column.name] = column.fill(frame[column.name], unit)
        return filled


def _refuse_repeats(frame: "pd.DataFrame") -> None:
    if frame.columns.has_duplicates:
        repeated = frame.columns[frame.columns.duplicated()].tolist()
        raise ValueError(f"Columns match by name, but {repeated} appear more than once. Rename them.")
