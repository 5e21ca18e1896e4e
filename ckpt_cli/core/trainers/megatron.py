"""Megatron-LM and Megatron Bridge: `iter_N` folders, and a tracker that holds the N of the newest, or "release"."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import ClassVar

from ckpt_cli.core.containers.plain import integer
from ckpt_cli.core.errors import if_readable
from ckpt_cli.core.io.location import Listed, Location
from ckpt_cli.core.layouts.megatron.records import FRAMEWORK
from ckpt_cli.core.layouts.sources import counters_of, file_source
from ckpt_cli.core.numbering import number_after
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.trainers.actions import Action, exists, replacing_by_copy, set_aside, staged_for
from ckpt_cli.core.trainers.pointers import Pointer
from ckpt_cli.core.trainers.trainer import FileRole, Trainer

TRACKER = "latest_checkpointed_iteration.txt"
_BRIDGE_POINTER = "latest_train_state.pt"
"""A copy of the newest step's `_BRIDGE_STATE`."""
_BRIDGE_STATE, _BRIDGE_CONFIG = "train_state.pt", "run_config.yaml"


class Megatron(Trainer):
    name = FRAMEWORK
    title = "Megatron"
    pointer_file = TRACKER
    other_pointer_files = (_BRIDGE_POINTER,)
    files: ClassVar = {
        r"train_state\.pt": FileRole.CLOSING,
        r"run_config\.yaml": FileRole.NEEDED,
        r"tokenizer/[^/]+": FileRole.COPIED,
    }

    def claims(self, name: str, is_folder: bool, names: Collection[str], role: str | None) -> bool:
        """Only Bridge adds files of its own to a step."""
        return _BRIDGE_CONFIG in names and (self.pointer_text(name) is not None or _BRIDGE_STATE in names)

    def pointer_text(self, name: str) -> str | None:
        if name == "release":
            return name
        step = number_after(name, "iter_")
        return None if step is None else str(step)

    def config_folders(self, table: Checkpoint) -> list[Location]:
        """Bridge and NeMo 2 save the tokenizer."""
        folders = (table.location / "tokenizer", table.location.parent / "context" / "nemo_tokenizer")
        return [each for each in folders if table.layout == "megatron-dist" and each.is_folder()]

    def leading_pointer(self, run: Location, listing: Mapping[str, Listed]) -> Pointer | None:
        """Bridge reads the tracker only if it finds no pointer of its own."""
        step = _step_in(run / _BRIDGE_POINTER) if _BRIDGE_POINTER in listing else None
        return None if step is None else Pointer(run / _BRIDGE_POINTER, str(step))

    def repoint(self, run: Location, text: str) -> list[Action]:
        """The tracker goes first, since Bridge reads that in the moment when its own pointer is gone."""
        actions, pointer = super().repoint(run, text), run / _BRIDGE_POINTER
        if not pointer.is_file() or str(_step_in(pointer)) == text:
            return actions
        state = run / f"iter_{text:0>7}" / _BRIDGE_STATE
        if str(_step_in(state)) != text:
            return [*actions, set_aside(pointer)]
        if exists(staged := staged_for(pointer)):
            actions.append(set_aside(staged))
        return [*actions, *replacing_by_copy(pointer, state)]


def _step_in(state: Location) -> int | None:
    with if_readable():
        saved = counters_of(file_source(state))
        return integer(saved.get("step")) if isinstance(saved, Mapping) else None
    return None
