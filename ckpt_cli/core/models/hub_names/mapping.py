"""A table under the other of transformers' two namings: which of the derived rules apply to which names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ckpt_cli.core.errors import UnsupportedError, some_of
from ckpt_cli.core.models.architecture import Architecture
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.mapping.mapper import Mapper, unmapped
from ckpt_cli.core.models.mapping.rules import Direction, Step, kept
from ckpt_cli.core.models.naming import hidden_axis, is_foreign, reading_of
from ckpt_cli.core.table.checkpoint import Checkpoint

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
    mapper = _mapper(table, architecture, "load")
    for step in reading.steps:
        mapper.add(step, like=like, hidden_axis=hidden_axis(step))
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
    mapper, left = _mapper(own, architecture, "save"), dict.fromkeys(own.entries)
    used = {rule for step in reading.steps for rule in step.rules}
    if base is None or not (steps := _shared_steps(base, own, architecture)):
        used.update(architecture.saving_rules)
    else:
        # For weights that the base lacks, transformers reverses the rules that loading the base took.
        used = {rule for step in steps for rule in step.rules}
        for step in steps:
            if all(name in left for name in step.targets) and step.is_whole("load"):
                reverse = replace(step, sources=[[name] for name in step.targets])
                mapper.add(reverse, step.sources, base)
                for name in step.targets:
                    del left[name]
    rules = [rule for rule in architecture.loading_rules if rule in used]
    foreign = {name for name in left if is_foreign(name, architecture)}
    for name in foreign:
        mapper.add(kept(name))
    mapper.add_by_rules([name for name in left if name not in foreign], rules)
    return mapper.result()


def _shared_steps(base: Checkpoint, table: Checkpoint, architecture: Architecture) -> list[Step]:
    steps = reading_of(base.model.shapes, architecture).steps
    return [step for step in steps if any(name in table.entries for name in architecture.spellings(step.targets[0]))]


def _refusal(table: Checkpoint, direction: Direction, reason: str, names: Sequence[str] = ()) -> UnsupportedError:
    return unmapped(table, "hub" if direction == "save" else "state-dict", _HINTS[direction], reason, names)


def _mapper(table: Checkpoint, architecture: Architecture, direction: Direction) -> Mapper:
    refusal = partial(_refusal, table, direction)
    return Mapper(table, direction, architecture.config.settings, refusal, misfit=refusal)
