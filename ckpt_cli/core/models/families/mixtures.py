"""The language models of transformers whose layers have experts, or another attention than Llama's."""

from __future__ import annotations

from ckpt_cli.core.models.families.decoders import (
    EXPERTS,
    HEAD_NORMS,
    HEADS,
    HIDDEN,
    INNER,
    KEY_HEADS,
    NORMS,
    QUERIES,
    QWEN_WINDOW,
    DecoderType,
    Settings,
    Weight,
    Window,
    attention,
    gated_mlp,
    where,
)

CHOSEN, EXPERT_INNER, SHARED_INNER = "num_experts_per_tok", "moe_intermediate_size", "shared_expert_intermediate_size"
LINEAR_KEY_HEADS, LINEAR_HEADS = "linear_num_key_heads", "linear_num_value_heads"
LINEAR_KEYS, LINEAR_VALUES = f"{LINEAR_KEY_HEADS} * linear_key_head_dim", f"{LINEAR_HEADS} * linear_value_head_dim"


def _experts(inner: str) -> list[Weight]:
    return [
        Weight("mlp.gate.weight", (EXPERTS, HIDDEN)),
        Weight("mlp.experts.gate_up_proj", (EXPERTS, f"2 * {inner}", HIDDEN)),
        Weight("mlp.experts.down_proj", (EXPERTS, HIDDEN, inner)),
    ]


def _is_sparse(settings: Settings, layer: int) -> bool:
    return layer not in (settings.get("mlp_only_layers") or ()) and not (layer + 1) % settings["decoder_sparse_step"]


def _is_linear(settings: Settings, layer: int) -> bool:
    if kinds := settings.get("layer_types"):
        return bool(kinds[layer] == "linear_attention")
    return bool((layer + 1) % settings.get("full_attention_interval", 4))


_BIASED = attention("attention_bias", "attention_bias")
_WITH_SHARED = [
    *_experts(EXPERT_INNER),
    *gated_mlp(module="mlp.shared_expert", inner=SHARED_INNER),
    Weight("mlp.shared_expert_gate.weight", ("1", HIDDEN)),
]
_QWEN = {"norm_topk_prob": False, "decoder_sparse_step": 1, **QWEN_WINDOW}

MIXTRAL = DecoderType(
    "mixtral",
    [*attention(), *_experts(INNER), *NORMS],
    {KEY_HEADS: 8, EXPERTS: 8, CHOSEN: 2, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None},
    "MixtralForCausalLM",
    window=Window.ALL_LAYERS,
)
QWEN2_MOE = DecoderType(
    "qwen2_moe",
    [*attention("qkv_bias"), *where(_is_sparse, _WITH_SHARED, gated_mlp()), *NORMS],
    _QWEN | {KEY_HEADS: 16, EXPERTS: 60, CHOSEN: 4, "qkv_bias": True},
    "Qwen2MoeForCausalLM",
    "num_experts",
    Window.SWITCHED_BY_LAYER,
)
QWEN3_MOE = DecoderType(
    "qwen3_moe",
    [*_BIASED, *where(_is_sparse, _experts(EXPERT_INNER), gated_mlp()), *HEAD_NORMS, *NORMS],
    _QWEN | {KEY_HEADS: 4, EXPERTS: 128, CHOSEN: 8, INNER: 6144, EXPERT_INNER: 768},
    "Qwen3MoeForCausalLM",
    "num_experts",
    Window.SWITCHED,
)

_LATENT_QUERIES = f"{HEADS} * qk_nope_head_dim + {HEADS} * qk_rope_head_dim"
DEEPSEEK_V3 = DecoderType(
    "deepseek_v3",
    [
        *where(
            lambda settings, _: settings["q_lora_rank"] is not None,
            [
                Weight("self_attn.q_a_proj.weight", ("q_lora_rank", HIDDEN)),
                Weight("self_attn.q_a_layernorm.weight", ("q_lora_rank",)),
                Weight("self_attn.q_b_proj.weight", (_LATENT_QUERIES, "q_lora_rank")),
            ],
            [Weight("self_attn.q_proj.weight", (_LATENT_QUERIES, HIDDEN))],
        ),
        Weight("self_attn.kv_a_proj_with_mqa.weight", ("kv_lora_rank + qk_rope_head_dim", HIDDEN), "attention_bias"),
        Weight("self_attn.kv_a_layernorm.weight", ("kv_lora_rank",)),
        Weight("self_attn.kv_b_proj.weight", (f"{HEADS} * qk_nope_head_dim + {HEADS} * v_head_dim", "kv_lora_rank")),
        Weight("self_attn.o_proj.weight", (HIDDEN, f"{HEADS} * v_head_dim"), "attention_bias"),
        *where(
            lambda settings, layer: bool(layer >= settings["first_k_dense_replace"]),
            [
                *_experts(EXPERT_INNER),
                Weight("mlp.gate.e_score_correction_bias", (EXPERTS,)),
                *gated_mlp(module="mlp.shared_experts", inner=f"n_shared_experts * {EXPERT_INNER}"),
            ],
            gated_mlp(),
        ),
        *NORMS,
    ],
    {EXPERTS: 256, CHOSEN: 8, "n_shared_experts": 1, "first_k_dense_replace": 3, "n_group": 8, "topk_group": 4}
    | {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    | {"norm_topk_prob": True, "routed_scaling_factor": 2.5, "rope_interleave": True},
    "DeepseekV3ForCausalLM",
    "n_routed_experts",
)

GPT_OSS = DecoderType(
    "gpt_oss",
    [
        *_BIASED,
        Weight("self_attn.sinks", (HEADS,)),
        Weight("mlp.router.weight", (EXPERTS, HIDDEN), True),
        Weight("mlp.experts.gate_up_proj", (EXPERTS, HIDDEN, f"2 * {INNER}")),
        Weight("mlp.experts.gate_up_proj_bias", (EXPERTS, f"2 * {INNER}")),
        Weight("mlp.experts.down_proj", (EXPERTS, INNER, HIDDEN)),
        Weight("mlp.experts.down_proj_bias", (EXPERTS, HIDDEN)),
        *NORMS,
    ],
    {KEY_HEADS: 8, "head_dim": 64, EXPERTS: 128, CHOSEN: 4, "attention_bias": True, "sliding_window": 128}
    | {"rms_norm_eps": 1e-5, "rope_theta": 1.5e5, "swiglu_limit": 7.0, "swiglu_alpha": 1.702}
    | {
        "rope_scaling": {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}
    },
    "GptOssForCausalLM",
    window=Window.BY_LAYER,
)

_CONVOLVED = f"2 * {LINEAR_KEYS} + {LINEAR_VALUES}"
_HYBRID = {"head_dim": 256, "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4}
_HYBRID |= {LINEAR_KEY_HEADS: 16, LINEAR_HEADS: 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128}


def _hybrid_attention(**inputs: str) -> list[Weight]:
    """A gated delta net, with these input layers and their rows; or attention whose queries each have a gate."""
    linear = [
        *(Weight(f"linear_attn.in_proj_{name}.weight", (rows, HIDDEN)) for name, rows in inputs.items()),
        Weight("linear_attn.conv1d.weight", (_CONVOLVED, "1", "linear_conv_kernel_dim")),
        Weight("linear_attn.dt_bias", (LINEAR_HEADS,)),
        Weight("linear_attn.A_log", (LINEAR_HEADS,)),
        Weight("linear_attn.norm.weight", ("linear_value_head_dim",)),
        Weight("linear_attn.out_proj.weight", (HIDDEN, LINEAR_VALUES)),
    ]
    queries, *others = _BIASED
    return [
        *where(_is_linear, linear, [queries._replace(shape=(f"2 * {QUERIES}", HIDDEN)), *others, *HEAD_NORMS]),
        *NORMS,
    ]


_APART = _hybrid_attention(qkv=_CONVOLVED, z=LINEAR_VALUES, b=LINEAR_HEADS, a=LINEAR_HEADS)

QWEN3_NEXT = DecoderType(
    "qwen3_next",
    [
        *_hybrid_attention(qkvz=f"{_CONVOLVED} + {LINEAR_VALUES}", ba=f"2 * {LINEAR_HEADS}"),
        *where(_is_sparse, _WITH_SHARED, gated_mlp()),
    ],
    _HYBRID | {KEY_HEADS: 2, EXPERTS: 512, CHOSEN: 10, "norm_topk_prob": True, "decoder_sparse_step": 1},
    "Qwen3NextForCausalLM",
    "num_experts",
    has_centred_norms=True,
)
QWEN3_5 = DecoderType(
    "qwen3_5_text",
    [*_APART, *gated_mlp()],
    _HYBRID | {KEY_HEADS: 4},
    "Qwen3_5ForCausalLM",
    has_centred_norms=True,
    inside="qwen3_5",
)
QWEN3_5_MOE = DecoderType(
    "qwen3_5_moe_text",
    [*_APART, *_WITH_SHARED],
    _HYBRID | {KEY_HEADS: 2, EXPERTS: 256, CHOSEN: 8},
    "Qwen3_5MoeForCausalLM",
    "num_experts",
    has_centred_norms=True,
    inside="qwen3_5_moe",
)
