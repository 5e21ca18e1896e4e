"""From the names of megatron-core's GPTModel, with its own layers and on one rank, to those of transformers."""

from __future__ import annotations

from functools import partial

from ckpt_cli.core.layouts.megatron import records
from ckpt_cli.core.models.families import decoders, mixtures
from ckpt_cli.core.models.families.decoders import EMBEDDING, HEAD, HEADS, KEY_HEADS, KEYS, QUERIES
from ckpt_cli.core.models.families.family import Family
from ckpt_cli.core.models.families.mixtures import LINEAR_HEADS, LINEAR_KEY_HEADS, LINEAR_KEYS, LINEAR_VALUES
from ckpt_cli.core.models.mapping.declare import add, chunk, interleave, regroup, rule, split, stack, transpose
from ckpt_cli.core.models.mapping.rules import Rule

layer = partial(rule, below=("decoder.layers.{layer}.", decoders.LAYER))

# From Transformer Engine's names to those of megatron-core's own layers. It keeps a norm inside the next layer.
ENGINE_NAMES = [
    rule("{path}.self_attention.in_proj.layer_norm_{kind}", "{path}.input_layernorm.{kind}"),
    rule("{path}.self_attention.linear_qkv.layer_norm_{kind}", "{path}.input_layernorm.{kind}"),
    rule("{path}.linear_q_up_proj.layer_norm_{kind}", "{path}.q_layernorm.{kind}"),
    rule("{path}.linear_kv_up_proj.layer_norm_{kind}", "{path}.kv_layernorm.{kind}"),
    rule("{path}.mlp.linear_fc1.layer_norm_{kind}", "{path}.pre_mlp_layernorm.{kind}"),
    rule("{path}.linear_fc{n}.{kind}{expert}", "{path}.local_experts.{expert}.linear_fc{n}.{kind}"),
]

_QKV = "self_attention.linear_qkv.{kind}", [f"self_attn.{part}_proj.{{kind}}" for part in "qkv"]
_FIRST, _SECOND = "mlp.experts.local_experts.*.linear_fc1", "mlp.experts.local_experts.*.linear_fc2"
_SHARED_BY_ALL = [
    rule(records.EMBEDDING, EMBEDDING),
    rule(records.FINAL_NORM, decoders.FINAL_NORM),
    rule(records.OUTPUT_LAYER, HEAD),
    layer("input_layernorm.{kind}", "input_layernorm.{kind}"),
    layer("pre_mlp_layernorm.{kind}", "post_attention_layernorm.{kind}"),
    layer("self_attention.linear_proj.{kind}", "self_attn.o_proj.{kind}"),
]
_HEAD_NORMS = [layer(f"self_attention.{part}_layernorm.{{kind}}", f"self_attn.{part}_norm.{{kind}}") for part in "qk"]
ALL_BUT_MLP = [*_SHARED_BY_ALL, *_HEAD_NORMS, layer(*_QKV, split(0, QUERIES, KEYS, KEYS, groups=KEY_HEADS))]


def gated_mlp(own: str = "mlp", theirs: str = "mlp") -> list[Rule]:
    halves = [f"{theirs}.gate_proj.{{kind}}", f"{theirs}.up_proj.{{kind}}"]
    return [
        layer(f"{own}.linear_fc1.{{kind}}", halves, chunk(0)),
        layer(f"{own}.linear_fc2.{{kind}}", f"{theirs}.down_proj.{{kind}}"),
    ]


DENSE = [*ALL_BUT_MLP, *gated_mlp()]
_EXPERTS = [
    layer("mlp.router.weight", "mlp.gate.weight"),
    layer(f"{_FIRST}.weight", "mlp.experts.gate_up_proj", stack(0)),
    layer(f"{_SECOND}.weight", "mlp.experts.down_proj", stack(0)),
]
_WITH_SHARED = [
    *_EXPERTS,
    *gated_mlp("mlp.shared_experts", "mlp.shared_expert"),
    layer("mlp.shared_experts.gate_weight", "mlp.shared_expert_gate.weight"),
]

_LATENT = {
    "linear_q_proj": "q_proj",
    "linear_q_down_proj": "q_a_proj",
    "q_layernorm": "q_a_layernorm",
    "linear_q_up_proj": "q_b_proj",
    "linear_kv_down_proj": "kv_a_proj_with_mqa",
    "kv_layernorm": "kv_a_layernorm",
    "linear_kv_up_proj": "kv_b_proj",
}
_DEEPSEEK = [
    *_SHARED_BY_ALL,
    *(layer(f"self_attention.{own}.{{kind}}", f"self_attn.{theirs}.{{kind}}") for own, theirs in _LATENT.items()),
    *gated_mlp(),
    *_EXPERTS,
    *gated_mlp("mlp.shared_experts", "mlp.shared_experts"),
    layer("mlp.router.expert_bias", "mlp.gate.e_score_correction_bias"),
]
_GPT_OSS = [
    *ALL_BUT_MLP,
    layer("self_attention.core_attention.softmax_offset", "self_attn.sinks"),
    layer("mlp.router.{kind}", "mlp.router.{kind}"),
    layer(f"{_FIRST}.weight", "mlp.experts.gate_up_proj", stack(0), interleave(1), transpose(1, 2)),
    layer(f"{_FIRST}.bias", "mlp.experts.gate_up_proj_bias", stack(0), interleave(1)),
    layer(f"{_SECOND}.weight", "mlp.experts.down_proj", stack(0), transpose(1, 2)),
    layer(f"{_SECOND}.bias", "mlp.experts.down_proj_bias", stack(0)),
]


def _hybrid(**inputs: tuple[int, str]) -> list[Rule]:
    """Each of transformers' input layers takes so many of q, k, v, z, b and a, in so many groups."""
    parts = (LINEAR_KEYS, LINEAR_KEYS, LINEAR_VALUES, LINEAR_VALUES, LINEAR_HEADS, LINEAR_HEADS)
    names = [f"linear_attn.in_proj_{name}.weight" for name in inputs]
    same = ("conv1d.weight", "dt_bias", "A_log", "out_proj.weight")
    return [
        *_SHARED_BY_ALL,
        *_HEAD_NORMS,
        # A group has its queries, their gates, a key and a value. transformers puts each gate after its query.
        layer(*_QKV, regroup((QUERIES, QUERIES, KEYS, KEYS), KEY_HEADS, (2, HEADS), (1, "1"), (1, "1"))),
        layer("self_attention.in_proj.weight", names, regroup(parts, "1", *inputs.values())),
        *(layer(f"self_attention.{name}", f"linear_attn.{name}") for name in same),
        # It is the one norm of these models that transformers does not centre.
        layer("self_attention.out_norm.weight", "linear_attn.norm.weight", add(1)),
        *gated_mlp(),
    ]


_QWEN3_5 = _hybrid(qkv=(3, "1"), z=(1, "1"), b=(1, "1"), a=(1, "1"))
_QWEN3_NEXT = _hybrid(qkvz=(4, LINEAR_KEY_HEADS), ba=(2, LINEAR_KEY_HEADS))

FAMILIES = [
    Family(decoders.LLAMA, DENSE, ENGINE_NAMES),
    Family(decoders.MISTRAL, DENSE, ENGINE_NAMES),
    Family(decoders.QWEN2, DENSE, ENGINE_NAMES),
    Family(decoders.QWEN3, DENSE, ENGINE_NAMES),
    Family(mixtures.MIXTRAL, [*ALL_BUT_MLP, *_EXPERTS], ENGINE_NAMES),
    Family(mixtures.QWEN3_MOE, [*DENSE, *_EXPERTS], ENGINE_NAMES),
    Family(mixtures.QWEN2_MOE, [*DENSE, *_WITH_SHARED], ENGINE_NAMES),
    Family(mixtures.DEEPSEEK_V3, _DEEPSEEK, ENGINE_NAMES),
    Family(mixtures.GPT_OSS, _GPT_OSS, ENGINE_NAMES),
    Family(mixtures.QWEN3_5, _QWEN3_5, ENGINE_NAMES),
    Family(mixtures.QWEN3_5_MOE, [*_QWEN3_5, *_WITH_SHARED], ENGINE_NAMES),
    Family(mixtures.QWEN3_NEXT, [*_QWEN3_NEXT, *_WITH_SHARED], ENGINE_NAMES),
]
