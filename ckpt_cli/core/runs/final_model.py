"""The model that a script saves into Trainer's output folder when training ends, beside its `checkpoint-N`."""

from __future__ import annotations

from dataclasses import replace

from ckpt_cli.core import hints
from ckpt_cli.core.checkpoint import Checkpoint
from ckpt_cli.core.errors import Problem, if_readable
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.likeness import likeness
from ckpt_cli.core.runs.metrics import metrics_of
from ckpt_cli.core.runs.pick import Located, step_beside
from ckpt_cli.core.runs.scan import Candidate
from ckpt_cli.core.runs.tables import open_source


def with_final_model(located: Located) -> Located:
    """Picks it where the files show that the run ended with it, and that the newest checkpoint is something else."""
    if located.final is None or (final := _opened(located.final)) is None:
        return replace(located, final=None)
    folder = final.location.parent
    numbered = [each for each in located.everything if each.number is not None and each.path.parent == folder]
    newest = max(numbered, key=lambda each: each.number or 0)
    reason = None
    if (step := step_beside(folder)) is not None and step > (newest.number or 0):
        reason = f"it is of step {step:,}, after {newest.path.name}"
    elif (best := metrics_of(numbered).best) and newest.path not in best:
        tables = (_opened(each) for each in numbered if each.path in best)
        if any(table and likeness(final.tensors, table.tensors).is_same for table in tables):
            reason = f"it is that of {best[0].name}, the best checkpoint"
    if reason is None:
        return located
    last = hints.arguments("--tag", newest.path.name)
    note = f"Took the final model, {final.location.name}: {reason}. {last} takes the newest checkpoint."
    return replace(located, pick=located.final, final=None, rivals=(), trouble=None, notes=[note])


def final_model_findings(located: Located, checkpoint: Checkpoint) -> list[Problem]:
    """`checkpoint` is the newest. Training may have gone on after it, or the final model may be an earlier run's."""
    final = _opened(located.final) if located.final else None
    if final is None or located.pick is None or likeness(final.tensors, checkpoint.tensors).is_same:
        return []
    name = located.pick.path.name
    message = (
        f"holds a final model, {final.location.name}, whose weights are not those of its newest checkpoint, {name}"
    )
    hint = f"Say which is meant: give the path {final.location}, or add {hints.arguments('--tag', name)}"
    return [Problem("newer-checkpoint", message, str(located.root), hint)]


def _opened(candidate: Candidate) -> Checkpoint | None:
    """None if it is no rival: ZeRO-3 often leaves a hollow one."""
    with if_readable():
        if candidate.source is not None:
            table = open_source(candidate.source, ReadOptions())
            return None if any(each.is_hollow for each in table.absent.values()) else table
    return None
