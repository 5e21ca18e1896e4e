"""A table under the other naming. Splitting and fusing only describe where the elements lie."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.errors import UnsupportedError, some_of
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.models.architecture import Architecture, derived
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.mapping.operations import OPERATIONS, Block, Blocks, Context, converted
from ckpt_cli.core.models.mapping.rules import Direction, Rule, Step, kept, numbers_in, renamed, saving
from ckpt_cli.core.models.naming import hidden_axis, is_foreign, reading_of
from ckpt_cli.core.table.checkpoint import Absent, Checkpoint, Entry, Tensor, amended
from ckpt_cli.core.table.keys import rekeyed

_HINTS = {
    "save": "--names state-dict keeps the names that it has, which transformers 5 may load and other loaders will not.",
    "load": "Load it with transformers, and save it with `save_original_format=False`.",
}


def to_state_dict(table: Checkpoint, config: ModelConfig | None, like: Checkpoint | None = None) -> Checkpoint:
    """The names and shapes that `from_pretrained` gives it in memory; `table` itself if it has them.

    Neither the base model's prefix nor tied names are added. `like` has state-dict names, and so the sizes that
    the few models with parts of unequal size need.
    """
    model = table.model.under(config)
    architecture = model.architecture
    if architecture is None:
        return table
    reading = model.reading
    if reading.naming in ("state-dict", "same"):
        return table
    mapper = _Mapper(table, architecture, "load")
    for step in reading.steps:
        mapper.add(step, [[name] for name in step.targets], like)
    return mapper.result()


def to_hub(table: Checkpoint, config: ModelConfig | None, base: Checkpoint | None = None) -> Checkpoint:
    """The names and shapes that `save_pretrained` gives it; `table` itself if it has them. Tied names all stay.

    Releases of one model differ, so whatever `base` has too is named and shaped as it is there.
    """
    model = table.model.under(config)
    architecture = model.architecture
    if architecture is None:
        return table
    if architecture.unplaced or architecture.config.settings.get("fusion_config"):
        cause = (
            f"where the rules for {some_of(architecture.unplaced)} apply" if architecture.unplaced else "its fusions"
        )
        raise _refusal(table, "save", f"the names that {architecture.name} is saved under are not known: {cause}")
    reading = model.reading
    if reading.naming == "hub":
        return table
    own = to_state_dict(table, config) if reading.naming == "mixed" else table
    mapper, left = _Mapper(own, architecture, "save"), dict.fromkeys(own.entries)
    used = {rule for step in reading.steps for rule in step.rules}
    if base is None or not (steps := _shared_steps(base, own, architecture)):
        used.update(architecture.saving_rules)
    else:
        # For weights that the base lacks, transformers reverses the rules that loading the base took.
        used = {rule for step in steps for rule in step.rules}
        for step in steps:
            if all(name in left for name in step.targets) and _is_whole(step):
                reverse = replace(step, sources=[[name] for name in step.targets])
                mapper.add(reverse, step.sources, base)
                for name in step.targets:
                    del left[name]
    rules = [rule for rule in architecture.loading_rules if rule in used]
    foreign = {name for name in left if is_foreign(name, architecture)}
    for name in foreign:
        mapper.add(kept(name), [[name]])
    mapper.add_by_rules(saving((name for name in left if name not in foreign), rules), rules)
    return mapper.result()


def _shared_steps(base: Checkpoint, table: Checkpoint, architecture: Architecture) -> list[Step]:
    steps = reading_of(base.model.shapes, architecture).steps
    return [step for step in steps if any(name in table.entries for name in architecture.spellings(step.targets[0]))]


def _is_whole(step: Step) -> bool:
    """Whether each source has the same indices, from 0 and without a gap."""
    count = len(step.sources[0])
    if not count or any(len(names) != count for names in step.sources):
        return False
    if step.converter is None or "*." not in step.converter.record["load"]["sources"][0]:
        return count == 1
    return all(tuple(range(count)) in zip(*map(numbers_in, names), strict=False) for names in step.sources)


def _refusal(table: Checkpoint, direction: Direction, reason: str, names: Iterable[str] = ()) -> UnsupportedError:
    naming = "hub" if direction == "save" else "state-dict"
    message = f"cannot be given {naming} names, as {reason}" + (f": {folded_text(names)}" if names else "")
    return UnsupportedError("unmapped", message, table.location, _HINTS[direction], tensors=names)


class _Mapper:
    def __init__(self, table: Checkpoint, architecture: Architecture, direction: Direction) -> None:
        self._table, self._architecture, self._direction = table, architecture, direction
        self._made: dict[str, dict[str, Entry]] = {}
        """By the name of their first source, whose place in the order they take."""

    def add(self, step: Step, names: Sequence[Sequence[str]], like: Checkpoint | None = None) -> None:
        self._require_implemented(step.rules, step.names)
        self._made[step.names[0]] = self._entries(step, names, like)

    def add_by_rules(self, steps: Sequence[Step], rules: Sequence[Rule]) -> None:
        for step in steps:
            self.add(step, [[name] for name in step.targets])
        names = renamed((name for step in steps for name in self._made[step.names[0]]), rules, "save")
        for step in steps:
            entries = self._made[step.names[0]]
            self._require_implemented([rule for name in entries for rule in names[name][1]], step.names)
            self._made[step.names[0]] = {names[name][0]: entry for name, entry in entries.items()}

    def result(self) -> Checkpoint:
        table = self._table
        # A tie is by name. Only an entry that was merely renamed still has its twin.
        moved = {old: new for old, made in self._made.items() for new in made if made[new] is table.entries[old]}
        entries: dict[str, Entry] = {}
        for old in table.entries:
            for name, entry in self._made.get(old, {}).items():
                if name in entries:
                    raise _refusal(table, self._direction, "it holds one weight under both namings", [name])
                if isinstance(entry, Tensor | Absent) and entry.tied_to:
                    entry = replace(entry, tied_to=moved.get(entry.tied_to))
                entries[name] = entry
        if list(entries) == list(table.entries) and len(moved) == len(entries):
            return table
        return replace(amended(table, rekeyed(entries, lambda name: name)), module_versions=None)

    def _require_implemented(self, rules: Sequence[Rule], names: Sequence[str]) -> None:
        for rule in rules:
            operations = [each["name"] for each in rule.record[self._direction].get("operations", ())]
            for kind in [each for each in operations if each not in OPERATIONS] if rule.is_implemented else [rule.kind]:
                reason = f"the operation {kind} of transformers {derived()['transformers']} is not implemented"
                raise _refusal(self._table, self._direction, reason, names)

    def _entries(self, step: Step, names: Sequence[Sequence[str]], like: Checkpoint | None) -> dict[str, Entry]:
        sources = [self._table.entries[name] for name in step.names]
        if step.converter is None:
            return {names[0][0]: sources[0]}
        tensors = [each for each in sources if isinstance(each, Tensor)]
        if len(tensors) < len(sources):
            lacking = next(each for each in sources if not isinstance(each, Tensor))
            return {name: replace(lacking) for each in names for name in each}
        is_whole = _is_whole(step) if self._direction == "load" else all(len(each) == 1 for each in step.sources)
        if not is_whole:
            message = f"has only some parts of a weight that transformers joins: {folded_text(step.names)}"
            raise UnsupportedError("missing-weights", message, self._table.location, tensors=step.names)
        if any(each.is_quantized or not each.dtype.is_floating or each.dtype.itemsize == 1 for each in tensors):
            raise _refusal(self._table, self._direction, "quantized weights are not split or fused", step.names)
        known = like.tensors if like is not None else {}
        is_known = all(name in known for each in names for name in each)
        shapes = [[known[name].shape for name in each] for each in names] if is_known else None

        def mapped(data: Sequence[Data]) -> list[Block]:
            return [block for each in self._converted(step, data, shapes) for block in each]

        blocks = self._converted(step, [each.data for each in tensors], shapes)
        if len(tensors) == 1 and blocks[0][0].data is tensors[0].data and blocks[0][0].shape == tensors[0].shape:
            return {names[0][0]: tensors[0]}
        if "*" in names[0][0]:
            pairs = zip(names, blocks, strict=True)
            names = [[each[0].replace("*", str(index)) for index in range(len(made))] for each, made in pairs]
        if [len(each) for each in names] != [len(each) for each in blocks]:
            raise _refusal(self._table, self._direction, "the base has another number of these", step.names)
        copies = [each.copy for each in tensors if each.copy is not None]
        copy = mapped(copies) if len(copies) == len(tensors) else None
        keys = [key for key in tensors[0].states if all(key in each.states for each in tensors)]
        states: Mapping[str, list[Block]] = {key: mapped([each.states[key] for each in tensors]) for key in keys}
        flat = zip((name for each in names for name in each), (block for each in blocks for block in each), strict=True)
        return {
            name: replace(
                tensors[0],
                shape=block.shape,
                data=block.data,
                tied_to=None,
                copy=copy[index].data if copy else None,
                states={key: each[index].data for key, each in states.items()},
            )
            for index, (name, block) in enumerate(flat)
        }

    def _converted(self, step: Step, data: Sequence[Data], shapes: Sequence[Sequence[Shape]] | None) -> Blocks:
        assert step.converter is not None
        way, tensors, each_data = step.converter.record[self._direction], self._table.tensors, iter(data)
        blocks = [[Block(tensors[name].shape, next(each_data)) for name in names] for names in step.sources]
        axis = hidden_axis(step) if self._direction == "load" else None
        context = Context(way["sources"], way["targets"], self._architecture.config.settings, shapes, axis)
        try:
            return converted(blocks, way["operations"], context)
        except ValueError as error:
            raise _refusal(self._table, self._direction, str(error), step.names) from None
