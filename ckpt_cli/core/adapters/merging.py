"""`--merge-lora`: finds the base, merges, and looks at what the merge is worth before anything is written."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

from ckpt_cli.core import hints
from ckpt_cli.core.adapters.config import config_in
from ckpt_cli.core.adapters.finding import (
    chosen_adapter,
    named_base,
    overriding_notes,
    unlike_named_base,
    with_saved_embeddings,
)
from ckpt_cli.core.adapters.health import untrained, zero_layers
from ckpt_cli.core.adapters.keys import is_adapter_key
from ckpt_cli.core.adapters.layers import Adapter, adapter_of
from ckpt_cli.core.adapters.mergeable import altered_by, require_fit, require_mergeable, require_plain
from ckpt_cli.core.adapters.placement import Fit, fit_to
from ckpt_cli.core.dtypes import BFLOAT16, FLOAT32, DType
from ckpt_cli.core.errors import CkptError, Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.formatting import counted, share_text
from ckpt_cli.core.io.hub import shown
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.secrets import masked
from ckpt_cli.core.models.folders import TOKENIZER, side_files_in
from ckpt_cli.core.models.hub_names.fitting import is_value_head
from ckpt_cli.core.models.side_files import SideFiles, side_files_of
from ckpt_cli.core.models.tokens import TOKENIZER_FILE, Tokens
from ckpt_cli.core.names import EMBEDDING, is_vocabulary
from ckpt_cli.core.quantization.reading import as_numbers_if_read, dequantized, schemes_in, schemes_text
from ckpt_cli.core.runs.missing import missing_weights
from ckpt_cli.core.table.checkpoint import Checkpoint, Role, amended, with_config
from ckpt_cli.core.table.keys import rekeyed
from ckpt_cli.core.table.schemes import Scheme
from ckpt_cli.core.trainers.registry import ADAPTER_FOLDERS

_LARGE_LOSS = 0.1


@dataclass(frozen=True)
class MergeRequest:
    base: Location | None
    adapter: str | None
    adapter_config: Location | None
    dtype: DType | None
    new_keys: Sequence[str]
    allow_missing: bool
    has_config: bool
    """Whether the output is a folder, which can say that weights are untied."""
    side: SideFiles
    """It has what the user said of the config."""
    fp8: Scheme | None = None
    """What the sums will be quantized to, from float32."""


@dataclass(frozen=True)
class MergeSummary:
    adapter: str | None
    """Its name inside the keys, which an adapter's own file has none of."""
    layers: int
    base: str
    base_source: str
    """`--base`, `checkpoint` or `base_model_name_or_path`."""
    untied: bool
    rounding_loss: float | None
    """The rounding error as a share of the update, estimated from samples. None if nothing was rounded."""


@dataclass(frozen=True)
class MergeResult:
    table: Checkpoint
    side: SideFiles
    summary: MergeSummary
    dtype: DType | None
    """What the table is still to be cast to. None if each tensor has its dtype."""


def merge(checkpoint: Checkpoint, request: MergeRequest) -> MergeResult:
    from ckpt_cli.core.adapters.summing import summed_model  # numpy is slow to import
    from ckpt_cli.core.adapters.weights import commonest_dtype

    adapter = _mergeable_adapter(as_numbers_if_read(checkpoint), request)
    side, source = _base_for(adapter, request.base)
    side = side.with_wishes_of(request.side)
    config, is_own_base = side.config(), side.base is None
    if side.base is not None:
        side = replace(side, base=dequantized(side.base))
    base = with_config(side.base or dequantized(_frozen_base(adapter), config), config)
    require_plain(base)
    fit = fit_to(adapter, base)
    require_fit(fit, request.new_keys, is_own_base)
    schemes = schemes_in(base)
    dtype = request.dtype or (BFLOAT16 if schemes else None)  # quantizing again could erase the update
    summed = summed_model(fit, config, is_own_base, FLOAT32 if request.fp8 else dtype, request.fp8)
    if request.fp8 is not None:
        dtype = dtype or commonest_dtype(base.tensors.values())

    origin = {"--base": "given by --base", "checkpoint": "its own frozen weights"}.get(source, f"from {source}")
    decoded = f", dequantized from {schemes_text(base)}" if schemes else ""
    story = f"Merged {counted(len(adapter.layers), 'LoRA layer')} into {shown(base.location)} ({origin}){decoded}."
    notes = []
    warnings = [*_left_untrained(fit, request), *_left_outside(adapter), *untrained(adapter, zero_layers(adapter))]
    loss = summed.rounding_loss
    if loss is not None and (loss < _LARGE_LOSS or (request.dtype and not request.fp8)):
        story += f" Rounding the sums lost about {share_text(min(loss, 1))} of the update."
    elif loss is not None and request.fp8:
        message = f"quantizing the sums again would lose about {share_text(min(loss, 1))} of the update"
        warnings.append(Problem("update-rounded", message, hint="Leave out --quantize, and serve the plain model."))
    elif loss is not None:
        target = dtype or "the base's dtype"
        message = f"rounding the sums to {target} would lose about {share_text(min(loss, 1))} of the update"
        hint = "--dtype fp32 keeps all of it, if it is served in fp32 too. --dtype bf16 or fp16 takes the loss."
        warnings.append(Problem("update-rounded", message, hint=hint))
    if summed.is_untied and not (request.has_config and config):
        notes.append("Its tied weights now differ, so load it into a model with `tie_word_embeddings=False`.")
    warnings += _base_doubts(adapter, side.base, source)
    if request.has_config:
        beside = side_files_in(checkpoint.model.folders)
        warnings += _tokens_without_rows(summed.table, beside, side)
        if summed.has_new_tokens and not any(map(TOKENIZER.fullmatch, beside)):
            notes.append("No tokenizer lies with the adapter. Put the one that has the added tokens into the output.")
    layers, where = len(adapter.layers), str(base.location)
    return MergeResult(
        amended(summed.table, notes=[" ".join([story, *summed.changes]), *notes], warnings=warnings),
        replace(side, settings=summed.settings),
        MergeSummary(adapter.name, layers, where, source, summed.is_untied, loss and round(loss, 4)),
        dtype,
    )


def _mergeable_adapter(checkpoint: Checkpoint, request: MergeRequest) -> Adapter:
    """Raises unless the checkpoint holds all of one adapter, whose config describes a plain sum."""
    if not any(is_adapter_key(name) or name.endswith("prompt_embeddings") for name in checkpoint.entries):
        raise _no_adapter(checkpoint)
    lost = [each for each in missing_weights(checkpoint) if any(map(is_adapter_key, each.tensors))]
    if lost := lost + checkpoint.rank_parts:
        raise CkptError.of(lost)
    name, config = chosen_adapter(checkpoint, request.adapter, request.adapter_config)
    checkpoint = amended(checkpoint, notes=overriding_notes(checkpoint, name, config))
    adapter = adapter_of(with_saved_embeddings(checkpoint, name, trusts_base=request.base is not None), name, config)
    require_mergeable(config, adapter.has_whole_base)
    return adapter


def _frozen_base(adapter: Adapter) -> Checkpoint:
    """The base that a checkpoint of a whole PeftModel holds."""
    names = {key: name for name, key in adapter.held.items()}
    return replace(adapter.checkpoint, entries=rekeyed(adapter.checkpoint.entries, names.get), notes=(), warnings=())


def _left_untrained(fit: Fit, request: MergeRequest) -> Iterator[Problem]:
    if lacking := fit.lacking:
        message = f"has nothing for weights of the base that its config says were trained: {folded_text(lacking, 4)}"
        hint = (
            "The base may be a deeper model, or the save incomplete. --allow-missing leaves those weights as they are."
        )
        problem = Problem("adapter-incomplete", message, str(fit.adapter.checkpoint.location), hint, tuple(lacking))
        yield replace(problem, hint=None, is_accepted=True) if request.allow_missing else problem


def _left_outside(adapter: Adapter) -> Iterator[Problem]:
    tensors = adapter.checkpoint.tensors
    names = [key for key in adapter.outside if key in tensors and tensors[key].role in (Role.TRAINABLE, Role.UNKNOWN)]
    heads = list(filter(is_value_head, names))  # a policy is served without its value head
    hint = "--exclude GLOB says that this is meant, and `convert-zero` without --merge-lora keeps them."
    message, path = "has weights beside the PEFT model, which a merge leaves out", str(adapter.checkpoint.location)
    if heads:
        yield Problem("trained-outside-adapter", f"{message}: {folded_text(heads, 4)}", path, hint, tuple(heads))
    if others := [name for name in names if name not in heads]:
        yield Problem("merge-doubt", f"{message}: {folded_text(others, 4)}", path, hint, tuple(others))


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
    """A trainer's merger may write the untrained base, and the adapter in a folder inside it."""
    hint = "If it has been merged already, leave out --merge-lora."
    for folder, name in product(checkpoint.model.folders[:1], ADAPTER_FOLDERS):
        if config_in([adapter := folder / name], None):
            command = hints.command("convert-zero", adapter, "OUT", "--merge-lora", "--base", folder)
            hint = f"It is the base of the adapter inside it, which {command} merges."
    return CkptError("no-adapter", "has no key of a PEFT adapter", checkpoint.location, hint)


def _tokens_without_rows(table: Checkpoint, beside: Mapping[str, Location], side: SideFiles) -> Iterator[Problem]:
    """A save without frozen weights may keep no trace of added tokens but its tokenizer."""
    rows = [tensor.shape[0] for name, tensor in table.tensors.items() if EMBEDDING.search(name) and tensor.shape]
    last = Tokens(beside).last_added
    # Some releases have tokens past their own embeddings.
    original = side_files_in(side.base.model.folders) if side.base else {}
    if rows and last >= max(rows) and last > Tokens(original).last_added:
        message = f"has tokens up to {last:,}, but the embeddings have only {max(rows):,} rows"
        hint = "If the run resized them, those rows were not saved. Give as --base a model that has them."
        yield Problem("adapter-incomplete", message, str(beside.get(TOKENIZER_FILE, table.location)), hint)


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
        dequantized(checkpoint)  # raises, and says why the base that it holds is not read
    name = masked(config["base_model_name_or_path"])
    found = f"the base that its config names, {name}, is not on this machine" if name else "its config names no base"
    raise CkptError("no-base", f"does not hold its frozen weights, and {found}", checkpoint.location, hint)


def _unquantized(side: SideFiles) -> SideFiles:
    """A QLoRA run may leave the config of its quantized model, which does not describe the merged one."""
    own, config = side.base and side.base.model.config, side.config()
    if own is None or config is None or not config.settings.get("quantization_config"):
        return side
    return replace(side, folders=[own.location.parent, *side.folders])
