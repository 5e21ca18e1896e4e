"""Blocks as GitHub-flavoured Markdown, for a job summary or a comment on a pull request."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ckpt_cli.commands.document import Block, Code, Facts, Heading, Headline, Message, Paragraph, Plot, Table
from ckpt_cli.commands.render.text import safe

_BAR_WIDTH = 30
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
# An underscore inside a word does nothing. A colon, "www." and "@" could start a link.
_ACTIVE = re.compile(r"[\\`*\[\]|~$#!&<>@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|^[-+=]|(?<=\d)[.)](?=\s)", re.I)


def markdown(title: str, blocks: Iterable[Block]) -> str:
    return "\n\n".join([f"# {_escaped(title)}", *map(_block, blocks)]) + "\n"


def _escaped(text: str) -> str:
    return _ACTIVE.sub(lambda match: _ENTITIES.get(match[0], f"\\{match[0]}"), safe(text).strip())


def _block(block: Block) -> str:
    if isinstance(block, Heading):
        return f"## {_escaped(block.text)}"
    if isinstance(block, Headline):
        first, *rest = map(_escaped, block.sentences)
        return " ".join([f"**{first}**", *rest])
    if isinstance(block, Paragraph):
        return _escaped(block.text)
    if isinstance(block, Facts):
        return "\n".join(f"- **{_escaped(label)}**: {_escaped(value)}" for label, value in block.rows)
    if isinstance(block, Message):
        label, (first, *rest) = _escaped(block.label), block.text.split("\n")
        return "\n\n".join([f"**{label}** " * bool(label) + _escaped(first), *([_block(Code(rest))] if rest else [])])
    if isinstance(block, Code):
        return "\n".join(f"    {safe(line)}" for line in block.lines)
    if isinstance(block, Table | Plot):
        return _table(block.table() if isinstance(block, Plot) else block)
    bars = [(bar.label, bar.value, "█" * max(round(bar.share * _BAR_WIDTH), bar.share > 0)) for bar in block.bars]
    return _table(Table(["", ">", ""], bars))


def _table(table: Table) -> str:
    lines = [
        [_escaped(title) for title in table.titles],
        ["--:" if is_number else "---" for is_number in table.is_number],
        *([_escaped(cell.text) for cell in row] for row in table.cells()),
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
