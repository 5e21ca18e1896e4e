"""Composer: `epE-baB-rank0.pt` files, or `epE-baB` folders for sharded saves, and a link to the newest."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ckpt_cli.core.containers.plain import integer
from ckpt_cli.core.trainers.trainer import Trainer

_LINK = "latest-rank0.pt"
_SAVE = re.compile(r"ep\d+-ba\d+(-rank0\.pt)?")


class Composer(Trainer):
    name = "composer"
    title = "Composer"
    newest_alias = _LINK
    links_alias = True

    def owns_name(self, name: str, is_folder: bool) -> bool:
        match = _SAVE.fullmatch(name)
        return name == _LINK or (match is not None and is_folder == (match[1] is None))

    def step_in(self, counters: Mapping[Any, Any]) -> int | None:
        """It calls a step a batch."""
        holder: Any = counters
        for key in ("state", "timestamp", "Timestamp", "batch"):
            holder = holder.get(key) if isinstance(holder, Mapping) else None
        return integer(holder)
