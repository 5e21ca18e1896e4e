"""The diagnosis of a hollow save: a file whose tensors ZeRO-3 had emptied before they were written."""

from __future__ import annotations

import contextlib
import shlex

from ckpt_cli.core.checkpoint import Checkpoint
from ckpt_cli.core.errors import CkptError, Problem
from ckpt_cli.core.frameworks.peft import is_adapter_key
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.runs.locate import Kind, locate


def diagnose_hollow(checkpoint: Checkpoint) -> Problem | None:
    hollow = [name for name, absent in checkpoint.absent.items() if absent.is_hollow]
    if not hollow:
        return None
    message = (
        f"is a hollow save: {len(hollow):,} of its {len(hollow) + len(checkpoint.tensors):,} tensors have shape [0]. "
        "Under ZeRO-3 each rank holds only a slice of a weight, and these were saved without being gathered"
    )
    tag = _tag_nearby(checkpoint.location.parent)
    if tag is None:
        hint = (
            "The weights are in the run's DeepSpeed tag folder (`global_stepN`), if one was saved: "
            "run `ckpt convert-zero` on that. For later runs, set stage3_gather_16bit_weights_on_model_save."
        )
    else:
        flags = (
            " --format peft"
            if any(map(is_adapter_key, hollow)) and checkpoint.location.name.startswith("adapter")
            else ""
        )
        out = checkpoint.location.parent / ("rebuilt.ckpt" if checkpoint.framework == "lightning" else "rebuilt")
        hint = (
            f"Rebuild it from the tag nearby: ckpt convert-zero {shlex.quote(str(tag))} {shlex.quote(str(out))}{flags}"
        )
    return Problem("hollow", message, str(checkpoint.location), hint, tuple(hollow))


def _tag_nearby(folder: Location) -> Location | None:
    for each in (folder, folder.parent):
        with contextlib.suppress(CkptError):
            located = locate(each)
            source = located.pick or next(reversed(located.rivals), None)
            if source is not None and source.kind is Kind.TAG:
                return source.location
    return None
