"""From a path to a table. Every command that reads one checkpoint comes in here."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

from ckpt_cli.core import hints
from ckpt_cli.core.errors import CkptError, DamagedError, UnsupportedError, some_of
from ckpt_cli.core.health.spot_check import disagreements
from ckpt_cli.core.health.zeroed import zeroed_files
from ckpt_cli.core.io.hub import input_location
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.kinds import PICKS, UNSOUND
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.runs.adapters import adapter_notes, taking_adapter
from ckpt_cli.core.runs.final_model import final_model_findings, outgrown, with_final_model
from ckpt_cli.core.runs.judge import judge_for_list
from ckpt_cli.core.runs.located import Located
from ckpt_cli.core.runs.order import newest_first, recorded
from ckpt_cli.core.runs.pick import locate, other_roles, surprises
from ckpt_cli.core.runs.tables import open_source
from ckpt_cli.core.table.checkpoint import Checkpoint, amended
from ckpt_cli.core.table.gate import Gate
from ckpt_cli.core.trainers.registry import OTHER_MODELS

PathLike = str | os.PathLike[str] | Location

_MOST_ALTERNATIVES = 5


def open_checkpoint(path: PathLike, options: ReadOptions | None = None) -> Checkpoint:
    options = options or ReadOptions()
    located = locate_for(path, options)
    try:
        located = settled(located, options)
        checkpoint = open_pick(located, options)
    except DamagedError as error:
        raise _with_alternatives(error, located, options) from None
    return amended(checkpoint, warnings=[*disagreements(checkpoint), *zeroed_files(checkpoint)])


def looked_at(checkpoint: Checkpoint, gate: Gate) -> Checkpoint:
    """For a job that reads a table and makes no model of it: only the wrong save, or an unsound one, is refused."""
    gate.check(each for each in checkpoint.warnings if each.kind in PICKS | UNSOUND)
    return replace(checkpoint, warnings=[gate.marked(each) for each in checkpoint.warnings])


def opened(source: PathLike | Checkpoint, options: ReadOptions) -> Checkpoint:
    if isinstance(source, Checkpoint):
        require_chosen(source, options)
        return source
    return open_checkpoint(source, options)


def require_chosen(checkpoint: Checkpoint, options: ReadOptions) -> None:
    """What is open already cannot be chosen from again, and must not pass for what was asked."""
    names = (checkpoint.tag, checkpoint.location.name, checkpoint.save_folder and checkpoint.save_folder.name)
    asked = {
        "tag": options.tag and options.tag not in names,
        "key": options.key and options.key != checkpoint.key,
        "also": options.also,
        "tp_rules": options.tp_rules,
        "without_masters": options.without_masters,
    }
    if name := next((name for name, is_asked in asked.items() if is_asked), None):
        message = f"is open already, so `{name}` cannot take effect"
        raise CkptError("usage", message, checkpoint.location, "Give a path, or give it to `open_checkpoint`.")


def require_flags_used(checkpoints: Sequence[Checkpoint], options: ReadOptions) -> None:
    """A flag for reading must take effect in one of the checkpoints that it was given for."""
    if options.without_masters and not any(each.run.has_skipped_masters for each in checkpoints):
        message = "has no master weights beside the model's own, so --without-masters cannot take effect"
        raise CkptError("usage", message, checkpoints[0].location, "Leave it out.")
    sizes = (each.run.tensor_parallel for each in checkpoints)
    if options.tp_rules is not None and max(sizes) == 1:
        message = "has no tensor-parallel slices, so --tp-rules cannot take effect"
        raise CkptError("usage", message, checkpoints[0].location, "Leave it out.")


def locate_for(path: PathLike, options: ReadOptions) -> Located:
    return locate(input_location(path), options.tag, as_plain_file=options.key is not None)


def settled(located: Located, options: ReadOptions) -> Located:
    """With its pick, which among tags without a `latest` takes opening them."""
    located = taking_adapter(located, options.adapter) if options.adapter else located
    located = with_final_model(located) if located.final else located
    if located.trouble is not None:
        raise DamagedError.of([located.trouble])
    if located.pick is not None:
        return located
    healths = {save: judge_for_list(save, options.also) for save in located.rivals}
    complete = [save for save, health in healths.items() if health.has_whole_model]
    if not complete:
        problems = [problem for health in healths.values() for problem in health.flaws]
        if all(health.is_unread for health in healths.values()):
            raise UnsupportedError.of(problems)
        message = "has no `latest` file, and no tag is complete"
        raise DamagedError("no-complete-tag", message, located.root, more=problems)
    best = newest_first(recorded(complete))[0]
    note = f"There is no `latest` file; took {best.tag}, the complete tag with the highest step."
    if passed := [save.tag for save in healths if save not in complete]:
        note += f" Not complete: {some_of(passed)}."
    return replace(located, pick=best, notes=[*located.notes, note])


def open_pick(located: Located, options: ReadOptions) -> Checkpoint:
    """The table, with what there is to say of how it was picked."""
    assert located.pick is not None
    assert located.pick.source is not None
    checkpoint = open_source(located.pick.source, options)
    warnings = [*located.warnings, *surprises(located, located.pick, checkpoint), *checkpoint.warnings]
    warnings += [*final_model_findings(located, checkpoint), *outgrown(located, checkpoint)]
    notes = [
        *located.notes,
        *other_roles(located, located.pick),
        *adapter_notes(located, located.pick),
        *checkpoint.notes,
    ]
    return replace(checkpoint, notes=notes, warnings=warnings)


def _with_alternatives(error: DamagedError, located: Located, options: ReadOptions) -> DamagedError:
    """`error`, with the intact neighbours added to its hint. We name them, but never switch unasked."""
    names: list[str] = []
    choices = set(located.choices)
    for each in reversed(located.everything):
        is_other = each in choices and each != located.pick and len(names) < _MOST_ALTERNATIVES
        if not is_other or each.source is None or each.role in OTHER_MODELS:
            continue
        if judge_for_list(each, options.also).has_whole_model:
            names.append(each.tag if each.tag and each.source.save_folder == located.root else each.path.name)
    if not names:
        return error
    advice = (
        f"Intact here: {', '.join(names)}. Choose one with {hints.arguments('--tag', names[0])}, "
        f"or let {hints.command('restore', located.root)} pick."
    )
    first = error.problems[0]
    return DamagedError.of(
        [replace(first, hint=f"{first.hint}\n{advice}" if first.hint else advice), *error.problems[1:]]
    )
