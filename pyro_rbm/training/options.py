"""The settings of `fit`, and the recipe that fills in those that the user leaves open."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from difflib import get_close_matches
from typing import Any

import torch
from torch.optim import Optimizer

from .._util.checks import positive_count
from ..core.machine import Machine
from ..data.arrays import is_frame
from .negative import Equilibrium, NegativePhase, Redrawn


@dataclass(frozen=True)
class FitOptions:
    """The keyword arguments of `fit`. None means that it is chosen from the model and the data.

    Attributes:
        method: `Equilibrium()`, or a negative phase for plain gradient steps: `CD(k)`, `PCD(k)`, `Tempered(...)` or
            `Redrawn(...)`. The default is the first, or the last if an option or the model needs plain steps.
        epochs: The passes over the data. Without a budget, `Equilibrium` runs until it has converged.
        updates: The budget in updates, instead of `epochs`.
        batch_size: The rows in an update, over all ranks. A `DataLoader` has its own.
        learning_rate: The rate at the start. With your own `optimizer`, the default is that optimiser's.
        schedule: `"linear"`, which falls to zero, `"constant"`, or a function from the share of the budget
            spent to a factor on the rate.
        optimizer: A function from a list of tensors to a torch optimiser, such as `torch.optim.SGD`. By
            default, Adam.
        weight_decay: The weight of the penalty ½‖W‖² against the mean log-likelihood.
        centring: Whether to optimise in centred coordinates.
        sparsity: A target for the mean activity of each hidden unit.
        sparsity_cost: The strength of the pull towards it.
        sample_weight: A weight for each row. Rows are drawn in proportion to it. A Series is matched to a
            DataFrame's rows by index.
        hidden: Observed hidden values for each row, with NaN where there are none. They are matched likewise.
        validation: Held-out rows. The model with their best log-likelihood is the one that is kept.
        patience: Stop after this many reports in a row that show overfitting. None never stops early.
        callbacks: Functions `(rbm, history)` called at each report. One that returns True stops the run.
        checkpoint: A file to save the run to as it goes, and to resume from if it exists.
        progress: Whether to show a progress bar.
    """

    method: Equilibrium | NegativePhase | None = None
    epochs: int | None = None
    updates: int | None = None
    batch_size: int = 100
    learning_rate: float | None = None
    schedule: str | Callable[[float], float] = "linear"
    optimizer: Callable[..., Optimizer] | None = None
    weight_decay: float | None = None
    centring: bool = True
    sparsity: float | None = None
    sparsity_cost: float = 1.0
    sample_weight: Any = None
    hidden: Any = None
    validation: Any = None
    patience: int | None = 10
    callbacks: Sequence[Callable[..., Any]] = ()
    checkpoint: str | os.PathLike[str] | None = None
    progress: bool = True
    open_ended: bool = field(default=False, repr=False, kw_only=True)

    @staticmethod
    def of(given: dict[str, Any]) -> "FitOptions":
        names = [field.name for field in fields(FitOptions) if field.repr]
        for name in given.keys() - set(names):
            close = get_close_matches({"lr": "learning_rate", "k": "method"}.get(name, name), names, 1)
            raise TypeError(
                f"fit has no option {name!r}. "
                + (f"Did you mean {close[0]!r}?" if close else f"It has {names}.")
            )
        return FitOptions(**given)

    def __post_init__(self) -> None:
        for name in ("epochs", "updates", "batch_size", "patience"):
            if getattr(self, name) is not None:
                positive_count(getattr(self, name), name)
        for name in ("learning_rate", "weight_decay", "sparsity_cost"):
            if not 0 <= (getattr(self, name) or 0) < math.inf:
                raise ValueError(
                    f"{name} must be a finite number of at least 0, not {getattr(self, name)!r}."
                )
        if self.epochs and self.updates:
            raise ValueError("Give the budget as epochs or as updates, not both.")
        if not isinstance(self.method, Equilibrium | NegativePhase | None):
            raise TypeError(
                f"method must be Equilibrium(), CD(k), PCD(k), Tempered(...) or Redrawn(...), not {self.method!r}."
            )
        if not callable(self.schedule) and self.schedule not in ("linear", "constant"):
            raise ValueError(f"schedule must be 'linear', 'constant' or a function, not {self.schedule!r}.")
        if self.optimizer is not None and not callable(self.optimizer):
            raise TypeError(
                "optimizer must make an optimiser from a list of tensors, as torch.optim.SGD does."
            )
        if self.sparsity is not None and not 0 < self.sparsity < 1:
            raise ValueError(f"sparsity is a mean activity between 0 and 1, not {self.sparsity!r}.")

    def aligned(self, data: Any) -> "FitOptions":
        """These options with a Series or DataFrame of weights or hidden values put in the order of a frame's rows."""
        changes = {}
        for name in ("sample_weight", "hidden"):
            given = getattr(self, name)
            if not (is_frame(data) and hasattr(given, "reindex")):
                continue
            if not given.index.equals(data.index):
                if not (given.index.is_unique and data.index.isin(given.index).all()):
                    raise ValueError(
                        f"{name} is matched to the data by index, so its index must have each label of the data's "
                        f"once. To match them by position, pass {name}.to_numpy()."
                    )
                given = given.reindex(data.index)
            changes[name] = given.to_frame() if name == "hidden" and given.ndim == 1 else given
        return replace(self, **changes)

    def facts(self) -> dict[str, Any]:
        """What a checkpoint and the ranks compare, to know that they belong to the same run."""
        names = "method updates learning_rate weight_decay centring sparsity sparsity_cost"
        return {
            "optimizer": repr(self.optimizer([torch.zeros(1)])) if self.optimizer else None,
            "schedule": [float(self.rate_factor(spent)) for spent in (0.0, 0.3, 0.9)],
            **{name: repr(getattr(self, name)) for name in names.split()},
        }

    def rate_factor(self, spent: float) -> float:
        return self.schedule(spent) if callable(self.schedule) else 1 - spent * (self.schedule == "linear")

    def completed(self, machine: Machine, rows: float, updates_per_epoch: int) -> "FitOptions":
        """These options with the recipe's choices for whatever is None, and the budget in updates."""
        given, size = self.updates or (self.epochs or 0) * updates_per_epoch, machine.weight.numel()
        if isinstance(self.method, Equilibrium):
            updates = given or min(max(int(rows), 4000), 30_000, max(int(5e9 / size), 2000))
            rate = 1.0 if self.learning_rate is None else self.learning_rate
            return replace(self, epochs=None, updates=updates, learning_rate=rate, open_ended=not given)
        updates = given or min(max(int(1.2 * rows), 4000), 60_000, max(int(2.4e10 / size), 5000))
        # Adam moves all of a unit's weights at once, and Gaussian inputs are dense, so many of them need a low rate.
        # A long run needs no haste, and a high rate would only strand it in a worse local maximum.
        real = len(machine.visible.continuous_rows)
        rate = min(0.08 / machine.hidden.width**0.5, 0.05 / (real + 1) ** 0.5, 2 / updates**0.5, 0.02)
        return replace(
            self,
            method=self.method or Redrawn(every=max(updates // 200, 25)),
            epochs=None,
            updates=updates,
            learning_rate=rate
            if self.learning_rate is None and self.optimizer is None
            else self.learning_rate,
            weight_decay=min(4 / rows, 0.005) if self.weight_decay is None else self.weight_decay,
        )
