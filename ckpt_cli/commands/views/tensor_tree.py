"""A state dict as a tree, with runs of layers that are alike folded into one branch."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property

from ckpt_cli.commands.document import Cell, Row, Tone
from ckpt_cli.core.folding import fold

_DEEPEST = 24


class _Branch:
    def __init__(self) -> None:
        self.details: tuple[str, ...] = ()
        self.children: dict[str, _Branch] = {}

    @cached_property
    def outline(self) -> Hashable:
        return self.details, tuple((name, child.outline) for name, child in self.children.items())

    def folded(self) -> list[tuple[str, _Branch]]:
        folds = fold(self.children, lambda name: self.children[name].outline)
        return [(each.label, self.children[each.names[0]]) for each in folds]


def tree_rows(rows: Sequence[Sequence[str]]) -> list[Row]:
    """Each of `rows` is a dotted name and three details."""
    root = _Branch()
    for name, *details in rows:
        branch = root
        for part in name.split(".", _DEEPEST):
            branch = branch.children.setdefault(part, _Branch())
        branch.details = tuple(details)
    return list(_rows(root, None))


def _rows(branch: _Branch, indent: str | None) -> Iterator[Row]:
    children = branch.folded()
    for position, (label, child) in enumerate(children, 1):
        while not child.details and len(only := child.folded()) == 1:
            label, child = f"{label}.{only[0][0]}", only[0][1]
        is_last = position == len(children)
        guide = "" if indent is None else indent + ("└─ " if is_last else "├─ ")
        yield [Cell(label, Tone.PLAIN if child.details else Tone.STRONG, guide), *(child.details or ("", "", ""))]
        yield from _rows(child, "" if indent is None else indent + ("   " if is_last else "│  "))
