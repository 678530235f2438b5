"""What `diagnose` found, for a terminal and for a notebook."""

import math
import textwrap
from dataclasses import dataclass, field
from html import escape
from typing import NamedTuple

_WIDTH = 100
_HEADER = ("series", "mean", "sd", "R-hat", "nested R-hat", "ESS", "tau (sweeps)", "failed checks")


class SeriesReport(NamedTuple):
    """One series over the kept draws. `rhat` and `ess` are ArviZ's, and `time` is in sweeps."""

    mean: float
    sd: float
    rhat: float
    nested_rhat: float
    ess: float
    time: float
    failed: tuple[str, ...]

    def cells(self) -> list[str]:
        formats = (".4g", ".3g", ".3f", ".3f", ",.0f", ",.1f")
        numbers = (self.mean, self.sd, self.rhat, self.nested_rhat, self.ess, self.time)
        shown = ["-" if math.isnan(x) else format(x, spec) for x, spec in zip(numbers, formats)]
        return [*shown, ", ".join(self.failed)]


@dataclass(frozen=True, repr=False)
class Report:
    """The verdict of `diagnose`. Print it, or show it in a notebook. It is true only if `converged`.

    Attributes:
        converged: Whether the kept draws passed every check. It is False if the run cannot tell.
        burn_in: The sweeps that the chains need from their starts, or None if the run does not show it.
        autocorrelation_time: The sweeps for one effective draw of the slowest series. Only a lower bound
            unless the chains have converged.
        thinning: The `sweeps=` that would make draws nearly independent, or None unless they have converged.
        problems: What went wrong, in words.
        advice: What to do now.
        series: The figures for each series.
        stuck_units: For each site, the units that chains hold fixed although they should move.
        saturated_units: Those whose conditional is always near certainty, which is harmless.
        notes: Further facts, in words.
    """

    converged: bool
    run: str
    advice: str
    burn_in: int | None = None
    autocorrelation_time: float | None = None
    thinning: int | None = None
    problems: list[str] = field(default_factory=list)
    series: dict[str, SeriesReport] = field(default_factory=dict)
    stuck_units: dict[str, list[int]] = field(default_factory=dict)
    saturated_units: dict[str, list[int]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.converged

    @property
    def headline(self) -> str:
        return f"{'Converged' if self.converged else 'Not converged'}: {self.run}."

    def _lines(self) -> list[tuple[str, str]]:
        lines = [("Problem", problem) for problem in self.problems]
        lines.append(
            (
                "Burn-in",
                "not known from this run" if self.burn_in is None else f"about {sweeps(self.burn_in)}",
            )
        )
        if self.autocorrelation_time is not None:
            bound = "about" if self.burn_in is not None or self.converged else "at least"
            lines.append(
                ("Mixing", f"one effective draw takes {bound} {sweeps(round(self.autocorrelation_time))}")
            )
        return [*lines, *(("Note", note) for note in self.notes), ("Next", self.advice)]

    def _table(self) -> list[list[str]]:
        return (
            [list(_HEADER), *([name, *row.cells()] for name, row in self.series.items())]
            if self.series
            else []
        )

    def __repr__(self) -> str:
        text = [self.headline, ""]
        for label, line in self._lines():
            text.append(
                textwrap.fill(line, _WIDTH, initial_indent=f"  {label:<9}", subsequent_indent=" " * 11)
            )
        rows = self._table()
        widths = [max(map(len, column)) for column in zip(*rows)]
        text += [""] * bool(rows)
        for name, *numbers, failed in rows:
            cells = [
                name.ljust(widths[0]),
                *(x.rjust(width) for x, width in zip(numbers, widths[1:])),
                failed,
            ]
            text.append("  " + "  ".join(cells).rstrip())
        return "\n".join(text)

    def _repr_html_(self) -> str:
        left = ' style="text-align: left"'
        lines = "".join(
            f"<tr><th{left}>{label}</th><td{left}>{escape(x)}</td></tr>" for label, x in self._lines()
        )
        rows = "".join(
            "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
            for row, tag in zip(self._table(), ["th", *["td"] * len(self.series)])
        )
        colour = "#2e8540" if self.converged else "#d1495b"
        return (
            f'<div style="border-left: 4px solid {colour}; padding-left: 1em">'
            f"<p><strong>{escape(self.headline)}</strong></p><table>{lines}</table><table>{rows}</table></div>"
        )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def sweeps(count: int) -> str:
    return counted(count, "sweep")
