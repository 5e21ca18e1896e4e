"""Models under their trainers' own names, as data for the mapping engine."""

from __future__ import annotations

from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.families.family import Dialect
from ckpt_cli.core.models.families.megatron import MEGATRON
from ckpt_cli.core.models.families.torchtitan import TORCHTITAN
from ckpt_cli.core.table.checkpoint import Checkpoint

DIALECTS = [MEGATRON, TORCHTITAN]


def dialect_of(checkpoint: Checkpoint) -> Dialect | None:
    return next((dialect for dialect in DIALECTS if dialect.recognises(checkpoint)), None)


def has_trainers_names(checkpoint: Checkpoint) -> bool:
    return dialect_of(checkpoint) is not None


def as_transformers(checkpoint: Checkpoint, config: ModelConfig) -> Checkpoint:
    """The checkpoint under transformers' in-memory names; itself if it has no trainer's names."""
    dialect = dialect_of(checkpoint)
    return checkpoint if dialect is None else dialect.to_transformers(checkpoint, config)
