"""The file of --tp-rules: reading the user's, and drafting one for the user to complete."""

from __future__ import annotations

import glob
import json
from collections import defaultdict
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from ckpt_cli.core.containers.settings import read_settings
from ckpt_cli.core.errors import CkptError, some_of
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.tensor_parallel.rules import Combine, Concatenate, MergeRule, Undecided
from ckpt_cli.core.names import INDEX

_BLANK = "TODO"
_COMBINATIONS = ("replicate", "first", "sum", "average")
_RULE_FORMS = (
    "A rule is replicate, first, sum, average, or a mapping with `concat: DIM` and, if needed, "
    "`sub_parameters: COUNT` (or a list of sizes) and `rows: COUNT`."
)
_MOST_GLOBS = 500  # each is tried on every name


class UserRules:
    """A YAML or JSON mapping of glob to rule. The first glob that matches decides."""

    def __init__(self, location: Location | None) -> None:
        rules = {} if location is None else read_settings(location)
        if location is not None and not (isinstance(rules, dict) and rules):
            raise CkptError("bad-rules", "expected a mapping of name patterns to rules", location, _RULE_FORMS)
        if blank := [pattern for pattern, rule in rules.items() if rule == _BLANK]:
            raise CkptError("bad-rules", f"still has {_BLANK} for {some_of(blank)}", location, _RULE_FORMS)
        self._rules = [(str(pattern), _parsed(str(pattern), rule, location)) for pattern, rule in rules.items()]

    def rule_for(self, name: str) -> MergeRule | None:
        return next((rule for pattern, rule in self._rules if fnmatchcase(name, pattern)), None)


def _parsed(pattern: str, rule: Any, location: Location | None) -> MergeRule:
    if isinstance(rule, str) and rule in _COMBINATIONS:
        return MergeRule(Combine(rule))
    if isinstance(rule, dict) and rule.keys() <= {"concat", "sub_parameters", "rows"}:
        dim, parts, rows = rule.get("concat"), rule.get("sub_parameters", 1), rule.get("rows")
        counts = [*(parts if isinstance(parts, list) and parts else [parts]), 1 if rows is None else rows]
        if type(dim) is int and all(type(count) is int and count > 0 for count in counts):
            return MergeRule(Concatenate(dim, parts), rows)
    raise CkptError("bad-rules", f"the rule for '{pattern[:200]}' is not one that we know", location, _RULE_FORMS)


def starter(rules: Mapping[str, MergeRule | Undecided]) -> str:
    """A hint that ends in a rules file. `UserRules` refuses that file until each open question has an answer."""
    values = {name: _spelled(rule) for name, rule in rules.items()}
    families: defaultdict[str, list[str]] = defaultdict(list)
    for name, value in values.items():
        if value:
            families[INDEX.sub("*", glob.escape(name))].append(name)
    lines = {}
    for pattern, names in families.items():
        value = values[names[0]]
        # A star also matches dots, so it must not catch a name that has another rule.
        if len(families) <= _MOST_GLOBS and all(values[name] == value for name in values if fnmatchcase(name, pattern)):
            lines[pattern] = value
        else:
            lines |= {glob.escape(name): values[name] for name in names}
    ordered = sorted(lines.items(), key=lambda line: not line[1].startswith(_BLANK))
    return "\n".join(
        [
            f"Save the lines below as a file, replace each {_BLANK} with a rule, and pass the file as --tp-rules.",
            *(f"{json.dumps(pattern, ensure_ascii=False)}: {value}" for pattern, value in ordered),
        ]
    )


def _spelled(rule: MergeRule | Undecided) -> str:
    """Empty for a recorded rule that a file cannot express. That rule goes on holding."""
    if isinstance(rule, Undecided):
        choices = "; ".join(f"{_spelled(choice)} if {case}" for case, choice in rule.choices.items())
        return f"{_BLANK}  # {rule.reason}{': ' if choices else ''}{choices}"
    how = rule.how
    if isinstance(how, Combine) and rule.rows is None:
        return how.how
    if not isinstance(how, Concatenate) or how.widths is not None:
        return ""
    parts = how.sub_parameters if isinstance(how.sub_parameters, int) else list(how.sub_parameters)
    fields = {"concat": how.dim, "sub_parameters": None if parts == 1 else parts, "rows": rule.rows}
    return "{" + ", ".join(f"{key}: {value}" for key, value in fields.items() if value is not None) + "}"
