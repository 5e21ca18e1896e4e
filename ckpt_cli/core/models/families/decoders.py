"""The language models of transformers that families map to: the tensors that a config calls for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckpt_cli.core import limits
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.mapping.operations import factors, size_of

EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
LAYER = "model.layers.{layer}."
HEADS, KEY_HEADS, HIDDEN, INNER = "num_attention_heads", "num_key_value_heads", "hidden_size", "intermediate_size"
QUERIES, KEYS = f"{HEADS} * head_dim", f"{KEY_HEADS} * head_dim"


class Weight(NamedTuple):
    name: str
    """Within a layer."""
    shape: Sequence[str]
    """Each size is a formula of settings."""
    bias: bool | str = False
    """Whether its module has a bias, or the setting that says so."""


@dataclass(frozen=True)
class DecoderType:
    model_type: str
    layer: Sequence[Weight]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What transformers takes for a setting that the config leaves out."""


def attention(bias: bool | str = False, output_bias: bool | str = False) -> list[Weight]:
    return [
        Weight("self_attn.q_proj.weight", (QUERIES, HIDDEN), bias),
        Weight("self_attn.k_proj.weight", (KEYS, HIDDEN), bias),
        Weight("self_attn.v_proj.weight", (KEYS, HIDDEN), bias),
        Weight("self_attn.o_proj.weight", (HIDDEN, QUERIES), output_bias),
    ]


def gated_mlp(bias: bool | str = False) -> list[Weight]:
    return [
        Weight("mlp.gate_proj.weight", (INNER, HIDDEN), bias),
        Weight("mlp.up_proj.weight", (INNER, HIDDEN), bias),
        Weight("mlp.down_proj.weight", (HIDDEN, INNER), bias),
    ]


NORMS = [Weight("input_layernorm.weight", (HIDDEN,)), Weight("post_attention_layernorm.weight", (HIDDEN,))]
HEAD_NORMS = [Weight("self_attn.q_norm.weight", ("head_dim",)), Weight("self_attn.k_norm.weight", ("head_dim",))]

LLAMA = DecoderType("llama", [*attention("attention_bias", "attention_bias"), *gated_mlp("mlp_bias"), *NORMS])
MISTRAL = DecoderType("mistral", [*attention(), *gated_mlp(), *NORMS], {KEY_HEADS: 8})
QWEN2 = DecoderType("qwen2", [*attention(bias=True), *gated_mlp(), *NORMS], {KEY_HEADS: 32})
QWEN3 = DecoderType(
    "qwen3",
    [*attention("attention_bias", "attention_bias"), *gated_mlp(), *HEAD_NORMS, *NORMS],
    {KEY_HEADS: 32, "head_dim": 128},
)


class Decoder:
    """One model of a type, as a config sizes it. `trainer` is whose model the config should describe."""

    def __init__(self, decoder_type: DecoderType, config: ModelConfig, trainer: str) -> None:
        self.config, self.trainer = config, trainer
        self.settings: dict[str, Any] = {**decoder_type.defaults, **config.settings}
        if self.settings.get(KEY_HEADS) is None:
            self.settings[KEY_HEADS] = self.size(HEADS)
        if self.settings.get("head_dim") is None:
            self.settings["head_dim"] = self.size(HIDDEN) // self.size(HEADS)
        self.shapes = self._shapes(decoder_type.layer)
        if self.size(HEADS) % self.size(KEY_HEADS):
            raise self.misfit([f"its {self.size(HEADS)} heads do not divide into {self.size(KEY_HEADS)} groups"])

    def size(self, formula: str) -> int:
        for key in factors(formula):
            size = self.settings.get(key)
            if not key.isdigit() and (type(size) is not int or size < 1):
                raise CkptError("bad-config", f"its {key} is {size!r:.40}; expected a count", self.config.location)
        return size_of(formula, self.settings)

    def misfit(self, reasons: Sequence[str]) -> CkptError:
        message = f"is not the config of this {self.trainer} model: {'; '.join(reasons)}"
        hint = "Give --base the folder of the model that was trained, or one with a config.json that describes it."
        return CkptError("base-differs", message, self.config.location, hint)

    def _shapes(self, weights: Sequence[Weight]) -> dict[str, Shape]:
        count = self.size("num_hidden_layers")
        limits.enforce(count, limits.TENSOR_COUNT // 10, "its number of layers", self.config.location)
        layer: dict[str, Shape] = {}
        for name, sizes, bias in weights:
            layer[name] = tuple(map(self.size, sizes))
            has_bias = self.settings.get(bias) if isinstance(bias, str) else bias
            if has_bias:
                layer[name.removesuffix("weight") + "bias"] = layer[name][:1]
        layers = {LAYER.format(layer=index) + name: shape for index in range(count) for name, shape in layer.items()}
        table = (self.size("vocab_size"), self.size(HIDDEN))
        return {EMBEDDING: table, **layers, FINAL_NORM: table[1:], HEAD: table}
