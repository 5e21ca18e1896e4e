"""torchtitan's steps: a distributed checkpoint with the weights at the top level, and the run's state beside them."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ckpt_cli.core.containers.plain import integer
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.numbering import fields_of
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.table.run import Engine, RunState
from ckpt_cli.core.trainers.trainer import Trainer

FRAMEWORK = "torchtitan"
_INDEX = "model.safetensors.index.json"
_NEW_SIZE = "dp_world_size"
_RANKS_FILE = re.compile(r"__(\d{1,9})_\d+\.distcp")


def has_own_names(checkpoint: Checkpoint) -> bool:
    return "tok_embeddings.weight" in checkpoint.entries and "layers.0.attention.wo.weight" in checkpoint.entries


class Torchtitan(Trainer):
    name = FRAMEWORK
    title = "torchtitan"
    weights_folders = ("sharded",)

    def step_in(self, counters: Mapping[Any, Any]) -> int | None:
        return integer(_section(counters, "train_state").get("step"))

    def prefers(self, other: str, other_names: Collection[str], chosen: str, table: Checkpoint) -> bool:
        """It resumes from the highest step that has an index, even if that holds only the weights.

        From 0.4 on, only `.metadata` counts as an index.
        """
        other_step, chosen_step = _step_of(other), _step_of(chosen)
        has_index = ".metadata" in other_names or (_INDEX in other_names and not _is_from_0_4(table))
        return has_index and other_step is not None and chosen_step is not None and other_step > chosen_step

    def files_for_pruned(self, folder: Location, table: Checkpoint) -> dict[Location, bytes]:
        """torchtitan 0.4 deletes a step's folder that has neither this file nor `.metadata`, as a save that died."""
        if table.framework != self.name:
            return {}
        note = "ckpt has pruned this step. Without this file, torchtitan would delete what is left in the folder."
        return {folder / _INDEX: json.dumps({"metadata": {"note": note}, "weight_map": {}}).encode()}

    def recognise(self, table: Checkpoint) -> Checkpoint:
        """A run's last save may be the weights alone."""
        saved = table.client_state
        progress, loader = _section(saved, "train_state"), _section(saved, "dataloader")
        if table.layout != "dcp" or not (has_own_names(table) or (progress and loader)):
            return table
        # Of the mesh, only the data loader's part is recorded.
        ranks = [int(match[1]) for file in table.files if (match := _RANKS_FILE.fullmatch(file.location.name))]
        mesh = {"dp": size} if (size := integer(loader.get("world_size", loader.get(_NEW_SIZE)))) else {}
        step, world_size = self.step_in(saved), max(ranks, default=-1) + 1
        run = RunState(Engine.TORCH, step, world_size, mesh, has_optimizer=bool(saved.get("optimizer")))
        return replace(table, framework=FRAMEWORK, run=run)


def _is_from_0_4(table: Checkpoint) -> bool:
    return _NEW_SIZE in _section(table.client_state, "dataloader")


def _step_of(name: str) -> int | None:
    """It searches the name, so that it also takes a `step-10.old`."""
    return next((each.whole_part for each in fields_of(name) if each.number and each.label.endswith("step-")), None)


def _section(saved: Mapping[Any, Any], key: str) -> dict[Any, Any]:
    section = saved.get(key)
    return section if isinstance(section, dict) else {}
