"""Blocks as rich's renderables."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.padding import Padding

from ckpt_cli.commands import widgets
from ckpt_cli.commands.output import safe
from ckpt_cli.commands.report.document import Block, Chart, Command, Facts, Heading, Paragraph, Table, Tone, Verdict
from ckpt_cli.commands.widgets import line, text

_STYLES = {Tone.PLAIN: "", Tone.GOOD: "green", Tone.BAD: "red", Tone.WARNING: "yellow", Tone.QUIET: "dim"}
_INDENT = (0, 0, 0, 2)
_LONGEST_BAR = 60


def renderables(blocks: Iterable[Block]) -> Iterator[RenderableType]:
    for block in blocks:
        if isinstance(block, Heading):
            yield ""
            yield text((block.text, f"bold {_STYLES[block.tone]}"))
        elif isinstance(block, Verdict):
            style = "bold green" if block.is_good else "bold red"
            yield from (text((each, "" if index else style)) for index, each in enumerate(block.sentences))
            yield ""
        elif isinstance(block, Facts):
            width = max(len(label) for label, _ in block.rows)
            yield from (line((f"{label:{width}}  ", "dim"), value) for label, value in block.rows)
        elif isinstance(block, Command):
            yield line("    ", (block.text, "cyan"))
        elif isinstance(block, Paragraph):
            yield Padding(text((block.text, _STYLES[block.tone])), _INDENT, expand=False)
        elif isinstance(block, Table):
            yield Padding(widgets.table(block.columns, block.rows), _INDENT, expand=False)
        else:
            yield Padding(_Chart(block), _INDENT)


class _Chart:
    """Bars take the width that the labels leave."""

    def __init__(self, chart: Chart) -> None:
        self._bars = chart.bars

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        taken = max(cell_len(safe(bar.label)) for bar in self._bars) + max(len(bar.value) for bar in self._bars)
        width = max(12, min(_LONGEST_BAR, options.max_width - taken - 4))
        rows: list[list[widgets.Cell]] = [
            [
                text((bar.label, "dim" if bar.tone is Tone.QUIET else "")),
                text((bar.value, _STYLES[bar.tone])),
                widgets.Bar(bar.share, width, _STYLES[bar.tone] or "cyan"),
            ]
            for bar in self._bars
        ]
        grid = widgets.table(["", ">", ""], rows)
        grid.columns[2].width = width
        yield grid
