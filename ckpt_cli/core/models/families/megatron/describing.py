"""A whole config, from a Megatron run's shapes and settings."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.layouts.megatron.records import EMBEDDING, OUTPUT_LAYER
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.families import decoders, mixtures
from ckpt_cli.core.models.families.decoders import HIDDEN, INNER, KEY_HEADS, LAYERS, Decoder, DecoderType
from ckpt_cli.core.models.families.megatron.rules import ENGINE_NAMES
from ckpt_cli.core.models.families.megatron.settings import RunSettings
from ckpt_cli.core.models.families.megatron.translation import Translation, sizes_of
from ckpt_cli.core.models.families.mixtures import EXPERT_INNER, SHARED_INNER
from ckpt_cli.core.models.mapping.rules import renamed
from ckpt_cli.core.table.checkpoint import Checkpoint

_IN_LAYER = re.compile(r"decoder\.layers\.(\d{1,6})\.(?:self_attention\.|mlp\.)?(.*)")
_NEEDED = ("num_attention_heads", "layernorm_epsilon", "rotary_base", "position_embedding_type", "normalization")
_ROUTING = ("moe_router_topk", "moe_router_pre_softmax")
_YARN_FACTORS = ("yarn_rotary_scaling_factor", "rotary_scaling_factor")
_ROUTER, _SHARED = "router.weight", "shared_experts.linear_fc2.weight"
_EXPERT = "experts.local_experts.0.linear_fc2.weight"


class _Layers:
    """By a tensor's name inside its attention or MLP: its shape, and the layers that have it."""

    def __init__(self, own: Checkpoint) -> None:
        self.shapes: dict[str, Shape] = {}
        self.holders: dict[str, set[int]] = {}
        for old, (name, _) in renamed(own.tensors, ENGINE_NAMES, "load").items():
            if match := _IN_LAYER.fullmatch(name):
                self.shapes[match[2]] = own.tensors[old].shape
                self.holders.setdefault(match[2], set()).add(int(match[1]))
        self.count = max(map(max, self.holders.values()), default=-1) + 1

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def size(self, name: str, dim: int) -> int | None:
        return shape[dim] if (shape := self.shapes.get(name)) else None

    def without(self, name: str) -> list[int]:
        return [index for index in range(self.count) if index not in self.holders.get(name, ())]


def described(own: Checkpoint) -> dict[str, Any] | None:
    """`own` has the names that the rules have. None if the run did not record all that a config must say."""
    run, layers, embedding = RunSettings(own), _Layers(own), own.tensors.get(EMBEDDING)
    needed = (*_NEEDED, *(_ROUTING if _ROUTER in layers else ()))
    if embedding is None or len(embedding.shape) != 2 or any(run.get(key) is None for key in needed):
        return None
    if run.get("position_embedding_type") == "yarn" and not any(map(run.get, _YARN_FACTORS)):
        return None
    kind, head = _type_of(layers, run), own.tensors.get(OUTPUT_LAYER)
    heads = run.count("num_attention_heads") or 1
    settings: dict[str, Any] = {
        "architectures": [kind.class_name],
        "model_type": kind.model_type,
        # The rows of padding stay, since the run's softmax had them.
        "vocab_size": embedding.shape[0],
        HIDDEN: embedding.shape[1],
        LAYERS: layers.count,
        KEY_HEADS: heads,
        **({} if kind.has_latent_attention else {"head_dim": embedding.shape[1] // heads}),
        **{theirs: run.get(name) for name, theirs in sizes_of(kind).items() if run.get(name)},
        "tie_word_embeddings": head is None or head.tied_to is not None,
        **({"max_position_embeddings": length} if type(length := run.get("seq_length")) is int else {}),
        **_shown_by(layers, kind),
    }
    translation = Translation(run, Decoder(kind, ModelConfig(own.location, settings), "Megatron"))
    return settings | translation.wanted | {"rope_parameters": translation.rope.parameters}


def _type_of(layers: _Layers, run: RunSettings) -> DecoderType:
    has_experts, has_head_norms = _ROUTER in layers, "q_layernorm.weight" in layers
    if "linear_kv_up_proj.weight" in layers:
        return mixtures.DEEPSEEK_V3
    if "core_attention.softmax_offset" in layers:
        return mixtures.GPT_OSS
    if "A_log" in layers:  # Qwen3-Next and Qwen3.5 compute the same, and the first allows more
        return mixtures.QWEN3_NEXT if has_experts else mixtures.QWEN3_5
    if _SHARED in layers:
        return mixtures.QWEN2_MOE
    if has_experts:
        return mixtures.QWEN3_MOE if has_head_norms else mixtures.MIXTRAL
    if has_head_norms:
        return decoders.QWEN3
    if "linear_qkv.bias" in layers and "linear_proj.bias" not in layers:
        return decoders.QWEN2
    return decoders.MISTRAL if run.get("window_size") else decoders.LLAMA


def _shown_by(layers: _Layers, kind: DecoderType) -> Mapping[str, Any]:
    """The settings of this type that shapes show."""
    dense, expert = layers.size("linear_fc2.weight", -1), layers.size(_EXPERT, -1)
    shared, dense_layers = layers.size(_SHARED, -1), layers.without(_ROUTER)
    found: dict[str, Any] = {
        INNER: dense or expert,
        EXPERT_INNER: expert,
        SHARED_INNER: shared,
        "n_shared_experts": shared and expert and shared // expert,
        "attention_bias": "linear_proj.bias" in layers,
        "qkv_bias": "linear_qkv.bias" in layers,
        "mlp_bias": "linear_fc2.bias" in layers,
        "q_lora_rank": layers.size("linear_q_down_proj.weight", 0),
        "kv_lora_rank": layers.size("linear_kv_up_proj.weight", -1),
        "linear_conv_kernel_dim": layers.size("conv1d.weight", -1),
        "first_k_dense_replace": len(dense_layers),
        "decoder_sparse_step": 1,
    }
    formulas = " ".join(word for each in kind.layer for word in (*each.shape, str(each.bias))).split()
    settings = {key: each for key, each in found.items() if key in formulas or key in kind.defaults}
    settings = {key: each for key, each in settings.items() if each is not None or key == "q_lora_rank"}
    if _ROUTER in layers:
        settings[kind.experts_key] = layers.size(_ROUTER, 0)
    if "decoder_sparse_step" in settings:
        settings["mlp_only_layers"] = dense_layers
    if "A_log" in layers:
        full = layers.without("A_log")
        settings["layer_types"] = [f"{'full' if each in full else 'linear'}_attention" for each in range(layers.count)]
    return settings
