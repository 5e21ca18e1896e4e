"""The layers that predict further tokens. transformers does without them, and servers draft tokens with them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from ckpt_cli.core.layouts.megatron import records
from ckpt_cli.core.models.families.decoders import LAYERS, Decoder
from ckpt_cli.core.models.families.megatron.rules import gated_mlp
from ckpt_cli.core.models.mapping.declare import rule
from ckpt_cli.core.models.mapping.rules import Rule
from ckpt_cli.core.table.checkpoint import Tensor

PREFIX = "mtp.layers."
_INSIDE = re.compile(r"mtp\.layers\.(\d{1,6})\.(?:(?:mtp_model_layer|transformer_layer)\.(?:layers\.[01]\.)?)?")
_MAPPED = re.compile(r"model\.layers\.(\d+)\.")
_AS_LAYERS = {"eh_proj": "eh_proj", "enorm": "enorm", "hnorm": "hnorm", "final_layernorm": "shared_head.norm"}
_APART = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "final_layernorm": "norm"}


def as_decoder_layers(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """So that the family's rules apply to them."""
    return {_INSIDE.sub(r"decoder.layers.\1.", name, 1): each for name, each in tensors.items()}


def rules_of(decoder: Decoder) -> list[Rule] | None:
    """For what the family's rules lack. None if its releases have no such layers."""
    if decoder.type.has_latent_attention:
        names = _AS_LAYERS.items()
        return [rule(f"decoder.layers.{{n}}.{own}.weight", f"model.layers.{{n}}.{new}.weight") for own, new in names]
    if not decoder.type.has_centred_norms:
        return None
    # transformers does not unfuse the experts of a layer that it does not have.
    experts = gated_mlp("mlp.experts.local_experts.{expert}", "mlp.experts.{expert}")
    return [*experts, *(rule(f"decoder.layers.0.{own}.weight", f"mtp.{new}.weight") for own, new in _APART.items())]


def as_released(mapped: Mapping[str, Tensor], tables: Mapping[str, Tensor], decoder: Decoder) -> dict[str, Tensor]:
    """Qwen keeps them apart. DeepSeek counts them on from its layers, each with the embedding and the output layer."""
    if decoder.type.has_centred_norms:
        return {_MAPPED.sub(r"mtp.layers.\1.", name, 1): each for name, each in mapped.items()}
    found = {}
    for name, tensor in mapped.items():
        match = _MAPPED.match(name)
        assert match is not None
        layer = f"model.layers.{decoder.size(LAYERS) + int(match[1])}."
        found[layer + name[match.end() :]] = tensor
        for own, new in ((records.EMBEDDING, "embed_tokens"), (records.OUTPUT_LAYER, "shared_head.head")):
            if table := tables.get(own, tables.get(records.EMBEDDING)):
                found[f"{layer}{new}.weight"] = replace(table, tied_to=None)
    return found


def count_in(names: Mapping[str, object]) -> int:
    return len({match[1] for name in names if (match := _INSIDE.search(name))})
