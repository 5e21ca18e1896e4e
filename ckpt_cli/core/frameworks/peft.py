"""PEFT adapters: from the names in a running PeftModel to the names in `adapter_model.safetensors`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckpt_cli.core.checkpoint import Checkpoint, Entry, Role, Tensor
from ckpt_cli.core.containers.safetensors_file import parse_json
from ckpt_cli.core.errors import CkptError, Problem, UnsupportedError, some_of
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.keys import rekeyed

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."

# Methods whose saved file is their parameters, renamed. Others compute or repack what they save.
_RENAMED_ONLY = ("LORA", "IA3", "LOHA", "LOKR", "OFT", "LN_TUNING", "TRAINABLE_TOKENS")
_PROMPT_TABLES = ("PROMPT_TUNING", "PREFIX_TUNING")
_HOLDER = r"lora_\w+|ia3_l|hada_\w+|lokr_\w+|oft_\w+|ln_tuning_layers|trainable_tokens_delta"
_ADAPTER_KEY = re.compile(
    rf"(?<![^.])(?P<holder>{_HOLDER}|modules_to_save|prompt_encoder)(?:\.(?P<adapter>[^.]+))?(?![^.])"
)
_NOT_ADAPTER_NAMES = (None, "weight", "bias")


def adapter_key(name: str) -> re.Match[str] | None:
    """Where in `name` the adapter's part begins, with its `holder` and its `adapter`."""
    return _ADAPTER_KEY.search(name)


def is_adapter_key(name: str) -> bool:
    return _ADAPTER_KEY.search(name) is not None


def recognise(checkpoint: Checkpoint) -> Checkpoint:
    """Below stage 2 no flag records that frozen weights were left out, but an adapter without its layer does."""
    training = checkpoint.training
    if training is None or training.excludes_frozen is not None:
        return checkpoint
    matches = {name: _ADAPTER_KEY.search(name) for name in checkpoint.entries}
    adapted = {name[: match.start()] for name, match in matches.items() if match and match["holder"] == "lora_A"}
    if all(f"{layer}base_layer.weight" in matches or f"{layer}weight" in matches for layer in adapted):
        return checkpoint
    if any(".base_layer." in name for name, match in matches.items() if not match and not name.endswith(".bias")):
        return checkpoint  # its layers hold their weights under other names, as quantized ones do
    return replace(checkpoint, training=replace(training, excludes_frozen=True))


def choose_adapter(names: Iterable[str], wanted: str | None) -> str | None:
    """The adapter's name inside the keys, or None if they are already those of an adapter file."""
    matches = [match for name in names if (match := _ADAPTER_KEY.search(name))]
    found = sorted({match["adapter"] for match in matches if match["adapter"] not in _NOT_ADAPTER_NAMES})
    if wanted is None and len(found) > 1:
        raise CkptError(
            "ambiguous-key", f"there are several adapters: {some_of(found)}", hint="Choose one with --adapter."
        )
    if wanted is not None and wanted not in found:
        raise CkptError(
            "no-such-key", f"there is no adapter '{wanted}'", hint=f"The adapters are: {some_of(found) or 'none'}"
        )
    return wanted or next(iter(found), None)


def find_config(folders: Sequence[Location], adapter: str | None) -> Location:
    for folder in folders:
        # PEFT saves any adapter but "default" in a folder of its name.
        inner = folder if adapter in (None, "default") else folder.inside(adapter or "", folder)
        if (inner / ADAPTER_CONFIG).is_file():
            return inner / ADAPTER_CONFIG
    raise CkptError(
        "no-adapter-config",
        f"found no {ADAPTER_CONFIG}, and the weights do not record settings such as lora_alpha",
        folders[0] if folders else None,
        "Save the config that you trained with (`config.save_pretrained(DIR)`), and pass --adapter-config DIR.",
    )


def adapter_entries(
    entries: Mapping[str, Entry], adapter: str | None, config_file: Location
) -> tuple[dict[str, Entry], list[Problem]]:
    config = parse_json(config_file.read_whole(), config_file, "content")
    method = config.get("peft_type")
    if method not in _RENAMED_ONLY and (method not in _PROMPT_TABLES or config.get("prefix_projection")):
        raise UnsupportedError(
            "peft-method",
            f"PEFT computes what it saves for this kind of adapter ({method}), so we cannot write its file",
            config_file,
            "Convert without --format peft, load the result into the PeftModel, and call `save_pretrained`.",
        )
    if not any(is_adapter_key(name) or name.endswith("prompt_embeddings") for name in entries):
        raise CkptError("no-adapter", "no key belongs to a PEFT adapter", hint="Leave out --format peft.")
    if adapter is None:
        return dict(entries), []
    outside = []

    def new_name(name: str) -> str | None:
        entry, match = entries.get(name), _ADAPTER_KEY.search(name)
        if match is None:
            is_saved_bias = _is_saved_bias(name, config)
            if not is_saved_bias and not (isinstance(entry, Tensor) and entry.role is Role.TRAINABLE):
                return None
            outside.extend([] if is_saved_bias else [name])
            return _rooted(name)
        return in_adapter_file(name) if match["adapter"] == adapter else None

    renamed = rekeyed(entries, new_name)
    message = f"these were trained but are not part of the adapter, and were added to its file: {folded_text(outside)}"
    return renamed, [Problem("trained-outside-adapter", message, tensors=tuple(outside))] if outside else []


def in_adapter_file(name: str) -> str | None:
    """The name under which PEFT saves a key of the running model."""
    match = _ADAPTER_KEY.search(name)
    if match is None:
        return _rooted(name)
    before, holder, after = name[: match.start()], match["holder"], name[match.end() :]
    if holder == "prompt_encoder":
        return "prompt_embeddings" if after == ".embedding.weight" else None
    if holder == "modules_to_save":
        return _rooted(before + after.removeprefix("."))
    return _rooted(before + holder + ("" if holder == "lora_magnitude_vector" else after))


def _is_saved_bias(name: str, config: Mapping[str, Any]) -> bool:
    if ".original_module." in name:
        return False
    return name.endswith({"all": "bias", "lora_only": ".base_layer.bias"}.get(config.get("bias", ""), "\0"))


def _rooted(name: str) -> str:
    """Under PEFT's prefix, whatever wrapped the PeftModel, or if transformers injected the adapter itself."""
    return name[name.index(PREFIX) :] if PREFIX in name else PREFIX + name
