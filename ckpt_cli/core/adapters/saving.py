"""What PEFT's `save_pretrained` puts into `adapter_model.safetensors`."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from ckpt_cli.core.adapters.config import AdapterConfig
from ckpt_cli.core.adapters.finding import with_saved_embeddings
from ckpt_cli.core.adapters.health import untrained, without_alpha, zero_layers
from ckpt_cli.core.adapters.keys import (
    PREFIX,
    PROMPT_PREFIX,
    adapter_key,
    in_adapter_file,
    is_adapter_key,
    rooted,
    without_levels,
)
from ckpt_cli.core.adapters.layers import Adapter, adapter_of
from ckpt_cli.core.errors import CkptError, Problem, UnsupportedError, if_readable, some_of
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.names import EMBEDDING, is_vocabulary
from ckpt_cli.core.table.checkpoint import Checkpoint, Role, Tensor, amended
from ckpt_cli.core.table.keys import rekeyed

PROMPT = "prompt_embeddings"

# Methods whose saved file is their parameters, renamed. Others compute or repack what they save.
_RENAMED_ONLY = ("LORA", "IA3", "LOHA", "LOKR", "OFT", "LN_TUNING", "TRAINABLE_TOKENS")
_PROMPT_TABLES = ("PROMPT_TUNING", "PREFIX_TUNING")
# For a classifier, PEFT lists all of these, whichever the model has.
_EITHER_HEAD = {"classifier", "pre_classifier", "score"}
# PEFT saves the frozen embeddings of an adapter that targets one of these.
_SAVED_IF_TARGETED = ("embed_tokens", "lm_head")


def _as_adapter_file(
    checkpoint: Checkpoint, adapter: str | None, config: AdapterConfig, frozen: Collection[str] = ()
) -> Checkpoint:
    """`frozen` are keys of the base that go into the file too."""
    entries, method = checkpoint.entries, config.method
    if method not in _RENAMED_ONLY and (method not in _PROMPT_TABLES or config["prefix_projection"]):
        raise UnsupportedError(
            "peft-method",
            f"PEFT computes what it saves for this kind of adapter ({method}), so we cannot write its file",
            config.location,
            "Write one file, without --format peft, load that into the PeftModel, and call `save_pretrained`.",
        )
    if not any(is_adapter_key(name) or name.endswith(PROMPT) for name in entries):
        raise CkptError("no-adapter", "no key belongs to a PEFT adapter", hint="Leave out --format peft.")
    prefix = PROMPT_PREFIX if method in _PROMPT_TABLES else PREFIX
    outside = []

    def new_name(name: str) -> str | None:
        entry, match = entries.get(name), adapter_key(name)
        if adapter is None:
            return PROMPT if name.endswith(PROMPT) else rooted(name, prefix)
        if match is not None:
            return in_adapter_file(name, prefix) if match["adapter"] == adapter else None
        if name in frozen or _is_saved_bias(name, config):
            return rooted(name, prefix)
        if isinstance(entry, Tensor) and entry.role is Role.TRAINABLE:
            outside.append(name)
            return rooted(name, prefix)
        return None

    renamed = rekeyed(entries, new_name)
    lacking, notes, warnings = _lacking(renamed, config), [], []
    unsaved = _unsaved(lacking, checkpoint, config, lists_modules=adapter is not None)
    if unsaved:
        message = f"lists modules for which the checkpoint has no adapter weights: {some_of(unsaved, 8)}"
        hint = "They were not saved, or the config is another run's."
        warnings.append(Problem("adapter-incomplete", message, str(config.location), hint))
    if absent := [name for name in lacking if name not in unsaved]:
        notes.append(f"The config lists modules that the model does not seem to have: {some_of(absent, 8)}.")
    if outside:
        message = "these were trained but are not part of the adapter, and were added to its file"
        warnings.append(Problem("trained-outside-adapter", f"{message}: {folded_text(outside)}", tensors=(*outside,)))
    return amended(checkpoint, renamed, notes, warnings)


def _is_saved_bias(name: str, config: AdapterConfig) -> bool:
    if ".original_module." in name:
        return False
    return name.endswith({"all": "bias", "lora_only": ".base_layer.bias"}.get(config["bias"], "\0"))


def _lacking(names: Collection[str], config: AdapterConfig) -> list[str]:
    adapted = {without_levels(name[: match.start()].rstrip(".")) for name in names if (match := adapter_key(name))}
    targets = config["target_modules"] if isinstance(config["target_modules"], list) else []
    lacking = [name for name in targets if not any(module.endswith(f".{name}") for module in adapted)]
    lacking = [name for name in lacking if config.targets_module(name) or config["layers_to_transform"] is not None]
    copies = config["modules_to_save"] or []
    found = {module for module in copies if any(f".{module}." in name for name in names)}
    lacking += [module for module in copies if module not in found | (_EITHER_HEAD if found & _EITHER_HEAD else found)]
    return sorted(lacking)


def _unsaved(lacking: Sequence[str], checkpoint: Checkpoint, config: AdapterConfig, lists_modules: bool) -> list[str]:
    """People list the targets of several architectures at once. A module to save is named for the model at hand."""
    versions = checkpoint.module_versions if isinstance(checkpoint.module_versions, Mapping) else {}
    listed = versions.get("_metadata") or ()
    paths = [f".{path}." for path in (*checkpoint.entries, *listed)] if lacking else []
    is_known = lists_modules and bool(listed)
    to_save = () if is_known else config["modules_to_save"] or ()
    return [name for name in lacking if name in to_save or any(f".{name}." in path for path in paths)]


def adapter_only(
    checkpoint: Checkpoint, adapter: str | None, config: AdapterConfig, base_vocabulary: int | None
) -> Checkpoint:
    """`base_vocabulary` is the `vocab_size` that training began with, if that is known."""
    checkpoint = amended(checkpoint, warnings=without_alpha(config))
    with if_readable():  # prompt tuning has no layers
        layers = adapter_of(checkpoint, adapter, config)
        checkpoint = amended(checkpoint, warnings=untrained(layers, zero_layers(layers)))
    if adapter is None or config["num_virtual_tokens"]:
        return _as_adapter_file(checkpoint, adapter, config)
    given = with_saved_embeddings(checkpoint, adapter)
    parts = adapter_of(given, adapter, config)
    frozen = {name: key for name, key in parts.held.items() if is_vocabulary(name)}
    sizes = set(_vocabulary_sizes(parts))
    is_resized = base_vocabulary is not None and bool(sizes) and base_vocabulary not in sizes
    adapted = {layer.module for layer in parts.layers if layer.factors}
    kept = {key for key in frozen.values() if is_resized or given.entries[key] is not checkpoint.entries.get(key)}
    if any(module.rpartition(".")[2] in _SAVED_IF_TARGETED for module in adapted):
        is_wanted = not config["trainable_token_indices"]
        kept |= {key for name, key in frozen.items() if is_wanted and name.rpartition(".")[0] in adapted}
    # Where the frozen weights of a layer that is not resized were left out of the save, the base still has them.
    kept -= {key for key in kept if key in given.absent and not is_resized and given.absent[key].is_untrained}
    notes, warnings = [], []
    if is_resized and not any(map(EMBEDDING.search, [*frozen, *parts.copies])):
        message = (
            f"was trained with {max(sizes):,} tokens, not the base's {base_vocabulary:,}, "
            "and does not hold the frozen rows of the added ones"
        )
        hint = "They are in an adapter that the run saved with `save_pretrained`. Put its file beside the tag."
        warnings.append(Problem("adapter-incomplete", message, str(checkpoint.location), hint))
    elif base_vocabulary is None and frozen and not kept:
        notes.append("The frozen embeddings are left out. If tokens were added, give --base MODEL, and they are kept.")
    return amended(_as_adapter_file(given, adapter, config, kept), notes=notes, warnings=warnings)


def _vocabulary_sizes(adapter: Adapter) -> Iterator[int]:
    tensors = adapter.checkpoint.tensors
    for name, key in [*adapter.held.items(), *adapter.copies.items()]:
        if EMBEDDING.search(name) and key in tensors:
            yield from tensors[key].shape[:1]
    for layer in adapter.layers:
        if is_vocabulary(f"{layer.module}.weight") and layer.factors and set(layer.factors) <= tensors.keys():
            shape_a, shape_b = (tensors[key].shape for key in layer.factors)
            yield from shape_a[1:2] if layer.is_embedding else shape_b[:1]
