"""Pictures of a model and of its training."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._util.modes import ordinary_torch
from ..core.machine import Machine
from ..data.arrays import is_frame
from ..diagnostics.canvas import literal, on_cpu, subplots
from ..models.distribution import RBMDistribution
from ..models.rbm import RBM, machine_of
from ..partition.enumeration import state_count
from ..sampling.burn_in import own_random_numbers
from ..sampling.series import singular_vectors
from ..sampling.starts import dispersed, settled
from ..training.history import History

_COUNTERS = ("update", "iteration", "epoch")
_MOST_POINTS, _MOST_STATES, _MOST_LABELS, _GRID = 5000, 2**16, 32, 200


def history(histories: History | Sequence[History]) -> Any:
    """A panel for each quantity that `fit` or `fit_exact` measured, with a line for each layer of a DBN.

    >>> from pyro_rbm import History
    >>> len(history(History({"update": [1, 2], "validation": [-9.0, -8.0]})).axes)
    1
    """
    runs = [histories] if isinstance(histories, History) else list(histories)
    names = list(dict.fromkeys(name for run in runs for name in run.columns if name not in _COUNTERS))
    if not names:
        raise ValueError("This history holds no measurements. Pass what fit or fit_exact returned.")
    columns = min(len(names), 3)
    lines = -(-len(names) // columns)
    figure, axes = subplots(lines, columns, (4 * columns, 3 * lines))
    panels = dict(zip(names, axes.flat))
    for layer, run in enumerate(runs):
        counter = next((counter for counter in _COUNTERS if counter in run.columns), None)
        for name in panels.keys() & run.columns.keys():
            steps = run[counter] if counter else range(len(run[name]))
            panels[name].plot(steps, run[name], f"C{layer}.-", markersize=3, label=f"layer {layer + 1}")
            panels[name].set(xlabel=counter or "step", title=literal(name.replace("_", " ")))
    if "gradient_norm" in panels:
        panels["gradient_norm"].set_yscale("log")
    for panel in axes.flat[len(names) :]:
        panel.remove()
    if len(runs) > 1:
        axes[0, 0].legend()
    return figure


def _some(rows: Any, name: str) -> Tensor:
    """Evenly spaced rows, picked before the whole is converted."""
    step = -(-rows.shape[0] // _MOST_POINTS) if getattr(rows, "ndim", 0) == 2 and rows.shape[0] else 1
    values = on_cpu(rows[::step], name)
    values = values.reshape(-1, values.shape[-1])
    if not values.isfinite().all():
        raise ValueError(f"{name} has NaN or infinite values. Drop those rows, or fill them with impute.")
    return values[:: -(-len(values) // _MOST_POINTS)]


def _standardized(data: Any, samples: Any) -> tuple[Any, Any]:
    """Two tables as numbers: labels one-hot, each column in units of the data's spread, and gaps at its mean."""
    import pandas as pd

    if data.columns.intersection(samples.columns).empty:
        raise ValueError(
            "data and samples have no column in common. Tables are matched by name, so rename them."
        )
    both = pd.get_dummies(pd.concat([data, samples], join="inner")).astype(float)
    real = both[: len(data)]
    scores = ((both - real.mean()) / real.std().where(real.std() > 0)).fillna(0).to_numpy()
    return scores[: len(data)], scores[len(data) :]


@ordinary_torch()
def principal_components(data: Any, samples: Any) -> Any:
    """Data and samples on the data's first two principal components, where a missing mode shows.

    Both have shape (rows, units). At most 5,000 rows of each are drawn. Two DataFrames are matched by
    column name and standardised, and may hold text and gaps.
    """
    if is_frame(data) and is_frame(samples):
        data, samples = _standardized(data, samples)
    real, drawn = _some(data, "data"), _some(samples, "samples")
    if real.shape[1] != drawn.shape[1] or min(real.shape) < 2:
        raise ValueError(
            f"data has shape {tuple(real.shape)} and samples {tuple(drawn.shape)}. They need the same "
            "units, and the data two rows and two units at least."
        )
    centre = real.mean(0)
    directions = singular_vectors((real - centre).T, 2).T
    figure, axes = subplots(1, 3, (12, 4))
    points = {"data": (real - centre) @ directions, "samples": (drawn - centre) @ directions}
    both = torch.cat(list(points.values()))
    for label, scores in points.items():
        axes[0, 0].scatter(*scores.T, s=6, alpha=0.5, linewidths=0, label=label)
        for k, panel in enumerate(axes[0, 1:]):
            span = float(both[:, k].min()), float(both[:, k].max())
            panel.hist(scores[:, k].numpy(), 40, range=span, density=True, alpha=0.5)
            panel.set(xlabel=f"component {k + 1}", ylabel="density")
    axes[0, 0].set(xlabel="component 1", ylabel="component 2")
    axes[0, 0].legend(markerscale=3)
    return figure


def _gray_code(levels: Sequence[int]) -> Tensor:
    """Every combination of levels, in an order in which neighbours differ in one unit."""
    codes: list[list[int]] = [[]]
    for count in reversed(levels):
        codes = [[level, *code] for level in range(count) for code in codes[:: -1 if level % 2 else 1]]
    return torch.tensor(codes, dtype=torch.long)


def _discrete_landscape(machine: Machine, temperature: float, figure: Any, panel: Any) -> None:
    levels = machine.visible.levels or ()
    half = len(levels) // 2
    down, across = _gray_code(levels[:half]), _gray_code(levels[half:])
    lines = (torch.cat([code.expand(len(across), -1), across], 1) for code in down)
    energy = temperature * torch.stack([machine.free_energy(machine.visible.from_levels(x)) for x in lines])
    figure.colorbar(panel.imshow(energy.numpy(), cmap="viridis", aspect="auto"), label="free energy")
    for axis, codes, first in ((panel.yaxis, down, 0), (panel.xaxis, across, half)):
        labels = ["".join(map(str, code)) for code in codes.tolist()] if len(codes) <= _MOST_LABELS else []
        axis.set_ticks(range(len(labels)), labels, family="monospace", fontsize="small")
        axis.set_label_text(f"units {first} to {first + codes.shape[1] - 1}" if codes.shape[1] else "")
    panel.tick_params("x", rotation=90)


def _real_landscape(machine: Machine, temperature: float, figure: Any, panel: Any) -> None:
    with own_random_numbers(machine.weight.device):
        v = settled(machine, dispersed(machine, 512), 100)
    margin = 0.1 * (v.amax(0) - v.amin(0))
    axes = [torch.linspace(*ends, _GRID).to(v) for ends in zip(v.amin(0) - margin, v.amax(0) + margin)]
    energy = temperature * machine.free_energy(torch.stack(torch.meshgrid(*axes, indexing="xy"), -1))
    if len(axes) == 1:
        panel.plot(axes[0], energy)
        panel.set(xlabel="unit 0", ylabel="free energy")
    else:
        top = energy.quantile(0.6).clamp(min=energy.min() + 1)  # the far corners would flatten the valleys
        contours = panel.contourf(*axes, energy, torch.linspace(energy.min(), top, 21), extend="max")
        figure.colorbar(contours, label="free energy", format="%.1f")
        panel.set(xlabel="unit 0", ylabel="unit 1")


@ordinary_torch()
def energy_landscape(model: RBM | RBMDistribution) -> Any:
    """The free energy of every visible state of a small model. Dark is low, and so probable.

    Discrete states lie on a grid in Gray-code order, so neighbouring cells differ in one unit. One or two
    Gaussian units give a curve or a contour map.

    >>> from pyro_rbm import RBM
    >>> energy_landscape(RBM(5, 3)).axes[0].images[0].get_size()
    (4, 8)
    """
    machine = machine_of(model).map(Tensor.cpu)
    real = machine.visible.size <= 2 and all(part.continuous for part in machine.visible.parts)
    if not real and state_count(machine.visible) > _MOST_STATES:
        raise ValueError(
            f"A landscape needs at most {_MOST_STATES:,} visible states, or one or two Gaussian units, and "
            f"this model has {machine.visible}. Use principal_components for a larger one."
        )
    figure, axes = subplots(1, 1, (6.5, 5))
    (_real_landscape if real else _discrete_landscape)(machine, model.temperature, figure, axes[0, 0])
    return figure
