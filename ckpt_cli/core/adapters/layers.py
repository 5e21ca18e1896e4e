"""One adapter of a checkpoint, sorted by what each key is to the base model. A running model's keys or a file's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ckpt_cli.core.adapters.config import AdapterConfig
from ckpt_cli.core.adapters.keys import (
    PREFIX,
    adapter_key,
    adapter_names,
    is_adapter_key,
    without_levels,
)
from ckpt_cli.core.errors import CkptError, some_of
from ckpt_cli.core.names import without_torch_wrappers
from ckpt_cli.core.table.checkpoint import Checkpoint, Tensor

LORA_BIAS = "lora_B.bias"
MAGNITUDE = "lora_magnitude_vector"
TOKEN_ROWS = "trainable_tokens_delta"


@dataclass(frozen=True)
class AdapterLayer:
    """What the adapter adds to one module."""

    path: str
    """With PEFT's levels, which alone tell apart the adapters of several parameters of one module."""
    keys: Mapping[str, str]
    """For each part, such as `lora_A`, its key in the checkpoint."""

    @property
    def module(self) -> str:
        return without_levels(self.path)

    @property
    def is_embedding(self) -> bool:
        return any(part.startswith("lora_embedding_") for part in self.keys)

    @property
    def factor_parts(self) -> tuple[str, str]:
        return ("lora_embedding_A", "lora_embedding_B") if self.is_embedding else ("lora_A", "lora_B")

    @property
    def factors(self) -> list[str]:
        """The keys of A and B, if it has both."""
        return [self.keys[part] for part in self.factor_parts] if self.keys.keys() >= {*self.factor_parts} else []


@dataclass(frozen=True)
class Adapter:
    """Names are those of the model that PEFT wrapped; keys are the checkpoint's."""

    checkpoint: Checkpoint
    name: str | None
    """None for an adapter's own file."""
    config: AdapterConfig | None
    root: str
    """What the keys have before the wrapped model's names."""
    layers: Sequence[AdapterLayer]
    copies: Mapping[str, str]
    """The key of each parameter of `modules_to_save`. It is a copy, so no tie reaches it."""
    held: Mapping[str, str]
    """The key of each of the base's own entries that the checkpoint has: frozen weights, trained biases, buffers."""
    outside: Sequence[str]
    """Keys that lie beside the PeftModel."""

    def tensor(self, key: str) -> Tensor:
        return self.checkpoint.tensors[key]

    @cached_property
    def wrapped(self) -> Checkpoint:
        """The table of the wrapped model, with this adapter's keys and no other's."""
        keys = [*(key for layer in self.layers for key in layer.keys.values()), *self.copies.values()]
        names = {key: without_torch_wrappers(key).removeprefix(self.root) for key in [*keys, *self.held.values()]}
        entries = {name: self.checkpoint.entries[key] for key, name in names.items()}
        return Checkpoint(self.checkpoint.location, self.checkpoint.layout, entries)

    @property
    def has_whole_base(self) -> bool:
        """Whether the checkpoint is of a running model, with its frozen weights."""
        run = self.checkpoint.run
        if self.name is None or run.excludes_frozen:
            return False
        tensors = self.checkpoint.tensors
        held = {name: tensors[key] for name, key in self.held.items() if key in tensors}
        if any(tensor.is_quantized for tensor in held.values()):
            return False
        # A weight of one column is 4-bit codes, as ZeRO-3 saves them.
        filled = {name.rpartition(".")[0] for name, each in held.items() if each.shape[1:] not in ((), (1,))}
        adapted = {layer.module for layer in self.layers}
        # A state dict that was filtered by name has lost its `_metadata`, and has nothing but the adapted modules.
        has_more = any(name.rpartition(".")[0] not in adapted for name in held)
        is_unfiltered = has_more or run.is_deepspeed or self.checkpoint.module_versions is not None
        return is_unfiltered and not self.checkpoint.absent and adapted <= filled


def adapter_of(checkpoint: Checkpoint, name: str | None, config: AdapterConfig | None) -> Adapter:
    """`name` is from `choose_adapter`. The keys of other adapters are left out."""
    root = _root(checkpoint)
    layers: dict[str, dict[str, str]] = {}
    copies: dict[str, str] = {}
    held: dict[str, str] = {}
    outside = []
    for key in checkpoint.entries:
        if not without_torch_wrappers(key).startswith(root):
            outside.append(key)
            continue
        inner = without_torch_wrappers(key).removeprefix(root)
        match = adapter_key(inner)
        if match is None:
            plain = without_levels(inner)
            is_copy = name is None and plain == inner and config is not None and config.saves_copy_of(plain)
            (copies if is_copy else held)[plain] = key
        elif name is None or match["adapter"] == name:
            path, rest = inner[: match.start()].rstrip("."), inner[match.end() if name else match.end("holder") :]
            if match["holder"] == "modules_to_save" and not is_adapter_key(rest):
                copies.setdefault(path + rest, key)  # a file with a resized embedding has its copy under both names
            else:
                _put(layers.setdefault(path, {}), match["holder"] + rest.removesuffix(".weight"), key)
    found = [AdapterLayer(path, keys) for path, keys in layers.items()]
    return Adapter(checkpoint, name, config, root, found, copies, held, outside)


def adapters_of(checkpoint: Checkpoint) -> list[Adapter]:
    """All of them, as far as their keys alone describe them."""
    names: Sequence[str | None] = adapter_names(checkpoint.entries) or [None]
    return [adapter_of(checkpoint, name, None) for name in names]


def _put(keys: dict[str, str], part: str, key: str) -> None:
    if keys.setdefault(part, key) != key:
        hint = "Leave one of them out with --exclude."
        raise CkptError("key-collision", f"{keys[part]} and {key} are the same part of one layer", hint=hint)


def _root(checkpoint: Checkpoint) -> str:
    names = [without_torch_wrappers(name) for name in checkpoint.entries if is_adapter_key(name)]
    roots = sorted({name[: name.index(PREFIX) + len(PREFIX)] if PREFIX in name else "" for name in names})
    if len(roots) > 1:
        message = f"holds the adapters of several models, under {some_of(root or 'no prefix' for root in roots)}"
        raise CkptError("ambiguous-key", message, checkpoint.location, "Choose one with --include 'PREFIX*'.")
    return roots[0] if roots else ""


def with_frozen_inferred(checkpoint: Checkpoint) -> Checkpoint:
    """Below stage 2 no flag records that frozen weights were left out, but an adapter without its layer does."""
    run = checkpoint.run
    if not run.is_deepspeed or run.excludes_frozen is not None:
        return checkpoint
    matches = {name: adapter_key(name) for name in checkpoint.entries}
    adapted = {name[: match.start()] for name, match in matches.items() if match and match["holder"] == "lora_A"}
    if all(f"{layer}base_layer.weight" in matches or f"{layer}weight" in matches for layer in adapted):
        return checkpoint
    if any(".base_layer." in name for name, match in matches.items() if not match and not name.endswith(".bias")):
        return checkpoint  # its layers hold their weights under other names, as quantized ones do
    return replace(checkpoint, run=replace(run, excludes_frozen=True))
