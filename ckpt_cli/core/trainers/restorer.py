"""ckpt's own `Restorer` and `save`: one file or folder that is saved over, and its backup."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ckpt_cli.core.containers.plain import integer
from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.trainers.trainer import Generation, Trainer

RESTORE_FILE = "restore.pt"
RESTORE_FOLDER = "deepspeed_restore"
STEP_FILE = "restore_ckpt.pt"
ARGUMENTS_FILE = "log/args.json"
FORMAT_KEY = "ckpt_format"
"""Marks a save of `Restorer`."""
_EXTENSIONS = r"(?:\.[A-Za-z]\w*)*"


class RestorerLoop(Trainer):
    name = "restorer"
    title = "Restorer"
    closing_files = (STEP_FILE,)
    counters_file = STEP_FILE
    logged_arguments = (ARGUMENTS_FILE,)

    def owns_name(self, name: str, is_folder: bool) -> bool:
        return name == (RESTORE_FOLDER if is_folder else RESTORE_FILE)

    def generation_of(self, name: str) -> tuple[str, Generation] | None:
        match = re.fullmatch(rf"(.+)_backup({_EXTENSIONS})", name)
        return (match[1] + match[2], Generation.BACKUP) if match else None

    def read_counters(self, file: Location) -> Any:
        return read_torch(file.open())

    def is_rotated(self, counters: Mapping[Any, Any]) -> bool:
        """Its count of steps starts anew after a resume of the weights only."""
        return integer(counters.get(FORMAT_KEY)) is not None

    def recognise(self, table: Checkpoint) -> Checkpoint:
        """The user's own loop is no framework."""
        return table


def backup_name(name: str) -> str:
    """restore.pt becomes restore_backup.pt."""
    return re.sub(rf"(?<=.)({_EXTENSIONS})\Z", r"_backup\1", name, count=1)
