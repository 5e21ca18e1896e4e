"""Which layers of each type of model the servers take in FP8, under the names that `save_pretrained` writes.

Whatever is not listed, such as a vision tower, stays as it is.
Layers that vLLM fuses are listed together, or not at all.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

_ATTENTION = r"self_attn\.[qkvo]_proj"
_MLP = r"mlp\.(gate|up|down)_proj"
_FUSED_MLP = r"mlp\.(gate_up|down)_proj"
_EXPERTS = r"mlp\.(experts\.\d+|shared_experts?)\.(gate|up|down)_proj"
# vLLM fuses q_a_proj with kv_a_proj_with_mqa, whose rows end within a block. Both are small, and are left out.
_LATENT_ATTENTION = r"self_attn\.(q|q_b|kv_b|o)_proj"

_DENSE_TYPES = (
    *("cohere2", "gemma", "gemma2", "gemma3_text", "granite", "llama", "mistral"),
    *("olmo2", "olmo3", "qwen2", "qwen3", "smollm3"),
)
LAYERS: dict[str, Sequence[str]] = {
    **dict.fromkeys(_DENSE_TYPES, (_ATTENTION, _MLP)),
    **dict.fromkeys(("glm4_moe", "olmoe", "qwen2_moe", "qwen3_moe"), (_ATTENTION, _MLP, _EXPERTS)),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), (_LATENT_ATTENTION, _MLP, _EXPERTS)),
    "glm4": (_ATTENTION, _FUSED_MLP),
    "mixtral": (_ATTENTION, r"block_sparse_moe\.experts\.\d+\.w[123]"),
    "phi3": (r"self_attn\.(qkv|o)_proj", _FUSED_MLP),
    **dict.fromkeys(
        ("qwen3_5", "qwen3_5_moe"), (_ATTENTION, _MLP, _EXPERTS, r"linear_attn\.(in_proj_(qkv|z)|out_proj)")
    ),
    "qwen3_vl": (_ATTENTION, _MLP),
    "qwen3_next": (_ATTENTION, _MLP, _EXPERTS, r"linear_attn\.(in_proj_qkvz|out_proj)"),
}


def weights_pattern(model_type: str) -> re.Pattern[str]:
    """Layers that predict further tokens have the same modules, and vLLM reads them by the same config."""
    return re.compile(rf"(model\.|model\.language_model\.|mtp\.)?layers\.\d+\.({'|'.join(LAYERS[model_type])})\.weight")
