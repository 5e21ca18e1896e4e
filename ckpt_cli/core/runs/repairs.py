"""The moves that make a framework's own resume find the chosen checkpoint, as plain data.

Each move is one rename, and they are ordered so that the chosen checkpoint can be found between any two.
A run that was killed part-way therefore plans exactly the moves that are left.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ckpt_cli.core.containers.copies import files_below
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.runs.choose import ResumeChoice
from ckpt_cli.core.runs.order import is_alias
from ckpt_cli.core.runs.save import Save
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.trainers import registry
from ckpt_cli.core.trainers.actions import (
    Action,
    Verb,
    exists,
    linking,
    pointing,
    replacing_by_copy,
    set_aside,
    staged_for,
)
from ckpt_cli.core.trainers.registry import TAGGED
from ckpt_cli.core.trainers.trainer import Generation


@dataclass(frozen=True)
class Repairs:
    actions: Sequence[Action]
    path: Location
    """Where the chosen checkpoint lies once they are done."""


def plan_repairs(choice: ResumeChoice, saves: Sequence[Save]) -> Repairs:
    """`saves` are all of the run's, whatever tag was asked for."""
    chosen, table = choice.save, choice.health.checkpoint
    assert table is not None
    is_promoted = chosen.generation is not Generation.PRIMARY
    place = chosen.path.parent / chosen.primary if is_promoted else chosen.path
    # A trainer with a tracker will save into the folder of a later step that died, among that save's files.
    damaged = [each.save for each in choice.skipped if each.damaged and (each.is_in_the_way or each.save.run)]
    link = _link_beside(chosen)
    alias = link or _damaged_alias(choice, damaged)

    obstacles = [save.path for save in damaged if _trips_a_resume(save)]
    obstacles += [save.path for save in saves if _outranks(save, chosen, table)]
    if is_promoted:
        obstacles.append(place)
    if alias is not None:
        obstacles.append(staged_for(alias))
    actions = [
        _set_aside(path) for path in dict.fromkeys(obstacles) if path not in (chosen.path, alias) and exists(path)
    ]

    of_run = _repoint_run(chosen, table)
    if not is_promoted:
        actions[:0] = of_run  # first, since a trainer may start from scratch if its pointer leads nowhere
    if chosen.is_wrapped and chosen.tag is not None:
        actions += pointing(chosen.path / TAGGED.pointer_for(table), chosen.tag)
    if is_promoted:
        actions += [Action(Verb.PROMOTE, chosen.path, place), *of_run]
    if not chosen.is_wrapped and chosen.tag is not None:
        actions += pointing(chosen.home / TAGGED.pointer_for(table), chosen.primary)
    if link is not None and is_promoted:
        actions += linking(link, place.name)
    elif link is not None:
        actions[:0] = linking(link, place.name)
    elif alias is not None:  # a resume by the alias must find something
        actions += replacing_by_copy(alias, place)
    return Repairs(actions, place)


def refuse_to_move_chosen(chosen: Save, actions: Sequence[Action]) -> None:
    """A tag may itself be called `latest`, and a checkpoint's files may be links into one that is in its way."""
    leaving = [
        each.path
        for each in actions
        if each.verb is Verb.SET_ASIDE or (each.verb is Verb.REPOINT and each.path.is_folder())
    ]
    needed = _on_the_way_to(Path(file.path) for _, file in files_below(chosen.path, "")) if leaving else set()
    for path in leaving:
        if path.parent.real_path() / path.name in needed:
            message = f"is in a resume's way, but {chosen.path} cannot be read without it, so nothing was changed"
            hint = "Write a copy with --to DIR, or choose another checkpoint with --tag."
            if path == chosen.path:
                message = "is the chosen checkpoint, and has the name of the file that must point at it"
                hint = "Rename it. If it is a link, name the folder that it leads to with --tag."
            raise CkptError("would-lose", message, path, hint)


def _on_the_way_to(files: Iterable[Path]) -> set[Path]:
    """Every folder, link and file that opening these passes through."""
    passed: set[Path] = set()
    pending = [file.absolute() for file in files]
    for path in pending:
        if (own := Path(os.path.realpath(path.parent), path.name)) not in passed:
            passed.add(own)
            pending += [path.parent, *([own.parent / os.readlink(own)] if own.is_symlink() else [])]
    return passed


def _damaged_alias(choice: ResumeChoice, damaged: Sequence[Save]) -> Location | None:
    """The damaged save under a name such as `last.ckpt`, if a copy of the chosen one can take its place."""
    chosen = choice.save
    if is_alias(chosen) or not choice.health.is_intact:
        return None
    aliases = [each.newest_alias for each in chosen.trainers]
    return next((save.path for save in damaged if save.path.name in aliases), None)


def _link_beside(chosen: Save) -> Location | None:
    """The link from which its trainer resumes, which may be lost or lead nowhere."""
    names = (each.newest_alias for each in chosen.trainers if each.links_alias)
    return next((chosen.path.parent / name for name in names if name), None)


def _set_aside(path: Location) -> Action:
    homes = (trainer.home_for_set_aside(path) for trainer in registry.TRAINERS)
    return set_aside(path, next(filter(None, homes), None))


def _trips_a_resume(damaged: Save) -> bool:
    return damaged.is_wrapped or any(trainer.trips_over_damaged_files for trainer in damaged.trainers)


def _outranks(other: Save, chosen: Save, table: Checkpoint) -> bool:
    """Whether the trainer would take `other`, whatever state that is in. An unfinished save would be finished."""
    if other.path.parent != chosen.path.parent:
        return False
    if chosen.generation is not Generation.PRIMARY and (other.primary, other.generation) == (
        chosen.primary,
        Generation.TMP,
    ):
        return True
    if not other.is_wrapped or not chosen.is_wrapped:
        return False
    trainers = filter(None, [*chosen.trainers, registry.named(table.framework)])
    return any(trainer.prefers(other.primary, other.names, chosen.primary, table) for trainer in trainers)


def _repoint_run(chosen: Save, table: Checkpoint) -> list[Action]:
    """A run without a pointer gets one only if its trainer reads one."""
    if chosen.run is None:
        return []
    if chosen.run_pointer is not None:
        files = [chosen.run_pointer.file.name]
    else:
        owners = [each for each in chosen.trainers if each.owns_name(chosen.primary, is_folder=True)]
        trainers = filter(None, [registry.named(table.framework), *owners])
        files = [trainer.pointer_file for trainer in trainers if trainer.pointer_file]
    for trainer in registry.TRAINERS:
        reads_it = any(file in (trainer.pointer_file, *trainer.other_pointer_files) for file in files[:1])
        if reads_it and (text := trainer.pointer_text(chosen.primary)) is not None:
            return trainer.repoint(chosen.run, text)
    return []
