"""megatron-core's GPTModel as a model of transformers."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ckpt_cli.core.containers.plain import integer, plain
from ckpt_cli.core.errors import Problem
from ckpt_cli.core.formatting import counted
from ckpt_cli.core.layouts.megatron import records
from ckpt_cli.core.layouts.megatron.records import arguments_in, parallel_size
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.families.decoder import EMBEDDING, HEAD, Decoder, gate_and_up, rows
from ckpt_cli.core.table.checkpoint import Checkpoint, Tensor, amended

_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.*?)[._](weight|bias)")
_OUTSIDE = {
    records.EMBEDDING: EMBEDDING,
    records.OUTPUT_LAYER: HEAD,
    "decoder.final_layernorm.weight": "model.norm.weight",
}
_MODULES = {
    # Transformer Engine keeps a norm inside the layer that follows it.
    **dict.fromkeys(("input_layernorm", "self_attention.linear_qkv.layer_norm"), "input_layernorm"),
    **dict.fromkeys(("pre_mlp_layernorm", "mlp.linear_fc1.layer_norm"), "post_attention_layernorm"),
    "self_attention.q_layernorm": "self_attn.q_norm",
    "self_attention.k_layernorm": "self_attn.k_norm",
    "self_attention.linear_proj": "self_attn.o_proj",
    "mlp.linear_fc2": "mlp.down_proj",
}
# Flags that change what the model computes and no tensor's shape, with the only value that these families have.
_FIXED = {
    "normalization": "RMSNorm",
    "position_embedding_type": "rope",
    "swiglu": True,
    "rotary_percent": 1.0,
    **dict.fromkeys(("rotary_interleaved", "apply_layernorm_1p", "layernorm_zero_centered_gamma"), False),
    **dict.fromkeys(("apply_residual_connection_post_layernorm", "qk_l2_norm", "use_mup"), False),
}


def from_megatron(checkpoint: Checkpoint, config: ModelConfig) -> Checkpoint:
    model = Decoder(config, "Megatron", ("llama", "mistral", "qwen2", "qwen3"))
    args = arguments_in(checkpoint.client_state)
    if reasons := list(_disagreements(args, model)):
        raise model.misfit(reasons)
    tensors = dict(each for name, tensor in checkpoint.tensors.items() for each in _renamed(name, tensor, model))
    padded = tensors[EMBEDDING].shape[0] if EMBEDDING in tensors else 0
    notes = []
    if padded > model.vocabulary:
        notes.append(f"Cut {counted(padded - model.vocabulary, 'row')} of padding from the vocabulary.")
        cut = [name for name in (EMBEDDING, HEAD) if name in tensors and tensors[name].shape[0] == padded]
        tensors |= {name: rows(tensors[name], [(0, model.vocabulary)]) for name in cut}
    if HEAD not in tensors and EMBEDDING in tensors and not model.setting("tie_word_embeddings"):
        tensors[HEAD] = tensors[EMBEDDING]
        notes.append(f"The run tied its output layer to the embedding, so {HEAD} is a copy of that.")
    if not args:
        notes.append("The checkpoint has no `args`, so nothing confirms the config's heads, RoPE and epsilon.")
    return amended(model.finished(checkpoint, tensors, notes), warnings=list(_cut_too_much(padded, args, model)))


def _renamed(name: str, tensor: Tensor, model: Decoder) -> Iterator[tuple[str, Tensor]]:
    match = _LAYER.fullmatch(name)
    layer, module, kind = (f"model.layers.{match[1]}", match[2], match[3]) if match else ("", "", "")
    if module == "self_attention.linear_qkv":
        parts = model.queries_keys_values(name, tensor)
        yield from ((f"{layer}.self_attn.{part}_proj.{kind}", each) for part, each in parts.items())
    elif module == "mlp.linear_fc1":
        yield from ((f"{layer}.mlp.{part}_proj.{kind}", each) for part, each in gate_and_up(tensor).items())
    else:
        yield f"{layer}.{_MODULES[module]}.{kind}" if module in _MODULES else _OUTSIDE.get(name, name), tensor


def _disagreements(args: Mapping[Any, Any], model: Decoder) -> Iterator[str]:
    """Shapes cannot show these, and a model that gets one wrong loads, and talks nonsense."""
    rope = next(
        (each for key in ("rope_parameters", "rope_scaling") if isinstance(each := model.setting(key), dict)), {}
    )
    kind = rope.get("rope_type") or rope.get("type")
    wanted: dict[str, Any] = {
        **_FIXED,
        "num_attention_heads": model.heads,
        "kv_channels": model.head_size,
        "rotary_base": rope.get("rope_theta") or model.setting("rope_theta") or 10_000,
        "use_rope_scaling": kind == "llama3",
        **dict.fromkeys(("norm_epsilon", "layernorm_epsilon"), model.setting("rms_norm_eps") or 1e-6),
    }
    wanted |= {"num_query_groups": model.groups} if args.get("group_query_attention") else {}
    wanted |= {"rope_scaling_factor": rope.get("factor")} if kind == "llama3" else {}
    for key, value in wanted.items():
        found = plain(args.get(key), budget=20)
        are_numbers = isinstance(found, int | float) and isinstance(value, int | float)
        if found is not None and not (math.isclose(found, value, rel_tol=1e-6) if are_numbers else found == value):
            yield f"the run's {key} is {found!r:.40}, where it needs {value!r:.40}"
    if args.get("swiglu") and model.setting("hidden_act") not in (None, "silu", "swish"):
        yield f"the run has SwiGLU, where it has {model.setting('hidden_act')!r:.40}"


def _cut_too_much(padded: int, args: Mapping[Any, Any], model: Decoder) -> Iterator[Problem]:
    multiple = (integer(args.get("make_vocab_size_divisible_by")) or 0) * parallel_size(args, "tensor")
    is_known_larger = (integer(args.get("vocab_size")) or 0) > model.vocabulary
    if padded > model.vocabulary and (is_known_larger or (multiple and padded - model.vocabulary >= multiple)):
        message = f"has {model.vocabulary:,} tokens, and the run's {padded:,} rows are more than those with padding"
        hint = "If the run added tokens, their rows would be cut off: raise `vocab_size` in a copy of the config."
        yield Problem("base-differs", message, str(model.config.location), hint)
