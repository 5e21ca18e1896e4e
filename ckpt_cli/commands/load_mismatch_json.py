"""`load-mismatch --json`."""

from __future__ import annotations

from typing import Any

from ckpt_cli.commands.output import problem_json, side_json
from ckpt_cli.core.matching.renames import Rename
from ckpt_cli.core.matching.report import Key
from ckpt_cli.live.load_mismatch import Mismatch


def mismatch_json(mismatch: Mismatch) -> dict[str, Any]:
    match, adapted = mismatch.match, mismatch.adapted
    return {
        "loads": mismatch.loads,
        "loads_strictly": match.loads_strictly,
        "passed": mismatch.passes,
        "verdict": mismatch.verdict,
        "checkpoint": side_json(match.checkpoint),
        "model": side_json(match.model),
        "coverage": mismatch.coverage,
        "coverage_if_renamed": match.coverage_if_renamed,
        "min_coverage": mismatch.min_coverage,
        "parameters": match.parameters,
        "loaded": len(match.loaded),
        "missing": [_key(key) for key in match.missing],
        "unexpected": [_key(key) for key in match.unexpected],
        "shape_mismatch": [
            {"name": key.name, "checkpoint": key.checkpoint_shape, "model": key.model_shape, "cause": key.cause.kind}
            for key in match.shape_mismatch
        ],
        "dtype_mismatch": [
            {"name": key.name, "checkpoint": key.checkpoint_dtype, "model": key.model_dtype}
            for key in match.dtype_mismatch
        ],
        "causes": [
            {
                "kind": group.cause.kind,
                "message": group.cause.message,
                "hint": group.cause.hint,
                "harmless": group.cause.is_harmless,
                "keys": len(group.missing) + len(group.unexpected) + len(group.shape_mismatch),
            }
            for group in match.groups
        ],
        "suggested_renames": [_rename(each) for each in match.suggested_renames],
        "applied_renames": [_rename(each) for each in match.applied_renames],
        "output": mismatch.written and str(mismatch.written),
        **{step: [{"name": name} for name in getattr(adapted, step, ())] for step in ("resized", "filled", "dropped")},
        "notes": mismatch.notes,
        "warnings": [problem_json(each) for each in mismatch.warnings],
    }


def _key(key: Key) -> dict[str, Any]:
    return {"name": key.name, "shape": key.shape, "cause": key.cause.kind, "harmless": key.cause.is_harmless}


def _rename(rename: Rename) -> dict[str, Any]:
    return {
        "flag": rename.flag,
        "rule": rename.rule,
        "cause": rename.cause,
        "keys": len(rename.pairs),
        "unambiguous": rename.doubt is None,
    }
