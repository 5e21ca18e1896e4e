"""Megatron-LM and Megatron Bridge: `iter_N` folders, and a tracker that holds the N of the newest, or "release"."""

from __future__ import annotations

from collections.abc import Mapping

from ckpt_cli.core.containers.plain import integer
from ckpt_cli.core.errors import if_readable
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.megatron.records import FRAMEWORK
from ckpt_cli.core.layouts.sources import counters_of, file_source
from ckpt_cli.core.numbering import number_after
from ckpt_cli.core.trainers.actions import Action, set_aside
from ckpt_cli.core.trainers.trainer import Trainer

TRACKER = "latest_checkpointed_iteration.txt"
_BRIDGE_STATE = "latest_train_state.pt"


class Megatron(Trainer):
    name = FRAMEWORK
    title = "Megatron"
    pointer_file = TRACKER
    other_pointer_files = (_BRIDGE_STATE,)

    def pointer_text(self, name: str) -> str | None:
        if name == "release":
            return name
        step = number_after(name, "iter_")
        return None if step is None else str(step)

    def repoint(self, run: Location, text: str) -> list[Action]:
        """Bridge loads the step that is in a file of its own, and reads the tracker only without that file."""
        actions, state = super().repoint(run, text), run / _BRIDGE_STATE
        if state.is_file() and str(_step_in(state)) != text:
            actions.append(set_aside(state))
        return actions


def _step_in(state: Location) -> int | None:
    with if_readable():
        saved = counters_of(file_source(state))
        return integer(saved.get("step")) if isinstance(saved, Mapping) else None
    return None
