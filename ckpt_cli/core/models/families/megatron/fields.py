"""The class of each of Megatron's settings. One that has none here may change the model, and is refused if it is on."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path
from typing import Any

RENAMED = {
    # Megatron-LM's flags.
    "norm_epsilon": "layernorm_epsilon",
    "use_rope_scaling": "rope_scaling",
    "rotary_seq_len_interpolation_factor": "seq_len_interpolation_factor",
    "spec": "transformer_layer_spec",
    # NeMo 1's.
    "rotary_percentage": "rotary_percent",
    "scale_positional_embedding": "rope_scaling",
}
FIXED: dict[str, tuple[Any, ...]] = {
    "attention_type": ("multihead",),
    "experimental_attention_variant": ("gdn", "gated_delta_net"),
    "gated_linear_unit": (True,),
    "linear_attention_type": ("gated_delta_net",),
    "moe_router_load_balancing_type": ("none", "aux_loss", "seq_aux_loss", "global_aux_loss"),
    "mup_embedding_mult": (1,),
    "mup_output_mult": (1,),
    "normalization": ("RMSNorm", "rmsnorm"),
    "normalize_attention_scores": (True,),
    "softmax_type": ("vanilla", "learnable"),
    "transformer_block_type": ("pre_ln",),
}
"""Settings that are refused unless they have one of these values."""


@cache
def _classes() -> dict[str, re.Pattern[str]]:
    text = re.sub("#.*", "", (Path(__file__).parent / "fields.txt").read_text())
    sections = re.findall(r"\[(\w+)\]([^\[]*)", text)
    return {title: re.compile("|".join(globs.replace("*", r"\w*").split())) for title, globs in sections}


def class_of(name: str) -> str | None:
    """Its section of fields.txt."""
    return next((title for title, names in _classes().items() if names.fullmatch(name)), None)


def is_on(value: Any) -> bool:
    """A list has a switch for each layer."""
    return any(value) if isinstance(value, list) else bool(value)
