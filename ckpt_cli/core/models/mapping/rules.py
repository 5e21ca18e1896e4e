"""Rules, applied to names alone. Loading renames and then converts; saving goes the other way.

Loading leads to the names that transformers has in memory, from those of its files or of a family.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

Direction = Literal["load", "save"]
_RENAMINGS = ("WeightRenaming", "PrefixChange", "GroupWeightRename")
_DIGITS = re.compile(r"(\d+)")
_CAPTURE = re.compile(r"\\([1-9])")


@dataclass(frozen=True)
class Hit:
    source: int
    """Which of the rule's sources the name is."""
    targets: tuple[str, ...]
    """The whole names that it gives. A `*` stands for each index."""


@dataclass(frozen=True, eq=False)
class Rule:
    record: Mapping[str, Any]
    """Its `kind`, and for each direction `sources`, a `regex` with a group for each, `targets` and `operations`."""
    scopes: Sequence[str] = ("",)
    """It applies below the first of these prefixes that a name has."""

    @property
    def kind(self) -> str:
        return str(self.record["kind"])

    @property
    def is_converter(self) -> bool:
        return self.kind == "WeightConverter"

    @property
    def is_implemented(self) -> bool:
        return self.is_converter or self.kind in _RENAMINGS

    @cached_property
    def _patterns(self) -> dict[str, re.Pattern[str]]:
        return {direction: re.compile(self.record[direction]["regex"]) for direction in ("load", "save")}

    def hit(self, name: str, direction: Direction) -> Hit | None:
        for scope in self.scopes:
            if name.startswith(scope):
                break
        else:
            return None
        inner, pattern = name[len(scope) :], self._patterns[direction]
        match = pattern.search(inner)
        if match is None:
            return None
        if not self.is_implemented:
            return Hit(0, (name,))
        branch = next(group for group, text in match.groupdict().items() if text is not None)
        source, targets = int(branch[1:]), self.record[direction]["targets"]
        if not self.is_converter:
            targets = [targets[source if self.kind == "GroupWeightRename" else 0]]
        start = pattern.groupindex[branch]
        texts = [_CAPTURE.sub(lambda number: match[start + int(number[1])], each) for each in targets]
        return Hit(source, tuple(scope + inner.replace(match[0], text, 1) for text in texts))


@dataclass
class Step:
    """Tensors of one naming, and the names of those that they become in the other."""

    sources: list[list[str]]
    """For each of the converter's sources, the names that match it, in the order of their indices."""
    targets: tuple[str, ...]
    converter: Rule | None = None
    renamings: list[Rule] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return [name for names in self.sources for name in names]

    @property
    def rules(self) -> list[Rule]:
        return [*self.renamings, *([self.converter] if self.converter else [])]

    def is_whole(self, direction: Direction) -> bool:
        """Whether each source has one name or, for a `*`, the same indices, from 0 and without a gap."""
        count = len(self.sources[0])
        if not count or any(len(names) != count for names in self.sources):
            return False
        opposite = "save" if direction == "load" else "load"
        if self.converter is None or "*" not in self.converter.record[opposite]["targets"][0]:
            return count == 1
        return all(tuple(range(count)) in zip(*map(numbers_in, names), strict=False) for names in self.sources)


def kept(name: str) -> Step:
    return Step([[name]], (name,))


def renamed(names: Iterable[str], rules: Sequence[Rule], direction: Direction) -> dict[str, tuple[str, list[Rule]]]:
    """Each name after every renaming among `rules`, with those that matched it."""
    current = {name: name for name in names}
    matched: dict[str, list[Rule]] = {name: [] for name in current}
    for rule in rules if direction == "load" else reversed(rules):
        if rule.is_converter:
            continue
        hits = {old: hit for old, name in current.items() if (hit := rule.hit(name, direction))}
        # norm0 -> norm1 with norm1 -> norm2: only the first shows that the second is due.
        if rule.kind != "GroupWeightRename" or any(hit.source == 0 for hit in hits.values()):
            for old, hit in hits.items():
                current[old] = hit.targets[0]
                matched[old].append(rule)
    return {old: (name, matched[old]) for old, name in current.items()}


def loading(names: Iterable[str], rules: Sequence[Rule]) -> list[Step]:
    return _converted(renamed(names, rules, "load"), rules, "load")


def saving(names: Iterable[str], rules: Sequence[Rule]) -> list[Step]:
    """Its targets have yet to be `renamed`, once the shapes have said how many there are."""
    return _converted({name: (name, []) for name in names}, rules[::-1], "save")


def _converted(names: Mapping[str, tuple[str, list[Rule]]], rules: Sequence[Rule], direction: Direction) -> list[Step]:
    converters = [rule for rule in rules if rule.is_converter]
    steps: list[Step] = []
    joined: dict[tuple[Rule, str], Step] = {}
    for old, (name, renamings) in names.items():
        found = next(((rule, hit) for rule in converters if (hit := rule.hit(name, direction))), None)
        if found is None:
            steps.append(Step([[old]], (name,), None, renamings))
            continue
        rule, hit = found
        if (step := joined.get((rule, hit.targets[0]))) is None:
            step = Step([[] for _ in rule.record[direction]["sources"]], hit.targets, rule, renamings)
            steps.append(joined.setdefault((rule, hit.targets[0]), step))
        step.sources[hit.source].append(old)
    for step in joined.values():
        for sources in step.sources:
            sources.sort(key=numbers_in)
    return steps


def numbers_in(name: str) -> list[int]:
    return [int(digits[:18]) for digits in _DIGITS.findall(name)]
