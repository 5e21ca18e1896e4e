"""The blocks that a result is described in. They hold plain text; each renderer escapes it in its own way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TypeVar

from ckpt_cli.core.formatting import counted

T = TypeVar("T")


class Tone(Enum):
    PLAIN = "plain"
    GOOD = "good"
    BAD = "bad"
    WARNING = "warning"
    QUIET = "quiet"


@dataclass(frozen=True)
class Heading:
    text: str
    tone: Tone = Tone.PLAIN


@dataclass(frozen=True)
class Paragraph:
    text: str
    tone: Tone = Tone.PLAIN


@dataclass(frozen=True)
class Verdict:
    sentences: Sequence[str]
    is_good: bool


@dataclass(frozen=True)
class Facts:
    """Labels with values, such as paths, that are never wrapped."""

    rows: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Command:
    """Something to paste."""

    text: str


@dataclass(frozen=True)
class Table:
    """A column whose title starts with ">" holds numbers."""

    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Bar:
    label: str
    share: float
    value: str
    tone: Tone = Tone.PLAIN


@dataclass(frozen=True)
class Chart:
    bars: Sequence[Bar]


Block = Heading | Paragraph | Verdict | Facts | Command | Table | Chart


@dataclass(frozen=True)
class Detail:
    """How much of a long list is shown."""

    rows: int | None
    folds: bool = True

    def first(self, items: Sequence[T], times: int = 1) -> Sequence[T]:
        return items if self.rows is None else items[: self.rows * times]

    def table(self, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> list[Block]:
        shown = self.first(rows)
        return [Table(columns, shown), *more(len(rows) - len(shown))]


IN_TERMINAL = Detail(12)
IN_REPORT = Detail(200)
EVERYTHING = Detail(None, folds=False)


def more(count: int, noun: str = "more row") -> list[Block]:
    return [Paragraph(f"And {counted(count, noun)}; --all shows everything.", Tone.QUIET)] if count else []
