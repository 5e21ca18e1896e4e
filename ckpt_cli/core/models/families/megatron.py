"""megatron-core's GPTModel."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from ckpt_cli.core.containers.plain import integer, plain
from ckpt_cli.core.errors import Problem
from ckpt_cli.core.formatting import counted
from ckpt_cli.core.layouts.megatron import records
from ckpt_cli.core.layouts.megatron.records import arguments_in, parallel_size
from ckpt_cli.core.models.families import decoders
from ckpt_cli.core.models.families.decoders import EMBEDDING, HEAD, HEADS, KEY_HEADS, KEYS, QUERIES, Decoder
from ckpt_cli.core.models.families.family import Dialect, Family
from ckpt_cli.core.models.mapping.declare import chunk, rule, split
from ckpt_cli.core.table import cutting
from ckpt_cli.core.table.checkpoint import Checkpoint, amended

layer = partial(rule, below=("decoder.layers.{layer}.", decoders.LAYER))

# From Transformer Engine's names to those of megatron-core's own layers. It keeps a norm inside the next layer.
ENGINE_NAMES = [
    rule("{path}.self_attention.linear_qkv.layer_norm_{kind}", "{path}.input_layernorm.{kind}"),
    rule("{path}.mlp.linear_fc1.layer_norm_{kind}", "{path}.pre_mlp_layernorm.{kind}"),
    rule("{path}.linear_fc{n}.{kind}{expert}", "{path}.local_experts.{expert}.linear_fc{n}.{kind}"),
]
ALL_BUT_MLP = [
    rule(records.EMBEDDING, EMBEDDING),
    rule("decoder.final_layernorm.weight", decoders.FINAL_NORM),
    rule(records.OUTPUT_LAYER, HEAD),
    layer("input_layernorm.{kind}", "input_layernorm.{kind}"),
    layer("pre_mlp_layernorm.{kind}", "post_attention_layernorm.{kind}"),
    layer(
        "self_attention.linear_qkv.{kind}",
        ["self_attn.q_proj.{kind}", "self_attn.k_proj.{kind}", "self_attn.v_proj.{kind}"],
        split(0, QUERIES, KEYS, KEYS, groups=KEY_HEADS),
    ),
    layer("self_attention.q_layernorm.{kind}", "self_attn.q_norm.{kind}"),
    layer("self_attention.k_layernorm.{kind}", "self_attn.k_norm.{kind}"),
    layer("self_attention.linear_proj.{kind}", "self_attn.o_proj.{kind}"),
]
DENSE = [
    *ALL_BUT_MLP,
    layer("mlp.linear_fc1.{kind}", ["mlp.gate_proj.{kind}", "mlp.up_proj.{kind}"], chunk(0)),
    layer("mlp.linear_fc2.{kind}", "mlp.down_proj.{kind}"),
]

FAMILIES = [
    Family(decoders.LLAMA, DENSE, ENGINE_NAMES),
    Family(decoders.MISTRAL, DENSE, ENGINE_NAMES),
    Family(decoders.QWEN2, DENSE, ENGINE_NAMES),
    Family(decoders.QWEN3, DENSE, ENGINE_NAMES),
]

# Flags that change what the model computes and no tensor's shape, with the only value that these families have.
_FIXED = {
    "normalization": "RMSNorm",
    "position_embedding_type": "rope",
    "swiglu": True,
    "rotary_percent": 1.0,
    **dict.fromkeys(("rotary_interleaved", "apply_layernorm_1p", "layernorm_zero_centered_gamma"), False),
    **dict.fromkeys(("apply_residual_connection_post_layernorm", "qk_l2_norm", "use_mup"), False),
}


def _recognises(checkpoint: Checkpoint) -> bool:
    return checkpoint.framework == records.FRAMEWORK


def _confirm(checkpoint: Checkpoint, decoder: Decoder) -> list[str]:
    args = arguments_in(checkpoint.client_state)
    if not args:
        return ["The checkpoint has no `args`, so nothing confirms the config's heads, RoPE and epsilon."]
    if reasons := list(_disagreements(args, decoder.settings)):
        raise decoder.misfit(reasons)
    return []


def _disagreements(args: Mapping[Any, Any], settings: Mapping[str, Any]) -> Iterator[str]:
    """Shapes cannot show these, and a model that gets one wrong loads, and talks nonsense."""
    rope = next(
        (each for key in ("rope_parameters", "rope_scaling") if isinstance(each := settings.get(key), dict)), {}
    )
    kind = rope.get("rope_type") or rope.get("type")
    wanted: dict[str, Any] = {
        **_FIXED,
        "num_attention_heads": settings[HEADS],
        "kv_channels": settings["head_dim"],
        "rotary_base": rope.get("rope_theta") or settings.get("rope_theta") or 10_000,
        "use_rope_scaling": kind == "llama3",
        **dict.fromkeys(("norm_epsilon", "layernorm_epsilon"), settings.get("rms_norm_eps") or 1e-6),
    }
    if args.get("group_query_attention"):
        wanted["num_query_groups"] = settings[KEY_HEADS]
    if kind == "llama3":
        wanted["rope_scaling_factor"] = rope.get("factor")
    for key, value in wanted.items():
        found = plain(args.get(key), budget=20)
        are_numbers = isinstance(found, int | float) and isinstance(value, int | float)
        if found is not None and not (math.isclose(found, value, rel_tol=1e-6) if are_numbers else found == value):
            yield f"the run's {key} is {found!r:.40}, where it needs {value!r:.40}"
    if args.get("swiglu") and settings.get("hidden_act") not in (None, "silu", "swish"):
        yield f"the run has SwiGLU, where it has {settings['hidden_act']!r:.40}"


def _complete(table: Checkpoint, decoder: Decoder) -> Checkpoint:
    """Megatron pads the vocabulary, and may save no output layer if that is tied."""
    tensors, notes = dict(table.tensors), []
    warnings: list[Problem] = []
    if EMBEDDING not in tensors:
        return table
    padded, vocabulary = tensors[EMBEDDING].shape[:1], decoder.size("vocab_size")
    if padded > (vocabulary,):
        notes.append(f"Cut {counted(padded[0] - vocabulary, 'row')} of padding from the vocabulary.")
        warnings += _cut_too_much(padded[0], arguments_in(table.client_state), decoder)
        for name in (EMBEDDING, HEAD):
            if name in tensors and tensors[name].shape[:1] == padded:
                tensors[name] = cutting.narrow(tensors[name], 0, 0, vocabulary)
    if HEAD not in tensors and not decoder.settings.get("tie_word_embeddings"):
        tensors[HEAD] = tensors[EMBEDDING]
        notes.append(f"The run tied its output layer to the embedding, so {HEAD} is a copy of that.")
    return amended(table, tensors, notes, warnings)


def _cut_too_much(padded: int, args: Mapping[Any, Any], decoder: Decoder) -> Iterator[Problem]:
    vocabulary = decoder.size("vocab_size")
    multiple = (integer(args.get("make_vocab_size_divisible_by")) or 0) * parallel_size(args, "tensor")
    is_known_larger = (integer(args.get("vocab_size")) or 0) > vocabulary
    if is_known_larger or (multiple and padded - vocabulary >= multiple):
        message = f"has {vocabulary:,} tokens, and the run's {padded:,} rows are more than those with padding"
        hint = "If the run added tokens, their rows would be cut off: raise `vocab_size` in a copy of the config."
        yield Problem("base-differs", message, str(decoder.config.location), hint)


MEGATRON = Dialect("Megatron", _recognises, FAMILIES, _confirm, _complete)
