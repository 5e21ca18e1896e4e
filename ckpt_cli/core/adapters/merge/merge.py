"""The merge itself: checks that the adapter fits, gives each weight its update, and decides which ties still hold."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatchcase
from typing import Any

from ckpt_cli.core import hints
from ckpt_cli.core.adapters.config import AdapterConfig
from ckpt_cli.core.adapters.keys import is_adapter_key
from ckpt_cli.core.adapters.layers import Adapter, adapter_of
from ckpt_cli.core.adapters.merge.base import fit_to, lacking_in, trained_config, with_memory_names
from ckpt_cli.core.adapters.merge.config import config_changes, vocabulary_change
from ckpt_cli.core.adapters.merge.product import Kept, Merged
from ckpt_cli.core.adapters.merge.settings import altered_by
from ckpt_cli.core.adapters.merge.ties import Ties
from ckpt_cli.core.adapters.merge.updates import Updates
from ckpt_cli.core.adapters.merge.weights import Weights, commonest_dtype, frozen_base, held_dtype
from ckpt_cli.core.adapters.placement import Fit, Misfit
from ckpt_cli.core.data.computed import cast
from ckpt_cli.core.dtypes import FLOAT32, FLOAT64, DType
from ckpt_cli.core.errors import CkptError, Problem, UnsupportedError, some_of
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.formatting import counted
from ckpt_cli.core.models.architecture import architecture_of, template
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.hub_names import to_state_dict
from ckpt_cli.core.names import is_vocabulary
from ckpt_cli.core.table.checkpoint import Checkpoint, Entry, Role, Tensor, amended
from ckpt_cli.core.table.keys import rekeyed
from ckpt_cli.core.table.run import RunState

_GIVE_16_BIT = "Give the 16-bit model that it was made from as --base."


@dataclass(frozen=True)
class MergeOptions:
    adapter: str | None
    """Its name inside the keys."""
    adapter_config: AdapterConfig
    base: Checkpoint | None
    """None for the checkpoint's own frozen weights."""
    config: ModelConfig | None
    keeps_dtypes: bool = True
    """Each tensor gets the dtype that it has in the base. Otherwise sums stay fp32, to be rounded later."""
    new_keys: Sequence[str] = ()
    allow_missing: bool = False


@dataclass(frozen=True)
class MergedModel(Checkpoint):
    """The table of a plain model, under in-memory names."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    """What must change in the base's config."""
    sums: Sequence[tuple[Merged, DType]] = ()
    """Each weight that has an update, before rounding, with its dtype in the base."""
    is_untied: bool = False
    has_new_tokens: bool = False


def merged(checkpoint: Checkpoint, options: MergeOptions) -> MergedModel:
    """The adapter's config must have passed `require_mergeable`."""
    adapter = adapter_of(checkpoint, options.adapter, options.adapter_config)
    base, config = options.base or frozen_base(adapter), trained_config(adapter, options.config)
    _require_plain(base, config)
    fit = fit_to(adapter, base, config)
    warnings = [*_require_fit(fit, options, config), *_left_outside(adapter)]
    updates = Updates(fit, options.adapter_config, config)
    weights = Weights(fit, is_base_chosen=options.base is not None and not altered_by(options.adapter_config))
    ties = Ties(fit, weights, updates, config)
    entries, sums = _summed(fit, weights, updates, ties, options.keeps_dtypes)
    tensors = {name: entry for name, entry in entries.items() if isinstance(entry, Tensor)}
    vocabulary = vocabulary_change(tensors, fit.base, config, options.base is None, checkpoint.location)
    copies = {name: tensors[name] for name in weights.copied if name in tensors}
    settings = config_changes(config, vocabulary, bool(ties.broken), copies) if config else {}

    notes = [f"Merged {counted(len(adapter.layers), 'LoRA layer')}."]
    notes += [f"Took the trained {folded_text(sorted(copies), 4)} from the adapter."] if copies else []
    notes += [f"The vocabulary has {vocabulary[1]:,} tokens, not the base's {vocabulary[0]:,}."] if vocabulary else []
    notes += [f"{' and '.join(names)} are no longer the same, so they are untied." for names in ties.broken]
    notes += ["The run trained on quantized weights, which the base's are only close to."] if fit.packed else []
    notes += [f"The adapter's names have `{fit.added}` before the base's."] if fit.added else []
    warnings += [*updates.doubts(), *weights.warnings()]
    files = list(dict.fromkeys([*checkpoint.files, *base.files]))
    table = amended(
        replace(
            checkpoint,
            files=files,
            run=RunState() if checkpoint.run.is_deepspeed else checkpoint.run,
            module_versions=None,
        ),
        entries,
        notes,
        warnings,
    )
    table = with_memory_names(table, config)
    if config and options.config and config.class_name != options.config.class_name:
        table = _as_other_class(table, config, options.config)
        settings["architectures"] = [config.class_name]
    own = {each.name: getattr(table, each.name) for each in fields(Checkpoint)}
    return MergedModel(
        **own, settings=settings, sums=sums, is_untied=bool(ties.broken), has_new_tokens=bool(vocabulary)
    )


def _require_plain(base: Checkpoint, config: ModelConfig | None) -> None:
    packed = [name for name, tensor in base.tensors.items() if tensor.is_quantized]
    if packed or (config is not None and config.settings.get("quantization_config")):
        message = "is quantized, so an update cannot be added to it exactly"
        raise UnsupportedError("quantized", message, base.location, _GIVE_16_BIT, tensors=packed)
    if any(map(is_adapter_key, base.entries)):
        message = "holds an adapter itself, so it is no base"
        raise CkptError("base-differs", message, base.location, "Give the model that training began with as --base.")
    if parts := [each for each in base.warnings if each.kind in ("one-rank", "one-shard")]:
        raise CkptError.of(parts)


def _require_fit(fit: Fit, options: MergeOptions, config: ModelConfig | None) -> list[Problem]:
    """Raises unless all of the adapter has a place, and the base has no place left that the adapter should fill."""
    adapter = fit.adapter
    stored = {*adapter.copies.values(), *adapter.held.values()}

    def is_new(misfit: Misfit) -> bool:
        is_named = any(fnmatchcase(name, glob) for name in (misfit.key, misfit.name) for glob in options.new_keys)
        return is_named and misfit.wanted is None and misfit.key in stored

    misfits = [each for each in fit.misfits if not is_new(each)]
    if any(each.wanted is None for each in misfits):
        _require_memory_names(fit.base, config)
    if misfits or (fit.dropped and fit.added):
        raise _misfit_error(fit, misfits, is_own_base=options.base is None)
    if not (lacking := lacking_in(fit, config)):
        return []
    message = f"has nothing for weights of the base that its config says were trained: {folded_text(lacking, 4)}"
    hint = "The base may be a deeper model, or the save incomplete. --allow-missing leaves those weights as they are."
    problem = Problem("adapter-incomplete", message, str(adapter.checkpoint.location), hint, tuple(lacking))
    return [replace(problem, hint=None, is_accepted=True) if options.allow_missing else problem]


def _require_memory_names(base: Checkpoint, config: ModelConfig | None) -> None:
    """Without them, even the right base seems to lack layers."""
    try:
        to_state_dict(base, config)
    except UnsupportedError as error:
        message = f"stores adapted weights under other names than the adapter's, and {error.message}"
        hint = "Merge from a checkpoint that holds its frozen weights, or use PEFT's `merge_and_unload`."
        raise UnsupportedError("unmergeable", message, base.location, hint) from None


def _misfit_error(fit: Fit, misfits: Sequence[Misfit], is_own_base: bool) -> CkptError:
    adapter, tensors = fit.adapter, fit.adapter.checkpoint.tensors
    kernels = [layer.factors for layer in adapter.layers if layer.factors and {*layer.factors} <= tensors.keys()]
    if grouped := [a for a, b in kernels if tensors[a].shape[2:] and tensors[b].shape[1:2] < tensors[a].shape[:1]]:
        message = f"adapts convolutions with groups, whose update no such kernel can hold: {folded_text(grouped, 4)}"
        return UnsupportedError("unmergeable", message, adapter.checkpoint.location, tensors=grouped)
    reshaped = [each for each in misfits if each.wanted is not None]
    homeless = [each.key for each in misfits if each.wanted is None]
    causes = [f"other shapes: {some_of(reshaped, 6)}"] if reshaped else []
    causes += [f"no place for: {folded_text(homeless, 4)}"] if homeless else []
    causes = causes or [f"other names: `{fit.dropped}` where the adapter has `{fit.added}`"]
    hint = "Give the model that training began with as --base."
    if any(is_vocabulary(f"{each.name}.weight") for each in reshaped):
        hint += " If tokens were added, it must have them: their frozen rows are not in this checkpoint."
    if not is_own_base:
        check = hints.command("load-mismatch", adapter.checkpoint.location, fit.base.location)
        hint += f" {check} lists every difference, and any rename that helps."
    message = f"does not fit the adapter. It has {'; and '.join(causes)}"
    return CkptError("base-differs", message, fit.base.location, hint, tensors=[each.key for each in misfits])


def _left_outside(adapter: Adapter) -> Iterator[Problem]:
    tensors = adapter.checkpoint.tensors
    names = [key for key in adapter.outside if key in tensors and tensors[key].role in (Role.TRAINABLE, Role.UNKNOWN)]
    if names:
        message = f"has weights beside the PEFT model, which are left out: {folded_text(names, 4)}"
        hint = "--exclude GLOB says that this is meant, and a conversion without --merge-lora keeps them."
        yield Problem("trained-outside-adapter", message, str(adapter.checkpoint.location), hint, tuple(names))


def _summed(
    fit: Fit, weights: Weights, updates: Updates, ties: Ties, keeps_dtypes: bool
) -> tuple[dict[str, Entry], list[tuple[Merged, DType]]]:
    usual, kept, sums = commonest_dtype(fit.base.tensors.values()), Kept(), []
    entries = dict(weights.entries)
    for name, entry in weights.entries.items():
        if not isinstance(entry, Tensor) or name in ties.follows:
            continue
        before, data = fit.base.tensors.get(name), entry.data
        if (name in updates.sums or name in updates.token_rows) and (not entry.holds_numbers or data.dtype is FLOAT64):
            message = f"has {name} as {data.dtype}, and only float32, bfloat16 and float16 are merged into"
            raise UnsupportedError("unmergeable", message, fit.base.location, _GIVE_16_BIT)
        if name in updates.token_rows:
            data = updates.token_rows[name].put_into(entry)
        if name in updates.sums:
            data = Merged(data, updates.sums[name], kept)
        held = None
        if entry.holds_numbers and data.dtype.itemsize in (2, 4):
            # At stage 3 a master does not say how the model held it.
            is_known = (
                before is not None and before.holds_numbers and (before.role is not Role.TRAINABLE or before.copy)
            )
            dtype = held_dtype(before) if before is not None and is_known else usual
            held = cast(data, dtype if dtype.itemsize in (2, 4) else FLOAT32)
        sums += [(data, held.dtype)] if isinstance(data, Merged) and held else []
        role = before.role if before else entry.role
        entries[name] = Tensor(entry.shape, held if held and keeps_dtypes else data, role, copy=held)
    for name, leader in ties.follows.items():
        first = entries[leader]
        # Once the config unties one pair, loading ties none.
        entries[name] = replace(first, tied_to=leader) if isinstance(first, Tensor) and not ties.broken else first
    return rekeyed(entries, lambda name: name), sums


def _as_other_class(table: Checkpoint, config: ModelConfig, base_config: ModelConfig) -> Checkpoint:
    """Without the head of the base's own task."""
    new, old = architecture_of(config, table.entries), architecture_of(base_config, table.entries)
    assert new is not None
    surplus = {name for name in table.entries if old is not None and old.has(name) and not new.has(name)}
    notes = [f"The config now names {new.name}, which has the adapter's head."]
    notes += [f"Left out the base's own head: {folded_text(sorted(surplus), 4)}."] if surplus else []
    present = set(map(template, table.entries))
    warnings = []
    if unsaved := [name for name in new.parts[0].record.get("names", "").split() if name not in present]:
        message = f"lacks {some_of(unsaved)}, which {new.name} has and the base has not, so a loader will make it up"
        hint = "The run started it at random. Add it to `modules_to_save`, or merge a checkpoint with frozen weights."
        warnings.append(Problem("adapter-incomplete", message, str(table.location), hint))
    return amended(table, rekeyed(table.entries, lambda name: None if name in surplus else name), notes, warnings)
