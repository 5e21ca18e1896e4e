"""Models under their trainers' own names, as data for the mapping engine."""

from __future__ import annotations

import json

from ckpt_cli.core.containers.metadata import TRAINED_WITH
from ckpt_cli.core.errors import Problem
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.families.decoders import Settings
from ckpt_cli.core.models.families.family import Dialect
from ckpt_cli.core.models.families.megatron import MEGATRON
from ckpt_cli.core.models.families.meta import META
from ckpt_cli.core.models.families.torchtitan import TORCHTITAN
from ckpt_cli.core.models.families.torchtune import TORCHTUNE
from ckpt_cli.core.table.checkpoint import Checkpoint, amended

DIALECTS: list[Dialect] = [MEGATRON, TORCHTUNE, META, TORCHTITAN]


def dialect_of(checkpoint: Checkpoint) -> Dialect | None:
    return next((dialect for dialect in DIALECTS if dialect.recognises(checkpoint)), None)


def has_trainers_names(checkpoint: Checkpoint) -> bool:
    return dialect_of(checkpoint) is not None


def renames_mislead(one: Checkpoint, other: Checkpoint) -> bool:
    """Whether the two may order a tensor's rows otherwise, so that renames would fit the keys and not the values."""
    own, theirs = dialect_of(one), dialect_of(other)
    if own and theirs:
        return (own is MEGATRON) != (theirs is MEGATRON)  # the others keep the same order as each other
    plain = other if own else one
    return bool(own or theirs) and any(name.endswith("embed_tokens.weight") for name in plain.entries)


def settings_record(checkpoint: Checkpoint) -> dict[str, str]:
    """The metadata that lets weights under a trainer's names be mapped later as the run would be."""
    dialect = dialect_of(checkpoint)
    metadata = dialect.with_settings(checkpoint).metadata if dialect else {}
    return {key: each for key, each in metadata.items() if key == TRAINED_WITH}


def as_transformers(checkpoint: Checkpoint, config: ModelConfig) -> Checkpoint:
    """The checkpoint under transformers' in-memory names, to compare its weights; itself if it has no trainer's."""
    dialect = dialect_of(checkpoint)
    if dialect is None:
        return checkpoint
    return dialect.to_transformers(dialect.with_settings(checkpoint), config, will_run=False)


def for_model(checkpoint: Checkpoint, config: ModelConfig, must_fit: bool = True) -> Checkpoint:
    """As `as_transformers`, to load it into a model whose config cannot change. So that must be the run's."""
    dialect = dialect_of(checkpoint)
    if dialect is None:
        return checkpoint
    checkpoint = dialect.with_settings(checkpoint)
    table = dialect.to_transformers(checkpoint, config, must_fit, with_heads=False)
    verdict = dialect.verdict_on(checkpoint, config)
    return amended(table, notes=verdict.notes, warnings=[*verdict.problems, *unlike_run(verdict.changes, config)])


def unlike_run(changes: Settings, config: ModelConfig) -> list[Problem]:
    if not changes:
        return []
    message = f"describes a model that computes otherwise than the run, which had {settings_text(changes, config)}"
    return [Problem("base-differs", message, str(config.location), "Give the model a config with these settings.")]


def settings_text(changes: Settings, config: ModelConfig) -> str:
    """A changed section is whole in `changes`, and only what is new in it is told."""
    text = config.settings.get("text_config")
    if "text_config" in changes and isinstance(text, dict):
        changes = {key: each for key, each in changes["text_config"].items() if text.get(key) != each}
    return ", ".join(f"{key}={json.dumps(each):.100}" for key, each in changes.items())
