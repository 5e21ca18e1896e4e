"""torchtitan's steps: a distributed checkpoint with the weights at the top level, and the run's state beside them."""

from __future__ import annotations

from dataclasses import replace

from ckpt_cli.core.checkpoint import Checkpoint, Save
from ckpt_cli.core.containers.plain import integer

FRAMEWORK = "torchtitan"


def has_own_names(checkpoint: Checkpoint) -> bool:
    return "tok_embeddings.weight" in checkpoint.entries and "layers.0.attention.wo.weight" in checkpoint.entries


def recognise(checkpoint: Checkpoint) -> Checkpoint:
    """A run's last save may be the weights alone."""
    saved = checkpoint.client_state
    progress, loader = (
        each if isinstance(each := saved.get(key), dict) else {} for key in ("train_state", "dataloader")
    )
    if checkpoint.layout != "dcp" or not (has_own_names(checkpoint) or (progress and loader)):
        return checkpoint
    save = Save(integer(progress.get("step")), has_optimizer=bool(saved.get("optimizer")))
    return replace(checkpoint, framework=FRAMEWORK, save=save)
