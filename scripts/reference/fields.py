"""The JSON fields of a result record, with their types, from the record's annotations."""

import dataclasses
import inspect
import typing
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from functools import cached_property, reduce
from operator import attrgetter
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

import ckpt_cli
from ckpt_cli.core.records import fields_of

PLAIN = {bool: "boolean", int: "integer", float: "number", NoneType: "null", Any: "any", object: "any"}


@dataclasses.dataclass(frozen=True)
class Field:
    path: str
    """Such as `tags[].name`."""
    type: str | None
    """None where the record has no annotation for what its JSON holds."""


def fields(record: type, prefix: str = "", seen: dict[type, str] | None = None) -> Iterator[Field]:
    """Each field is followed by those inside it. A record that comes again refers to its first place."""
    seen = {} if seen is None else seen
    for name, annotation in _annotations(record).items():
        inner = _record_in(annotation)
        path = prefix + name
        if annotation is None:
            yield Field(path, None)
        elif inner is ckpt_cli.Problem:
            yield Field(path, _type_name(annotation, "[problem](#problems)"))
        elif inner in seen:
            yield Field(path, _type_name(annotation, f"object like `{seen[inner]}`"))
        else:
            yield Field(path, _type_name(annotation, "object"))
            if inner:
                seen[inner] = (path + _step_into(annotation)).rstrip(".")
                yield from fields(inner, path + _step_into(annotation), seen)


def _annotations(record: type) -> dict[str, Any]:
    if typing.is_typeddict(record):
        return get_type_hints(record)
    return {name: _type_read(record, read) for name, read in fields_of(record).items()}


def _type_read(record: type, read) -> Any:
    if not isinstance(read, attrgetter):
        return _returned(read)
    _, (path,) = read.__reduce__()
    return reduce(_attribute_type, path.split("."), record)


def _returned(function) -> Any:
    """Only this annotation is evaluated, since the others may name a class that was not yet defined."""
    return eval(function.__annotations__.get("return", "None"), {"ckpt_cli": ckpt_cli, **function.__globals__})


def _attribute_type(record: type, name: str) -> Any:
    member = inspect.getattr_static(record, name, None)
    if isinstance(member, property):
        return _returned(member.fget)
    if isinstance(member, cached_property):
        return _returned(member.func)
    if hasattr(member, "__orig_class__"):  # an `Alias[T]`
        return get_args(member.__orig_class__)[0]
    hints = get_type_hints(record, localns={"ckpt_cli": ckpt_cli})
    if name not in hints and hasattr(record, "__getattr__"):  # it delegates to its first field
        return _attribute_type(next(iter(hints.values())), name)
    return hints[name]


def _is_record(annotation) -> bool:
    return typing.is_typeddict(annotation) or (dataclasses.is_dataclass(annotation) and bool(fields_of(annotation)))


def _members(annotation) -> list[Any]:
    """The types that a union, a list or a mapping holds."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (dict, Mapping):
        return [arguments[1]]
    return [] if origin is Literal else [each for each in arguments if each is not Ellipsis]


def _record_in(annotation) -> type | None:
    if _is_record(annotation):
        return annotation
    return next(filter(None, map(_record_in, _members(annotation))), None)


def _step_into(annotation) -> str:
    if _is_record(annotation):
        return "."
    step = {list: "[]", tuple: "[]", Sequence: "[]", dict: ".*", Mapping: ".*"}.get(get_origin(annotation), "")
    return step + _step_into(next(filter(_record_in, _members(annotation))))


def _type_name(annotation, record_name: str) -> str:
    origin = get_origin(annotation)
    members = list(dict.fromkeys(_type_name(each, record_name) for each in _members(annotation)))
    if origin in (UnionType, typing.Union):
        return " or ".join(members)
    if origin in (list, tuple, Sequence, dict, Mapping):
        member = f"({members[0]})" if " or " in members[0] else members[0]
        return f"{'map' if origin in (dict, Mapping) else 'list'} of {member}"
    if _is_record(annotation):
        return record_name
    if origin is Literal:
        choices = get_args(annotation)
        return ", ".join(f"`{each}`" for each in choices) if len(choices) < 10 else "string"
    if inspect.isclass(annotation) and issubclass(annotation, Enum):
        return ", ".join(f"`{each.value}`" for each in annotation)
    return PLAIN.get(annotation, "string")
