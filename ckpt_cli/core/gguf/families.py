"""The models that are written as GGUF, as data: their tensors, the rules to llama.cpp's names, and their settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ckpt_cli.core.models.families import decoders, mixtures
from ckpt_cli.core.models.families.decoders import (
    EXPERTS,
    HEAD_NORMS,
    HEADS,
    HIDDEN,
    INNER,
    KEY_HEADS,
    KEYS,
    NORMS,
    QUERIES,
    DecoderType,
    Weight,
    attention,
    gated_mlp,
)
from ckpt_cli.core.models.mapping.declare import add, chunk, rope, rule
from ckpt_cli.core.models.mapping.rules import Rule

TOKENS, OUTPUT = "token_embd.weight", "output.weight"
_SILU = {"hidden_act": ("silu", "swish")}


@dataclass(frozen=True)
class GgufFamily:
    title: str
    architecture: str
    """llama.cpp's name for the code that runs it."""
    decoder_type: DecoderType
    rules: Sequence[Rule]
    defaults: Mapping[str, Any]
    """What transformers takes for a setting that the config leaves out, beyond the decoder type's own."""
    fixed: Mapping[str, Sequence[Any]] = field(default_factory=lambda: _SILU)
    """Settings that llama.cpp does not read, each with the values that mean what it computes."""
    keys: Mapping[str, str] = field(default_factory=dict)
    """More metadata, each key with the setting that is its value. A setting of None is left out."""
    rope_types: Sequence[str] = ("default", "linear", "yarn")
    window_period: int | None = None
    """Every so many layers, one attends to all tokens. None where llama.cpp has no sliding window."""
    wide_query_layers: int | None = None
    """With this many layers, llama.cpp scales queries by the hidden size per head, and not by the head's size."""
    has_square_attention: bool = False
    """llama.cpp takes the heads together to have the hidden size."""


layer = partial(rule, below=("blk.{layer}.", decoders.LAYER))

_GELU = {"hidden_activation": ("gelu_pytorch_tanh", "gelu_new"), "use_bidirectional_attention": (False, None)}
_NO_BIAS = {"attention_bias": (False, None)}
_ROUTING = {"expert_count": EXPERTS, "expert_used_count": "num_experts_per_tok"}


def _plain(own: str, theirs: str, kind: str = "weight") -> Rule:
    return layer(f"{own}.{kind}", f"{theirs}.{kind}")


_TABLES = [rule(TOKENS, decoders.EMBEDDING), rule(OUTPUT, decoders.HEAD)]
_NORMS = [
    rule("output_norm.weight", decoders.FINAL_NORM),
    _plain("attn_norm", "input_layernorm"),
    _plain("ffn_norm", "post_attention_layernorm"),
]
_HEAD_NORMS = [_plain(f"attn_{part}_norm", f"self_attn.{part}_norm") for part in "qk"]
_OUTPUT = _plain("attn_output", "self_attn.o_proj")
_ATTENTION = [*(_plain(f"attn_{part}", f"self_attn.{part}_proj", "{kind}") for part in "qkv"), _OUTPUT]
# llama.cpp's `llama` rotates neighbouring rows, as Meta's does.
_LLAMA_ATTENTION = [
    layer("attn_q.{kind}", "self_attn.q_proj.{kind}", rope(HEADS)),
    layer("attn_k.{kind}", "self_attn.k_proj.{kind}", rope(KEY_HEADS)),
    _plain("attn_v", "self_attn.v_proj", "{kind}"),
    _plain("attn_output", "self_attn.o_proj", "{kind}"),
]
_MLP = [_plain(f"ffn_{part}", f"mlp.{part}_proj", "{kind}") for part in ("gate", "up", "down")]
_MIXTURE = [
    _plain("ffn_gate_inp", "mlp.gate"),
    layer(["ffn_gate_exps.weight", "ffn_up_exps.weight"], "mlp.experts.gate_up_proj", chunk(1).inverse()),
    layer("ffn_down_exps.weight", "mlp.experts.down_proj"),
]
# Gemma multiplies by one plus the weight, and llama.cpp by the weight.
_GEMMA_NORMS = [
    rule("output_norm.weight", decoders.FINAL_NORM, add(-1)),
    layer("attn_norm.weight", "input_layernorm.weight", add(-1)),
    layer("post_attention_norm.weight", "post_attention_layernorm.weight", add(-1)),
    layer("ffn_norm.weight", "pre_feedforward_layernorm.weight", add(-1)),
    layer("post_ffw_norm.weight", "post_feedforward_layernorm.weight", add(-1)),
    *(layer(f"attn_{part}_norm.weight", f"self_attn.{part}_norm.weight", add(-1)) for part in "qk"),
]
_GEMMA_LAYER = [
    *attention("attention_bias", "attention_bias"),
    *gated_mlp(),
    *NORMS,
    *(Weight(f"{side}_feedforward_layernorm.weight", (HIDDEN,)) for side in ("pre", "post")),
]
# The configs of Gemma 3's releases leave out each size that has its default.
_GEMMA_SIZES = {HIDDEN: 2304, INNER: 9216, "num_hidden_layers": 26, HEADS: 8, KEY_HEADS: 4, "head_dim": 256}
_GEMMA = {
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_PHI3_LAYER = [
    Weight("self_attn.qkv_proj.weight", (f"{QUERIES} + 2 * {KEYS}", HIDDEN)),
    Weight("self_attn.o_proj.weight", (HIDDEN, QUERIES)),
    Weight("mlp.gate_up_proj.weight", (f"2 * {INNER}", HIDDEN)),
    Weight("mlp.down_proj.weight", (HIDDEN, INNER)),
    *NORMS,
]
_QWEN = {"max_position_embeddings": 32768}

FAMILIES = [
    GgufFamily(
        "Llama",
        "llama",
        decoders.LLAMA,
        [*_TABLES, *_NORMS, *_LLAMA_ATTENTION, *_MLP],
        {"max_position_embeddings": 2048},
        rope_types=("default", "linear", "yarn", "llama3"),
    ),
    GgufFamily(
        "Mistral",
        "llama",
        decoders.MISTRAL,
        [*_TABLES, *_NORMS, *_LLAMA_ATTENTION, *_MLP],
        {"max_position_embeddings": 131072},
        rope_types=("default", "linear", "yarn", "llama3"),
    ),
    GgufFamily(
        "Mixtral",
        "llama",
        mixtures.MIXTRAL,
        [*_TABLES, *_NORMS, *_LLAMA_ATTENTION, *_MIXTURE],
        {"max_position_embeddings": 131072},
        keys=_ROUTING,
    ),
    GgufFamily(
        "Qwen2",
        "qwen2",
        decoders.QWEN2,
        [*_TABLES, *_NORMS, *_ATTENTION, *_MLP],
        _QWEN | {"max_window_layers": 28},
        has_square_attention=True,
    ),
    GgufFamily(
        "Qwen3",
        "qwen3",
        decoders.QWEN3,
        [*_TABLES, *_NORMS, *_HEAD_NORMS, *_ATTENTION, *_MLP],
        _QWEN | {"max_window_layers": 28},
        _SILU | _NO_BIAS,
    ),
    GgufFamily(
        "Qwen3-MoE",
        "qwen3moe",
        mixtures.QWEN3_MOE,
        [*_TABLES, *_NORMS, *_HEAD_NORMS, *_ATTENTION, *_MIXTURE],
        _QWEN,
        _SILU | _NO_BIAS | {"norm_topk_prob": (True,), "decoder_sparse_step": (1,), "mlp_only_layers": ([], None)},
        _ROUTING | {"expert_feed_forward_length": "moe_intermediate_size"},
    ),
    GgufFamily(
        "Phi",
        "phi3",
        DecoderType("phi3", _PHI3_LAYER),
        [
            *_TABLES,
            *_NORMS,
            _plain("attn_qkv", "self_attn.qkv_proj"),
            _OUTPUT,
            _plain("ffn_up", "mlp.gate_up_proj"),
            _plain("ffn_down", "mlp.down_proj"),
        ],
        {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
        | {"sliding_window": None},
        rope_types=("default", "longrope"),
        has_square_attention=True,
    ),
    GgufFamily(
        "Gemma 2",
        "gemma2",
        DecoderType("gemma2", _GEMMA_LAYER, _GEMMA_SIZES | {"vocab_size": 256000}),
        [rule(TOKENS, decoders.EMBEDDING), *_GEMMA_NORMS, *_ATTENTION, *_MLP],
        _GEMMA
        | {"max_position_embeddings": 8192, "rope_theta": 1e4}
        | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        _GELU | _NO_BIAS | {"tie_word_embeddings": (True,)},
        {key: key for key in ("attn_logit_softcapping", "final_logit_softcapping")},
        rope_types=("default",),
        window_period=2,
        wide_query_layers=46,
    ),
    GgufFamily(
        "Gemma 3",
        "gemma3",
        DecoderType("gemma3_text", [*_GEMMA_LAYER, *HEAD_NORMS], _GEMMA_SIZES | {"vocab_size": 262208}),
        [*_TABLES, *_GEMMA_NORMS, *_ATTENTION, *_MLP],
        _GEMMA | {"max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
        _GELU | _NO_BIAS,
        {"final_logit_softcapping": "final_logit_softcapping"},
        rope_types=("default", "linear"),
        window_period=6,
        wide_query_layers=62,
    ),
]
TEXT_MODELS = {"gemma3": "gemma3_text"}
"""For models that also see images: the type of the text model, which is all that is written."""
