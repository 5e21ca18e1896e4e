"""Applies rules to a table. Splitting and fusing only describe where the elements lie."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckpt_cli.core.errors import CkptError, UnsupportedError
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.models.mapping.operations import OPERATIONS, Context, converted
from ckpt_cli.core.models.mapping.rules import Direction, Rule, Step, loading, renamed, saving
from ckpt_cli.core.table.checkpoint import Absent, Checkpoint, Entry, Tensor, amended
from ckpt_cli.core.table.keys import rekeyed

Refusal = Callable[[str, Sequence[str]], CkptError]
"""Makes the error for a reason, and the names that it concerns."""


def unmapped(table: Checkpoint, naming: str, hint: str, reason: str, names: Sequence[str] = ()) -> UnsupportedError:
    message = f"cannot be given {naming} names, as {reason}" + (f": {folded_text(names)}" if names else "")
    return UnsupportedError("unmapped", message, table.location, hint, tensors=names)


class Mapper:
    """Collects a table's entries under the other naming. `misfit` is for shapes that the settings do not allow."""

    def __init__(
        self, table: Checkpoint, direction: Direction, settings: Mapping[str, Any], refusal: Refusal, misfit: Refusal
    ) -> None:
        self._table, self._direction, self._settings = table, direction, settings
        self._refusal, self._misfit = refusal, misfit
        self._made: dict[str, dict[str, Entry]] = {}
        """By the name of their first source, whose place in the order they take."""

    def add(
        self,
        step: Step,
        names: Sequence[Sequence[str]] | None = None,
        like: Checkpoint | None = None,
        hidden_axis: int | None = None,
    ) -> None:
        """`names` take the place of the step's targets. `like` may have the results' shapes."""
        self._require_implemented(step.rules, step.names)
        names = names or [[name] for name in step.targets]
        self._made[step.names[0]] = self._entries(step, names, like, hidden_axis)

    def add_by_rules(self, names: Sequence[str], rules: Sequence[Rule]) -> None:
        steps = loading(names, rules) if self._direction == "load" else saving(names, rules)
        for step in steps:
            self.add(step)
        if self._direction == "save":
            self._rename_results(steps, rules)

    def result(self) -> Checkpoint:
        table = self._table
        # A tie is by name. Only an entry that was merely renamed still has its twin.
        moved = {old: new for old, made in self._made.items() for new in made if made[new] is table.entries[old]}
        entries: dict[str, Entry] = {}
        for old in table.entries:
            for name, entry in self._made.get(old, {}).items():
                if name in entries:
                    raise self._refusal("it holds one weight under both namings", [name])
                if isinstance(entry, Tensor | Absent) and entry.tied_to:
                    entry = replace(entry, tied_to=moved.get(entry.tied_to))
                entries[name] = entry
        if list(entries) == list(table.entries) and len(moved) == len(entries):
            return table
        return replace(amended(table, rekeyed(entries, lambda name: name)), module_versions=None)

    def _rename_results(self, steps: Sequence[Step], rules: Sequence[Rule]) -> None:
        """Saving renames last, once the shapes have said how many tensors there are."""
        names = renamed((name for step in steps for name in self._made[step.names[0]]), rules, "save")
        for step in steps:
            entries = self._made[step.names[0]]
            self._require_implemented([rule for name in entries for rule in names[name][1]], step.names)
            self._made[step.names[0]] = {names[name][0]: entry for name, entry in entries.items()}

    def _require_implemented(self, rules: Sequence[Rule], names: Sequence[str]) -> None:
        for rule in rules:
            operations = [each["name"] for each in rule.record[self._direction].get("operations", ())]
            lacking = [each for each in operations if each not in OPERATIONS] if rule.is_implemented else [rule.kind]
            if lacking:
                raise self._refusal(f"the operation {lacking[0]} of transformers is not implemented", names)

    def _entries(
        self, step: Step, names: Sequence[Sequence[str]], like: Checkpoint | None, hidden_axis: int | None
    ) -> dict[str, Entry]:
        sources = [self._table.entries[name] for name in step.names]
        if step.converter is None:
            return {names[0][0]: sources[0]}
        tensors = [each for each in sources if isinstance(each, Tensor)]
        if len(tensors) < len(sources):
            lacking = next(each for each in sources if not isinstance(each, Tensor))
            return {name: replace(lacking) for each in names for name in each}
        if not step.is_whole(self._direction):
            message = f"has only some parts of a weight that transformers joins: {folded_text(step.names)}"
            raise UnsupportedError("missing-weights", message, self._table.location, tensors=step.names)
        if any(each.is_quantized or not each.dtype.is_floating or each.dtype.itemsize == 1 for each in tensors):
            raise self._refusal("quantized weights are not split or fused", step.names)

        known = like.tensors if like is not None else {}
        is_known = all(name in known for each in names for name in each)
        shapes = [[known[name].shape for name in each] for each in names] if is_known else None
        way = step.converter.record[self._direction]
        context = Context(way["sources"], way["targets"], self._settings, shapes, hidden_axis)
        operands = [[self._table.tensors[name] for name in each] for each in step.sources]
        try:
            results = converted(operands, way["operations"], context)
        except ValueError as error:
            raise self._misfit(str(error), step.names) from None

        if "*" in names[0][0]:
            pairs = zip(names, results, strict=True)
            names = [[each[0].replace("*", str(index)) for index in range(len(made))] for each, made in pairs]
        if [len(each) for each in names] != [len(each) for each in results]:
            raise self._misfit("the base has another number of these", step.names)
        made = {name: tensor for pair in zip(names, results, strict=True) for name, tensor in zip(*pair, strict=True)}
        first = results[0][0]
        if len(tensors) == len(made) == 1 and first.data is tensors[0].data and first.shape == tensors[0].shape:
            return {names[0][0]: tensors[0]}  # it was merely renamed, and keeps its ties
        return dict(made)
