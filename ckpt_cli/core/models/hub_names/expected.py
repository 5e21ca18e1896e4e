"""The keys and shapes that one of transformers' classes has under a config, with no model built.

`shapes.json` has a tree for each class, whose nodes are shared and go by their numbers. Node 0 holds no tensor.

    ["tensor", SHAPE]                   ["module", {NAME: NODE}]       ["if", TEST, NODE, NODE]
    ["list", NODE...]                   ["for", NAME, VALUES, NODE]    ["each", NODE...]   (members of a list)
    ["model", CLASS, CONFIG]            ["auto", MAPPING, CONFIG]      ["open"]            (may hold anything)
    ["buffer", SHAPE]                   ["unsaved"]                    (a buffer that no file holds)
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from ckpt_cli.core.models.architecture import Record, derived
from ckpt_cli.core.models.hub_names.formulas import UnknownError, evaluate

Sizes = tuple[int | None, ...]
"""A shape, with None for each size that is not known."""
_MOST_STEPS = 2_000_000


@cache
def shape_table() -> Record:
    table: Record = json.loads((Path(__file__).parent / "shapes.json").read_bytes())
    return table


@dataclass
class Expected:
    """Under state-dict names, with every name of a tied weight."""

    shapes: dict[str, Sizes | None] = field(default_factory=dict)
    buffers: set[str] = field(default_factory=set)
    unsaved: set[str] = field(default_factory=set)
    """Buffers that the model makes for itself."""
    open_modules: set[str] = field(default_factory=set)
    """Those of which the table does not say what they hold."""

    @property
    def is_whole(self) -> bool:
        return not self.open_modules and all(each is not None and None not in each for each in self.shapes.values())

    def is_open(self, name: str) -> bool:
        parts = name.split(".")
        return any(".".join(parts[:depth]) in self.open_modules for depth in range(len(parts) + 1))

    def has_place_for(self, name: str) -> bool:
        return name in self.shapes or self.is_open(name)

    def fits(self, name: str, shape: tuple[int, ...]) -> bool:
        sizes = self.shapes.get(name)
        if sizes is None:
            return True
        return len(sizes) == len(shape) and all(size in (None, own) for size, own in zip(sizes, shape, strict=True))


class Section:
    """A config, or one inside it, with the defaults and the computed settings of its class."""

    def __init__(self, settings: Record, class_name: str, table: Record, is_raw: bool = False) -> None:
        self.settings, self._class_name, self._table, self._is_raw = settings, class_name, table, is_raw
        self._record: Record = table["configs"].get(class_name, {})

    @cached_property
    def _raw(self) -> Section:
        return Section(self.settings, self._class_name, self._table, is_raw=True)

    @property
    def model_type(self) -> object:
        return self.settings.get("model_type") or self._record.get("type")

    @property
    def text(self) -> Section:
        if any(self.has(key) for key in ("text_encoder", "decoder", "generator")):
            raise UnknownError
        section: Section = self.setting("text_config") if self.has("text_config") else self
        return section

    def has(self, key: str) -> bool:
        if not self._record:
            raise UnknownError
        kinds = ("aliases", "defaults", "sections") if self._is_raw else ("aliases", "defaults", "sections", "computed")
        return key in self.settings or key == "num_labels" or any(key in self._record.get(kind, ()) for kind in kinds)

    def setting(self, key: str) -> Any:
        aliases = self._record.get("aliases", {})
        key = aliases.get(key, key)
        if key == "num_labels":
            labels = self.settings.get("id2label")
            return len(labels) if isinstance(labels, dict) else self.settings.get(key, 2)
        if key in self._record.get("sections", ()):
            return self._section(key)
        for alias in (alias for alias, own in aliases.items() if own == key and alias in self.settings):
            return self.settings[alias]
        if not self._is_raw and (formula := self._record.get("computed", {}).get(key)):
            try:
                computed = evaluate(formula, {"c": self, "raw": self._raw})
            except UnknownError:
                if self.settings.get(key) is None:  # otherwise it was saved as it had been computed
                    raise
            else:
                if type(saved := self.settings.get(key)) is type(computed) and saved != computed:
                    raise UnknownError  # releases of transformers may differ in which of the two counts
                return computed
        if key in self.settings:
            return self.settings[key]
        if key not in self._record.get("defaults", ()):
            raise UnknownError
        return self._record["defaults"][key]

    def _section(self, key: str) -> Section:
        inner = self.settings.get(key)
        if not isinstance(inner, dict):
            raise UnknownError
        class_name = self._record["sections"][key] or self._table["types"].get(str(inner.get("model_type")), "")
        return Section(inner, class_name, self._table)


def expected_of(class_name: str, settings: Record, table: Record | None = None) -> Expected:
    """All of a class that the table lacks is open."""
    walk = _Unfolding(table or shape_table())
    try:
        walk.model("", class_name, settings)
    except (_TooLargeError, RecursionError):
        return Expected({}, {""})
    return walk.expected


class _TooLargeError(Exception):
    pass


class _Unfolding:
    def __init__(self, table: Record) -> None:
        self._table, self._steps, self.expected = table, 0, Expected()

    def model(self, path: str, class_name: str, config: Record | Section) -> None:
        if class_name not in self._table["classes"]:
            self.expected.open_modules.add(path)
            return
        config_class, root = self._table["classes"][class_name]
        section = config if isinstance(config, Section) else Section(config, config_class, self._table)
        self._visit(path, root, {"c": section})

    def _node(self, number: int) -> Any:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise _TooLargeError
        return self._table["nodes"][number]

    def _visit(self, path: str, number: int, names: Mapping[str, Any]) -> None:
        dotted = f"{path}." if path else ""
        try:
            match self._node(number):
                case ["tensor", shape]:
                    self.expected.shapes[path] = _sizes(shape, names)
                case ["buffer", shape]:
                    self.expected.shapes[path] = _sizes(shape, names)
                    self.expected.buffers.add(path)
                case ["unsaved"]:
                    self.expected.unsaved.add(path)
                case ["module", children]:
                    for name, child in children.items():
                        self._visit(dotted + name, child, names)
                case ["if", test, one, other]:
                    self._visit(path, one if evaluate(test, names) else other, names)
                case ["list", *members]:
                    for index, (child, inner) in enumerate(list(self._members(members, names))):
                        self._visit(f"{dotted}{index}", child, inner)
                case ["model", class_name, config]:
                    self.model(path, class_name, _section(config, names))
                case ["auto", mapping, config]:
                    section = _section(config, names)
                    self.model(path, derived()["auto"][mapping].get(str(section.model_type), ""), section)
                case ["open"]:
                    raise UnknownError
        except UnknownError:
            self.expected.open_modules.add(path)

    def _members(self, numbers: list[int], names: Mapping[str, Any]) -> Iterator[tuple[int, Mapping[str, Any]]]:
        for number in numbers:
            match self._node(number):
                case ["each", *members]:
                    yield from ((member, names) for member in members)
                case ["list", *members]:
                    yield from self._members(members, names)
                case ["for", name, formula, body]:
                    if not isinstance(values := evaluate(formula, names), list):
                        raise UnknownError
                    for value in values:
                        yield from self._members([body], {**names, name: value})
                case ["if", test, one, other]:
                    yield from self._members([one if evaluate(test, names) else other], names)
                case _:
                    raise UnknownError


def _section(formula: str, names: Mapping[str, Any]) -> Section:
    if not isinstance(section := evaluate(formula, names), Section):
        raise UnknownError
    return section


def _sizes(shape: list[str] | str, names: Mapping[str, Any]) -> Sizes | None:
    """One formula may give the whole shape, or a single size."""

    def known(formula: str) -> Any:
        try:
            return evaluate(formula, names)
        except UnknownError:
            return None

    sizes = known(shape) if isinstance(shape, str) else list(map(known, shape))
    if sizes is None:
        return None
    return tuple(each if type(each) is int else None for each in (sizes if isinstance(sizes, list) else [sizes]))
