"""Joins the tables of the tensor-parallel ranks, by rules. Where there are none it refuses; it never guesses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Final

from ckpt_cli.core.errors import CkptError, DamagedError, Problem, UnsupportedError
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.formatting import shape_text
from ckpt_cli.core.layouts.tensor_parallel.rules import (
    COLUMN_PARALLEL,
    REPLICATE,
    ROW_PARALLEL,
    Affine,
    Combine,
    MergeRule,
    Undecided,
)
from ckpt_cli.core.layouts.tensor_parallel.rules_file import UserRules, starter
from ckpt_cli.core.layouts.tensor_parallel.slices import SliceLikeness, Slices, Table
from ckpt_cli.core.table.checkpoint import Absent, Entry, Role, Tensor
from ckpt_cli.core.table.keys import rekeyed

RULES_NEEDED: Final = "tp-rules-needed"
_MISFIT_HINT = "Give it a rule that fits with --tp-rules FILE. docs/tensor-parallel.md has the forms."
_DRIFTED = Undecided(
    "its copies differ",
    {
        "they drifted apart": MergeRule(Combine("average")),
        "rank 0's is wanted": MergeRule(Combine("first")),
        "it is an embedding that was cut along its width": ROW_PARALLEL,
    },
)


def side_by_side(tables: Sequence[Table]) -> dict[str, Entry]:
    def marked(rank: int) -> dict[str, Entry]:
        return rekeyed(tables[rank], lambda name: f"{name}@tp{rank}")

    return {name: entry for rank in range(len(tables)) for name, entry in marked(rank).items()}


def merge(slices: Slices, known: Mapping[str, MergeRule | Undecided], user: UserRules) -> dict[str, Entry]:
    """`known` is what the trainer's files say of each tensor. The user's rules win over it."""
    rules = {name: user.rule_for(name) or known.get(name) or _of_buffer(held) for name, held in slices.tensors.items()}
    decided = {name: rule for name, rule in rules.items() if isinstance(rule, MergeRule)}
    if len(decided) < len(rules):
        raise _rules_needed(slices, rules)
    merged = {
        name: next((table[name] for table in slices.tables if isinstance(table[name], Absent)), first)
        for name, first in slices.tables[0].items()
    }
    problems = []
    for name, rule in decided.items():
        try:
            merged[name] = rule.join(slices.tensors[name], partial(_replicas_differ, name, slices, decided))
        except ValueError as error:
            message = f"the merge rule does not fit {name}: {error}"
            problems.append(Problem("bad-rules", message, str(slices.folder), _MISFIT_HINT))
    if problems:
        raise CkptError.of(problems)
    for name, entry in merged.items():
        if isinstance(entry, Tensor) and entry.tied_to:
            source = merged[entry.tied_to]
            merged[name] = replace(source, tied_to=entry.tied_to) if isinstance(source, Tensor) else source
    return merged


def _of_buffer(held: Sequence[Tensor]) -> MergeRule | None:
    return REPLICATE if held[0].role is Role.BUFFER and len({each.shape for each in held}) == 1 else None


def _rules_needed(slices: Slices, rules: Mapping[str, MergeRule | Undecided | None]) -> UnsupportedError:
    likeness = slices.likeness(name for name, rule in rules.items() if not isinstance(rule, MergeRule))
    message = f"is split over {len(slices.tables)} tensor-parallel ranks, and nothing says how these parameters merge."
    for is_split, heading in ((True, "They differ between ranks"), (False, "They look the same on every rank")):
        if names := [name for name, found in likeness.items() if (found is SliceLikeness.DIFFERENT) == is_split]:
            message += f"\n{heading}: {folded_text(names, 40)}"
    draft = {name: rule or _drafted(slices.tensors[name][0], likeness[name]) for name, rule in rules.items()}
    return UnsupportedError(RULES_NEEDED, message, slices.folder, starter(draft), tensors=likeness)


def _drafted(first: Tensor, likeness: SliceLikeness) -> MergeRule | Undecided:
    """Only `replicate` is ever filled in from values, since it alone is checked when it is applied."""
    if likeness is SliceLikeness.SAME:
        return REPLICATE
    choices = {"column-parallel": COLUMN_PARALLEL} if first.shape else {}
    choices |= {"row-parallel": ROW_PARALLEL} if len(first.shape) > 1 else {}
    if likeness is SliceLikeness.CONSTANT:
        return Undecided(f"constant slices of {shape_text(first.shape)}", {"not split": REPLICATE} | choices)
    return Undecided(f"slices of {shape_text(first.shape)}, which need sub_parameters if the layer is fused", choices)


def _replicas_differ(name: str, slices: Slices, rules: Mapping[str, MergeRule]) -> DamagedError:
    """Copies drift in families, so the others that visibly did are named in the same refusal."""
    copied = [
        other
        for other, rule in rules.items()
        if rule == REPLICATE or (isinstance(rule.how, Affine) and rule.how.is_replicated)
    ]
    differing = [name, *(other for other, found in slices.likeness(copied).items() if found is SliceLikeness.DIFFERENT)]
    message = f"{name} should be the same on every tensor-parallel rank, but differs"
    hint = starter({**rules, **dict.fromkeys(differing, _DRIFTED)})
    return DamagedError("replicas-differ", message, slices.folder, hint)
