"""`diff-state --json`. Checkpoints and argument files give the same fields."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ckpt_cli.commands.output import problem_json, side_json
from ckpt_cli.core.checkpoint import Checkpoint
from ckpt_cli.core.operations.diff.numbers import Difference
from ckpt_cli.core.operations.diff.report import ArgumentsDiff, OneSided, StateDiff
from ckpt_cli.core.operations.diff.settings import SettingsDiff

_STATISTICS = ("max_abs", "rel_l2", "cosine", "changed_share", "numel", "non_finite_a", "non_finite_b")
_ONLY_FOR_CHECKPOINTS = ("shape_mismatch", "dtype_mismatch", "not_compared", "layers", "renames", "not_checkable")


def diff_json(diff: StateDiff | ArgumentsDiff) -> dict[str, Any]:
    return {
        "equal": diff.equal,
        "verdict": diff.verdict,
        "verdicts": [asdict(each) for each in diff.verdicts],
        "only_in_a": _keys(diff.only_in_a),
        "only_in_b": _keys(diff.only_in_b),
        **(_checkpoints(diff) if isinstance(diff, StateDiff) else _arguments(diff)),
        "notes": list(diff.notes),
        "warnings": [problem_json(each) for each in diff.warnings],
    }


def _keys(keys: Sequence[OneSided]) -> list[dict[str, Any]]:
    return [{"name": key.name, "shape": key.shape, "dtype": key.dtype, "renamed": key.is_renamed} for key in keys]


def _statistics(difference: Difference | None) -> dict[str, Any]:
    return {name: getattr(difference, name, None) for name in _STATISTICS}


def _checkpoints(diff: StateDiff) -> dict[str, Any]:
    return {
        "a": side_json(diff.a),
        "b": side_json(diff.b),
        "compared": len(diff.compared),
        "changed": [
            {"name": each.name, "name_in_b": each.name_in_b, "state": each.state, **_statistics(each.difference)}
            for each in diff.changed
        ],
        "shape_mismatch": [
            {"name": each.name, "a": each.a, "b": each.b, "overlap": each.overlap and _statistics(each.overlap)}
            for each in diff.shape_mismatch
        ],
        "dtype_mismatch": [{"name": each.name, "a": each.a, "b": each.b} for each in diff.dtype_mismatch],
        "not_compared": [asdict(each) for each in diff.not_compared],
        "layers": [
            {"name": each.name, "tensors": each.tensors, "changed_tensors": each.changed_tensors}
            | _statistics(each.difference)
            for each in diff.layers
        ],
        "renames": [
            {
                "side": diff.renamed_side,
                "rule": each.rule,
                "flag": each.flag if diff.are_renames_flags else None,
                "cause": each.cause,
                "keys": len(each.pairs),
                "unambiguous": each.doubt is None,
            }
            for each in diff.renames
        ],
        "metadata": diff.metadata and _settings(diff.metadata),
        "not_checkable": list(diff.not_checkable),
    }


def _settings(settings: SettingsDiff) -> dict[str, Any]:
    return {
        "only_in_a": [{"name": name} for name in settings.only_in_a],
        "only_in_b": [{"name": name} for name in settings.only_in_b],
        "changed": [asdict(each) for each in settings.changed],
    }


def _arguments(diff: ArgumentsDiff) -> dict[str, Any]:
    return {
        "a": side_json(Checkpoint(diff.a, "arguments", {})),
        "b": side_json(Checkpoint(diff.b, "arguments", {})),
        "compared": len(diff.settings.same) + len(diff.changed),
        "changed": [asdict(each) | {"max_abs": None, "rel_l2": None} for each in diff.changed],
        "metadata": None,
        **{name: [] for name in _ONLY_FOR_CHECKPOINTS},
    }
