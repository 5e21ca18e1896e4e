"""The names that one checkpoint goes by while it is saved, replaced and backed up."""

from __future__ import annotations

import re
from enum import IntEnum

RESTORE_FILE = "restore.pt"
RESTORE_FOLDER = "deepspeed_restore"
STEP_FILE = "restore_ckpt.pt"
TRAINER_STATE = "trainer_state.json"
LIGHTNING_LAST = "last.ckpt"
SET_ASIDE = ".ckpt-set-aside"

_EXTENSIONS = r"(?:\.[A-Za-z]\w*)*"


class Generation(IntEnum):
    """At the same step, the first wins."""

    PRIMARY = 0
    TMP = 1
    OLD = 2
    BACKUP = 3


def backup_name(name: str) -> str:
    """restore.pt becomes restore_backup.pt."""
    return re.sub(rf"(?<=.)({_EXTENSIONS})\Z", r"_backup\1", name, count=1)


def primary_of(name: str) -> tuple[str, Generation]:
    """The name under which a resume looks for this file or folder, and which generation of it this is."""
    if match := re.fullmatch(r"(.+)\.(tmp|old)", name):
        primary, generation = primary_of(match[1])
        return primary, max(generation, Generation[match[2].upper()])
    if match := re.fullmatch(r"tmp-(checkpoint-\d+)", name):  # Trainer 4.36 to 4.38
        return match[1], Generation.TMP
    if match := re.fullmatch(rf"(.+)_backup({_EXTENSIONS})", name):
        return match[1] + match[2], Generation.BACKUP
    return name, Generation.PRIMARY


def step_in_name(name: str) -> int | None:
    match = re.search(r"(?:step|iter|checkpoint|ckpt)[-_=]?(\d{1,18})", name)
    return int(match[1]) if match else None
