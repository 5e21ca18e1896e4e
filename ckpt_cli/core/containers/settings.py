"""Small JSON and YAML files, as people and their editors save them."""

from __future__ import annotations

import json
import re
import warnings
from typing import Any

from ckpt_cli.core import limits
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.text import text_of

_YAML_NBYTES = 1 << 20  # its parser is slow
_STRING = r'"(?:[^"\\\n]|\\.)*"?'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*[\]}}])")
_LIKE_JSON = re.compile(r'\s*(?://|/\*|\{\s*(?:"|//|/\*))')


def read_settings(location: Location) -> Any:
    """JSON, which may have comments and trailing commas, or YAML 1.2. A key that stands twice is an error."""
    if not location.is_file():
        raise CkptError("not-found", "no such file", location)
    text = text_of(location.read_whole(), location, "bad-settings").rstrip("\x1a")  # DOS ends a file so
    values = text.count(",") + text.count("[") + text.count("{")
    limits.enforce(values, limits.JSON_VALUES, "its number of values", location)
    try:
        settings = _parsed(text, location)
    except RecursionError:
        raise limits.exceeded("its nesting", limits.NESTING, location) from None
    _require_bounded(settings, location)
    return settings


def _parsed(text: str, location: Location) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                message = f"has the key '{key[:200]}' twice"
                raise CkptError("bad-settings", message, location, "Remove the one that is not meant.")
            found[key] = value
        return found

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except ValueError:
        if not _LIKE_JSON.match(text):
            return _yaml(text, location)
    # YAML would accept much broken JSON, and read its comments and unquoted words as text.
    tidied = _COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text)
    try:
        return json.loads(_LAST_COMMA.sub(r"\1", tidied), object_pairs_hook=without_repeats)
    except ValueError as error:
        raise CkptError("bad-settings", f"is not valid JSON: {str(error)[:200]}", location) from None


def _yaml(text: str, location: Location) -> Any:
    from ruamel.yaml import YAML
    from ruamel.yaml.constructor import SafeConstructor
    from ruamel.yaml.error import YAMLError
    from ruamel.yaml.nodes import MappingNode, SequenceNode

    class Inert(SafeConstructor):
        """Dates stay as they are spelled, and a tag such as `!!python/object` gives the data under it."""

        def untagged(self, node: Any) -> Any:
            if isinstance(node, MappingNode):
                return self.construct_mapping(node, deep=True)
            if isinstance(node, SequenceNode):
                return self.construct_sequence(node, deep=True)
            return node.value or str(node.tag)

    for tag in (None, *(f"tag:yaml.org,2002:{name}" for name in ("timestamp", "binary", "set", "value"))):
        Inert.add_constructor(tag, Inert.untagged)
    limits.enforce(len(text), _YAML_NBYTES, "the size of a YAML file", location)
    parser = YAML(typ="safe", pure=True)
    parser.Constructor = Inert
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of anchors that are used again, which YAML allows
            # Merge keys are expanded while it is constructed, so the graph is measured first.
            _require_bounded(YAML(typ="safe", pure=True).compose(text), location)
            return parser.load(text)
    except (YAMLError, ValueError, TypeError, KeyError, AssertionError) as error:
        mark = getattr(error, "problem_mark", None)
        reason = " ".join(str(getattr(error, "problem", None) or error).split())[:200]
        where = f" (line {mark.line + 1})" if mark else ""
        raise CkptError("bad-settings", f"is neither JSON nor YAML: {reason}{where}", location) from None


def _require_bounded(root: Any, location: Location) -> None:
    """Aliases let a small file stand for an endless or a vast one. `root` is data, or YAML's graph of nodes."""
    sizes: dict[int, int] = {}

    def size(value: Any, depth: int) -> int:
        members = getattr(value, "value", value)
        if not isinstance(members, dict | list | tuple):
            return 1
        if id(value) not in sizes:
            limits.enforce(depth, limits.NESTING, "its nesting", location)
            total = 1
            for member in members.values() if isinstance(members, dict) else members:
                total += size(member, depth + 1)
            limits.enforce(total, limits.JSON_VALUES, "its number of values, with aliases expanded", location)
            sizes[id(value)] = total
        return sizes[id(value)]

    size(root, 0)
