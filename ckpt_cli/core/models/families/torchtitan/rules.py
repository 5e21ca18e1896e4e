"""From the names of torchtitan 0.2 to those of transformers. 0.4 renames some, and fuses others."""

from __future__ import annotations

from functools import partial

from ckpt_cli.core.models.families import decoders, flat, mixtures
from ckpt_cli.core.models.families.decoders import HEADS, KEY_HEADS, KEYS, QUERIES
from ckpt_cli.core.models.families.family import Family
from ckpt_cli.core.models.families.mixtures import EXPERT_INNER
from ckpt_cli.core.models.mapping.declare import Reversible, chunk, rope, rule, split, stack, unbind
from ckpt_cli.core.models.mapping.rules import Rule

layer = partial(rule, below=("layers.{layer}.", decoders.LAYER))
_respelled = partial(rule, below=("layers.{layer}.", "layers.{layer}."))

_Q, _K, _V = (f"self_attn.{part}_proj.weight" for part in "qkv")
_FUSED_QKV = "attention.qkv_linear.wqkv.weight"  # other programs' `attention.wqkv` is not in the order of groups
_BY_GROUPS = split(0, QUERIES, KEYS, KEYS, groups=KEY_HEADS)
_GATE_UP = "mlp.experts.gate_up_proj"
QUERY_NAMES = [f"layers.0.attention.{name}.weight" for name in ("wq", "wq_a", "qkv_linear.wq", "qkv_linear.wqkv")]


def _gated_mlp(own: str, theirs: str) -> list[Rule]:
    parts = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
    return [layer(f"{own}.{part}.weight", f"{theirs}.{name}.weight") for part, name in parts.items()]


def _fused_mlp(own: str, theirs: str) -> Rule:
    return layer(f"{own}.w13.weight", [f"{theirs}.gate_proj.weight", f"{theirs}.up_proj.weight"], unbind(0))


_SHARED_BY_ALL = [
    rule(flat.EMBEDDING, decoders.EMBEDDING),
    rule("norm.weight", decoders.FINAL_NORM),
    rule("output.weight", decoders.HEAD),
    layer("attention.wo.weight", "self_attn.o_proj.weight"),
    *_gated_mlp("feed_forward", "mlp"),
    layer("attention_norm.weight", "input_layernorm.weight"),
    layer("ffn_norm.weight", "post_attention_layernorm.weight"),
]
LLAMA = [
    *_SHARED_BY_ALL,
    layer("attention.wq.weight", _Q, rope(HEADS)),
    layer("attention.wk.weight", _K, rope(KEY_HEADS)),
    layer("attention.wv.weight", _V),
]
_QWEN3 = [
    *_SHARED_BY_ALL,
    *(layer(f"attention.w{part}.weight", f"self_attn.{part}_proj.weight") for part in "qkv"),
    *(layer(f"attention.{part}_norm.weight", f"self_attn.{part}_norm.weight") for part in "qk"),
]
_EXPERTS = [
    layer("moe.router.gate.weight", "mlp.gate.weight"),
    layer(["moe.experts.w1", "moe.experts.w3"], _GATE_UP, chunk(1).inverse()),
    layer("moe.experts.w2", "mlp.experts.down_proj"),
]
# Its RoPE rotates neighbouring rows, as that of transformers does with `rope_interleave`.
_LATENT = {"wq": "q_proj", "wq_a": "q_a_proj", "q_norm": "q_a_layernorm", "wq_b": "q_b_proj"}
_LATENT |= {"wkv_a": "kv_a_proj_with_mqa", "kv_norm": "kv_a_layernorm", "wkv_b": "kv_b_proj"}
_DEEPSEEK = [
    *_SHARED_BY_ALL,
    *(layer(f"attention.{own}.weight", f"self_attn.{theirs}.weight") for own, theirs in _LATENT.items()),
    *_EXPERTS,
    *_gated_mlp("moe.shared_experts", "mlp.shared_experts"),
    layer("moe.expert_bias", "mlp.gate.e_score_correction_bias"),
]

_LATER = [
    *(rule(f"{{path}}.qkv_linear.w{part}.weight", f"{{path}}.w{part}.weight") for part in "qkv"),
    _fused_mlp("feed_forward", "mlp"),
]
_LATER_QWEN3 = [*_LATER, layer(_FUSED_QKV, [_Q, _K, _V], _BY_GROUPS)]
_LATER_EXPERTS = [
    _respelled("feed_forward.expert_bias_E", "moe.expert_bias"),
    _respelled("feed_forward.router.gate.weight", "moe.router.gate.weight"),
    _respelled("feed_forward.routed_experts.w2.weight", "moe.experts.w2"),
    # From [experts, 2, inner, hidden]: the two slices of dimension 1 are joined along their rows.
    layer(
        "feed_forward.routed_experts.w13.weight",
        _GATE_UP,
        Reversible(stack(1).save, unbind(1).save),
        split(1, EXPERT_INNER, EXPERT_INNER).inverse(),
    ),
]
_LATER_DEEPSEEK = [
    *_LATER,
    *_LATER_EXPERTS,
    _respelled("attention.inner_attention.wkv_b.weight", "attention.wkv_b.weight"),
    _respelled("feed_forward.shared_experts.w2.weight", "moe.shared_experts.w2.weight"),
    _fused_mlp("feed_forward.shared_experts", "mlp.shared_experts"),
]

FAMILIES = [
    Family(decoders.LLAMA, LLAMA, [*_LATER, layer(_FUSED_QKV, [_Q, _K, _V], _BY_GROUPS, rope(HEADS, KEY_HEADS, None))]),
    Family(decoders.QWEN3, _QWEN3, _LATER_QWEN3),
    Family(mixtures.QWEN3_MOE, [*_QWEN3, *_EXPERTS], [*_LATER_QWEN3, *_LATER_EXPERTS]),
    Family(mixtures.DEEPSEEK_V3, _DEEPSEEK, _LATER_DEEPSEEK),
]
