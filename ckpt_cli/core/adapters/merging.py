"""`--merge-lora`: finds the base, merges, and looks at what the merge is worth before anything is written."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from ckpt_cli.core import hints
from ckpt_cli.core.adapters.adapter_file import NEVER_GATHERED, with_saved_embeddings
from ckpt_cli.core.adapters.config import config_in
from ckpt_cli.core.adapters.finding import MergeRequest, MergeSummary, chosen_adapter, named_base, unlike_named_base
from ckpt_cli.core.adapters.health import untrained, zero_layers
from ckpt_cli.core.adapters.keys import is_adapter_key
from ckpt_cli.core.adapters.layers import Adapter, adapter_of
from ckpt_cli.core.adapters.merge.merge import MergedModel, MergeOptions, merged
from ckpt_cli.core.adapters.merge.settings import altered_by, require_mergeable
from ckpt_cli.core.data.casts import as_numbers
from ckpt_cli.core.data.computed import cast
from ckpt_cli.core.dtypes import FLOAT32, DType
from ckpt_cli.core.errors import CkptError, Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.formatting import share_text
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.secrets import masked
from ckpt_cli.core.models.folders import TOKENIZER, side_files_in
from ckpt_cli.core.models.side_files import SideFiles, side_files_of
from ckpt_cli.core.names import EMBEDDING, is_vocabulary
from ckpt_cli.core.runs.missing import missing_weights
from ckpt_cli.core.stream.reader import Reader
from ckpt_cli.core.stream.threads import one_blas_thread
from ckpt_cli.core.table.checkpoint import Checkpoint, Role, amended
from ckpt_cli.core.trainers import verl

_TOKENIZER_FILE = "tokenizer.json"
_ADDED_TOKENS_NBYTES = 4 << 20
_LARGE_LOSS = 0.1
_SAMPLED_WEIGHTS = 48
_SAMPLED_PLACES = 3
_SAMPLE_NUMEL = 1 << 13


def merge(checkpoint: Checkpoint, request: MergeRequest) -> tuple[Checkpoint, SideFiles, MergeSummary]:
    if not any(is_adapter_key(name) or name.endswith("prompt_embeddings") for name in checkpoint.entries):
        raise _no_adapter(checkpoint)
    lost = [each for each in missing_weights(checkpoint) if any(map(is_adapter_key, each.tensors))]
    if lost := lost + [each for each in checkpoint.warnings if each.kind == "one-rank"]:
        raise CkptError.of(lost)
    name, adapter_config = chosen_adapter(checkpoint, request.adapter, request.adapter_config)
    checkpoint = with_saved_embeddings(checkpoint, name)
    checkpoint = _trusting_base(checkpoint) if request.base else checkpoint
    adapter = adapter_of(checkpoint, name, adapter_config)
    require_mergeable(adapter_config, adapter.has_whole_base)
    side, source = _base_for(adapter, request.base)
    base, config = side.base, side.config()
    options = MergeOptions(
        name, adapter_config, base, config, not request.dtype, request.new_keys, request.allow_missing
    )
    table = merged(checkpoint, options)

    where = str(base.location if base else checkpoint.location)
    origin = {"--base": "given by --base", "checkpoint": "its own frozen weights"}.get(source, f"from {source}")
    notes, warnings = [f"The base is {where} ({origin})."], untrained(adapter, zero_layers(adapter))
    loss = _rounding_loss(table, request.dtype)
    if loss is not None:
        message = f"rounding the sums lost about {share_text(min(loss, 1))} of the update"
        if loss < _LARGE_LOSS or request.dtype:
            notes.append(f"{message.capitalize()}.")
        else:
            message = f"rounding the sums to the base's dtype would lose about {share_text(min(loss, 1))} of the update"
            hint = "--dtype fp32 keeps all of it, if it is served in fp32 too. --dtype bf16 or fp16 takes the loss."
            warnings.append(Problem("update-rounded", message, hint=hint))
    if table.is_untied and not (request.has_config and config):
        notes.append("Its tied weights now differ, so load it into a model with `tie_word_embeddings=False`.")
    warnings += _base_doubts(adapter, base, source)
    if request.has_config:
        beside = side_files_in(checkpoint.model.folders)
        warnings += _tokens_without_rows(table, beside, side)
        if table.has_new_tokens and not any(map(TOKENIZER.fullmatch, beside)):
            notes.append("No tokenizer lies with the adapter. Put the one that has the added tokens into the output.")
    summary = MergeSummary(name, len(adapter.layers), where, source, table.is_untied, loss and round(loss, 4))
    return amended(table, notes=notes, warnings=warnings), replace(side, settings=table.settings), summary


def _base_doubts(adapter: Adapter, base: Checkpoint | None, source: str) -> list[Problem]:
    """Frozen weights settle what training began with. A plain file's may hold the update already, as fused ones do."""
    tensors, config = adapter.checkpoint.tensors, adapter.config
    assert config is not None
    own = {name: tensors[key] for name, key in adapter.held.items() if key in tensors}
    if altered_by(config) or any(each.role is Role.FROZEN and not is_vocabulary(name) for name, each in own.items()):
        return []
    if base is not None:
        return unlike_named_base(adapter.checkpoint, base, config) if source == "--base" else []
    adapted = {f"{layer.module}.weight" for layer in adapter.layers}
    entries = {name: each for name, each in own.items() if name in adapted}
    return unlike_named_base(adapter.checkpoint, replace(adapter.checkpoint, entries=entries), config)


def _no_adapter(checkpoint: Checkpoint) -> CkptError:
    """verl's merger, despite its name, writes the untrained base, and the adapter in a folder inside it."""
    hint = "If it has been merged already, leave out --merge-lora."
    for folder in checkpoint.model.folders[:1]:
        if config_in([adapter := folder / verl.ADAPTER_FOLDER], None):
            command = hints.command("convert-zero", adapter, "OUT", "--merge-lora", "--base", folder)
            hint = f"It is the base of the adapter inside it, which {command} merges."
    return CkptError("no-adapter", "has no key of a PEFT adapter", checkpoint.location, hint)


def _trusting_base(checkpoint: Checkpoint) -> Checkpoint:
    """Resized embeddings that were never saved can only be in a base that the user has resized in the same way."""
    lost = [name for name, absent in checkpoint.absent.items() if absent.reason == NEVER_GATHERED]
    if not lost:
        return checkpoint
    message = f"has no values for {folded_text(lost)}, as {NEVER_GATHERED}"
    hint = "The base's are right only if it was saved after it was resized."
    problem = Problem("adapter-incomplete", message, str(checkpoint.location), hint, tuple(lost))
    return amended(
        checkpoint, {name: each for name, each in checkpoint.entries.items() if name not in lost}, (), [problem]
    )


def _tokens_without_rows(table: Checkpoint, beside: Mapping[str, Location], side: SideFiles) -> Iterator[Problem]:
    """A save without frozen weights may keep no trace of added tokens but its tokenizer."""
    rows = [tensor.shape[0] for name, tensor in table.tensors.items() if EMBEDDING.search(name) and tensor.shape]
    last = _last_added_token(beside)
    # Some releases have tokens past their own embeddings.
    original = side_files_in(side.base.model.folders) if side.base else {}
    if rows and last >= max(rows) and last > _last_added_token(original):
        message = f"has tokens up to {last:,}, but the embeddings have only {max(rows):,} rows"
        hint = "If the run resized them, those rows were not saved. Give as --base a model that has them."
        yield Problem("adapter-incomplete", message, str(beside[_TOKENIZER_FILE]), hint)


def _last_added_token(files: Mapping[str, Location]) -> int:
    """They stand at the top of a file that is too large to parse for this."""
    if _TOKENIZER_FILE not in files:
        return -1
    file = files[_TOKENIZER_FILE].open()
    head = file.read(0, min(file.nbytes, _ADDED_TOKENS_NBYTES))
    return max(map(int, re.findall(rb'"id":\s*(\d{1,9}),\s*"content"', head)), default=-1)


def _base_for(adapter: Adapter, given: Location | None) -> tuple[SideFiles, str]:
    """Its `base` is None where the checkpoint's own frozen weights are used."""
    checkpoint, config = adapter.checkpoint, adapter.config
    assert config is not None
    named = named_base(config)
    side = side_files_of(checkpoint, given) if given else None
    if side is not None and side.base is not None:
        return _unquantized(side), "--base"
    if adapter.has_whole_base:
        around = side or side_files_of(checkpoint)
        # Only the config and the tokenizer are wanted of the named one, which may be quantized.
        return replace(around, folders=[*around.folders, *filter(None, [named])]), "checkpoint"
    if given is None and named is not None and (side := side_files_of(checkpoint, named)).base is not None:
        return _unquantized(side), "base_model_name_or_path"
    hint = "Give the model that training began with as --base MODEL."
    if given is not None:
        raise CkptError("no-base", "has no weights, and the checkpoint does not hold its frozen ones", given, hint)
    if any(tensor.is_quantized for tensor in checkpoint.tensors.values()):
        message = "holds its base quantized, so an update cannot be added to it exactly"
        raise CkptError("quantized", message, checkpoint.location, "Give the 16-bit model as --base MODEL.")
    name = masked(config["base_model_name_or_path"])
    found = f"the base that its config names, {name}, is not on this machine" if name else "its config names no base"
    raise CkptError("no-base", f"does not hold its frozen weights, and {found}", checkpoint.location, hint)


def _unquantized(side: SideFiles) -> SideFiles:
    """A QLoRA run may leave the config of its quantized model, which does not describe the merged one."""
    own, config = side.base and side.base.model.config, side.config()
    if own is None or config is None or not config.settings.get("quantization_config"):
        return side
    return replace(side, folders=[own.location.parent, *side.folders])


def _rounding_loss(table: MergedModel, dtype: DType | None) -> float | None:
    """The norm of the rounding error over the norm of the update, from samples. None if nothing is rounded."""
    sums = [(each, dtype or held) for each, held in table.sums if (dtype or held) is not FLOAT32]
    error = update = 0.0
    with Reader() as reader, one_blas_thread(), np.errstate(all="ignore"):
        # A stride that is no whole number does not land on the same module of every layer.
        for index in dict.fromkeys(len(sums) * step // _SAMPLED_WEIGHTS for step in range(_SAMPLED_WEIGHTS) if sums):
            exact, target = sums[index]
            count = min(exact.numel, _SAMPLE_NUMEL)
            starts = {(exact.numel - count) * place // (_SAMPLED_PLACES - 1) for place in range(_SAMPLED_PLACES)}
            for start in sorted(starts):
                data = (exact.weight, exact, cast(exact, target))
                raws = reader.read(*((each, start, start + count) for each in data))
                before, after, rounded = (as_numbers(raw, each.dtype) for raw, each in zip(raws, data, strict=True))
                share = exact.numel / (count * len(starts))
                error += share * float(np.square(rounded - after, dtype=np.float64).sum())
                update += share * float(np.square(after - before, dtype=np.float64).sum())
            exact.forget()  # this read checked no checksum, so the write must not build on it
    return math.sqrt(error / update) if update > 0 and math.isfinite(error + update) else None
