"""The keys of a running PeftModel, and what they are called in its adapter's file and in its base."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from ckpt_cli.core.errors import CkptError, some_of
from ckpt_cli.core.names import module_of, without_torch_wrappers

PREFIX = "base_model.model."
PROMPT_PREFIX = "base_model."
"""Prompt learning puts no tuner between the PeftModel and its base."""

# diffusers calls the factors `lora.down` and `lora.up`, and once had them in modules such as `to_q_lora`.
_DOWN_UP = r"(?:\w+_)?lora(?=\.(?:down|up)\.weight)"
_HOLDER = rf"{_DOWN_UP}|lora_\w+|ia3_l|hada_\w+|lokr_\w+|oft_\w+|ln_tuning_layers|trainable_tokens_delta"
# Segment Anything has a `prompt_encoder` of its own.
_PROMPT = (
    r"prompt_encoder(?=\.[^.]+\.((delta_|frozen_|trainable_)?embedding|(lstm|mlp)_head|transform|prefix_task_\w+)\b)"
)
# An attribute that holds the whole PeftModel may be called `lora_model`.
_ADAPTER_KEY = re.compile(
    rf"(?<![^.])(?P<holder>{_HOLDER}|modules_to_save|{_PROMPT})(?:\.(?P<adapter>[^.]+))?(?![^.])"
    r"(?<!\.base_model)(?!.*\.base_model\.model\.)"
)
_NOT_ADAPTER_NAMES = (None, "weight", "bias")
# PEFT moves the layers that it wraps one level down.
_LEVELS = re.compile(r"\.(base_layer|original_module|token_adapter)(?![^.])")


def adapter_key(name: str) -> re.Match[str] | None:
    """Where in `name` the adapter's part begins, with its `holder` and its `adapter`."""
    return _ADAPTER_KEY.search(name)


def is_adapter_key(name: str) -> bool:
    return _ADAPTER_KEY.search(name) is not None


def adapter_names(names: Iterable[str]) -> list[str]:
    """The adapters' names inside the keys. Those of an adapter's file have none."""
    matches = [match for name in names if (match := _ADAPTER_KEY.search(name))]
    # In a file, what follows `modules_to_save` is the name of a layer.
    telling = [match for match in matches if match["holder"] != "modules_to_save"] or matches
    return sorted({match["adapter"] for match in telling if match["adapter"] not in _NOT_ADAPTER_NAMES})


def choose_adapter(names: Iterable[str], wanted: str | None) -> str | None:
    """The adapter's name inside the keys, or None if they are already those of an adapter file."""
    found = adapter_names(names)
    if wanted is None and len(found) > 1:
        raise CkptError(
            "ambiguous-key", f"there are several adapters: {some_of(found)}", hint="Choose one with --adapter."
        )
    if wanted is not None and wanted not in found:
        raise CkptError(
            "no-such-key", f"there is no adapter '{wanted}'", hint=f"The adapters are: {some_of(found) or 'none'}"
        )
    return wanted or next(iter(found), None)


def without_levels(name: str) -> str:
    """As the base calls it: `q_proj.base_layer.weight` is `q_proj.weight`."""
    return _LEVELS.sub("", name)


def wrapped_module(name: str) -> str:
    """The module of a key. For an adapter's key, it is the one to which PEFT moved the base's own layer."""
    match = _ADAPTER_KEY.search(name)
    if match is None:
        return module_of(name)
    return name[: match.start()] + ("original_module" if match["holder"] == "modules_to_save" else "base_layer")


def is_adapter_alone(names: Collection[str]) -> bool:
    """Whether these are mostly an adapter's keys, without the layers that it wraps."""
    return not any(".base_layer." in name for name in names) and 2 * sum(map(is_adapter_key, names)) > len(names)


def leaf_parts(name: str) -> list[str]:
    """The last module of a key and what follows it, which are the same in a running model and in a file."""
    parts = [part for part in name.split(".") if part not in ("default", "base_layer", "modules_to_save")]
    return parts[-3:] if "lora_" in name else parts[-2:]


def rooted(name: str, prefix: str = PREFIX) -> str:
    """Under PEFT's prefix, whatever wrapped the PeftModel, or if transformers injected the adapter itself."""
    name = without_torch_wrappers(name)
    return name[name.index(prefix) :] if prefix in name else prefix + name


def in_adapter_file(name: str, prefix: str = PREFIX) -> str | None:
    """The name under which PEFT saves a key of the running model."""
    match = _ADAPTER_KEY.search(name)
    if match is None:
        return rooted(name, prefix)
    before, holder, after = name[: match.start()], match["holder"], name[match.end() :]
    if holder == "prompt_encoder":
        return "prompt_embeddings" if after == ".embedding.weight" else None
    if holder == "modules_to_save":
        return rooted(before + after.removeprefix("."), prefix)
    return rooted(before + holder + ("" if holder == "lora_magnitude_vector" else after), prefix)
