"""torchtune's Llama, Mistral and Qwen2, as its distributed checkpoints and its own files have them."""

from __future__ import annotations

import re
from functools import partial

from ckpt_cli.core.models.families import decoders
from ckpt_cli.core.models.families.decoders import HEADS, KEY_HEADS, Decoder
from ckpt_cli.core.models.families.family import ConfigVerdict, Family
from ckpt_cli.core.models.families.flat import EMBEDDING, FlatDialect
from ckpt_cli.core.models.mapping.declare import rope, rule
from ckpt_cli.core.table.checkpoint import Checkpoint

layer = partial(rule, below=("layers.{layer}.", decoders.LAYER))

_FACTOR = re.compile(r"layers\.\d+\.(attn\.(q|k|v|output)_proj|mlp\.w[123])\.lora_a\.weight")
_SHARED_BY_ALL = [
    rule(EMBEDDING, decoders.EMBEDDING),
    rule("norm.scale", decoders.FINAL_NORM),
    rule("output.weight", decoders.HEAD),
    layer("attn.v_proj.{kind}", "self_attn.v_proj.{kind}"),
    layer("attn.output_proj.weight", "self_attn.o_proj.weight"),
    layer("mlp.w1.weight", "mlp.gate_proj.weight"),
    layer("mlp.w3.weight", "mlp.up_proj.weight"),
    layer("mlp.w2.weight", "mlp.down_proj.weight"),
    layer("sa_norm.scale", "input_layernorm.weight"),
    layer("mlp_norm.scale", "post_attention_layernorm.weight"),
]
_LLAMA = [
    *_SHARED_BY_ALL,
    layer("attn.q_proj.weight", "self_attn.q_proj.weight", rope(HEADS)),
    layer("attn.k_proj.weight", "self_attn.k_proj.weight", rope(KEY_HEADS)),
]
# Its Qwen2 rotates halves, as transformers does.
_QWEN2 = [*_SHARED_BY_ALL, *(layer(f"attn.{part}_proj.{{kind}}", f"self_attn.{part}_proj.{{kind}}") for part in "qk")]

FAMILIES = [Family(decoders.LLAMA, _LLAMA), Family(decoders.MISTRAL, _LLAMA), Family(decoders.QWEN2, _QWEN2)]


class TorchtuneNames(FlatDialect):
    def recognises(self, checkpoint: Checkpoint) -> bool:
        """Also an adapter alone, whose rows are in the same order as its model's."""
        return super().recognises(checkpoint) or any(map(_FACTOR.fullmatch, checkpoint.entries))

    def confirm(self, checkpoint: Checkpoint, decoder: Decoder) -> ConfigVerdict:
        return ConfigVerdict(
            notes=["torchtune saves no settings, so nothing confirms the config's heads, RoPE and epsilon."]
        )


TORCHTUNE = TorchtuneNames("torchtune", FAMILIES, ["layers.0.sa_norm.scale"])
