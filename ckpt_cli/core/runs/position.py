"""How far a run had got at a save. This is the one rule for a save's step and epoch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckpt_cli.core.containers.plain import integer
from ckpt_cli.core.errors import CkptError, if_readable
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.layout import Source
from ckpt_cli.core.layouts.sources import counters_of
from ckpt_cli.core.numbering import epoch_in_name, step_in_name
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.trainers import registry
from ckpt_cli.core.trainers.trainer import Trainer

_STEP_KEYS = ("global_step", "global_steps", "step", "steps", "iteration", "iter_num", "iter", "num_updates")
_GLOBAL_KEYS = ("global_step", "global_steps", "num_updates")

Counters = Mapping[Any, Any]


@dataclass(frozen=True)
class Position:
    step: int | None = None
    epoch: int | None = None
    is_readable: bool = True
    is_rotated: bool = False
    """Its trainer rotates saves by name, so its name tells its age."""
    is_global: bool = False
    """The step is known to count through all epochs. Any other may be the batch within one."""

    @classmethod
    def in_names(cls, name: str, *further: str) -> Position:
        return cls(step_in_name(name, *further), epoch_in_name(name))


def read_position(named: Position, trainers_counters: Iterable[Counters], source: Source | None) -> Position:
    """By the trainer's own record; else by what was saved with the weights; else by the name.

    The trainer's count comes before the engine's, which starts anew after a resume of the weights only.
    """
    records, is_readable = list(trainers_counters), source is not None
    if source is not None and _step_in(records) is None:
        try:
            if isinstance(saved := counters_of(source), Mapping):
                records.append(saved)
        except CkptError:
            is_readable = False
    step, epoch = _step_in(records), _count(records, ("epoch",))
    is_global = step is not None and step == _count(records, _GLOBAL_KEYS)
    position = Position(
        named.step if step is None else step,
        epoch,
        is_readable,
        is_rotated=any(trainer.is_rotated(record) for record in records for trainer in registry.TRAINERS),
        is_global=is_global,
    )
    return replace(position, epoch=named.epoch) if epoch is None and not is_global else position


def counters_in(folder: Location, trainers: Iterable[Trainer]) -> dict[str, Counters]:
    """What these trainers recorded in a folder, by each file that can be read. Lists, such as a log, are left out."""
    records: dict[str, Counters] = {}
    for trainer in trainers:
        if trainer.counters_file is None:
            continue
        with if_readable():
            record = trainer.read_counters(folder / trainer.counters_file)
            if isinstance(record, Mapping):
                records[trainer.counters_file] = {
                    key: each for key, each in record.items() if not isinstance(each, list)
                }
    return records


def step_beside(folder: Location) -> int | None:
    """That of a model which a trainer saved into its output folder, if it saved its state there too."""
    return _step_in(list(counters_in(folder, registry.TRAINERS).values()))


def step_in_table(table: Checkpoint) -> int | None:
    """The step that an open table's own files record."""
    return table.step if table.tag else _step_in([table.client_state])


def _step_in(records: Sequence[Counters]) -> int | None:
    steps = [_count(records, _STEP_KEYS)]
    steps += (trainer.step_in(record) for record in records for trainer in registry.TRAINERS)
    return next((step for step in steps if step is not None), None)


def _count(records: Sequence[Counters], keys: Sequence[str]) -> int | None:
    counts = (integer(record.get(key)) for record in records for key in keys)
    return next((count for count in counts if count is not None), None)
