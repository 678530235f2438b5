"""What a training run measured."""

from dataclasses import dataclass, field


@dataclass
class History:
    """Columns of equal length, with an entry for each report or iteration.

    `pandas.DataFrame(history.columns)` makes a table of it, and `plots.history` draws it.

    >>> history = History()
    >>> history.append(update=10, validation=-20.5)
    >>> history["validation"], len(history)
    ([-20.5], 1)

    Attributes:
        columns: The measurements by name.
        stopped: Why the run ended.
        critical_step: From `fit_exact`: 2 over the largest curvature where it ended. Gradient ascent with a
            longer step diverges from there.
    """

    columns: dict[str, list[float]] = field(default_factory=dict)
    stopped: str = "budget"
    critical_step: float | None = None

    def append(self, **row: float) -> None:
        for name, value in row.items():
            self.columns.setdefault(name, []).append(value)

    def __getitem__(self, name: str) -> list[float]:
        if name not in self.columns:
            raise KeyError(f"This history has no {name!r}; it has {list(self.columns)}.")
        return self.columns[name]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def __repr__(self) -> str:
        last = "".join(f", {name}={values[-1]:.6g}" for name, values in self.columns.items())
        return f"History({len(self)} entries, stopped by {self.stopped}{last})"
