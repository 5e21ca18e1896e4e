"""torchtitan's Llama and Qwen3 as models of transformers. Its 0.4 fuses what 0.2 saves apart."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from ckpt_cli.core.data.tiles import strided
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.families.decoder import EMBEDDING, HEAD, Decoder, gate_and_up, rearranged
from ckpt_cli.core.table.checkpoint import Checkpoint, Tensor

_LAYER = re.compile(r"layers\.(\d+)\.(.*)\.weight")
_OUTSIDE = {"tok_embeddings.weight": EMBEDDING, "norm.weight": "model.norm.weight", "output.weight": HEAD}
_MODULES = {
    **{f"attention.w{part}": f"self_attn.{part}_proj" for part in "qkvo"},
    **{f"attention.qkv_linear.w{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attention.{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w3": "mlp.up_proj",
    "feed_forward.w2": "mlp.down_proj",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
_ROPE_TABLES = ("freqs_cis", "rope_cache")


def from_torchtitan(checkpoint: Checkpoint, config: ModelConfig) -> Checkpoint:
    model = Decoder(config, "torchtitan", ("llama", "qwen3"))
    own = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in _ROPE_TABLES}
    tensors = dict(each for name, tensor in own.items() for each in _renamed(name, tensor, model))
    for name, tensor in tensors.items() if model.family == "llama" else ():
        if name.endswith(("q_proj.weight", "k_proj.weight")) and tensor.shape[0] % model.head_size == 0:
            tensors[name] = _unpaired(tensor, model.head_size)
    note = "torchtitan saves no settings, so nothing confirms the config's heads, RoPE and epsilon."
    return model.finished(checkpoint, tensors, [note])


def _renamed(name: str, tensor: Tensor, model: Decoder) -> Iterator[tuple[str, Tensor]]:
    match = _LAYER.fullmatch(name)
    layer, module = (f"model.layers.{match[1]}", match[2]) if match else ("", "")
    if module == "attention.qkv_linear.wqkv":  # other programs' `attention.wqkv` is not in the order of groups
        parts = model.queries_keys_values(name, tensor)
        yield from ((f"{layer}.self_attn.{part}_proj.weight", each) for part, each in parts.items())
    elif module == "feed_forward.w13" and len(tensor.shape) == 3 and tensor.shape[0] == 2:
        parts = gate_and_up(replace(tensor, shape=(2 * tensor.shape[1], tensor.shape[2])))
        yield from ((f"{layer}.mlp.{part}_proj.weight", each) for part, each in parts.items())
    else:
        yield f"{layer}.{_MODULES[module]}.weight" if module in _MODULES else _OUTSIDE.get(name, name), tensor


def _unpaired(tensor: Tensor, head_size: int) -> Tensor:
    """torchtitan's Llama rotates neighbouring rows of a head together. transformers pairs the head's two halves."""
    heads, width = tensor.shape[0] // head_size, tensor.numel // tensor.shape[0]
    shape, strides = (heads, 2, head_size // 2, width), (head_size * width, width, 2 * width, 1)
    return rearranged(tensor, tensor.shape, lambda data: strided(data, 0, shape, strides))
