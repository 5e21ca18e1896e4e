"""Tells which of transformers' two namings a table has, and under which prefix."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from ckpt_cli.core.adapters.keys import is_adapter_key
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.models.architecture import Architecture, architecture_of, architectures_of, derived, template
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.mapping.rules import Rule, Step, kept, loading, renamed, saving
from ckpt_cli.core.names import find_prefixes

Shapes = Mapping[str, Shape | None]
"""Each key of a table, with None for one that is not a tensor."""
Naming = Literal["hub", "state-dict", "mixed", "same"]
"""`mixed` is what some releases of transformers held in memory. `same`: no name of the table would change."""


@dataclass(frozen=True)
class NameReading:
    naming: Naming
    steps: list[Step]
    """What makes the table's entries those of the model in memory."""


def is_foreign(name: str, architecture: Architecture) -> bool:
    """It is no weight of the model under either naming, so no rule is meant for it."""
    return is_adapter_key(name) or architecture.is_dropped(name)


def reading_of(shapes: Shapes, architecture: Architecture) -> NameReading:
    has, foreign = architecture.has, {name for name in shapes if is_adapter_key(name)}
    steps = loading((name for name in shapes if name not in foreign), architecture.loading_rules)
    steps = [_without_needless_prefix(step, architecture) for step in steps]
    foreign.update(step.names[0] for step in steps if _is_dropped(step, architecture) and len(step.names) == 1)
    saved = _changed_by_saving([name for name in shapes if name not in foreign], architecture.saving_rules)
    chosen: list[Step] = [kept(name) for name in foreign]
    doubtful: list[Step] = []
    is_hub = is_state_dict = False
    for step in steps:
        name = step.names[0]
        if name in foreign:
            continue
        is_known, lands = has(name), has(step.targets[0])
        if _is_dropped(step, architecture):
            chosen += map(kept, step.names)
        elif (axis := hidden_axis(step)) is not None:
            chosen.append(step)
            is_hub |= _is_transposed(shapes, name, axis, architecture)
        elif not step.rules or (is_known and not lands):
            chosen += map(kept, step.names)
            is_state_dict |= name in saved and (is_known or architecture.may_have(name))
        elif is_known != lands or not (is_known or name in saved or not architecture.may_have(step.targets[0])):
            chosen.append(step)
            is_hub = True
        else:
            doubtful.append(step)
    # A rule may add nothing but the prefix. If the other names are the model's as they stand, these lack it.
    if doubtful and not is_hub and not is_state_dict:
        exactly = architecture.has_exactly
        is_whole_model = not chosen or any(exactly(step.names[0]) for step in chosen)
        is_hub = is_whole_model and all(exactly(step.targets[0]) and not exactly(step.names[0]) for step in doubtful)
    # A name that could be of either naming goes with the rest of the table.
    chosen += doubtful if is_hub else [kept(name) for step in doubtful for name in step.names]
    places = {name: place for place, name in enumerate(shapes)}
    chosen.sort(key=lambda step: places[step.names[0]])
    if is_hub:
        return NameReading("mixed" if is_state_dict else "hub", chosen)
    is_state_dict |= any(step.names[0] in saved and has(step.names[0]) for step in doubtful)
    return NameReading("state-dict" if is_state_dict else "same", chosen)


def _without_needless_prefix(step: Step, architecture: Architecture) -> Step:
    """A rule may put the prefix before every name, since `from_pretrained` takes it off those of a head again."""
    prefix, exactly = architecture.prefix, architecture.has_exactly
    if not step.rules or step.names[0].startswith(prefix) or exactly(step.targets[0]):
        return step
    targets = tuple(name.removeprefix(prefix) for name in step.targets)
    return replace(step, targets=targets) if exactly(targets[0]) else step


def hidden_axis(step: Step) -> int | None:
    """For a weight that releases store either way round under one name: where the model has its hidden size."""
    axes: dict[str, int] = derived()["hidden_axes"]
    way = step.converter.record["load"] if step.converter else None
    return axes.get(way["targets"][0]) if way and way["operations"][0].get("check_dims") else None


def _is_transposed(shapes: Shapes, name: str, axis: int, architecture: Architecture) -> bool:
    settings, shape = architecture.config.settings, shapes[name]
    text = settings.get("text_config")
    width = (text if isinstance(text, dict) else settings).get("hidden_size")
    return shape is not None and width in shape[1:] and shape[axis : axis + 1] != (width,)


def _is_dropped(step: Step, architecture: Architecture) -> bool:
    return architecture.is_dropped(step.targets[0]) and not architecture.has(step.names[0])


def _changed_by_saving(names: Collection[str], rules: list[Rule]) -> set[str]:
    changed = {old for old, (new, _) in renamed(names, rules, "save").items() if new != old}
    return changed | {name for step in saving(names, rules) if step.targets != (*step.names,) for name in step.names}


def prefixes_of(names: Collection[str], config: ModelConfig | None) -> list[str]:
    """Each prefix under which most names are those of the config's model."""
    classes = architectures_of(config)
    if not classes:
        return []
    sample = list({template(name): name for name in names}.values())

    @cache
    def is_known(name: str) -> bool:
        return any(each.loads(name) for each in classes)

    counts = find_prefixes(sample, is_known, deepest=0)
    if counts[""] <= max(2, len(sample) / 2):
        counts = find_prefixes(sample, is_known)
    found: list[str] = []
    for prefix in sorted(counts, key=lambda prefix: prefix.count(".")):
        inner = [name.removeprefix(prefix) for name in sample if name.startswith(prefix)]
        is_model = counts[prefix] > max(2, len(inner) / 2) and 8 * len(inner) > len(sample)
        if is_model and not prefix.startswith(tuple(found)):
            found.append(prefix + _doubled_prefix(inner, architecture_of(config, inner) or classes[0]))
    return found


def _doubled_prefix(names: Sequence[str], architecture: Architecture) -> str:
    """A wrapper that calls its model `model` gives `model.model.layers`, which only transformers forgives."""
    prefix, has = architecture.prefix, architecture.has_exactly
    if not all(name.startswith(prefix) for name in names):
        return ""

    def count_known(cut: str) -> int:
        steps = loading([name.removeprefix(cut) for name in names], architecture.loading_rules)
        return sum(has(step.targets[0]) or has(step.names[0]) for step in steps)

    return prefix if count_known(prefix) > count_known("") else ""
