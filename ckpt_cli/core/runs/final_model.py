"""The model that a script saves into its output folder when training ends, beside the numbered checkpoints."""

from __future__ import annotations

from dataclasses import replace

from ckpt_cli.core import hints
from ckpt_cli.core.errors import Problem, if_readable
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.runs.located import Located
from ckpt_cli.core.runs.metrics import metrics_of
from ckpt_cli.core.runs.order import as_named, newest_of, oldest_first
from ckpt_cli.core.runs.position import step_beside
from ckpt_cli.core.runs.save import Save, Standing
from ckpt_cli.core.runs.tables import open_source
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.table.likeness import likeness

_MOST_STEPS = 16


def with_final_model(located: Located) -> Located:
    """Picks it where the files show that the run ended with it, and that the newest checkpoint is something else."""
    if located.final is None or (final := _opened(located.final)) is None:
        return replace(located, final=None)
    folder = final.save_folder or final.location.parent
    numbered = [each for each in located.everything if each.number is not None and each.path.parent == folder]
    newest = newest_of([each for each in numbered if each.standing is not Standing.SECONDARY])
    reason = None
    if (step := step_beside(folder)) is not None and step > (newest.step or 0):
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


def outgrown(located: Located, final: Checkpoint) -> list[Problem]:
    """A run that was resumed after it had ended leaves a final model that is one of its earlier steps."""
    steps = oldest_first(as_named(located.counted))
    if len(steps) < 2:
        return []
    name, step = steps[-1].path.name, step_beside(located.root)

    def is_final(save: Save) -> bool:
        table = _opened(save)
        return table is not None and likeness(final.tensors, table.tensors).is_same

    is_earlier = step is not None and step < (steps[-1].named_position.step or 0)
    if is_final(steps[-1]) or not (is_earlier or any(map(is_final, steps[:-1][-_MOST_STEPS:]))):
        return []
    message = f"holds a final model, {final.location.name}, that is of an earlier step than {name}"
    hint = f"Say which is meant: give the path {final.location}, or add {hints.arguments('--tag', name)}"
    return [Problem("newer-checkpoint", message, str(located.root), hint)]


def _opened(save: Save) -> Checkpoint | None:
    """None if it is no rival: ZeRO-3 often leaves a hollow one."""
    with if_readable():
        if save.source is not None:
            table = open_source(save.source, ReadOptions())
            return None if any(each.is_hollow for each in table.absent.values()) else table
    return None
