"""Changes to a stale config that the weights themselves settle: added tokens, and a head that was trained apart."""

from __future__ import annotations

import contextlib
from typing import Any

from ckpt_cli.core.adapters.keys import is_adapter_key
from ckpt_cli.core.errors import UnsupportedError
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.config_changes import config_changes, vocabulary_change
from ckpt_cli.core.models.hub_names import to_state_dict
from ckpt_cli.core.models.hub_names.fitting import unwrapped
from ckpt_cli.core.models.ties import broken_ties
from ckpt_cli.core.names import is_vocabulary
from ckpt_cli.core.table.checkpoint import Checkpoint, amended, with_config


def with_mended_config(table: Checkpoint, config: ModelConfig) -> tuple[Checkpoint, dict[str, Any]]:
    """The table with a note for each change, and the settings that change. What is left wrong is refused later."""
    if config.remote_classes or config.settings.get("is_encoder_decoder") or any(map(is_adapter_key, table.entries)):
        return table, {}
    with contextlib.suppress(UnsupportedError):
        own = to_state_dict(unwrapped(with_config(table, config)), config)
        if own.model.architecture is not None:
            vocabulary = vocabulary_change(own.tensors, own, config, True, table.location)
            is_grown = vocabulary is not None and vocabulary[1] > vocabulary[0]  # fewer rows may be one rank's
            ties = broken_ties(own)
            is_untied = bool(ties) and all(is_vocabulary(name) for pair in ties.items() for name in pair)
            notes = ["The embedding and the output layer differ, so the config now unties them."] if is_untied else []
            if vocabulary and is_grown:
                notes.append(f"The config now has the weights' {vocabulary[1]:,} tokens, not {vocabulary[0]:,}.")
            return amended(table, notes=notes), config_changes(config, vocabulary if is_grown else None, is_untied, {})
    return table, {}
