"""How far each candidate's run had got, read from as little of it as possible."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckpt_cli.core.containers.plain import integer
from ckpt_cli.core.containers.settings import read_settings
from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.errors import CkptError, if_readable
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.layout import Source
from ckpt_cli.core.runs.scan import Candidate
from ckpt_cli.core.runs.tables import counters_of
from ckpt_cli.core.trainers.names import LIGHTNING_LAST, STEP_FILE, TRAINER_STATE, Generation, step_in_name

_STEP_KEYS = ("global_step", "global_steps", "step", "steps", "iteration", "iter_num", "iter", "num_updates")
_GLOBAL_KEYS = ("global_step", "global_steps", "num_updates")
_EPOCH_IN_NAME = re.compile(r"(?<![a-z])epoch[-_=]?(\d{1,18})", re.IGNORECASE)
COPYING_S = 60
"""A copy of a run gives its checkpoints new times in any order, so a small lead means nothing."""
FORMAT_KEY = "ckpt_format"
"""Marks a save of `Restorer`."""
_ROTATION = (Generation.TMP, Generation.PRIMARY, Generation.OLD, Generation.BACKUP)


@dataclass(frozen=True)
class Position:
    step: int | None = None
    epoch: int | None = None
    is_readable: bool = True
    is_rotated: bool = False
    """`Restorer` saved it, so its name tells its age."""
    is_global: bool = False
    """The step is known to count through all epochs. Any other may be the batch within one."""


def position_of(candidate: Candidate) -> Position:
    by_name = step_in_name(candidate.primary)
    by_name = step_in_name(candidate.tag or "") if by_name is None else by_name
    saved: list[Any] = []
    is_readable = candidate.source is not None
    # The framework's count comes before the engine's, which starts anew after a resume of the weights only.
    for name, read in ((TRAINER_STATE, read_settings), (STEP_FILE, _read_step_file)):
        if name in candidate.names:
            with if_readable():
                saved.append(read(candidate.path / name))
    try:
        if candidate.source and _count(saved, _STEP_KEYS) is None:
            saved.append(counters_of(candidate.source))
    except CkptError:
        is_readable = False
    step = _count(saved, _STEP_KEYS)
    is_rotated = _count(saved, (FORMAT_KEY,)) is not None
    is_global = step is not None and step == _count(saved, _GLOBAL_KEYS)
    epoch = _count(saved, ("epoch",))
    if epoch is None and not is_global and (match := _EPOCH_IN_NAME.search(candidate.primary)):
        epoch = int(match[1])
    return Position(by_name if step is None else step, epoch, is_readable, is_rotated, is_global)


def goes_by_epoch(positions: Mapping[Candidate, Position]) -> bool:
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


def newest_first(positions: Mapping[Candidate, Position]) -> list[Candidate]:
    """`Restorer`'s saves go by their names, since its count starts anew after a resume of the weights only."""
    by_epoch = goes_by_epoch(positions)
    ordered = sorted(positions, key=lambda each: _by_position(each, positions[each], by_epoch))
    rotations: defaultdict[Location, list[int]] = defaultdict(list)
    for place, each in enumerate(ordered):
        if positions[each].is_rotated:
            rotations[each.path.parent / each.primary].append(place)
    for places in rotations.values():
        saves = sorted((ordered[place] for place in places), key=lambda each: _ROTATION.index(each.generation))
        for place, save in zip(places, saves, strict=True):
            ordered[place] = save
    return ordered


def _by_position(candidate: Candidate, position: Position, by_epoch: bool) -> tuple[Any, ...]:
    """A sort key. A current save too damaged to tell its step was probably the newest."""
    is_suspect = not position.is_readable and candidate.generation <= Generation.TMP
    first, second = (position.epoch, position.step) if by_epoch else (position.step, position.epoch)
    unknown = math.inf if is_suspect else -1
    names = f"{candidate.path.parent.name}/{candidate.primary}/{candidate.tag if candidate.is_wrapped else ''}"
    return (
        -(unknown if first is None else first),
        -(-1 if second is None else second),
        not candidate.is_latest,
        candidate.primary != LIGHTNING_LAST,
        candidate.primary.endswith("universal"),
        [-int(number) for number in re.findall(r"\d{1,18}", names)],
        candidate.generation,
    )


def _count(saved: list[Any], keys: tuple[str, ...]) -> int | None:
    counts = (integer(each.get(key)) for each in saved if isinstance(each, Mapping) for key in keys)
    return next((count for count in counts if count is not None), None)


def saved_step(source: Source) -> int | None:
    with if_readable():
        return _count([counters_of(source)], _STEP_KEYS)
    return None


def _read_step_file(location: Location) -> Any:
    return read_torch(location.open())
