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
from ckpt_cli.core.frameworks.names import LIGHTNING_LAST, STEP_FILE, TRAINER_STATE, Generation, step_in_name
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.layout import Source
from ckpt_cli.core.runs.scan import Candidate
from ckpt_cli.core.runs.tables import counters_of

_STEP_KEYS = ("global_step", "global_steps", "step", "steps", "iteration", "iter_num", "iter", "num_updates")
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
    return Position(by_name if step is None else step, _count(saved, ("epoch",)), is_readable, is_rotated)


def newest_first(positions: Mapping[Candidate, Position]) -> list[Candidate]:
    """By step. `Restorer`'s saves go by their names, since its count starts anew after a resume of the weights only."""
    ordered = sorted(positions, key=lambda each: _by_step(each, positions[each]))
    rotations: defaultdict[Location, list[int]] = defaultdict(list)
    for place, each in enumerate(ordered):
        if positions[each].is_rotated:
            rotations[each.path.parent / each.primary].append(place)
    for places in rotations.values():
        saves = sorted((ordered[place] for place in places), key=lambda each: _ROTATION.index(each.generation))
        for place, save in zip(places, saves, strict=True):
            ordered[place] = save
    return ordered


def _by_step(candidate: Candidate, position: Position) -> tuple[Any, ...]:
    """A sort key. A current save too damaged to tell its step was probably the newest."""
    is_suspect = not position.is_readable and candidate.generation <= Generation.TMP
    step = position.step if position.step is not None else math.inf if is_suspect else -1
    names = f"{candidate.path.parent.name}/{candidate.primary}/{candidate.tag if candidate.is_wrapped else ''}"
    return (
        -step,
        -(-1 if position.epoch is None else position.epoch),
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
