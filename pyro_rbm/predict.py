"""Predict some visible units from the others."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._util.memory import require_memory
from ._util.modes import ordinary_torch
from ._util.progress import progress_bar
from .core.machine import Machine
from .data.arrays import ANYTHING, as_values, check_values, describe, is_frame, is_sparse
from .data.rows import Rows
from .data.tables import fill_cells
from .layers import Layer
from .models.distribution import RBMDistribution
from .models.rbm import RBM, names_of, rows_of, schema_of, single_machine, unit_of
from .partition.draws import trusted_annealing
from .partition.incomplete_rows import IncompleteRows, free_energies, sums_over_gaps
from .partition.likelihood import unit_conditional, unit_levels
from .sampling.burn_in import NotConvergedError
from .sampling.imputation import by_annealing
from .sampling.regions import Regions

_DRAWS = 64  # of a row's gaps at a time: fewer would miss unlikely completions, and understate the error


def _regions(machine: Machine) -> Regions:
    if annealing := trusted_annealing(machine):
        return annealing.regions
    raise NotConvergedError(
        "This model's hidden layer is too large to sum over, and annealing did not agree in its two directions, so "
        "its imputations could miss the modes that matter. Use a model with smaller weights or fewer hidden units, "
        "or run gibbs(rbm, data, sweeps=...), which fills the gaps with untested draws."
    )


def _guess(
    machine: Machine, v: Tensor, draw: bool, tolerance: float, advance: Callable[[int], object]
) -> Tensor:
    """`v` with each NaN replaced by its conditional mean, or by a draw."""
    incomplete, filled = v.isnan().any(1).nonzero()[:, 0], v.clone()
    exact = IncompleteRows(machine) if len(incomplete) and sums_over_gaps(machine) else None
    step = exact.rows_at_once if exact else max(2**19 // machine.visible.width, 1)
    for index in filter(len, incomplete.split(step)):
        rows = v[index]
        if exact:
            guess = exact.guess(rows, draw)
            advance(len(rows))
        else:
            guess = by_annealing(machine, _regions(machine), rows, draw, tolerance, advance)
        filled[index] = torch.where(rows.isnan(), guess, rows)
    return filled


def _check_tolerance(tolerance: float) -> None:
    if not 0 < tolerance < 1:
        raise ValueError(f"tolerance must be between 0 and 1, not {tolerance!r}.")


@ordinary_torch()
@torch.no_grad()
def impute(
    model: RBM | RBMDistribution,
    data: Any,
    *,
    draw: bool = False,
    tolerance: float = 0.01,
    progress: bool = True,
) -> Any:
    """A copy of `data` with each NaN replaced by its conditional mean, given the rest of its row.

    A categorical unit, and a table's column of labels, gets its most probable value. A DataFrame comes back as
    a DataFrame, and anything else as a tensor. Known cells come back exactly as they were, in their own dtype.

    >>> copier = RBM.from_weights([[20.0], [20.0]], [-10.0, -10.0], [-20.0])
    >>> impute(copier, [[1, float("nan")], [float("nan"), 0]]).round()
    tensor([[1., 1.],
            [0., 0.]])

    Args:
        model: The RBM.
        data: Rows with any pattern of NaN.
        draw: Fill each row with one joint draw instead, as multiple imputation needs.
        tolerance: The largest standard error of a mean, where the hidden layer is too large to sum over. For a
            Gaussian unit it is in units of twice the conditional standard deviation.
        progress: Whether a long run shows a progress bar.
    """
    _check_tolerance(tolerance)
    machine, rows = single_machine(model), rows_of(model, data, ANYTHING)
    size = len(rows) * machine.visible.size * (2 * machine.weight.element_size() + 16)
    require_memory(size, machine.weight.device, f"{len(rows):,} filled rows", "Impute fewer at a time.")
    for family in () if draw else [type(part) for part in machine.visible.parts]:
        if family.statistic is not Layer.statistic and family.value is Layer.value:
            raise ValueError(
                f"{family.__name__} has its own statistic, so means need its inverse. Define value(), or draw."
            )
    v = torch.cat(list(rows.chunks()))
    with progress_bar(int(v.isnan().any(1).sum()), "Imputing", "rows", progress) as bar:
        filled = _guess(machine, v, draw, tolerance, bar.update)

    if not is_frame(data):
        filled = _with_known_cells(data, filled, machine.visible)
        return filled[0] if getattr(data, "ndim", 2) == 1 else filled
    if schema := schema_of(model):
        return schema.fill(data, filled)
    frame, gaps, guesses = data.copy(), v.isnan().cpu().numpy(), filled.cpu().double().numpy()
    if frame.shape[1] != machine.visible.size:
        raise ValueError("impute needs a DataFrame of category numbers, not of one-hot columns.")
    for i, empty in enumerate(gaps.T):
        frame.isetitem(i, fill_cells(data.iloc[:, i], empty, guesses[empty, i]))
    return frame


def _with_known_cells(data: Any, filled: Tensor, visible: Layer) -> Tensor:
    """`filled` in the dtype of `data`, whose known cells it takes as they were before the model rounded them."""
    exact = as_values(data, visible.map(Tensor.double), ANYTHING).reshape(filled.shape)
    gaps = exact.isnan()
    if isinstance(data, Tensor):
        dtype = data.dtype
    elif hasattr(data, "dtype") and data.dtype.kind in "fiub":
        dtype = getattr(torch, data.dtype.name, torch.float64)
    else:  # a list has no dtype, and takes the model's if that loses nothing
        dtype = filled.dtype if (gaps | (exact == filled)).all() else torch.float64
    if dtype.is_floating_point or gaps.any() or data.shape[-1] != visible.size:
        return exact.where(~gaps, filled).to(dtype if dtype.is_floating_point else torch.float64)
    if not isinstance(data, Tensor):  # whole numbers, which float64 might round
        data = torch.from_numpy(
            np.array(data.toarray() if is_sparse(data) else data, data.dtype.name, order="C")
        )
    return data.to_dense().to(filled.device, copy=True).reshape(filled.shape)


@ordinary_torch()
@torch.no_grad()
def classify(
    model: RBM | RBMDistribution,
    data: Any,
    label: Any = -1,
    *,
    tolerance: float = 0.01,
    progress: bool = True,
) -> Any:
    r"""The probabilities of one discrete unit's values given the others, $\propto \exp(-F(v))$.

    They are exact for complete rows, and for any rows if the hidden layer is small enough to sum over.

    >>> from pyro_rbm import CategoricalLayer
    >>> classify(RBM([6, CategoricalLayer(1, 3)], 4), torch.zeros(2, 6)).shape
    torch.Size([2, 3])

    Args:
        model: An RBM with the label among its visible units.
        data: Rows with the label's column, which is ignored, or without it. NaN marks a missing unit.
        label: The label's unit number or column name. By default the last. A table's column of a few whole
            numbers will do too: its classes are the numbers that it had.
        tolerance: The largest standard error of a probability that is not exact.
        progress: Whether a long run shows a progress bar.

    Returns:
        Shape `(rows, classes)`. A model of a table gives a DataFrame with a column for each class.
    """
    _check_tolerance(tolerance)
    machine, unit = single_machine(model), unit_of(model, label)
    visible, schema, columns = machine.visible, schema_of(model), names_of(model)
    labels, frame = schema.columns[unit].labels if schema else (), None
    if schema and is_frame(data):
        frame = data.copy()
        frame[columns[unit]] = None
        data = schema.encode(frame)
    rows = Rows.of_numbers(data, machine.weight)
    if rows.layer.size not in (visible.size, visible.size - 1):
        raise ValueError(
            f"data has {rows.layer.size} columns. Pass {visible.size} with the label, or {visible.size - 1} without."
        )
    target, results = _Label(machine, unit, labels, describe(unit, columns)), []
    with progress_bar(len(rows), "Classifying", "rows", progress) as bar:
        for v in rows.chunks():
            after = v[:, unit + (v.shape[1] == visible.size) :]
            v = torch.cat([v[:, :unit], target.values[0].expand(len(v), 1), after], 1)
            check_values(v, visible, ANYTHING, columns=columns)
            results.append(target.probabilities(v, tolerance, bar.update))
    probabilities = torch.cat(results)
    if frame is not None:
        return type(frame)(probabilities.cpu().numpy(), frame.index, list(labels))
    return probabilities


class _Label:
    """One visible unit as the target of classification. `values` holds its value for each class."""

    def __init__(self, machine: Machine, unit: int, codes: tuple[Any, ...], name: str) -> None:
        part, local, _ = machine.visible.locate(unit)
        self.machine, self.unit, self.name, self.discrete = machine, unit, name, bool(part.levels)
        if self.discrete:
            self.values = unit_levels(machine.visible, unit)[:, local]
        elif codes:
            self.values = machine.weight.new_tensor(codes)
        else:
            raise ValueError(
                f"The label, {name}, is not discrete. Predict it with impute, or build the model with a discrete "
                "unit for it: in a table, declare the column with .astype('category')."
            )

    def probabilities(self, v: Tensor, tolerance: float, advance: Callable[[int], object]) -> Tensor:
        result, complete = v.new_empty(len(v), len(self.values)), ~v.isnan().any(1)
        exact = complete | sums_over_gaps(self.machine)
        direct = complete & self.discrete
        if direct.any():
            result[direct] = self._given_the_rest(v[direct])
        if (summed := exact & ~direct).any():
            result[summed] = self._by_free_energy(v[summed]).to(v)
        advance(int(exact.sum()))
        for row in (~exact).nonzero()[:, 0].tolist():
            result[row] = self._by_imputation(v[row], tolerance)
            advance(1)
        return result

    def _given_the_rest(self, v: Tensor) -> Tensor:
        return unit_conditional(self.machine, v, self.unit, self.machine.hidden_field(v))[0].exp()

    def _with(self, v: Tensor, value: float) -> Tensor:
        return v.index_fill(-1, torch.tensor(self.unit, device=v.device), value)

    def _by_free_energy(self, v: Tensor) -> Tensor:
        machine = self.machine.map(Tensor.double)
        energies = [free_energies(machine, self._with(v.double(), x)) for x in self.values.tolist()]
        return torch.stack(energies, 1).neg().softmax(1)

    def _by_imputation(self, row: Tensor, tolerance: float) -> Tensor:
        """The exact probabilities, averaged over joint draws of the row's gaps until the average is precise."""
        if not self.discrete:
            raise ValueError(
                f"With so large a hidden layer, rows with gaps need a discrete label, and {self.name} holds "
                "numbers. Declare it with .astype('category') and build the model again, or impute the rows first."
            )
        copies, found = self._with(row, torch.nan).repeat(_DRAWS, 1), row.new_empty(0, len(self.values))
        while not len(found) or found.std(0).max() > tolerance * len(found) ** 0.5:
            completed = _guess(self.machine, copies, True, tolerance, lambda rows: None)
            found = torch.cat([found, self._given_the_rest(completed)])
        return found.mean(0)
