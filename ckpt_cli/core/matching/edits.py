"""The `--rename` rules that could turn one key into another."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ckpt_cli.core.names import INDEX, without_wrappers


@dataclass(frozen=True)
class Edit:
    """`old` and `new` are the dotted segments that go and come, for people; either may be empty."""

    pattern: str
    replacement: str
    old: str
    new: str

    @property
    def rule(self) -> str:
        return f"{self.pattern}={self.replacement}"

    @cached_property
    def _compiled(self) -> re.Pattern[str]:
        return re.compile(self.pattern)

    def moves(self, names: Sequence[str]) -> dict[str, str]:
        """The new name of each of `names` that it changes."""
        substitute, replacement = self._compiled.sub, self.replacement
        return {name: substitute(replacement, name) for name in filter(self._compiled.search, names)}

    @property
    def is_wrapper(self) -> bool:
        return without_wrappers(_dotted(self.old)) == without_wrappers(_dotted(self.new))

    @property
    def description(self) -> str:
        old, new = (text if self.renumbers else INDEX.sub("N", text) for text in (self.old, self.new))
        if old and new:
            return f"`{old}` is renamed to `{new}`"
        return f"`{self.old}.` is removed" if old else f"`{self.new}.` is added"

    @property
    def renumbers(self) -> bool:
        return bool(self.old and self.new) and INDEX.findall(self.old) != INDEX.findall(self.new)


def _dotted(segments: str) -> str:
    return f"{segments}." if segments else ""


def unwrappings(wrapper: str) -> list[Edit]:
    """Rules that remove `wrapper`: the plainest first, and last the one that finds it at any depth."""
    spelled = re.escape(f"{wrapper}.")
    forms = [(f"^{spelled}", ""), (rf"\.{spelled}", "."), (f"(?<![^.]){spelled}", "")]
    return [Edit(pattern, replacement, wrapper, "") for pattern, replacement in forms]


def edits_between(source: str, target: str) -> Iterator[Edit]:
    """Rules for the segments that differ, from the most general to one that spells out the whole path."""
    one, other = source.split("."), target.split(".")
    tail = _shared(one[::-1], other[::-1])
    head = _shared(one[: len(one) - tail], other[: len(other) - tail])
    before, old, new = one[:head], one[head : len(one) - tail], other[head : len(other) - tail]
    after = one[len(one) - tail :]
    contexts: list[tuple[list[str], list[str], bool]] = []
    if before and old:
        contexts.append(([], [], False))
    if len(before) > 1:
        contexts.append((before[-1:], [], False))
    if before and after and not old:
        contexts.append(([], after[:1], False))
    contexts.append((before, [], True))
    if after:
        contexts.append((before, after[:1], True))
    for left, right, is_anchored in contexts:
        pattern, replacement = _spelled([*left, *old, *right], [*left, *new, *right])
        is_last = len(right) == len(after)
        pattern = ("^" if is_anchored else r"\.") + pattern + ("$" if is_last else r"\." * bool(pattern))
        replacement = "." * (not is_anchored) + replacement + "." * (bool(replacement) and not is_last)
        edit = Edit(pattern, replacement.removesuffix(".") if is_last else replacement, ".".join(old), ".".join(new))
        # A rule is split at its last "=", so a replacement cannot hold one.
        if "=" not in replacement and edit.moves([source]).get(source) == target:
            yield edit


def _shared(one: Sequence[str], other: Sequence[str]) -> int:
    differing = (index for index, (left, right) in enumerate(zip(one, other, strict=False)) if left != right)
    return next(differing, min(len(one), len(other)))


def _spelled(old: Sequence[str], new: Sequence[str]) -> tuple[str, str]:
    """A pattern and its replacement. Layer numbers that both have are carried over, whatever they are."""
    carried = [part for part in old if INDEX.fullmatch(part)]
    if carried != [part for part in new if INDEX.fullmatch(part)]:
        return re.escape(".".join(old)), ".".join(new).replace("\\", r"\\")
    groups = iter(range(1, len(carried) + 1))
    pattern = r"\.".join(r"(\d+)" if part in carried else re.escape(part) for part in old)
    return pattern, ".".join(f"\\{next(groups)}" if part in carried else part.replace("\\", r"\\") for part in new)
