"""Predict some visible units from the others."""

from typing import Any

import torch

from ._util.distributed import local
from ._util.memory import require_memory
from ._util.progress import progress_bar
from ._util.randomness import seeded
from .core.cache import once_per_machine
from .core.machine import Machine
from .data.arrays import ANYTHING, SOFT, check_values, is_frame
from .data.rows import Rows
from .layers import GaussianLayer, Layer
from .models.distribution import RBMDistribution
from .models.rbm import RBM, rows_of, single_machine, unit_of
from .partition.ais import AIS, explore
from .partition.incomplete_rows import IncompleteRows, sums_over_gaps
from .partition.likelihood import unit_conditional
from .sampling.imputation import by_annealing
from .sampling.regions import Region


@once_per_machine
def _regions(machine: Machine) -> list[Region]:
    with seeded(0, machine.weight.device), local():
        return explore(machine, None, AIS(chains=64, width=2.0, max_sweeps=8000))[1]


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
    a DataFrame, and anything else as a tensor.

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
    if not 0 < tolerance < 1:
        raise ValueError(f"tolerance must be between 0 and 1, not {tolerance!r}.")
    machine, rows = single_machine(model), rows_of(model, data, ANYTHING)
    visible, like = machine.visible, machine.weight
    size = 2 * len(rows) * visible.size * like.element_size()
    require_memory(size, like.device, f"{len(rows):,} filled rows", "Impute fewer at a time.")
    filled = torch.cat(list(rows.chunks()))
    for family in () if draw else [type(part) for part in visible.parts]:
        if family.statistic is not Layer.statistic and family.value is Layer.value:
            raise ValueError(
                f"{family.__name__} has its own statistic, so means need its inverse. Define value(), or draw."
            )

    incomplete = filled.isnan().any(1).nonzero()[:, 0]
    gaps = IncompleteRows(machine) if len(incomplete) and sums_over_gaps(machine) else None
    step = gaps.rows_at_once if gaps else max(2**19 // visible.width, 1)
    with progress_bar(len(incomplete), "Imputing", "rows", progress) as bar:
        for index in filter(len, incomplete.split(step)):
            v = filled[index]
            if gaps is None:
                guess = by_annealing(machine, _regions(machine), v, draw, tolerance, bar.update)
            else:
                guess = gaps.guess(v, draw)
                bar.update(len(v))
            filled[index] = torch.where(v.isnan(), guess, v)

    if not is_frame(data):
        return filled[0] if getattr(data, "ndim", 2) == 1 else filled
    if isinstance(model, RBM) and model.schema:
        return model.schema.fill(data, filled)
    return data.astype(float).where(data.notna(), filled.cpu().double().numpy())


@torch.no_grad()
def classify(model: RBM | RBMDistribution, data: Any, label: Any = -1) -> Any:
    r"""The exact probabilities of one discrete unit's values given all the others, $\propto \exp(-F(v))$.

    >>> from pyro_rbm import CategoricalLayer
    >>> classify(RBM([6, CategoricalLayer(1, 3)], 4), torch.zeros(2, 6)).shape
    torch.Size([2, 3])

    Args:
        model: An RBM with the label among its visible units.
        data: Rows with the label's column, which is ignored, or without it.
        label: The label's unit number or column name. By default the last.

    Returns:
        Shape `(rows, classes)`. A model of a table gives a DataFrame with a column for each class.
    """
    machine, unit = single_machine(model), unit_of(model, label)
    visible, schema = machine.visible, model.schema if isinstance(model, RBM) else None
    frame = data if schema and is_frame(data) else None
    if schema and frame is not None:
        frame = frame.copy()
        frame[schema.names[unit]] = None
        data = schema.encode(frame)
    width = torch.as_tensor(data).shape[-1] if isinstance(data, list) else data.shape[-1]
    if width not in (visible.size, visible.size - 1):
        raise ValueError(
            f"data has {width} columns. Pass {visible.size} with the label, or {visible.size - 1} without."
        )
    any_numbers = GaussianLayer(width).map(lambda tensor: tensor.to(machine.weight))
    placeholder, results = visible.draw(torch.zeros_like(visible.bias))[unit], []
    for v in Rows(data, any_numbers, ANYTHING).chunks():
        v = torch.cat(
            [v[:, :unit], placeholder.expand(len(v), 1), v[:, unit + (v.shape[1] == visible.size) :]], 1
        )
        check_values(v, visible, SOFT)
        results.append(unit_conditional(machine, v, unit, machine.hidden_field(v))[0].exp())
    probabilities = torch.cat(results)
    if schema and frame is not None:
        return type(frame)(probabilities.cpu().numpy(), frame.index, list(schema.columns[unit].labels))
    return probabilities
