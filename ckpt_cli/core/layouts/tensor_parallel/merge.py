"""Joins the tables of the tensor-parallel ranks, by rules. Where there are none it refuses; it never guesses."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any, Final

from ckpt_cli.core.checkpoint import Absent, Entry, Role, Tensor
from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.errors import CkptError, DamagedError, Problem, UnsupportedError
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.keys import rekeyed
from ckpt_cli.core.layouts.deepspeed.read.ranks import MIXED_HINT
from ckpt_cli.core.layouts.tensor_parallel.rules import Combine, Concatenate, Rule
from ckpt_cli.core.layouts.tensor_parallel.sources import RecordedRules, UserRules
from ckpt_cli.core.stream.samples import samples

RULES_NEEDED: Final = "tp-rules-needed"
Table = Mapping[str, Entry]


def side_by_side(tables: Sequence[Table]) -> dict[str, Entry]:
    def marked(rank: int) -> dict[str, Entry]:
        return rekeyed(tables[rank], lambda name: f"{name}@tp{rank}")

    return {name: entry for rank in range(len(tables)) for name, entry in marked(rank).items()}


def merge(
    tables: Sequence[Table], info: Any, rules_file: Location | None, whole: Container[str], folder: Location
) -> dict[str, Entry]:
    """`whole` names the entries that every table already has in full."""
    if odd := [name for table in tables[1:] for name in table.keys() ^ tables[0].keys()]:
        raise DamagedError(
            "mixed-saves", f"only some tensor-parallel ranks have {folded_text(odd)}", folder, MIXED_HINT
        )
    user, recorded = UserRules(rules_file), RecordedRules(info)
    merged: dict[str, Entry] = {}
    unruled: dict[str, list[Tensor]] = {}
    problems = []
    for name, first in tables[0].items():
        entries = [table[name] for table in tables]
        slices = [entry for entry in entries if isinstance(entry, Tensor)]
        merged[name] = next((entry for entry in entries if isinstance(entry, Absent)), first)
        if len(slices) < len(tables) or name in whole or slices[0].tied_to or slices[0].role is Role.EXTRA_STATE:
            continue
        is_parameter = slices[0].role is not Role.BUFFER
        rule = user.rule_for(name) or recorded.rule_for(name, slices[0].shape, is_parameter)
        if rule is None and (is_parameter or len({each.shape for each in slices}) > 1):
            unruled[name] = slices
            continue
        try:
            merged[name] = _joined(name, slices, rule or Rule(Combine("replicate")), folder)
        except ValueError as error:
            problems.append(
                Problem("bad-rules", f"the merge rule does not fit {name}: {error}", str(folder), _RULES_HINT)
            )
    if unruled:
        raise _rules_needed(unruled, len(tables), folder)
    if problems:
        raise CkptError.of(problems)
    for name, entry in merged.items():
        if isinstance(entry, Tensor) and entry.tied_to:
            source = merged[entry.tied_to]
            merged[name] = replace(source, tied_to=entry.tied_to) if isinstance(source, Tensor) else source
    return merged


_RULES_HINT = (
    "Pass --tp-rules FILE, a YAML or JSON mapping of name patterns to rules, such as "
    '{"*.dense.weight": {"concat": 1}, "*norm*": "replicate"}. docs/tensor-parallel.md has the forms.'
)


def _joined(name: str, slices: Sequence[Tensor], rule: Rule, folder: Location) -> Tensor:
    def disagreement() -> Exception:
        return DamagedError(
            "replicas-differ",
            f"{name} should be the same on every tensor-parallel rank, but differs",
            folder,
            "If it is split, or its copies drifted, give it a rule with --tp-rules: concat, average, sum or first.",
        )

    def join(parts: Sequence[Data | None]) -> Data | None:
        present = [(each.shape, part) for each, part in zip(slices, parts, strict=True) if part is not None]
        if len(present) < len(slices):
            return None
        return rule.join(present, disagreement)[1] if is_rearranged else present[0][1] if is_copy else None

    shape, data = rule.join([(each.shape, each.data) for each in slices], disagreement)
    # A sum or a scale holds for the weights only: moments and rounded copies do not add up that way.
    is_copy = isinstance(rule.how, Combine) and rule.how.how in ("replicate", "first") and rule.rows is None
    is_rearranged = isinstance(rule.how, Concatenate) or (not isinstance(rule.how, Combine) and not rule.how.is_scaled)
    states = {key: joined for key in slices[0].states if (joined := join([each.states.get(key) for each in slices]))}
    return replace(slices[0], shape=shape, data=data, states=states, copy=join([each.copy for each in slices]))


def _rules_needed(unruled: Mapping[str, Sequence[Tensor]], size: int, folder: Location) -> UnsupportedError:
    sampled = iter(samples([each.data for slices in unruled.values() for each in slices]))
    split: list[str] = []
    alike: list[str] = []
    for name, slices in unruled.items():
        (split if len({(each.shape, next(sampled)) for each in slices}) > 1 else alike).append(name)
    message = f"is split over {size} tensor-parallel ranks, and nothing says how to merge these parameters."
    for names, words in ((split, "They differ between ranks"), (alike, "They look the same on every rank")):
        if names:
            message += f"\n{words}: {folded_text(names, 40)}"
    return UnsupportedError(RULES_NEEDED, message, folder, _RULES_HINT)
