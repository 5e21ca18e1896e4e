"""Signs that a folder holds several experiments, so that its highest step may be the wrong one's."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from ckpt_cli.core.containers.plain import plain
from ckpt_cli.core.errors import if_readable
from ckpt_cli.core.formatting import by_numbers
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.runs.choose import ResumeChoice
from ckpt_cli.core.runs.health import Depth
from ckpt_cli.core.runs.identity import RunRecord, record_of
from ckpt_cli.core.runs.in_progress import last_change
from ckpt_cli.core.runs.judge import judge
from ckpt_cli.core.runs.save import Save
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.trainers.registry import TRAINERS


def other_experiments(choice: ResumeChoice, saves: Sequence[Save], run: Location | None) -> list[Location]:
    """The folders and saves that may be of another experiment than the chosen one."""
    checkpoint, own = choice.health.checkpoint, choice.save.path.parent
    assert checkpoint is not None
    homes: dict[Location, list[Save]] = {}
    for each in saves:
        homes.setdefault(each.path.parent, []).append(each)
    beside = homes.pop(own)
    others = [*_other_homes(checkpoint, own, homes), *_written_later(choice, beside)]
    if run is not None:
        others += _starts_without_saves(own, run, list(homes))
    return others


def _other_homes(checkpoint: Checkpoint, own: Location, homes: dict[Location, list[Save]]) -> list[Location]:
    """A trainer may make a new folder for each start, whether that resumes a run or begins another."""

    def agrees(home: Location) -> bool:
        other = next(filter(None, (judge(each, Depth.SAMPLES).checkpoint for each in reversed(homes[home]))), None)
        return _is_like(checkpoint, other) if other else any(each.same_settings(own, home) for each in TRAINERS)

    others = [home for home in homes if not agrees(home)]
    if homes and not others and not _settings(checkpoint):  # then only getting further shows that a start resumed
        return [home for home in homes if by_numbers(str(home)) > by_numbers(str(own))]
    return others


def _written_later(choice: ResumeChoice, beside: Sequence[Save]) -> Iterator[Location]:
    """A lower step that was written last. Copying a run gives such times too, so it takes another sign as well."""
    chosen = choice.save
    if chosen.is_latest and not chosen.is_wrapped:
        return
    times = {each: _written(each) for each in beside}
    for each in sorted((each for each in beside if times[each] > times[chosen]), key=lambda each: -times[each]):
        step = each.step
        other = record_of(each) if step is not None and step < (choice.save.step or 0) else None
        if other is not None and not other.health.is_slimmed:
            if other.why_apart(RunRecord(choice.health), was_written_later=True):
                yield each.own_path
            return


def _starts_without_saves(own: Location, run: Location, homes: Sequence[Location]) -> Iterator[Location]:
    """The run's last start, if it had other settings and died before its first save."""
    for trainer in TRAINERS:
        last = trainer.last_start(own, run)
        if last is None or any(home.parent == last for home in homes):
            continue
        if trainer.same_settings(own, last / own.name) is False:
            yield last


def _written(save: Save) -> float:
    with if_readable():
        if save.source and (listed := save.source.location.describe()):
            return (last_change(save.source.location.listing()) if listed.is_folder else listed.modified) or 0
    return 0


def _is_like(one: Checkpoint, other: Checkpoint) -> bool:
    shapes = [{name: tensor.shape for name, tensor in each.tensors.items()} for each in (one, other)]
    return shapes[0] == shapes[1] and _same(_settings(one), _settings(other))


def _settings(checkpoint: Checkpoint) -> list[Any]:
    return [each for trainer in TRAINERS for each in trainer.settings(checkpoint) if each]


def _same(one: Any, other: Any) -> bool:
    """As text, where NaN equals NaN."""
    return json.dumps(plain(one), sort_keys=True) == json.dumps(plain(other), sort_keys=True)
