"""A model of a family that llama.cpp runs: its settings with their defaults, and its tensors under GGUF's names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.gguf.families import FAMILIES, TEXT_MODELS, GgufFamily
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.families.decoders import HEADS, HIDDEN, INNER, KEY_HEADS, Decoder
from ckpt_cli.core.models.hub_names import to_state_dict
from ckpt_cli.core.models.hub_names.fitting import is_old_buffer, is_value_head
from ckpt_cli.core.models.mapping.mapper import Mapper, unmapped
from ckpt_cli.core.table.checkpoint import Checkpoint, Tensor, amended
from ckpt_cli.core.table.keys import rekeyed

SIZES = {
    "block_count": "num_hidden_layers",
    "embedding_length": HIDDEN,
    "feed_forward_length": INNER,
    "attention.head_count": HEADS,
    "attention.head_count_kv": KEY_HEADS,
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "vocab_size": "vocab_size",
}
"""Keys below the architecture's name, each with its setting in transformers."""
_CONSTANTS = {"rope.freq_base": "rope_theta", "attention.layer_norm_rms_epsilon": "rms_norm_eps"}
_VISION = ("model.vision_tower.", "model.multi_modal_projector.")
# The first is transformers 5's, and the others are those of the releases.
_TEXT_PREFIXES = {"model.language_model.": "model.", "language_model.": ""}


@dataclass(frozen=True)
class TextModel:
    family: GgufFamily
    decoder: Decoder

    @property
    def settings(self) -> Mapping[str, Any]:
        return self.decoder.settings

    @property
    def defaults(self) -> Mapping[str, Any]:
        return {**self.family.decoder_type.defaults, **self.family.defaults}

    @property
    def is_tied(self) -> bool:
        return bool(self.settings.get("tie_word_embeddings"))

    def number(self, key: str, within: Mapping[str, Any] | None = None) -> float:
        value = (self.settings if within is None else within).get(key)
        if type(value) not in (int, float) or not 0 < float(str(value)) < 1e38:
            message = f"its {key} is {value!r:.40}; expected a positive number"
            raise CkptError("bad-config", message, self.decoder.config.location)
        return float(str(value))

    def count(self, key: str, within: Mapping[str, Any] | None = None) -> int:
        value = self.number(key, within)
        if not value.is_integer() or value >= 2**32:
            raise CkptError("bad-config", f"its {key} is {value:g}; expected a count", self.decoder.config.location)
        return int(value)

    def own_tensors(self, table: Checkpoint) -> Checkpoint:
        """Under transformers' in-memory names for a text model, without what the text model does not load."""
        table = to_state_dict(table, self.decoder.config)
        vision = [name for name in table.entries if name.startswith(_VISION)]
        unused = {name for name, entry in table.entries.items() if is_old_buffer(name, entry) or is_value_head(name)}
        unused.update(vision)
        notes = [f"Left out the vision model, so it reads only text: {folded_text(vision, 1)}."] if vision else []
        return amended(table, rekeyed(table.entries, lambda name: None if name in unused else text_name(name)), notes)

    def mapped(self, table: Checkpoint) -> Checkpoint:
        """Under llama.cpp's names. A tensor that no rule places keeps its name."""

        def misfit(reason: str, names: Sequence[str]) -> CkptError:
            return self.decoder.misfit([f"in {folded_text(names, 4)}, {reason}"])

        # Ties, copies and moments have no place in the file, and a rule that adds to the weights would not fit them.
        bare = {name: Tensor(each.shape, each.data, each.role) for name, each in table.tensors.items()}
        table = amended(table, {**table.entries, **bare})
        mapper = Mapper(table, "save", self.settings, partial(unmapped, table, "llama.cpp's", ""), misfit)
        mapper.add_by_rules(list(table.entries), self.family.rules)
        return mapper.result()


def text_name(name: str) -> str:
    """As the text model alone would call a tensor or a module."""
    for prefix, plain in _TEXT_PREFIXES.items():
        if name.startswith(prefix):
            return plain + name.removeprefix(prefix)
    return name


def text_model_of(config: ModelConfig) -> TextModel | None:
    """None unless the config is that of a language model of a known family."""
    model_type, settings, ending = config.model_type or "", dict(config.settings), "ForCausalLM"
    if model_type in TEXT_MODELS:
        model_type, ending, text = TEXT_MODELS[model_type], "ForConditionalGeneration", settings.get("text_config")
        shared = {key: settings[key] for key in ("tie_word_embeddings", "eos_token_id") if key in settings}
        settings = (text if isinstance(text, dict) else {}) | shared
    family = next((each for each in FAMILIES if each.decoder_type.model_type == model_type), None)
    if family is None or not (config.class_name or ending).endswith(ending):
        return None
    decoder = Decoder(family.decoder_type, replace(config, settings={**family.defaults, **settings}), "trained")
    decoder.config = config
    return TextModel(family, decoder)


def config_in_header(table: Checkpoint) -> ModelConfig | None:
    """The sizes that a GGUF file records, as a config. It serves to map names and rows, and lacks RoPE's scaling."""
    header = table.client_state
    architecture = header.get("general.architecture")
    has_experts = bool(header.get(f"{architecture}.expert_count"))
    families = (each for each in FAMILIES if each.architecture == architecture)
    family = next((each for each in families if ("expert_count" in each.keys) == has_experts), None)
    if family is None:
        return None
    keys = {f"{architecture}.{key}": setting for key, setting in {**SIZES, **family.keys, **_CONSTANTS}.items()}
    settings = {setting: header[key] for key, setting in keys.items() if key in header}
    if (tokens := table.tensors.get("token_embd.weight")) and tokens.shape:
        settings["vocab_size"] = tokens.shape[0]
    settings["tie_word_embeddings"] = "output.weight" not in table.entries
    return ModelConfig(table.location, {"model_type": family.decoder_type.model_type, **settings})
