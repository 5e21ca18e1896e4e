"""The Llama-like decoders of transformers: what a config calls for, and ways to cut a fused tensor into that."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from ckpt_cli.core import limits
from ckpt_cli.core.data.computed import Replicas
from ckpt_cli.core.data.pieces import Data, chain
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.errors import CkptError, UnsupportedError, some_of
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.formatting import shape_text
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.table.checkpoint import Checkpoint, Tensor, amended

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_DEFAULTS: Mapping[str, Mapping[str, int]] = {
    "mistral": {"num_key_value_heads": 8},
    "qwen2": {"num_key_value_heads": 32},
    "qwen3": {"num_key_value_heads": 32, "head_dim": 128},
}


class Decoder:
    def __init__(self, config: ModelConfig, trainer: str, families: Sequence[str]) -> None:
        self.config, self._trainer = config, trainer
        self.family = config.model_type or ""
        if self.family not in families or not (config.class_name or "ForCausalLM").endswith("ForCausalLM"):
            found = f"'{self.family}'" + (f" ({config.class_name})" if config.class_name else "")
            message = (
                f"is for {found}, and {trainer}'s names are mapped only for language models of {some_of(families)}"
            )
            hint = f"One file, written without --base, keeps {trainer}'s names."
            raise UnsupportedError("model-family", message, config.location, hint)
        self.layers, self.hidden = self._size("num_hidden_layers"), self._size("hidden_size")
        self.inner, self.vocabulary = self._size("intermediate_size"), self._size("vocab_size")
        self.heads = self._size("num_attention_heads")
        self.groups = self._size("num_key_value_heads", self.heads)
        self.head_size = self._size("head_dim", self.hidden // self.heads)
        limits.enforce(self.layers, limits.TENSOR_COUNT // 10, "its number of layers", config.location)

    def setting(self, key: str) -> Any:
        return self.config.settings.get(key, _DEFAULTS.get(self.family, {}).get(key))

    def _size(self, key: str, otherwise: int | None = None) -> int:
        size = otherwise if self.setting(key) is None else self.setting(key)
        if type(size) is not int or size < 1:
            raise CkptError("bad-config", f"its {key} is {size!r:.40}; expected a count", self.config.location)
        return size

    def misfit(self, reasons: Sequence[str]) -> CkptError:
        message = f"is not the config of this {self._trainer} model: {'; '.join(reasons)}"
        hint = "Give --base the folder of the model that was trained, or one with a config.json that describes it."
        return CkptError("base-differs", message, self.config.location, hint)

    def shapes(self) -> dict[str, Shape]:
        hidden, inner, queries, keys = (
            self.hidden,
            self.inner,
            self.heads * self.head_size,
            self.groups * self.head_size,
        )
        attention = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
        weights = {f"self_attn.{name}_proj": shape for name, shape in attention.items()}
        weights |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden), "mlp.down_proj": (hidden, inner)}
        layer: dict[str, Shape] = {}
        for name, shape in weights.items():
            layer[f"{name}.weight"] = shape
            layer |= {f"{name}.bias": shape[:1]} if self._has_bias(name) else {}
        if self.family == "qwen3":
            layer |= {f"self_attn.{name}_norm.weight": (self.head_size,) for name in "qk"}
        layer |= {f"{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")}
        layers = {
            f"model.layers.{index}.{name}": shape for index in range(self.layers) for name, shape in layer.items()
        }
        table = (self.vocabulary, hidden)
        return {EMBEDDING: table, **layers, "model.norm.weight": (hidden,), HEAD: table}

    def _has_bias(self, module: str) -> bool:
        if module.startswith("mlp"):
            return self.family == "llama" and bool(self.setting("mlp_bias"))
        if self.family == "qwen2":
            return module != "self_attn.o_proj"
        return self.family != "mistral" and bool(self.setting("attention_bias"))

    def queries_keys_values(self, name: str, fused: Tensor) -> dict[str, Tensor]:
        """Each group's rows are its query heads, then its key, then its value."""
        queries, size = self.heads // self.groups * self.head_size, self.head_size
        stride = queries + 2 * size
        if self.heads % self.groups or fused.shape[:1] != (self.groups * stride,):
            heads = f"{self.heads} heads of {size} in {self.groups} groups"
            raise self.misfit([f"{name} is {shape_text(fused.shape)}, which is not {heads}"])
        parts = {"q": (0, queries), "k": (queries, size), "v": (queries + size, size)}
        return {
            part: rows(fused, [(group * stride + first, count) for group in range(self.groups)])
            for part, (first, count) in parts.items()
        }

    def finished(self, checkpoint: Checkpoint, tensors: Mapping[str, Tensor], notes: Sequence[str] = ()) -> Checkpoint:
        """`tensors` has the checkpoint's own name for any that has no counterpart."""
        wanted, found = self.shapes(), {name: replace(each, tied_to=None) for name, each in tensors.items()}
        if self.setting("tie_word_embeddings") and EMBEDDING in found:
            found[EMBEDDING] = self._tied(found[EMBEDDING], found.get(HEAD))
            found[HEAD] = replace(found[EMBEDDING], tied_to=EMBEDDING)
        reshaped = [name for name in wanted if name in found and found[name].shape != wanted[name]]
        surplus = [name for name in (*found, *checkpoint.absent) if name not in wanted]
        reasons = [
            f"it makes {name} {shape_text(wanted[name])}, and not {shape_text(found[name].shape)}"
            for name in reshaped[:2]
        ]
        reasons += [f"it has no place for {folded_text(surplus, 4)}"] if surplus else []
        if lacking := [name for name in wanted if name not in found]:
            reasons.append(f"it needs {folded_text(lacking, 4)}")
        if reasons:
            raise self.misfit(reasons)
        note = f"{self._trainer}'s tensors were renamed and cut for '{self.family}', by {self.config.location}."
        table = amended(checkpoint, {name: found[name] for name in wanted}, [note, *notes])
        return replace(table, module_versions=None)

    def _tied(self, embedding: Tensor, head: Tensor | None) -> Tensor:
        """A head that was trained apart must not be dropped as a copy."""
        differ = self.misfit(["it ties the output layer to the embedding, but the two differ"])
        if head is None:
            return embedding
        if (head.shape, head.dtype) != (embedding.shape, embedding.dtype):
            raise differ
        return replace(embedding, data=Replicas([embedding.data, head.data], lambda: differ))


def rearranged(tensor: Tensor, shape: Shape, change: Callable[[Data], Data]) -> Tensor:
    return replace(tensor, shape=shape, data=change(tensor.data), copy=tensor.copy and change(tensor.copy))


def rows(tensor: Tensor, runs: Sequence[tuple[int, int]]) -> Tensor:
    """Each run is a first row and a count."""
    width, shape = prod(tensor.shape[1:]), (sum(count for _, count in runs), *tensor.shape[1:])
    spans = [(first * width, (first + count) * width) for first, count in runs]
    return rearranged(tensor, shape, lambda data: chain([data.slice(*span) for span in spans]))


def gate_and_up(fused: Tensor) -> dict[str, Tensor]:
    half = fused.shape[0] // 2
    return {"gate": rows(fused, [(0, half)]), "up": rows(fused, [(half, fused.shape[0] - half)])}
