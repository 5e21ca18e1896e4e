"""Blocks as lines for a terminal, or for the pipe that stands in its place."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console

from ckpt_cli.commands.document import (
    SPARKS,
    Block,
    Cell,
    Chart,
    Code,
    Facts,
    Heading,
    Headline,
    Message,
    Paragraph,
    Plot,
    Table,
    Tone,
)
from ckpt_cli.commands.render.text import Wrapper, safe

_STYLES = {
    Tone.PLAIN: "",
    Tone.STRONG: "bold",
    Tone.GOOD: "green",
    Tone.BAD: "red",
    Tone.WARNING: "yellow",
    Tone.NOTE: "cyan",
    Tone.QUIET: "dim",
}
_GAP = "  "
_EIGHTHS = " ▏▎▍▌▋▊▉"
_ASCII = str.maketrans("├└│─█" + _EIGHTHS[1:] + SPARKS[:-1], "|`|-########" + "_,-~=+*")
_GUIDE_BELOW = str.maketrans("├└─", "│  ")
_SHORTEST_BAR, _LONGEST_BAR = 12, 60
_NARROWEST_NAMES = 8


class Terminal:
    def __init__(self, stream: TextIO, paths: Sequence[str] = ()) -> None:
        """`paths` may occur in the text, and are not to be broken at their spaces."""
        self.console = Console(file=stream, color_system=None if os.environ.get("NO_COLOR") else "auto")
        self._is_read_by_a_person = stream.isatty()
        self._wrapper = Wrapper(paths)
        self._width = self.console.width
        self._drawing = _ASCII if self.console.options.ascii_only else {}

    def text(self, blocks: Iterable[Block]) -> str:
        lines: list[str] = []
        indent, previous = "", None
        for block in blocks:
            starts_section = isinstance(block, Heading | Headline)
            ends_table = isinstance(previous, Table) and isinstance(block, Facts)
            if lines and (starts_section or ends_table or isinstance(previous, Headline)):
                lines.append("")
            indent = "" if starts_section else indent
            lines += (indent + line for line in self._block(block, self._width - len(indent)))
            indent, previous = _GAP if isinstance(block, Heading) else indent, block
        return "".join(f"{line.rstrip(' ')}\n" for line in lines)

    def _block(self, block: Block, width: int) -> Iterator[str]:
        match block:
            case Heading(text, tone):
                yield from self._wrapped(text, width, f"bold {_STYLES[tone]}")
            case Paragraph(text, tone):
                yield from self._wrapped(text, width, _STYLES[tone])
            case Headline(sentences, is_good):
                for index, sentence in enumerate(sentences):
                    yield from self._wrapped(sentence, width, "" if index else "bold green" if is_good else "bold red")
            case Message():
                yield from self._message(block, width)
            case Facts(rows):
                margin = max(len(label) for label, _ in rows) + len(_GAP)
                for label, value in rows:
                    labels = [self._painted(label.ljust(margin), "dim")]
                    lines = self._wrapped(value, width - margin)
                    yield from map("".join, zip_longest(labels, lines, fillvalue=" " * margin))
            case Code(code):
                yield from (_GAP + self._painted(safe(line), "cyan") for line in code)
            case Table():
                yield from self._table(block, width)
            case Plot():
                yield from (line.translate(self._drawing) for line in self._table(block.table(), width))
            case Chart():
                yield from self._chart(block, width)

    def _painted(self, text: str, style: str) -> str:
        return self.console.get_style(style).render(text) if style and self.console.color_system else text

    def _wrapped(self, text: str, width: int, style: str = "") -> list[str]:
        return [self._painted(line, style) for line in self._wrapper.lines(safe(text), width, width)]

    def _message(self, message: Message, width: int) -> Iterator[str]:
        style = _STYLES[message.tone]
        lead, room = "", width
        if message.label:
            lead, room, style = self._painted(message.label, f"bold {style}") + " ", room - len(message.label) - 1, ""
        for index, text in enumerate(map(safe, message.text.split("\n"))):
            # A later line that is no sentence belongs to a file, which is there to be copied.
            wraps = self._is_read_by_a_person and (index == 0 or text[:1].isupper())
            for line in self._wrapper.lines(text, room, width - len(_GAP)) if wraps else [text]:
                yield lead + self._painted(line, style)
                lead, room = _GAP, width - len(_GAP)

    def _chart(self, chart: Chart, width: int) -> Iterator[str]:
        """Bars take the width that the labels leave."""
        taken = max(cell_len(safe(bar.label)) for bar in chart.bars) + max(len(bar.value) for bar in chart.bars)
        longest = max(_SHORTEST_BAR, min(_LONGEST_BAR, width - taken - 2 * len(_GAP)))
        rows = []
        for label, share, value, tone in chart.bars:
            whole, rest = divmod(max(round(min(share, 1) * longest * 8), share > 0), 8)
            bar = ("█" * whole + _EIGHTHS[rest].strip()).translate(self._drawing)
            colour = Tone.NOTE if tone is Tone.PLAIN else tone
            rows.append([Cell(label, tone) if tone is Tone.QUIET else label, Cell(value, tone), Cell(bar, colour)])
        return self._table(Table(["", ">", ""], rows), width)

    def _table(self, table: Table, width: int) -> Iterator[str]:
        """Rich's tables cut a name in mid-word, or drop digits, when the columns do not fit."""
        is_number, has_titles = table.is_number, any(table.titles)
        rows = [[Cell(title, Tone.QUIET) for title in table.titles]] if has_titles else []
        rows += [[Cell(safe(cell.text), cell.tone, cell.guide) for cell in row] for row in table.cells()]
        widths = self._widths(rows, is_number, width)
        for index, row in enumerate(rows):
            columns = [self._cell(cell, room) for cell, room in zip(row, widths, strict=True)]
            if len(columns[0]) > 2 or max(map(_length, columns[0])) > widths[0]:
                # Beside many numbers a name would be cut into ribbons, so it runs above them.
                name = self._cell(row[0], width)
                beside = name.pop() if _length(name[-1]) <= widths[0] else Cell("", guide=_below(row[0]))
                columns[0] = [beside]
                yield from (self._padded(line, 0, is_number=False) for line in name)
            for line in zip_longest(*columns, fillvalue=Cell("")):
                yield _GAP.join(map(self._padded, line, widths, is_number))
            if has_titles and index == 0:
                rule = "─" * min(width, sum(each + len(_GAP) for each in widths if each) - len(_GAP))
                yield self._painted(rule.translate(self._drawing), "dim")

    def _widths(self, rows: Sequence[Sequence[Cell]], is_number: Sequence[bool], width: int) -> list[int]:
        """The widest columns of text give way first, each as far as its longest word."""
        columns = list(zip(*rows, strict=True))
        widths = [max(map(_length, column)) for column in columns] or [0]
        excess = sum(each + len(_GAP) for each in widths if each) - len(_GAP) - width
        if excess <= 0:
            return widths
        least = {
            index: max(len(cell.guide + _GAP) + self._wrapper.narrowest(cell.text) for cell in column)
            for index, column in enumerate(columns)
            if not is_number[index]
        }
        while excess and (giving := [index for index in least if widths[index] > least[index]]):
            widths[max(giving, key=widths.__getitem__)] -= 1
            excess -= 1
        widths[0] = max(widths[0] - excess, min(widths[0], _NARROWEST_NAMES))
        return widths

    def _cell(self, cell: Cell, width: int) -> list[Cell]:
        room = width - len(cell.guide)
        first, *rest = self._wrapper.lines(cell.text, room, room - len(_GAP))
        return [Cell(first, cell.tone, cell.guide), *(Cell(line, cell.tone, _below(cell)) for line in rest)]

    def _padded(self, cell: Cell, width: int, is_number: bool) -> str:
        padding = " " * (width - _length(cell))
        text = self._painted(cell.guide.translate(self._drawing), "dim") + self._painted(cell.text, _STYLES[cell.tone])
        return padding + text if is_number else text + padding


def _length(cell: Cell) -> int:
    return cell_len(cell.guide + cell.text)


def _below(cell: Cell) -> str:
    """The guide of a cell's later lines."""
    return cell.guide.translate(_GUIDE_BELOW) + _GAP
