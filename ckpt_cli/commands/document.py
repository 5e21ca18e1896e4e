"""The blocks that a result is described in. They hold plain text; each renderer escapes it in its own way."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import NamedTuple, TypeVar

from ckpt_cli.core.errors import Problem
from ckpt_cli.core.folding import fold
from ckpt_cli.core.formatting import counted

T = TypeVar("T")
SPARKS = "▁▂▃▄▅▆▇█"
_LONGEST_SPARKLINE = 24


class Tone(Enum):
    PLAIN = "plain"
    STRONG = "strong"
    GOOD = "good"
    BAD = "bad"
    WARNING = "warning"
    NOTE = "note"
    QUIET = "quiet"


class Heading(NamedTuple):
    text: str
    tone: Tone = Tone.PLAIN


class Paragraph(NamedTuple):
    text: str
    tone: Tone = Tone.PLAIN


class Message(NamedTuple):
    """What a log is searched for, so it is wrapped only on a terminal. The tone is the label's, if it has one."""

    label: str
    text: str
    tone: Tone = Tone.PLAIN


class Headline(NamedTuple):
    sentences: Sequence[str]
    is_good: bool


class Facts(NamedTuple):
    rows: Sequence[tuple[str, str]]


class Code(NamedTuple):
    """Something to paste, which is never wrapped."""

    lines: Sequence[str]


class Cell(NamedTuple):
    text: str
    tone: Tone = Tone.PLAIN
    guide: str = ""
    """The lines that lead to it in a tree."""


Row = Sequence[str | Cell]


class Table(NamedTuple):
    """A column whose title starts with ">" holds numbers."""

    columns: Sequence[str]
    rows: Sequence[Row]

    @property
    def titles(self) -> list[str]:
        return [column.removeprefix(">") for column in self.columns]

    @property
    def is_number(self) -> list[bool]:
        return [column.startswith(">") for column in self.columns]

    def cells(self) -> list[list[Cell]]:
        return [[Cell(each) if isinstance(each, str) else each for each in row] for row in self.rows]


class Bar(NamedTuple):
    label: str
    share: float
    value: str
    tone: Tone = Tone.PLAIN


class Chart(NamedTuple):
    bars: Sequence[Bar]


class Curve(NamedTuple):
    label: str
    steps: Sequence[int]
    values: Sequence[float | None]

    @property
    def finite(self) -> list[float]:
        return [value for value in self.values if value is not None and math.isfinite(value)]

    def thinned(self, most: int) -> Curve:
        """With at most that many points, each the mean of its neighbours. One NaN among them shows."""
        size = math.ceil(len(self.values) / most) or 1
        starts = range(0, len(self.values), size)
        groups = ([value for value in self.values[at : at + size] if value is not None] for at in starts)
        return Curve(self.label, self.steps[::size], [sum(each) / len(each) if each else None for each in groups])

    def sparkline(self, from_zero: bool) -> str:
        curve = self.thinned(_LONGEST_SPARKLINE)
        low, high = 0 if from_zero else min(curve.finite, default=0), max(curve.finite, default=0)
        scale = (len(SPARKS) - 1) / (high - low) if high > low else 0
        return "".join(
            "." if each is None else SPARKS[round((each - low) * scale)] if math.isfinite(each) else "!"
            for each in curve.values
        )


class Plot(NamedTuple):
    """A page draws each curve, or all as one heat map. Elsewhere it is a table of sparklines."""

    title: str
    axis: str
    curves: Sequence[Curve]
    is_heat_map: bool = False

    def table(self) -> Table:
        rows: list[Row] = []
        for curve in self.curves:
            known = [f"{value:.4g}" for value in curve.values if value is not None] or ["-"]
            rows.append([curve.label, known[0], Cell(curve.sparkline(self.is_heat_map), Tone.NOTE), known[-1]])
        return Table([self.title, ">First", f"By {self.axis}", ">Last"], rows)


Block = Plot | Heading | Paragraph | Message | Headline | Facts | Code | Table | Chart
Document = Iterator[Block]


class Detail(NamedTuple):
    """How much is shown. `rows` is None for `--all`, which also folds and shortens nothing."""

    rows: int | None
    is_report: bool = False

    @classmethod
    def of(cls, show_all: bool, is_report: bool = False) -> Detail:
        return cls(None if show_all else 200 if is_report else 12, is_report)

    @property
    def folds(self) -> bool:
        return self.rows is not None

    def times(self, factor: int) -> Detail:
        return self._replace(rows=self.rows and self.rows * factor)

    def first(self, items: Sequence[T]) -> Sequence[T]:
        return items[: self.rows]

    def table(self, columns: Sequence[str], rows: Sequence[Row]) -> list[Block]:
        shown = self.first(rows)
        return [Table(columns, shown), *more(len(rows) - len(shown))]

    def folded_table(self, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> list[Block]:
        """Rows that differ only in the layer number of their first cell become one."""
        if self.folds:
            cells = {row[0]: tuple(row[1:]) for row in rows}
            rows = [[each.label, *cells[each.names[0]]] for each in fold(cells, cells.__getitem__)]
        return self.table(columns, rows)

    def shortened(self, text: str) -> str:
        longest = 300 if self.is_report else 200
        return f"{text[:longest]}... (see --all)" if self.folds and len(text) > longest else text


def more(count: int, noun: str = "more row") -> list[Block]:
    return [Paragraph(f"And {counted(count, noun)}; --all shows everything.", Tone.QUIET)] if count else []


def problem_messages(label: str, tone: Tone, problems: Sequence[Problem], most: int | None) -> Document:
    """A hint that several problems share is given once, after the last of them."""
    shown = problems[:most]
    last = {problem.hint: index for index, problem in enumerate(shown)}
    for index, problem in enumerate(shown):
        yield Message(label, str(problem), tone)
        if problem.hint and last[problem.hint] == index:
            yield Message("hint:", problem.hint, Tone.NOTE)
    if len(problems) > len(shown):
        yield Message(label, f"and {len(problems) - len(shown):,} more; --json lists them all", tone)
