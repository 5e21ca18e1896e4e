"""Blocks as GitHub-flavoured Markdown, for a job summary or a comment on a pull request."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from ckpt_cli.commands.output import safe
from ckpt_cli.commands.report.document import Block, Command, Facts, Heading, Paragraph, Table, Verdict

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
    if isinstance(block, Verdict):
        first, *rest = map(_escaped, block.sentences)
        return " ".join([f"**{first}**", *rest])
    if isinstance(block, Paragraph):
        return _escaped(block.text)
    if isinstance(block, Facts):
        return "\n".join(f"- **{_escaped(label)}**: {_escaped(value)}" for label, value in block.rows)
    if isinstance(block, Command):
        return f"    {safe(block.text)}"
    if isinstance(block, Table):
        return _table(block.columns, block.rows)
    bars = [(bar.label, bar.value, "█" * max(round(bar.share * _BAR_WIDTH), bar.share > 0)) for bar in block.bars]
    return _table(["", ">", ""], bars)


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [
        [_escaped(title.removeprefix(">")) for title in columns],
        ["--:" if title.startswith(">") else "---" for title in columns],
        *([_escaped(cell) for cell in row] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
