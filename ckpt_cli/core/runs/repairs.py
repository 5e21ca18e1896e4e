"""The moves that make a framework's own resume find the chosen checkpoint, as plain data.

Each move is one rename, and they are ordered so that the chosen checkpoint can be found between any two.
A run that was killed part-way therefore plans exactly the moves that are left.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import count
from pathlib import Path

from ckpt_cli.core.containers.copies import files_below
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts import registry
from ckpt_cli.core.layouts.layout import Source
from ckpt_cli.core.records import Alias, json_fields
from ckpt_cli.core.runs.choose import Choice
from ckpt_cli.core.runs.scan import Candidate
from ckpt_cli.core.runs.steps import saved_step
from ckpt_cli.core.runs.tags import pointer_content
from ckpt_cli.core.trainers import torchtitan
from ckpt_cli.core.trainers.names import (
    BRIDGE_STATE,
    LIGHTNING_LAST,
    SET_ASIDE,
    TRACKERS,
    Generation,
    pointer_name,
    tracked_as,
)


class Verb(Enum):
    SET_ASIDE = "set-aside"
    PROMOTE = "promote"
    REPOINT = "repoint"
    COPY = "copy"
    REPARTITION = "repartition"


@json_fields("kind", "path", "to", "tag", "description", "done")
@dataclass(frozen=True)
class Action:
    verb: Verb
    path: Location
    to: Location | None
    """Where `path` goes. For REPOINT, where its old content is kept, if it had any."""
    tag: str | None = None
    done: bool = False

    kind = Alias[str]("verb.value")

    @property
    def description(self) -> str:
        return str(self)

    def __str__(self) -> str:
        if self.verb is Verb.REPOINT:
            return f"point {self.path} at {self.tag}" + (f", keeping the old one as {self.to}" if self.to else "")
        verbs = {Verb.SET_ASIDE: "move", Verb.PROMOTE: "rename", Verb.COPY: "copy", Verb.REPARTITION: "re-partition"}
        return f"{verbs[self.verb]} {self.path} to {self.to}"


@dataclass(frozen=True)
class Repairs:
    actions: Sequence[Action]
    path: Location
    """Where the chosen checkpoint lies once they are done."""


def plan_repairs(choice: Choice, candidates: Sequence[Candidate]) -> Repairs:
    """`candidates` are all of the run's, whatever tag was asked for."""
    chosen = choice.candidate
    place = chosen.path if chosen.generation is Generation.PRIMARY else chosen.path.parent / chosen.primary
    damaged = [each.finding.candidate for each in choice.skipped if each.finding.is_damaged and each.is_in_the_way]
    last = next((each.path for each in damaged if each.path.name == LIGHTNING_LAST and each.path != place), None)
    if not chosen.primary.endswith(".ckpt") or chosen.primary == LIGHTNING_LAST or not choice.finding.is_intact:
        last = None

    obstacles = [each.path for each in damaged if each.is_wrapped or each.primary.endswith(".ckpt")]
    obstacles += [each.path for each in candidates if _outranks(each, chosen)]
    if (table := choice.finding.checkpoint) is not None and table.framework == torchtitan.FRAMEWORK:
        beside = (each for each in candidates if each.path.parent == chosen.path.parent)
        obstacles += [each.path for each in beside if torchtitan.prefers(each.path.name, each.names, chosen.primary)]
    if place != chosen.path:
        obstacles.append(place)
    if last is not None:
        obstacles.append(last.parent / f"{LIGHTNING_LAST}.tmp")
    actions = [
        _set_aside(path) for path in dict.fromkeys(obstacles) if path not in (chosen.path, last) and _exists(path)
    ]
    # First, since verl starts from scratch if its tracker leads nowhere.
    tracking = _retrack(choice)
    actions[:0] = tracking if place == chosen.path else []
    if chosen.is_wrapped and chosen.tag is not None:
        actions += _repoint(choice, chosen.path, chosen.tag)
    if place != chosen.path:
        actions += [Action(Verb.PROMOTE, chosen.path, place), *tracking]
    if not chosen.is_wrapped and chosen.source and chosen.tag is not None:
        actions += _repoint(choice, chosen.source.save_folder, chosen.primary)
    if last is not None:
        # `ckpt_path="last"` must find something. A link would let the next save overwrite the original.
        staged = last.parent / f"{LIGHTNING_LAST}.tmp"
        actions += [Action(Verb.COPY, place, staged), _set_aside(last), Action(Verb.PROMOTE, staged, last)]
    return Repairs(actions, place)


def refuse_to_move_chosen(chosen: Candidate, actions: Sequence[Action]) -> None:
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


def _outranks(other: Candidate, chosen: Candidate) -> bool:
    """Trainer takes the highest number, whatever state it is in. An unfinished save would be finished."""
    if other.path.parent != chosen.path.parent:
        return False
    if other.number is not None and chosen.number is not None and other.number > chosen.number:
        return True
    is_promoted = chosen.generation is not Generation.PRIMARY
    return is_promoted and other.primary == chosen.primary and other.generation is Generation.TMP


def _exists(path: Location) -> bool:
    """A link that leads nowhere takes up its name too."""
    return path.describe() is not None if path.is_remote else os.path.lexists(path.path)


def _free_place(path: Location) -> Location:
    names = (path.name if number == 1 else f"{path.name}.{number}" for number in count(1))
    return next(place for name in names if not _exists(place := path.parent / SET_ASIDE / name))


def _set_aside(path: Location) -> Action:
    return Action(Verb.SET_ASIDE, path, _free_place(path))


def _repoint(choice: Choice, folder: Location, tag: str) -> list[Action]:
    checkpoint = choice.finding.checkpoint
    return _pointing(folder / pointer_name(checkpoint.layout if checkpoint else ""), tag)


def _retrack(choice: Choice) -> list[Action]:
    """A run without a tracker gets one only if its framework reads one."""
    chosen, checkpoint = choice.candidate, choice.finding.checkpoint
    name = TRACKERS.get(checkpoint.framework or "") if checkpoint else None
    if chosen.tracker is not None and chosen.tracker.file != chosen.path.parent:
        name = chosen.tracker.file.name
    step = tracked_as(chosen.primary)
    if not (chosen.tracker and name and step):
        return []
    actions, state = _pointing(chosen.path.parent / name, step), chosen.path.parent / BRIDGE_STATE
    if state.is_file() and str(saved_step(Source(registry.FILES, state, state.name, state.parent))) != step:
        actions.append(_set_aside(state))
    return actions


def _pointing(pointer: Location, tag: str) -> list[Action]:
    # As the frameworks read it: they strip whitespace, but not a byte order mark.
    if pointer.is_file() and pointer_content(pointer).strip().rstrip(b"/") == os.fsencode(tag):
        return []
    return [Action(Verb.REPOINT, pointer, _free_place(pointer) if _exists(pointer) else None, tag)]
