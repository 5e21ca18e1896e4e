"""A state dict as a tree, with runs of layers that are alike folded into one branch."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult

from ckpt_cli.commands.inspect_text import ENTRY_COLUMNS, entry_cells
from ckpt_cli.commands.widgets import Cell, table, text
from ckpt_cli.core.checkpoint import Entry
from ckpt_cli.core.formatting import ranges_text

_DEEPEST = 24
_MOST_ROWS = 400
_GUIDES = {False: ("├─ ", "└─ ", "│  "), True: ("|- ", "`- ", "|  ")}


@dataclass
class _Branch:
    entry: Entry | None = None
    children: dict[str, _Branch] = field(default_factory=dict)

    @cached_property
    def outline(self) -> Hashable:
        return _details(self.entry), tuple((name, child.outline) for name, child in self.children.items())

    def folded(self) -> list[tuple[str, _Branch]]:
        alike: dict[Hashable, list[str]] = {}
        for name, child in self.children.items():
            is_index = name.isascii() and name.isdecimal() and len(name) < 10 and name == str(int(name))
            alike.setdefault(child.outline if is_index else name, []).append(name)
        return [
            (names[0] if len(names) == 1 else f"{{{ranges_text(map(int, names), '..', ',')}}}", self.children[names[0]])
            for names in alike.values()
        ]


def _details(entry: Entry | None) -> tuple[str, str, str]:
    return ("", "", "") if entry is None else entry_cells(entry)


def tensor_tree(entries: Mapping[str, Entry], show_all: bool) -> Iterator[RenderableType]:
    if show_all:
        yield table(ENTRY_COLUMNS, ([name, *_details(entry)] for name, entry in entries.items()))
        return
    root = _Branch()
    for name, entry in entries.items():
        branch = root
        for part in name.split(".", _DEEPEST):
            branch = branch.children.setdefault(part, _Branch())
        branch.entry = entry
    yield _Tree(root)


class _Tree:
    def __init__(self, root: _Branch) -> None:
        self._root = root

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        rows = list(_rows(self._root, None, _GUIDES[options.ascii_only]))
        yield table(ENTRY_COLUMNS, rows[:_MOST_ROWS])
        if len(rows) > _MOST_ROWS:
            yield text(
                (f"And {len(rows) - _MOST_ROWS:,} more rows; --all shows them, and --include narrows them.", "dim")
            )


def _rows(branch: _Branch, indent: str | None, guides: tuple[str, str, str]) -> Iterator[list[Cell]]:
    children = branch.folded()
    for position, (label, child) in enumerate(children, 1):
        while child.entry is None and len(only := child.folded()) == 1:
            label, child = f"{label}.{only[0][0]}", only[0][1]
        is_last = position == len(children)
        guide = "" if indent is None else indent + guides[is_last]
        yield [text((guide, "dim"), (label, "" if child.entry else "bold")), *_details(child.entry)]
        yield from _rows(child, "" if indent is None else indent + ("   " if is_last else guides[2]), guides)
