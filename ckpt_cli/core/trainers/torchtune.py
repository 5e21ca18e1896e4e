"""torchtune: a model's folder for each epoch, and one `recipe_state.pt` for the run, which each save overwrites."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import ClassVar

from ckpt_cli.core.containers.plain import integer
from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.errors import if_readable
from ckpt_cli.core.io.location import Listed, Location
from ckpt_cli.core.numbering import number_after
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.trainers.trainer import FileRole, Trainer

_STATE_FOLDER = "recipe_state"
_STATE = f"{_STATE_FOLDER}/recipe_state.pt"
_ADAPTER, _REPOSITORY = "adapter_model.pt", "original_repo_id.json"


class Torchtune(Trainer):
    name = "torchtune"
    title = "torchtune"
    files: ClassVar = {
        r"recipe_state/recipe_state\.pt": FileRole.OPTIMIZER,  # in a copy of one epoch
        r"adapter_model\.pt": FileRole.NEEDED,
        r"original_repo_id\.json": FileRole.COPIED,
    }

    def claims(self, name: str, is_folder: bool, names: Collection[str], role: str | None) -> bool:
        has_own_files = _REPOSITORY in names or (_ADAPTER in names and "adapter_config.json" in names)
        return _STATE in names or (is_folder and _epoch_of(name) is not None and has_own_files)

    def is_one_save(self, folder: Location, listing: Mapping[str, Listed]) -> bool:
        return _STATE_FOLDER in listing and "config.json" in listing

    def inner_names(self, folder: Location, listing: Mapping[str, Listed]) -> Iterator[str]:
        if _STATE_FOLDER in listing and (folder / _STATE).is_file():
            yield _STATE

    def outside_optimizer(self, folder: Location) -> dict[str, Location]:
        """The last epoch of a run writes no state. A file that cannot be read died with the highest epoch."""
        epoch, state = _epoch_of(folder.name), folder.parent / _STATE
        if epoch is None or not state.is_file():
            return {}
        with if_readable():
            saved = read_torch(state.open())
            is_its_own = isinstance(saved, dict) and integer(saved.get("epochs_run")) == epoch + 1
            return {_STATE: state} if is_its_own else {}
        is_highest = all((_epoch_of(name) or 0) <= epoch for name in folder.parent.listing())
        return {_STATE: state} if is_highest else {}

    def prefers(self, other: str, other_names: Collection[str], chosen: str, table: Checkpoint) -> bool:
        """A LoRA recipe resumes with the adapter of the highest epoch, whichever epoch the state is of."""
        chosen_epoch = _epoch_of(chosen)
        return _ADAPTER in other_names and chosen_epoch is not None and (_epoch_of(other) or 0) > chosen_epoch


def _epoch_of(name: str) -> int | None:
    return number_after(name, "epoch_")
