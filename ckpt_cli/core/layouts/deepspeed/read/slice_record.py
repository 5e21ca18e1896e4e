"""`universal_checkpoint_info`: the merge rules that AutoTP, or a trainer such as Megatron-DeepSpeed, recorded."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from math import prod
from typing import Any

from ckpt_cli.core.layouts.deepspeed.read.renames import find_keys
from ckpt_cli.core.layouts.tensor_parallel.rules import (
    COLUMN_PARALLEL,
    GATED,
    REPLICATE,
    ROW_PARALLEL,
    Affine,
    Combine,
    Concatenate,
    MergeRule,
    Undecided,
)
from ckpt_cli.core.layouts.tensor_parallel.slices import Slices

REPLICATED = "tp_replicated_parameter_patterns"
ROWS = "parameter_with_row_parallelism_patterns"
VOCABULARY = "vocabulary_parameter_patterns"
SUB_PARAMETERS = "parameter_with_sub_params"
UNSUPPORTED = "autotp_unsupported_parameter_patterns"
_AFFINE = "affine_map"
_PATTERN_LISTS = {
    REPLICATED: REPLICATE,
    "parameter_to_average_patterns": MergeRule(Combine("average")),
    "parameter_with_2_sub_params_cat_dim_0": GATED,
}
_LITERAL = re.compile(r"\^((?:\w|\\\W)*)\$")
_MOST_REPEATS = 4


class Patterns:
    """Regexes that are matched from the start of a name. Raises ValueError for one that is not safe to run."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.literal: dict[str, str] = {}
        self.general: list[re.Pattern[str]] = []
        for pattern in patterns:
            if match := _LITERAL.fullmatch(pattern):
                self.literal[match[1].replace("\\", "")] = pattern
            elif (
                re.search(r"\)[*+{]", pattern)
                or len(re.findall(r"[*+{]", pattern)) > _MOST_REPEATS
                or pattern.count("?") + pattern.count("|") > 16
            ):
                raise ValueError(f"the recorded pattern {pattern[:80]!r} could take too long to match")
            else:
                try:
                    self.general.append(re.compile(pattern))
                except re.error as error:
                    raise ValueError(f"the recorded pattern {pattern[:80]!r} is malformed") from error

    def find(self, name: str) -> str | None:
        return self.literal.get(name) or next((each.pattern for each in self.general if each.match(name)), None)


class SliceRecord:
    """Tried in the order of `ds_to_universal`, but without its last resort, which is to concatenate."""

    def __init__(self, info: Any, keys: Collection[str]) -> None:
        self.info: Mapping[str, Any] = info if isinstance(info, dict) else {}
        affine = self.info.get(_AFFINE) or {}
        if affine.get("version", 1) > 1:
            raise ValueError(f"its affine map has the unknown version {affine['version']}")
        self._affine = affine.get("params") or {}
        specs = (each if isinstance(each, dict) else each.attributes for each in self.info.get(SUB_PARAMETERS) or ())
        self._specs = {pattern: spec for spec in specs for pattern in spec["patterns"]}
        listed = (*_PATTERN_LISTS, ROWS, VOCABULARY, UNSUPPORTED)
        self.lists = {key: Patterns(self.info.get(key) or ()) for key in listed}
        self.lists |= {_AFFINE: Patterns(self._affine), SUB_PARAMETERS: Patterns(self._specs)}
        self.is_autotps = {REPLICATED, ROWS, VOCABULARY, SUB_PARAMETERS} <= self.info.keys() and not any(
            each.general for each in self.lists.values()
        )
        # AutoTP records the names of `named_parameters()`. Only a record of all of them shows where a subtree moved.
        names = {name: None for each in self.lists.values() for name in each.literal}
        found = find_keys(names, keys, lambda _: bool(self._affine))
        self.has_unknown_names = len(found) < len(names)
        for each in self.lists.values():
            each.literal = {found[name]: pattern for name, pattern in each.literal.items() if name in found}

    def rules(self, slices: Slices) -> dict[str, MergeRule | Undecided]:
        return {name: rule for name in slices.tensors if (rule := self._rule_for(name, slices))}

    def _rule_for(self, name: str, slices: Slices) -> MergeRule | Undecided | None:
        if pattern := self.lists[_AFFINE].find(name):
            return MergeRule(Affine(self._affine[pattern]))
        if self.lists[UNSUPPORTED].find(name):
            return Undecided("DeepSpeed recorded that it cannot describe how this is split")
        # AutoTP never pads, and lists any split layer that has "embed" or "lm_head" in its name.
        is_vocabulary = not self.is_autotps and self.lists[VOCABULARY].find(name)
        rows = self.info.get("original_vocab_size") if is_vocabulary else None
        for key, rule in _PATTERN_LISTS.items():
            if self.lists[key].find(name):
                return MergeRule(rule.how, rows)
        if pattern := self.lists[SUB_PARAMETERS].find(name):
            how = self._sub_parameters(pattern, name, slices)
            return MergeRule(how, rows) if how else Undecided("it is recorded through a view whose sizes are not given")
        if self.lists[ROWS].find(name):
            return MergeRule(ROW_PARALLEL.how, rows)
        return MergeRule(COLUMN_PARALLEL.how, rows) if is_vocabulary else None

    def _sub_parameters(self, pattern: str, name: str, slices: Slices) -> Concatenate | None:
        view, dim = self._specs[pattern]["shape"], self._specs[pattern]["partition_dim"]
        parts, widths = view[dim], (self.info.get("sub_param_shard_widths") or {}).get(pattern)
        shape = slices.tensors[name][0].shape
        if len(view) == len(shape):
            is_one = isinstance(parts, int) and parts in (-1, slices.total(name, dim))
            return Concatenate(dim, 1 if is_one else parts, widths)
        # AutoTP's views unfold the first dimension, so the parts repeat once for each index before `dim`.
        is_unfolded = self.is_autotps and 0 < len(shape) < len(view) and dim <= len(view) - len(shape)
        if not is_unfolded or min(view[:dim], default=1) < 1:
            return None
        repeats = prod(view[:dim])
        if repeats > slices.total(name, 0):
            return None
        if isinstance(parts, int):
            return Concatenate(0, repeats * max(parts, 1))
        inner = slices.total(name, 0) // (repeats * sum(parts))
        widths = widths and [[width * inner for width in row] for row in widths] * repeats
        return Concatenate(0, [size * inner for size in parts] * repeats, widths)
