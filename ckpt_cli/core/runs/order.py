"""Which of two saves is the newer. This is the one rule for "newest"."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ckpt_cli.core.io.location import Location
from ckpt_cli.core.numbering import numbers_in
from ckpt_cli.core.runs.position import Position
from ckpt_cli.core.runs.save import Save, Standing
from ckpt_cli.core.trainers import registry
from ckpt_cli.core.trainers.trainer import Generation

COPYING_S = 60
"""A copy of a run gives its checkpoints new times in any order, so a small lead means nothing."""
_ROTATION = (Generation.TMP, Generation.PRIMARY, Generation.OLD, Generation.BACKUP)

Positions = Mapping[Save, Position]
Point = tuple[int, int]
"""A place in a run. It is equal for two saves of one moment."""


def recorded(saves: Iterable[Save]) -> Positions:
    return {save: save.position for save in saves}


def as_named(saves: Iterable[Save]) -> Positions:
    """Opens nothing."""
    return {save: save.named_position for save in saves}


def newest_first(positions: Positions) -> list[Save]:
    by_epoch = _goes_by_epoch(positions)
    ordered = sorted(positions, key=lambda save: _age(save, positions[save], by_epoch))
    rotations: defaultdict[Location, list[int]] = defaultdict(list)
    for place, save in enumerate(ordered):
        if positions[save].is_rotated:
            rotations[save.path.parent / save.primary].append(place)
    for places in rotations.values():
        rotated = sorted((ordered[place] for place in places), key=lambda save: _ROTATION.index(save.generation))
        for place, save in zip(places, rotated, strict=True):
            ordered[place] = save
    return ordered


def oldest_first(positions: Positions) -> list[Save]:
    return newest_first(positions)[::-1]


def newest_of(saves: Sequence[Save]) -> Save:
    """For saves with counted names. A long run is not opened save by save if its names and times agree."""
    highest = newest_first(as_named(saves))[0]
    if len(saves) == 1:
        return highest
    if highest.named_position.step in (None, highest.step):
        # Only a save that was not clearly written earlier can hold a later step under a lower name.
        earliest = _modified(highest) - COPYING_S
        saves = [save for save in saves if _modified(save) >= earliest]
        saves = [save for save in saves if save is highest or (save.step or 0) > (highest.step or math.inf)]
    return newest_first(recorded(saves))[0]


def _modified(save: Save) -> float:
    return max((listed.modified or 0 for listed in save.files().values()), default=0)


def points_of(saves: Iterable[Save]) -> dict[Save, Point | None]:
    """None for a save whose place nothing records."""
    positions = recorded(saves)
    by_epoch = _goes_by_epoch(positions)
    points: dict[Save, Point | None] = {}
    for save, position in positions.items():
        first, second = (position.epoch, position.step or 0) if by_epoch else (position.step, 0)
        points[save] = None if first is None else (first, second)
    return points


def is_alias(save: Save) -> bool:
    """Whether its name is a trainer's second name for its newest save."""
    return any(trainer.newest_alias == save.primary for trainer in registry.TRAINERS)


def _goes_by_epoch(positions: Positions) -> bool:
    """Whether the epoch orders a run before the step does: it counts no steps, or counts them anew in each epoch."""
    counted = {each: at for each, at in positions.items() if at.step is not None}
    if not counted:
        return True
    if all(at.is_global for at in counted.values()) or any(at.epoch is None for at in counted.values()):
        return False
    by_epoch = sorted(counted, key=lambda each: (counted[each].epoch, counted[each].step))
    by_step = sorted(counted, key=lambda each: (counted[each].step, counted[each].epoch))
    if by_epoch == by_step:
        return len({(at.epoch, at.step) for at in counted.values()}) > len({at.step for at in counted.values()})
    # A run may also count its epochs anew, as when it goes on with other data. Then the times follow the steps.
    times = [(listed.modified or 0) if (listed := each.path.describe()) else 0 for each in by_step]
    return not (times == sorted(times) and times[-1] > times[0] + COPYING_S)


def _age(save: Save, position: Position, by_epoch: bool) -> tuple[Any, ...]:
    """A sort key. A current save too damaged to tell its step was probably the newest."""
    is_suspect = not position.is_readable and save.generation <= Generation.TMP
    first, second = (position.epoch, position.step) if by_epoch else (position.step, position.epoch)
    unknown = math.inf if is_suspect else -1
    names = [save.path.parent.name, save.primary, save.tag if save.is_wrapped and save.tag else ""]
    return (
        -(unknown if first is None else first),
        -(-1 if second is None else second),
        save.standing is not Standing.SECONDARY,  # so that a list of a run has the critic below its actor
        not save.is_latest,
        not is_alias(save),
        any(trainer.is_conversion(save.primary) for trainer in registry.TRAINERS),
        [-number for name in names for number in numbers_in(name)],
        save.generation,
    )
