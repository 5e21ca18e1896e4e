"""Where tensor-parallel merge rules come from: the checkpoint's own record, or the user's file."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from ckpt_cli.core.containers.settings import read_settings
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.tensor_parallel.rules import Affine, Combine, Concatenate, Rule

_COMBINATIONS = ("replicate", "first", "sum", "average")
_RULE_FORMS = (
    "A rule is replicate, first, sum, average, or a mapping with `concat: DIM` and, if needed, "
    "`sub_parameters: COUNT` (or a list of sizes) and `rows: COUNT`."
)
_LITERAL = re.compile(r"\^((?:\w|\\[.\-])*)\$")
_MOST_REPEATS = 4
_PATTERN_LISTS: dict[str, Combine | Concatenate] = {
    "tp_replicated_parameter_patterns": Combine("replicate"),
    "parameter_to_average_patterns": Combine("average"),
    "parameter_with_2_sub_params_cat_dim_0": Concatenate(0, 2),
}


class UserRules:
    """A YAML or JSON mapping of glob to rule. The first glob that matches decides."""

    def __init__(self, location: Location | None) -> None:
        rules = {} if location is None else read_settings(location)
        if location is not None and not (isinstance(rules, dict) and rules):
            raise CkptError("bad-rules", "expected a mapping of name patterns to rules", location, _RULE_FORMS)
        self._rules = [(str(glob), _parse_rule(str(glob), rule, location)) for glob, rule in rules.items()]

    def rule_for(self, name: str) -> Rule | None:
        return next((rule for glob, rule in self._rules if fnmatchcase(name, glob)), None)


def _parse_rule(glob: str, rule: Any, location: Location | None) -> Rule:
    if isinstance(rule, str) and rule in _COMBINATIONS:
        return Rule(Combine(rule))
    if isinstance(rule, dict) and rule.keys() <= {"concat", "sub_parameters", "rows"}:
        dim, parts, rows = rule.get("concat"), rule.get("sub_parameters", 1), rule.get("rows")
        counts = [*(parts if isinstance(parts, list) and parts else [parts]), 1 if rows is None else rows]
        if type(dim) is int and all(type(count) is int and count > 0 for count in counts):
            return Rule(Concatenate(dim, parts), rows)
    raise CkptError("bad-rules", f"the rule for '{glob[:200]}' is not one that we know", location, _RULE_FORMS)


class _Patterns:
    """Regexes that are matched from the start of a name. AutoTP records a literal one for every parameter."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._literal: dict[str, str] = {}
        self._general: list[re.Pattern[str]] = []
        for pattern in patterns:
            if match := _LITERAL.fullmatch(pattern):
                self._literal[match[1].replace("\\", "")] = pattern
            elif (
                re.search(r"\)[*+{]", pattern)
                or len(re.findall(r"[*+{]", pattern)) > _MOST_REPEATS
                or pattern.count("?") + pattern.count("|") > 16
            ):
                raise ValueError(f"the recorded pattern {pattern[:80]!r} could take too long to match")
            else:
                try:
                    self._general.append(re.compile(pattern))
                except re.error as error:
                    raise ValueError(f"the recorded pattern {pattern[:80]!r} is malformed") from error

    def find(self, name: str) -> str | None:
        return self._literal.get(name) or next((each.pattern for each in self._general if each.match(name)), None)


class RecordedRules:
    """`universal_checkpoint_info`, tried in the order that `ds_to_universal` tries it."""

    def __init__(self, info: Any) -> None:
        self._info: Mapping[str, Any] = info if isinstance(info, dict) else {}
        affine = self._info.get("affine_map") or {}
        if affine.get("version", 1) > 1:
            raise ValueError(f"its affine map has the unknown version {affine['version']}")
        self._affine = affine.get("params") or {}
        specs = (
            each if isinstance(each, dict) else each.attributes for each in self._listed("parameter_with_sub_params")
        )
        self._sub_params = {pattern: spec for spec in specs for pattern in spec["patterns"]}
        self._patterns = {
            key: _Patterns(self._listed(key))
            for key in self._info
            if str(key).endswith("_patterns") or key in _PATTERN_LISTS
        }
        self._patterns |= {"affine": _Patterns(self._affine), "sub_params": _Patterns(self._sub_params)}

    def _listed(self, key: str) -> list[Any]:
        return list(self._info.get(key) or ())

    def _find(self, key: str, name: str) -> str | None:
        return self._patterns[key].find(name) if key in self._patterns else None

    @property
    def has_default(self) -> bool:
        """Whether there are real rules, in which case no match means "concatenate on dimension 0"."""
        lists = (*_PATTERN_LISTS, "parameter_with_row_parallelism_patterns", "vocabulary_parameter_patterns")
        return bool(self._affine or self._sub_params or any(map(self._listed, lists)))

    def rule_for(self, name: str, shape: Shape, is_parameter: bool) -> Rule | None:
        if pattern := self._find("affine", name):
            return Rule(Affine(self._affine[pattern]))
        if self._find("autotp_unsupported_parameter_patterns", name):
            return None
        rows = self._info.get("original_vocab_size") if self._find("vocabulary_parameter_patterns", name) else None
        for key, how in _PATTERN_LISTS.items():
            if self._find(key, name):
                return Rule(how, rows)
        if pattern := self._find("sub_params", name):
            spec = self._sub_params[pattern]
            dim = spec["partition_dim"]
            if len(spec["shape"]) != len(shape):  # described through a view that we cannot check
                return None
            widths = (self._info.get("sub_param_shard_widths") or {}).get(pattern)
            return Rule(Concatenate(dim, spec["shape"][dim], widths), rows)
        if self._find("parameter_with_row_parallelism_patterns", name):
            return Rule(Concatenate(1), rows)
        return Rule(Concatenate(0), rows) if self.has_default and is_parameter and shape else None
