"""What `ckpt restore` shows, for people and as JSON."""

from __future__ import annotations

from typing import Any

from ckpt_cli.commands.output import problem_json
from ckpt_cli.core.operations.restore import Restoration
from ckpt_cli.core.operations.restore_arguments import ArgumentCheck


def as_json(result: Restoration) -> dict[str, Any]:
    choice = result.choice
    return {
        "path": str(result.path),
        "source": str(choice.candidate.path),
        "tag": result.tag,
        "global_steps": choice.step,
        "level": choice.level.value,
        "world_size": result.world_size,
        "zero_stage": result.zero_stage,
        "load_checkpoint": result.load_arguments,
        "skipped": [
            {
                "path": str(each.finding.candidate.path),
                "reason": each.reason,
                "tag": each.finding.candidate.tag,
                "global_steps": each.step,
                "level": each.finding.level and each.finding.level.value,
                "damaged": each.finding.is_damaged,
                "problems": [problem_json(problem) for problem in (*each.finding.problems, *each.finding.limits)],
            }
            for each in choice.skipped
        ],
        "actions": [
            {
                "kind": action.verb.value,
                "path": str(action.path),
                "to": action.to and str(action.to),
                "tag": action.tag,
                "description": str(action),
                "done": result.is_done,
            }
            for action in result.actions
        ],
        "args": result.arguments and _arguments_json(result.arguments),
        "unchecked": list(result.unchecked),
        "notes": list(result.notes),
        "warnings": [problem_json(warning) for warning in result.warnings],
    }


def _arguments_json(check: ArgumentCheck) -> dict[str, Any]:
    return {
        "saved_in": check.saved_in,
        "same_keys": check.diff.has_same_keys,
        "only_in_saved": check.diff.only_in_a,
        "only_in_new": check.diff.only_in_b,
        "changed": [{"name": each.name, "saved": each.a, "new": each.b} for each in check.diff.changed],
    }
