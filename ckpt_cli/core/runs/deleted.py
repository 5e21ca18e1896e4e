"""The note that `prune --delete` puts beside the files that it leaves in a checkpoint's folder.

Without it, such a file would be taken for the checkpoint, or the folder for a damaged one.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ckpt_cli.core.containers.settings import read_settings
from ckpt_cli.core.errors import if_readable
from ckpt_cli.core.io.location import Location

DELETED_FILE = "deleted_by_ckpt.json"


@dataclass(frozen=True)
class Deletion:
    removed: Mapping[str, Any]
    """The size and time of each of the checkpoint's files, in the order in which they go."""
    left: Collection[str]

    def content(self) -> bytes:
        note = "`ckpt prune --delete` deleted this checkpoint. The files that it left were not part of it."
        return json.dumps({"note": note, "left": sorted(self.left), "removed": self.removed}, indent=1).encode()


def read_deletion(folder: Location) -> Deletion | None:
    with if_readable():
        saved = read_settings(folder / DELETED_FILE)
        if isinstance(saved, dict) and isinstance(saved.get("removed"), dict) and isinstance(saved.get("left"), list):
            return Deletion(saved["removed"], frozenset(map(str, saved["left"])))
    return None
