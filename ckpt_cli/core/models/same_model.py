"""Whether two configs describe one model."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ckpt_cli.core.models.config import ModelConfig, without_dtypes

# What is only for training, generating or bookkeeping; and sizes that the weights' own shapes settle.
_OF_NO_EFFECT = re.compile(
    r"_.*|.*_version|name_or_path|architectures|auto_map|use_cache|gradient_checkpointing|initializer_.*|.*_token_id"
    r"|.*(dropout|pdrop|layerdrop|drop_path).*|output_.*|return_dict|.*_loss_coef|.*implementation|unsloth.*"
    r"|vocab_size|max_position_embeddings|id2label|label2id|problem_type|task_specific_params|pretraining_tp"
)
_UNSET_MEANS_OFF = ("rope_type", "sliding_window")
"""Any other setting that one config lacks has its class's default there, which is not known here."""


def differing_settings(one: ModelConfig, other: ModelConfig) -> list[str]:
    """By their dotted names."""
    own, theirs = (_flat(without_dtypes(dict(each.settings))) for each in (one, other))
    names = [name for name in own | theirs if (name in own and name in theirs) or name.endswith(_UNSET_MEANS_OFF)]
    return [name for name in names if own.get(name) != theirs.get(name)]


def _flat(settings: Mapping[str, Any]) -> dict[str, Any]:
    """In one spelling, whichever release of transformers wrote them."""
    found: dict[str, Any] = {}
    for key, value in settings.items():
        if _OF_NO_EFFECT.fullmatch(key) or value is None:
            continue
        if not isinstance(value, dict):
            found[key] = value
        elif key in ("rope_parameters", "rope_scaling"):
            rope = {"rope_type" if name == "type" else name: each for name, each in _flat(value).items()}
            found |= {name: each for name, each in rope.items() if each != "default"}
        else:
            found |= {f"{key}.{name}": each for name, each in _flat(value).items()}
    if settings.get("use_sliding_window") is False:
        found.pop("sliding_window", None)
    return found
