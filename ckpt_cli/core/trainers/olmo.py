"""OLMo-core: `stepN` folders, with a distributed checkpoint in `model_and_optim` and each rank's state in `train`."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.io.location import Listed, Location
from ckpt_cli.core.numbering import number_after
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.trainers.trainer import FileRole, Generation, Trainer

_WEIGHTS, _RANKS, _MARK = "model_and_optim", "train", ".metadata.json"
_FIRST_RANK = f"{_RANKS}/rank0.pt"


class OlmoCore(Trainer):
    name = "olmo-core"
    title = "OLMo-core"
    weights_folders = (_WEIGHTS,)
    own_folders = (_WEIGHTS, _RANKS)
    counters_file = _FIRST_RANK
    # A rank without a file of its own reads the first rank's.
    files: ClassVar = {
        r"\.metadata\.json": FileRole.CLOSING,
        r"train/rank0\.pt": FileRole.NEEDED,
        r"train/rank\d+\.pt": FileRole.STATE,
        r"data_paths\.txt": FileRole.COPIED,
    }

    def is_one_save(self, folder: Location, listing: Mapping[str, Listed]) -> bool:
        return _WEIGHTS in listing

    def is_marked(self, names: Collection[str]) -> bool:
        return _WEIGHTS in names

    def generation_of(self, name: str) -> tuple[str, Generation] | None:
        primary = name.removesuffix("-tmp")
        return (primary, Generation.TMP) if primary != name and _step_of(primary) is not None else None

    def inner_names(self, folder: Location, listing: Mapping[str, Listed]) -> Iterator[str]:
        if _WEIGHTS in listing and _RANKS in listing and listing[_RANKS].is_folder:
            yield from (f"{_RANKS}/{name}" for name in (folder / _RANKS).listing())

    def missing_from(self, folder: Location, names: Collection[str], usual: set[str]) -> set[str]:
        """Its search passes over a step that lacks either file. A model that it was given has no `train` at all."""
        return usual | {_MARK, _FIRST_RANK} if _RANKS in names else usual

    def read_counters(self, file: Location) -> Any:
        return read_torch(file.open())

    def prefers(self, other: str, other_names: Collection[str], chosen: str, table: Checkpoint) -> bool:
        """It resumes from the highest whole step, and stops with an error at a step whose folder is there already."""
        chosen_step = _step_of(chosen)
        return _WEIGHTS in other_names and chosen_step is not None and (_step_of(other) or 0) > chosen_step

    def recognise(self, table: Checkpoint) -> Checkpoint:
        if table.layout != "dcp" or table.location.name != _WEIGHTS:
            return table
        return replace(table, framework=self.name)


def _step_of(name: str) -> int | None:
    return number_after(name, "step")
