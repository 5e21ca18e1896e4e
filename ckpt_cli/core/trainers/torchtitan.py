"""torchtitan's steps: a distributed checkpoint with the weights at the top level, and the run's state beside them."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace

from ckpt_cli.core.containers.plain import integer
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.table.run import Engine, RunState

FRAMEWORK = "torchtitan"
_STEP = re.compile(r"step-(\d{1,18})")
_RANKS_FILE = re.compile(r"__(\d{1,9})_\d+\.distcp")


def has_own_names(checkpoint: Checkpoint) -> bool:
    return "tok_embeddings.weight" in checkpoint.entries and "layers.0.attention.wo.weight" in checkpoint.entries


def prefers(folder: str, names: Collection[str], to: str) -> bool:
    """It resumes from the highest step that has an index, even if that holds only the weights."""
    steps = [int(match[1]) for name in (folder, to) if (match := _STEP.search(name))]
    has_index = ".metadata" in names or "model.safetensors.index.json" in names
    return has_index and len(steps) == 2 and steps[0] > steps[1]


def recognise(checkpoint: Checkpoint) -> Checkpoint:
    """A run's last save may be the weights alone."""
    saved = checkpoint.client_state
    progress, loader = (
        each if isinstance(each := saved.get(key), dict) else {} for key in ("train_state", "dataloader")
    )
    if checkpoint.layout != "dcp" or not (has_own_names(checkpoint) or (progress and loader)):
        return checkpoint
    # Of the mesh, only the data loader's part is recorded.
    ranks = [int(match[1]) for file in checkpoint.files if (match := _RANKS_FILE.fullmatch(file.location.name))]
    mesh = {"dp": size} if (size := integer(loader.get("world_size"))) else {}
    step, world_size = integer(progress.get("step")), max(ranks, default=-1) + 1
    run = RunState(Engine.TORCH, step, world_size, mesh, has_optimizer=bool(saved.get("optimizer")))
    return replace(checkpoint, framework=FRAMEWORK, run=run)
