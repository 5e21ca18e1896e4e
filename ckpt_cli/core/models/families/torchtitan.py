"""torchtitan's Llama and Qwen3. Its 0.4 fuses what 0.2 saves apart."""

from __future__ import annotations

from functools import partial

from ckpt_cli.core.models.families import decoders
from ckpt_cli.core.models.families.decoders import HEADS, KEY_HEADS, KEYS, QUERIES, Decoder
from ckpt_cli.core.models.families.family import Dialect, Family, Verdict
from ckpt_cli.core.models.mapping.declare import rope, rule, split, unbind
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.table.select import without
from ckpt_cli.core.trainers.torchtitan import has_own_names

layer = partial(rule, below=("layers.{layer}.", decoders.LAYER))

_Q, _K, _V = (f"self_attn.{part}_proj.weight" for part in "qkv")
_FUSED_QKV = "attention.qkv_linear.wqkv.weight"  # other programs' `attention.wqkv` is not in the order of groups
_BY_GROUPS = split(0, QUERIES, KEYS, KEYS, groups=KEY_HEADS)
_RULES = [
    rule("tok_embeddings.weight", decoders.EMBEDDING),
    rule("norm.weight", decoders.FINAL_NORM),
    rule("output.weight", decoders.HEAD),
    layer("attention.wv.weight", _V),
    layer("attention.wo.weight", "self_attn.o_proj.weight"),
    layer("attention.q_norm.weight", "self_attn.q_norm.weight"),
    layer("attention.k_norm.weight", "self_attn.k_norm.weight"),
    layer("feed_forward.w1.weight", "mlp.gate_proj.weight"),
    layer("feed_forward.w3.weight", "mlp.up_proj.weight"),
    layer("feed_forward.w2.weight", "mlp.down_proj.weight"),
    layer("attention_norm.weight", "input_layernorm.weight"),
    layer("ffn_norm.weight", "post_attention_layernorm.weight"),
]
_VARIANTS = [
    *(rule(f"{{path}}.qkv_linear.w{part}.weight", f"{{path}}.w{part}.weight") for part in "qkv"),
    layer("feed_forward.w13.weight", ["mlp.gate_proj.weight", "mlp.up_proj.weight"], unbind(0)),
]

FAMILIES = [
    Family(
        decoders.LLAMA,
        [*_RULES, layer("attention.wq.weight", _Q, rope(HEADS)), layer("attention.wk.weight", _K, rope(KEY_HEADS))],
        [*_VARIANTS, layer(_FUSED_QKV, [_Q, _K, _V], _BY_GROUPS, rope(HEADS, KEY_HEADS, None))],
    ),
    Family(
        decoders.QWEN3,
        [*_RULES, layer("attention.wq.weight", _Q), layer("attention.wk.weight", _K)],
        [*_VARIANTS, layer(_FUSED_QKV, [_Q, _K, _V], _BY_GROUPS)],
    ),
]


class TorchtitanNames(Dialect):
    def recognises(self, checkpoint: Checkpoint) -> bool:
        return has_own_names(checkpoint)

    def own(self, checkpoint: Checkpoint) -> Checkpoint:
        return without(checkpoint, {"freqs_cis", "rope_cache"})  # the model makes these for itself

    def confirm(self, checkpoint: Checkpoint, decoder: Decoder) -> Verdict:
        return Verdict(
            notes=["torchtitan saves no settings, so nothing confirms the config's heads, RoPE and epsilon."]
        )


TORCHTITAN = TorchtitanNames("torchtitan", FAMILIES)
