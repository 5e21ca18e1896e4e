"""JSON comes from the records that operations return: each field is the attribute of the same name."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from functools import cache
from operator import attrgetter
from typing import Any, Generic, TypeVar, cast

T = TypeVar("T")
_PLAIN = frozenset({str, int, bool, type(None)})


class Alias(Generic[T]):
    """An attribute that is read from deeper in the record. It is None where a step on the way is."""

    def __init__(self, path: str) -> None:
        self._steps = path.split(".")

    def __get__(self, record: object, owner: object = None) -> T:
        for step in self._steps:
            record = None if record is None else getattr(record, step)
        return cast(T, record)


def json_fields(*names: str, **shorter: Callable[[Any], Any]) -> Callable[[type[T]], type[T]]:
    """Lists the attributes that a record's JSON has, where they are not just its dataclass fields.

    `shorter` is for an attribute of which JSON holds less, such as a list's length. It is given the record.
    """

    def declare(record: type[T]) -> type[T]:
        cast(Any, record)._json_fields = {name: attrgetter(name) for name in names} | shorter
        return record

    return declare


def named(names: Iterable[str] | None) -> list[dict[str, str]]:
    """In JSON a name stands in an object of its own, so that it can gain fields."""
    return [{"name": name} for name in names or ()]


def as_json(value: Any) -> Any:
    """A result as the dicts, lists, text and numbers that `--json` prints. NaN and Inf become text."""
    if type(value) in _PLAIN:  # also tested before each call below, since a result may list 100,000 keys
        return value
    if isinstance(value, (list, tuple)):
        return [member if type(member) in _PLAIN else as_json(member) for member in value]
    if (fields := fields_of(cast(Any, type(value)))) is not None:
        return {name: each if type(each := read(value)) in _PLAIN else as_json(each) for name, read in fields.items()}
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, Mapping):
        return {key: as_json(member) for key, member in value.items()}
    return str(value)


@cache
def fields_of(kind: Any) -> Mapping[str, Callable[[Any], Any]] | None:
    """None for what is no record: a number, a mapping, or what has a text of its own, as a location or a dtype does."""
    if fields := getattr(kind, "_json_fields", None):
        return cast(Mapping[str, Callable[[Any], Any]], fields)
    if issubclass(kind, int | float | Mapping) or kind.__str__ is not object.__str__:
        return None
    return {field.name: attrgetter(field.name) for field in dataclasses.fields(kind)}
