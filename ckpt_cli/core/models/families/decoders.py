"""The language models of transformers that families map to: the tensors that a config calls for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import compress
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
LAYERS, EXPERTS = "num_hidden_layers", "num_local_experts"

Settings = Mapping[str, Any]
LayerTest = Callable[[Settings, int], bool]


class Weight(NamedTuple):
    name: str
    """Within a layer."""
    shape: Sequence[str]
    """Each size is a formula of settings."""
    bias: bool | str = False
    """Whether its module has a bias, or the setting that says so."""
    is_in: LayerTest | None = None
    """Whether the layer of this number has it. None if all have."""


class Window(Enum):
    """How a config says that attention sees only so many tokens."""

    ALL_LAYERS = "`sliding_window`"
    SWITCHED = "`use_sliding_window` too"
    BY_LAYER = "`layer_types` too"
    SWITCHED_BY_LAYER = "all three"


@dataclass(frozen=True)
class DecoderType:
    model_type: str
    layer: Sequence[Weight]
    defaults: Settings = field(default_factory=dict)
    """What transformers takes for a setting that the config leaves out."""
    class_name: str = ""
    experts_key: str = EXPERTS
    """What its releases call `EXPERTS`."""
    window: Window | None = None
    has_centred_norms: bool = False
    """Its norms multiply by one plus their weight."""
    inside: str | None = None
    """The type of the model that also sees images, and whose `text_config` is of this type."""

    @property
    def has_latent_attention(self) -> bool:
        return "kv_lora_rank" in self.defaults


def where(test: LayerTest, weights: Sequence[Weight], otherwise: Sequence[Weight] = ()) -> list[Weight]:
    return [
        *(each._replace(is_in=test) for each in weights),
        *(each._replace(is_in=lambda settings, layer: not test(settings, layer)) for each in otherwise),
    ]


def attention(bias: bool | str = False, output_bias: bool | str = False) -> list[Weight]:
    return [
        Weight("self_attn.q_proj.weight", (QUERIES, HIDDEN), bias),
        Weight("self_attn.k_proj.weight", (KEYS, HIDDEN), bias),
        Weight("self_attn.v_proj.weight", (KEYS, HIDDEN), bias),
        Weight("self_attn.o_proj.weight", (HIDDEN, QUERIES), output_bias),
    ]


def gated_mlp(bias: bool | str = False, module: str = "mlp", inner: str = INNER) -> list[Weight]:
    return [
        Weight(f"{module}.gate_proj.weight", (inner, HIDDEN), bias),
        Weight(f"{module}.up_proj.weight", (inner, HIDDEN), bias),
        Weight(f"{module}.down_proj.weight", (HIDDEN, inner), bias),
    ]


NORMS = [Weight("input_layernorm.weight", (HIDDEN,)), Weight("post_attention_layernorm.weight", (HIDDEN,))]
HEAD_NORMS = [Weight("self_attn.q_norm.weight", ("head_dim",)), Weight("self_attn.k_norm.weight", ("head_dim",))]

USUAL = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4}
QWEN_WINDOW = {"use_sliding_window": False, "sliding_window": 4096}

LLAMA = DecoderType(
    "llama", [*attention("attention_bias", "attention_bias"), *gated_mlp("mlp_bias"), *NORMS], {}, "LlamaForCausalLM"
)
MISTRAL = DecoderType(
    "mistral",
    [*attention(), *gated_mlp(), *NORMS],
    {KEY_HEADS: 8, "sliding_window": 4096},
    "MistralForCausalLM",
    window=Window.ALL_LAYERS,
)
QWEN2 = DecoderType(
    "qwen2",
    [*attention(bias=True), *gated_mlp(), *NORMS],
    {KEY_HEADS: 32, **QWEN_WINDOW},
    "Qwen2ForCausalLM",
    window=Window.SWITCHED_BY_LAYER,
)
QWEN3 = DecoderType(
    "qwen3",
    [*attention("attention_bias", "attention_bias"), *gated_mlp(), *HEAD_NORMS, *NORMS],
    {KEY_HEADS: 32, "head_dim": 128, **QWEN_WINDOW},
    "Qwen3ForCausalLM",
    window=Window.SWITCHED_BY_LAYER,
)


class Decoder:
    """One model of a type, as a config sizes it. `trainer` is whose model the config should describe."""

    def __init__(self, decoder_type: DecoderType, config: ModelConfig, trainer: str) -> None:
        self.type, self.config, self.trainer = decoder_type, config, trainer
        self.settings: dict[str, Any] = {**USUAL, **decoder_type.defaults, **config.settings}
        if decoder_type.experts_key in config.settings:
            self.settings[EXPERTS] = config.settings[decoder_type.experts_key]
        if self.settings.get(KEY_HEADS) is None:
            self.settings[KEY_HEADS] = self.size(HEADS)
        if self.settings.get("head_dim") is None:
            self.settings["head_dim"] = self.size(HIDDEN) // self.size(HEADS)
        self.shapes = self._shapes()
        if self.size(HEADS) % self.size(KEY_HEADS):
            raise self.misfit([f"its {self.size(HEADS)} heads do not divide into {self.size(KEY_HEADS)} groups"])

    def size(self, formula: str) -> int:
        for key in factors(formula):
            size = self.settings.get(key)
            if not key.isdigit() and (type(size) is not int or size < 1):
                raise CkptError("bad-config", f"its {key} is {size!r:.40}; expected a count", self.config.location)
        return size_of(formula, self.settings)

    def misfit(self, reasons: Sequence[str], assignment: str | None = None) -> CkptError:
        message = f"is not the config of this {self.trainer} model: {'; '.join(reasons)}"
        hint = "Give --base the folder of the model that was trained, or one with a config.json that describes it."
        hint += f" If it is that one, an export needs --set {assignment}." if assignment else ""
        return CkptError("base-differs", message, self.config.location, hint)

    def _shapes(self) -> dict[str, Shape]:
        count = self.size(LAYERS)
        limits.enforce(count, limits.TENSOR_COUNT // 10, "its number of layers", self.config.location)
        kinds: dict[tuple[bool, ...], dict[str, Shape]] = {}
        layers = {}
        for index in range(count):
            if (kind := self._kind_of(index)) not in kinds:
                kinds[kind] = self._layer(compress(self.type.layer, kind))
            layers.update({LAYER.format(layer=index) + name: shape for name, shape in kinds[kind].items()})
        table = (self.size("vocab_size"), self.size(HIDDEN))
        return {EMBEDDING: table, **layers, FINAL_NORM: table[1:], HEAD: table}

    def _kind_of(self, index: int) -> tuple[bool, ...]:
        try:
            return tuple(each.is_in is None or each.is_in(self.settings, index) for each in self.type.layer)
        except (TypeError, LookupError, ZeroDivisionError):
            raise CkptError(
                "bad-config", f"does not say of which kind layer {index} is", self.config.location
            ) from None

    def _layer(self, weights: Iterable[Weight]) -> dict[str, Shape]:
        layer: dict[str, Shape] = {}
        for name, sizes, bias, _ in weights:
            layer[name] = tuple(map(self.size, sizes))
            has_bias = self.settings.get(bias) if isinstance(bias, str) else bias
            if has_bias:
                layer[name.removesuffix("weight") + "bias"] = layer[name][:1]
        return layer
