"""From the names and fused tensors of a trainer's own model to those of transformers. Only rows are rearranged."""

from __future__ import annotations

from ckpt_cli.core.layouts.megatron.records import FRAMEWORK as MEGATRON
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.families.megatron import from_megatron
from ckpt_cli.core.models.families.titan import from_torchtitan
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.trainers import torchtitan


def has_trainers_names(checkpoint: Checkpoint) -> bool:
    is_titans = checkpoint.framework == torchtitan.FRAMEWORK and torchtitan.has_own_names(checkpoint)
    return is_titans or checkpoint.framework == MEGATRON


def as_transformers(checkpoint: Checkpoint, config: ModelConfig) -> Checkpoint:
    """Exactly the keys and shapes that `config` needs, from every tensor of the checkpoint, or a refusal."""
    return (from_megatron if checkpoint.framework == MEGATRON else from_torchtitan)(checkpoint, config)
