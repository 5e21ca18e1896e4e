"""`--set KEY=VALUE`: settings of a config that no file records."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.models.rope import ROPE_KEYS, rope_under, with_rope

_HINT = "Write it as KEY=VALUE, such as text_config.vocab_size=32001. A value is JSON, or else text."


def parse_assignments(given: str | Sequence[str] | Mapping[str, Any] | None) -> dict[str, Any]:
    if isinstance(given, Mapping):
        found = dict(given)
    else:
        found = dict(map(_parsed, [given] if isinstance(given, str) else given or ()))
    for key in found:
        if key.rpartition(".")[2] in ("dtype", "torch_dtype"):
            raise CkptError("usage", f"--set {key} would not change the weights", hint="--dtype changes both.")
    try:
        return dict(json.loads(json.dumps(found, allow_nan=False)))
    except (TypeError, ValueError, RecursionError):
        raise CkptError("usage", "--set has a value that JSON cannot hold", hint=_HINT) from None


def _parsed(assignment: str) -> tuple[str, Any]:
    key, equals, text = assignment.partition("=")
    if not equals or not all(key.split(".")):
        raise CkptError("usage", f"--set {assignment} is not KEY=VALUE", hint=_HINT)
    try:
        return key, json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except (ValueError, RecursionError):
        if text.startswith(("[", "{")):
            raise CkptError("usage", f"--set {key} has a value that is not valid JSON", hint=_HINT) from None
        return key, text


def assigned(settings: Mapping[str, Any], assignments: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(settings)
    for key, value in assignments.items():
        result = _with(result, key.split("."), value)
    return result


def _with(section: dict[str, Any], path: Sequence[str], value: Any) -> dict[str, Any]:
    """Settings that say the same thing under another key change with it."""
    key, *rest = path
    if rest:
        inner = (rope_under(key, section) if key in ROPE_KEYS else section.get(key)) or {}
        if not isinstance(inner, dict):
            raise CkptError("usage", f"--set names {rest[0]} inside {key}, which is no section of the config")
        changed = section | {key: _with(inner, rest, value)}
        return _with(section, [key], changed[key]) if key in ("id2label", *ROPE_KEYS) else changed
    if key in ROPE_KEYS:
        return with_rope(section, key, value)
    if key == "architectures" and isinstance(value, str):
        return section | {key: [value]}
    if key == "num_labels" and type(value) is int and 0 < value < 1 << 20:
        return _with(section | {key: value}, ["id2label"], [f"LABEL_{index}" for index in range(value)])
    if key == "id2label" and isinstance(value, list | dict):
        return section | labels_named(value) | ({"num_labels": len(value)} if "num_labels" in section else {})
    if key in ("rope_theta", "partial_rotary_factor"):
        holders = (name for name in ROPE_KEYS if isinstance(section.get(name), dict))
        section = section | {name: section[name] | {key: value} for name in holders if key in section[name]}
    return section | {key: value}


def labels_named(names: Sequence[Any] | Mapping[str, Any]) -> dict[str, Any]:
    by_id = dict(names) if isinstance(names, Mapping) else {str(index): name for index, name in enumerate(names)}
    if by_id.keys() != set(map(str, range(len(by_id)))):
        raise CkptError("usage", "--set id2label must have the keys 0, 1, 2 and so on", hint="Or give a list of names.")
    return {"id2label": by_id, "label2id": {str(name): int(index) for index, name in by_id.items()}}
