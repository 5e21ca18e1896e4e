"""What the derived table says of the model that a config describes."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.mapping.rules import Rule, loading
from ckpt_cli.core.names import INDEX

Record = Mapping[str, Any]
_SAMPLED_NAMES = 400
_ONE_WEIGHT = re.compile(r"[\w.]+\.(weight|bias)")


@cache
def derived() -> Record:
    table: Record = json.loads((Path(__file__).parent / "hub_names" / "table.json").read_bytes())
    return table


def template(name: str) -> str:
    """`layers.N.mlp` stands for the weight and the bias of that module in every layer."""
    return INDEX.sub("N", name.removesuffix(".weight").removesuffix(".bias"))


@dataclass(frozen=True)
class Part:
    """The model, or one of the models inside it."""

    path: str
    """Empty, or with a dot at its end."""
    class_name: str
    model_type: str
    record: Record
    settings: Record
    has_own_settings: bool
    """False if its parent alters them first."""


@dataclass(frozen=True)
class Architecture:
    config: ModelConfig
    parts: Sequence[Part]

    @property
    def name(self) -> str:
        return self.parts[0].class_name

    @property
    def prefix(self) -> str:
        """`from_pretrained` adds or removes it as needed."""
        return f"{prefix}." if (prefix := self.parts[0].record.get("prefix")) else ""

    @cached_property
    def rules(self) -> list[Rule]:
        """In the order of loading. A part has its class's rules, or else its type's, unless a part around it has."""
        table, rules = derived()["rules"], []
        claims: list[tuple[str, str]] = []
        for part in self.parts:
            key = part.class_name if part.class_name in table else part.model_type
            if key in table and not any(key == other and part.path.startswith(path) for other, path in claims):
                scope = part.path.removeprefix(self.prefix.rstrip(".")).removeprefix(".")
                rules += [Rule(each, (self.prefix + scope, scope) if part.path else ("",)) for each in table[key]]
                claims.append((key, part.path))
        return rules

    @cached_property
    def loading_rules(self) -> list[Rule]:
        return [*self.rules, *map(Rule, derived()["rules"]["legacy"])]

    @cached_property
    def saving_rules(self) -> list[Rule]:
        """Rules that `save_pretrained` reverses for a model built from a config: all but `PrefixChange`."""
        return [rule for rule in self.rules if rule.kind != "PrefixChange"]

    @property
    def has_variants(self) -> bool:
        """Whether only the files that it was loaded from say how it is saved."""
        operations = (each for rule in self.rules for each in rule.record["load"].get("operations", ()))
        return len(self.saving_rules) < len(self.rules) or any(each.get("check_dims") for each in operations)

    @cached_property
    def _templates(self) -> set[str]:
        return {template(part.path) + name for part in self.parts for name in part.record.get("names", "").split()}

    @cached_property
    def _roots(self) -> set[str]:
        record = self.parts[0].record
        names = [*record.get("names", "").split(), *record.get("optional", "").split(), *record.get("parts", ())]
        return {name.partition(".")[0] for name in names}

    def spellings(self, name: str) -> tuple[str, str]:
        """With and without the prefix."""
        return name, name.removeprefix(self.prefix) if name.startswith(self.prefix) else self.prefix + name

    def spelled(self, name: str) -> str:
        """With the prefix or without it, as the model has it."""
        own, other = self.spellings(name)
        return other if template(own) not in self._templates and template(other) in self._templates else own

    def has_exactly(self, name: str) -> bool:
        return template(name) in self._templates

    def has(self, name: str) -> bool:
        """Whether the model has it in memory. Other configs than the default may give it more."""
        own = template(name)
        return (
            own in self._templates or self.prefix + own in self._templates or self.spellings(own)[1] in self._templates
        )

    def loads(self, name: str) -> bool:
        """Whether the model has a place for this name, in either naming."""
        return self.has(name) or self.has(loading([name], self.loading_rules)[0].targets[0])

    def may_have(self, name: str) -> bool:
        """False if no config gives the model such a module."""
        if self.parts[0].record.get("unbuilt") or self.has(name) or name.partition(".")[0] in self._roots:
            return True
        other = template(self.spellings(name)[1]).rpartition(".")[0]
        return bool(other) and other != self.prefix[:-1] and any(each.startswith(other) for each in self._templates)

    def matches(self, kind: str, name: str) -> bool:
        """Whether one of the class's own lists of patterns, such as `ignored`, has `name`."""
        return any(re.search(pattern, name) for pattern in self.parts[0].record.get(kind, ()))

    def is_dropped(self, name: str) -> bool:
        """Files may hold it, but the model has no place for it."""
        return self.matches("ignored", name) and not self.has(name)

    @property
    def has_ties(self) -> bool:
        return any(part.record.get("ties") and self._is_tied(part) for part in self.parts)

    def ties(self, names: Collection[str]) -> dict[str, list[str]]:
        """Those of `names` that loading ties to another weight, each with the names that this one may be."""
        found: dict[str, list[str]] = {}
        for part in self.parts:
            if part.record.get("ties") and self._is_tied(part):
                inner = {name[len(part.path) :]: name for name in names if name.startswith(part.path)}
                for target, source in part.record["ties"].items():
                    sources = [inner[each] for each in filter(re.compile(source).match, inner)]
                    for each in filter(re.compile(target).match, inner):
                        found.setdefault(inner[each], []).extend(name for name in sources if name != inner[each])
        return found

    @property
    def tied_names(self) -> list[str]:
        """The names that the classes' ties spell out. Their other ties are patterns."""
        ties = ((part.path, pair) for part in self.parts for pair in part.record.get("ties", {}).items())
        return [path + name for path, pair in ties for name in pair if _ONE_WEIGHT.fullmatch(name)]

    def is_shared_by_pattern(self, name: str) -> bool:
        """Whether loading gives this weight to other modules too, whose names only the built model knows."""
        return any(
            name.startswith(part.path) and re.match(source, name[len(part.path) :])
            for part in self.parts
            for target, source in part.record.get("ties", {}).items()
            if not _ONE_WEIGHT.fullmatch(target)
        )

    def _is_tied(self, part: Part) -> bool:
        # Older configs of composite models have the flag only in their text section.
        for settings in (part.settings, part.settings.get("text_config")):
            if isinstance(settings, dict) and "tie_word_embeddings" in settings:
                return bool(settings["tie_word_embeddings"])
        return bool(part.record.get("tied"))

    @cached_property
    def unplaced(self) -> list[str]:
        """Types in the config that have rules, though the table does not know where in the model those apply."""
        rules, classes = derived()["rules"], derived()["classes"]
        found: set[str] = set()
        for part in (part for part in self.parts if part.record.get("unbuilt")):
            own, types = part.model_type, {each.get("model_type") for each in _sections(part.settings)}
            for key in rules.keys() - {part.class_name, own}:
                found |= {classes.get(key, {"type": key}).get("type")} & {*types, own}
        return sorted(found)


def architectures_of(config: ModelConfig | None) -> list[Architecture]:
    """The class that the config names, or else every class of its type that transformers has."""
    if config is None or config.model_type is None:
        return []
    classes = derived()["classes"]
    if config.class_name is not None and config.class_name in classes:
        return [_architecture(config, config.class_name)]
    return [_architecture(config, name) for name in classes if classes[name].get("type") == config.model_type]


def architecture_of(config: ModelConfig | None, names: Collection[str]) -> Architecture | None:
    """None for a model that transformers does not have. `names` choose the class if the config names none."""
    rivals = architectures_of(config)
    if len(rivals) == 1:
        return rivals[0]
    sample = list({template(name): name for name in names}.values())[:_SAMPLED_NAMES]

    def fit(rival: Architecture) -> tuple[int, int, int]:
        loaded = [each for step in loading(sample, rival.loading_rules) for each in step.targets]
        exact = sum(map(rival.has_exactly, {*sample, *loaded}))
        return sum(map(rival.has, {*sample, *loaded})), exact, -len(rival._templates)

    return max(rivals, key=fit, default=None)


def _architecture(config: ModelConfig, class_name: str) -> Architecture:
    return Architecture(config, list(_parts("", {"class": class_name}, config.settings, True)))


def _parts(path: str, slot: Record, settings: Record, is_own: bool, is_recounted: bool = False) -> Iterator[Part]:
    record = derived()["classes"].get(slot["class"], {"unbuilt": True})
    for key, value, ties in record.get("other_ties", ()):
        if settings.get(key) is value:
            record = record | {"ties": ties}
    if is_recounted := is_recounted or bool(slot.get("recounted")):  # its parent gives it other numbers of layers
        record = record | {"stacks": {}}
    yield Part(path, slot["class"], slot.get("type") or record.get("type", ""), record, settings, is_own)
    for name, inner in record.get("parts", {}).items():
        section = settings
        for key in inner.get("section", ()):
            section = found if isinstance(found := section.get(key), dict) else {}
        chosen = _with_class_for(section.get("model_type"), inner) if inner.get("auto") else inner
        yield from _parts(f"{path}{name}.", chosen, section, is_own and not inner.get("altered"), is_recounted)


def _with_class_for(model_type: object, slot: Record) -> Record:
    """A config may choose another type for a part, which the Auto class that gives the usual one then builds."""
    table = derived()
    usual = slot.get("type") or table["classes"][slot["class"]].get("type")
    autos = [each for each in table["auto"].values() if each.get(usual) == slot["class"]]
    if not isinstance(model_type, str) or model_type == usual or not autos:
        return slot
    return {"class": next((each[model_type] for each in autos if model_type in each), ""), "type": model_type}


def _sections(settings: Record) -> Iterator[Record]:
    yield settings
    for each in settings.values():
        if isinstance(each, dict) and isinstance(each.get("model_type"), str):
            yield from _sections(each)
