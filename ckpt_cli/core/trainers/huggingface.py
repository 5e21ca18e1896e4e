"""The folders of Trainer and accelerate."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

from ckpt_cli.core.io.location import Location
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.trainers.verl import config_folders

_NUMBERED_FOLDER = re.compile(r"checkpoint[-_](\d{1,18})")


def checkpoint_number(name: str) -> int | None:
    match = _NUMBERED_FOLDER.fullmatch(name)
    return int(match[1]) if match else None


def numbered_folders(names: Iterable[str]) -> list[str]:
    """The `checkpoint-N` among `names`, oldest first."""
    numbers = {name: number for name in names if (number := checkpoint_number(name)) is not None}
    return sorted(numbers, key=numbers.__getitem__)


def recognise(checkpoint: Checkpoint) -> Checkpoint:
    folder = checkpoint.location if checkpoint.run.is_torch else checkpoint.save_folder
    if folder is not None and checkpoint.framework is None and checkpoint.run.engine:
        for name, framework in (("trainer_state.json", "trainer"), ("random_states_0.pkl", "accelerate")):
            if (folder / name).is_file():
                return replace(checkpoint, framework=framework)
    return checkpoint


def folders_around(checkpoint: Checkpoint) -> list[Location]:
    """Where a framework may have left the config: beside the tag, then in Trainer's output folder."""
    folder = checkpoint.save_folder
    if folder is None:
        return []
    own = [*config_folders(checkpoint), checkpoint.location] if checkpoint.run.is_torch else []
    return [*own, folder] if checkpoint_number(folder.name) is None else [*own, folder, folder.parent]
