"""What `diagnose` found, for a terminal and for a notebook."""

import math
import textwrap
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import partial
from html import escape
from typing import NamedTuple

_WIDTH, _NAMED = 100, 4  # characters in a line, and names in a sentence
_HEADER = ["series", "mean", "sd", "R-hat", "nested R-hat", "ESS", "tau (sweeps)", "failed checks"]
_FORMATS = [".4g", ".3g", ".3f", ".3f", ",.0f", ",.1f"]


def _html_cells(tag: str, cells: list[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in cells)


class Printable(ABC):
    """A verdict for a terminal and for a notebook: a headline, labelled sentences and tables."""

    @property
    @abstractmethod
    def headline(self) -> str: ...

    @abstractmethod
    def _lines(self) -> list[tuple[str, str]]: ...

    @abstractmethod
    def _tables(self) -> list[list[list[str]]]:
        """Rows of cells, the header first."""

    def __repr__(self) -> str:
        text = [self.headline, ""]
        wrap = partial(textwrap.fill, width=_WIDTH, subsequent_indent=" " * 11)
        text += [wrap(f"  {label:<9}{line}") for label, line in self._lines()]
        for rows in self._tables():
            first, *widths = (max(map(len, column)) for column in zip(*rows))
            text.append("")
            for name, *cells in rows:
                text.append("  ".join(["", name.ljust(first), *map(str.rjust, cells, widths)]).rstrip())
        return "\n".join(text)

    def _repr_html_(self) -> str:
        left = ' style="text-align: left"'
        tables = [[f"<th{left}>{label}</th><td{left}>{escape(x)}</td>" for label, x in self._lines()]]
        for header, *rows in self._tables():
            tables.append([_html_cells("th", header), *(_html_cells("td", row) for row in rows)])
        body = "".join(f"<table><tr>{'</tr><tr>'.join(rows)}</tr></table>" for rows in tables)
        return (
            f'<div style="border-left: 4px solid {"#2e8540" if self else "#d1495b"}; padding-left: 1em">'
            f"<p><strong>{escape(self.headline)}</strong></p>{body}</div>"
        )


class SeriesReport(NamedTuple):
    """One series over the kept draws. `rhat` is ArviZ's, `ess` is that of `summary()`, and `time` is in sweeps."""

    mean: float
    sd: float
    rhat: float
    nested_rhat: float
    ess: float
    time: float
    failed: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class Report(Printable):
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
        burn_in = "not known from this run" if self.burn_in is None else f"about {sweeps(self.burn_in)}"
        lines.append(("Burn-in", burn_in))
        if (time := self.autocorrelation_time) is not None:
            bound = "about" if self.burn_in is not None or self.converged else "at least"
            lines.append(("Mixing", f"one effective draw takes {bound} {sweeps(round(time))}"))
        return [*lines, *(("Note", note) for note in self.notes), ("Next", self.advice)]

    def _tables(self) -> list[list[list[str]]]:
        rows = [[name, *map(cell, x[:-1], _FORMATS), ", ".join(x.failed)] for name, x in self.series.items()]
        return [[_HEADER, *rows]] if rows else []


def cell(number: float, spec: str = ".3f") -> str:
    return "-" if math.isnan(number) else format(number, spec)


def listed(names: list[str]) -> str:
    shown = ", ".join(names[:_NAMED])
    return shown if len(names) <= _NAMED else f"{shown} and {len(names) - _NAMED:,} more"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def sweeps(count: int) -> str:
    return counted(count, "sweep")
