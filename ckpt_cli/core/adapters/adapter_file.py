"""From a running PeftModel's table to that of its adapter's file, and what only the file beside a tag holds."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ckpt_cli.core.adapters.config import AdapterConfig, folder_of
from ckpt_cli.core.adapters.health import untrained, without_alpha, zero_layers
from ckpt_cli.core.adapters.keys import PREFIX, adapter_names, in_adapter_file, rooted, without_levels
from ckpt_cli.core.adapters.layers import Adapter, adapter_of
from ckpt_cli.core.adapters.saving import as_adapter_file
from ckpt_cli.core.errors import CkptError, Problem, if_readable
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.layouts.files import read_file
from ckpt_cli.core.names import EMBEDDING, is_vocabulary
from ckpt_cli.core.table.checkpoint import Absent, Checkpoint, Entry, Role, Tensor, amended
from ckpt_cli.core.trainers.names import ADAPTER_FILES

# PEFT saves the frozen embeddings of an adapter that targets one of these.
_SAVED_IF_TARGETED = ("embed_tokens", "lm_head")
NEVER_GATHERED = "the vocabulary was resized, and the adapter's file beside the tag was saved without gathering them"


def adapter_only(
    checkpoint: Checkpoint, adapter: str | None, config: AdapterConfig, base_vocabulary: int | None
) -> Checkpoint:
    """`base_vocabulary` is the `vocab_size` that training began with, if that is known."""
    checkpoint = amended(checkpoint, warnings=without_alpha(config))
    with if_readable():  # prompt tuning has no layers
        layers = adapter_of(checkpoint, adapter, config)
        checkpoint = amended(checkpoint, warnings=untrained(layers, zero_layers(layers)))
    if adapter is None or config["num_virtual_tokens"]:
        return as_adapter_file(checkpoint, adapter, config)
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
    return amended(as_adapter_file(given, adapter, config, kept), notes=notes, warnings=warnings)


def _vocabulary_sizes(adapter: Adapter) -> Iterator[int]:
    tensors = adapter.checkpoint.tensors
    for name, key in [*adapter.held.items(), *adapter.copies.items()]:
        if EMBEDDING.search(name) and key in tensors:
            yield from tensors[key].shape[:1]
    for layer in adapter.layers:
        if is_vocabulary(f"{layer.module}.weight") and layer.factors and set(layer.factors) <= tensors.keys():
            shape_a, shape_b = (tensors[key].shape for key in layer.factors)
            yield from shape_a[1:2] if layer.is_embedding else shape_b[:1]


def with_saved_embeddings(checkpoint: Checkpoint, adapter: str | None = None) -> Checkpoint:
    """Trainer leaves frozen weights out of a tag. Embeddings that were resized are only in PEFT's file beside it."""
    folder, names = checkpoint.save_folder, adapter_names(checkpoint.entries)
    adapter = adapter or ("default" if "default" in names else next(iter(names), None))
    if folder is None or adapter is None or ADAPTER_FILES.fullmatch(checkpoint.location.name):
        return checkpoint
    files = (folder_of(adapter, folder) / f"adapter_model.{suffix}" for suffix in ("safetensors", "bin"))
    if (file := next((each for each in files if each.is_file()), None)) is None:
        return checkpoint
    try:
        own, saved = adapter_of(checkpoint, adapter, None), adapter_of(read_file(file, None), None, None)
    except CkptError as error:
        message = f"cannot be read, so any resized embeddings in it are lost: it {error.message}"
        return amended(checkpoint, warnings=[Problem("adapter-incomplete", message, str(file))])
    adapted = {layer.module for layer in saved.layers}
    if not adapted or not adapted <= {layer.module for layer in own.layers}:
        return checkpoint  # another adapter's
    trained = {in_adapter_file(key) for key in own.copies.values()}
    taken: dict[str, Entry] = {}
    for name, key in saved.held.items():
        own_key = own.held.get(name, own.root + rooted(key).removeprefix(PREFIX))
        if not is_vocabulary(name) or own_key in checkpoint.tensors or rooted(key) in trained:
            continue
        entry = saved.checkpoint.entries[key]
        if isinstance(entry, Tensor):
            taken[own_key] = replace(entry, role=Role.FROZEN, tied_to=None)
        elif without_levels(key) == key and not key.endswith("bias"):  # no adapter is on it, so PEFT saw it resized
            taken[own_key] = Absent(NEVER_GATHERED)
    if not taken:
        return checkpoint
    found = [key for key, entry in taken.items() if isinstance(entry, Tensor)]
    notes = [f"Took the frozen {folded_text(found, 4)} from {file}."] if found else []
    return amended(
        replace(checkpoint, files=[*checkpoint.files, *saved.checkpoint.files]), {**checkpoint.entries, **taken}, notes
    )
