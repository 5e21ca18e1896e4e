"""timm's training script: `checkpoint-E.pth.tar` for its best epochs, `last.pth.tar` and `model_best.pth.tar`."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

from ckpt_cli.core.containers.plain import integer
from ckpt_cli.core.errors import if_readable
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.layout import Source
from ckpt_cli.core.layouts.sources import counters_of
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.trainers.metrics import Metrics, is_number
from ckpt_cli.core.trainers.trainer import Generation, Trainer

_LAST, _BEST, _UNFINISHED = "last.pth.tar", "model_best.pth.tar", "tmp.pth.tar"
_EPOCH = re.compile(r"checkpoint-\d+\.pth\.tar")
_RECOVERY = re.compile(r"recovery(-\d+-\d+|_tmp)\.pth\.tar")
_AVERAGE = "state_dict_ema"


class Timm(Trainer):
    name = "timm"
    title = "timm"
    newest_alias = _LAST

    def claims(self, name: str, is_folder: bool, names: Collection[str], role: str | None) -> bool:
        """Other loops use some of these names, so they do not show a file to be one of a run's saves."""
        return not is_folder and (name in (_LAST, _BEST) or _EPOCH.fullmatch(name) is not None)

    def generation_of(self, name: str) -> tuple[str, Generation] | None:
        return (_LAST, Generation.TMP) if name == _UNFINISHED else None

    def is_interim(self, name: str) -> bool:
        return _RECOVERY.fullmatch(name) is not None

    def step_in(self, counters: Mapping[Any, Any]) -> int | None:
        """It counts no steps, and numbers its files by the epoch."""
        return integer(counters.get("epoch")) if _is_its_own(counters) else None

    def metrics(self, saves: Mapping[Location, Source | None]) -> Metrics | None:
        scores = {}
        for path, source in saves.items():
            with if_readable():
                saved = counters_of(source) if source else None
                if isinstance(saved, Mapping) and is_number(saved.get("metric")):
                    scores[path] = saved["metric"]
        best = [path for path in saves if path.name == _BEST]
        return Metrics(name="metric" if scores else None, by_path=scores, best=best)

    def averaged_key(self, table: Checkpoint) -> str | None:
        """It ranks its saves by the score of the EMA, and `load_checkpoint` takes the EMA."""
        saved = table.client_state
        return _AVERAGE if table.key == "state_dict" and _is_its_own(saved) and saved.get(_AVERAGE) else None


def _is_its_own(saved: Mapping[Any, Any]) -> bool:
    return "arch" in saved and "version" in saved
