"""Small JSON and YAML files, as people and their editors save them."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterable
from typing import Any

from ckpt_cli.core import limits
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.text import text_of

_SLOWLY_PARSED_NBYTES = 1 << 20  # the parsers of YAML and JSON5 are written in Python
_YAML_SUFFIXES = (".yaml", ".yml")


def read_settings(location: Location) -> Any:
    """YAML 1.2 if its suffix says so, and otherwise JSON or JSON5. A key that stands twice is an error."""
    if not location.is_file():
        raise CkptError("not-found", "no such file", location)
    text = text_of(location.read_whole(), location, "bad-settings").rstrip("\x1a")  # DOS ends a file so
    values = text.count(",") + text.count("[") + text.count("{")
    limits.enforce(values, limits.JSON_VALUES, "its number of values", location)
    parse = _yaml if location.name.lower().endswith(_YAML_SUFFIXES) else _json
    try:
        settings = parse(text, location)
    except RecursionError:
        raise limits.exceeded("its nesting", limits.NESTING, location) from None
    _require_bounded(settings, location)
    return settings


def _require_small(text: str, location: Location) -> None:
    limits.enforce(len(text), _SLOWLY_PARSED_NBYTES, "the size of a file that is not plain JSON", location)


def _json(text: str, location: Location) -> Any:
    """json5 alone would read all of it, but takes minutes over the megabytes of a long run's trainer_state.json."""

    def without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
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
        _require_small(text, location)
    import json5

    try:
        # json5 0.17 leaves an escaped surrogate pair in halves, which the way through json joins.
        return json.loads(json.dumps(json5.loads(text, object_pairs_hook=without_repeats)))
    except ValueError as error:
        reason = str(error).replace("<string>:", "line ")[:200]
        hint = None if location.name.lower().endswith(".json") else "If it is YAML, its name must end in .yaml or .yml."
        raise CkptError("bad-settings", f"is not valid JSON: {reason}", location, hint) from None


def _yaml(text: str, location: Location) -> Any:
    from ruamel.yaml import YAML
    from ruamel.yaml.constructor import SafeConstructor
    from ruamel.yaml.error import YAMLError
    from ruamel.yaml.nodes import MappingNode, SequenceNode

    _require_small(text, location)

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
        # The parser quotes both values of a key that stands twice, and they may be secrets.
        reason = " ".join(str(getattr(error, "problem", None) or error).split()).partition(" with value ")[0][:200]
        where = f" (line {mark.line + 1})" if mark else ""
        raise CkptError("bad-settings", f"is not valid YAML: {reason}{where}", location) from None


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
