"""Gives each weight of the base its update, and says what that changes in the model's config."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ckpt_cli.core.adapters.mergeable import GIVE_16_BIT, altered_by
from ckpt_cli.core.adapters.placement import Fit, with_memory_names
from ckpt_cli.core.adapters.product import ArrayCache, Merged
from ckpt_cli.core.adapters.updates import Updates
from ckpt_cli.core.adapters.weights import MergedTies, Weights, commonest_dtype, held_dtype
from ckpt_cli.core.data.casts import as_numbers
from ckpt_cli.core.data.computed import cast
from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.dtypes import FLOAT32, FLOAT64, DType
from ckpt_cli.core.errors import Problem, UnsupportedError, some_of
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.models.architecture import template
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.config_changes import config_changes, vocabulary_change
from ckpt_cli.core.models.hub_names.expected import expected_of
from ckpt_cli.core.names import is_head
from ckpt_cli.core.quantization.writing import round_trip
from ckpt_cli.core.stream.reader import Reader
from ckpt_cli.core.stream.threads import one_blas_thread
from ckpt_cli.core.table.checkpoint import Checkpoint, Entry, Role, Tensor, amended, with_config
from ckpt_cli.core.table.keys import rekeyed
from ckpt_cli.core.table.run import RunState
from ckpt_cli.core.table.schemes import Scheme

_SAMPLED_WEIGHTS = 48
_SAMPLED_PLACES = 3
_SAMPLE_NUMEL = 1 << 13


@dataclass(frozen=True)
class SummedModel:
    table: Checkpoint
    """A plain model, under in-memory names."""
    settings: Mapping[str, Any]
    """What must change in the base's config."""
    is_untied: bool
    has_new_tokens: bool
    rounding_loss: float | None
    changes: Sequence[str]
    """Sentences on what else the adapter changed."""


def summed_model(
    fit: Fit, base_config: ModelConfig | None, is_own_base: bool, dtype: DType | None, fp8: Scheme | None = None
) -> SummedModel:
    """`fit` must have passed `require_fit`. With a `dtype` the sums stay fp32, to be rounded to it later.

    Without one, each tensor gets the dtype that it has in the base. `fp8` is what the sums will be quantized to.
    """
    adapter, checkpoint, config = fit.adapter, fit.adapter.checkpoint, fit.base.model.config
    assert adapter.config is not None
    updates = Updates(fit, adapter.config)
    weights = Weights(fit, is_base_chosen=not is_own_base and not altered_by(adapter.config))
    ties = MergedTies(fit, weights, updates)
    entries, sums = _summed(fit, weights, updates, ties, keeps_dtypes=dtype is None)
    surplus = _of_other_class(fit, weights, base_config)
    tensors = {name: entry for name, entry in entries.items() if isinstance(entry, Tensor) and name not in surplus}
    vocabulary = vocabulary_change(tensors, fit.base, config, is_own_base, checkpoint.location)
    copies = {name: tensors[name] for name in weights.copied if name in tensors}
    settings = config_changes(config, vocabulary, bool(ties.broken), copies) if config else {}

    plain = replace(
        checkpoint,
        files=list(dict.fromkeys([*checkpoint.files, *fit.base.files])),
        run=RunState() if checkpoint.run.is_deepspeed else checkpoint.run,
        module_versions=None,
    )
    notes = list(_notes(fit, sorted(copies), vocabulary, ties))
    entries = rekeyed(entries, lambda name: None if name in surplus else name)
    table = amended(with_config(plain, config), entries, (), [*updates.doubts(), *weights.warnings()])
    table = with_memory_names(table)
    if config and base_config and config.class_name != base_config.class_name:
        table = _as_other_class(table, surplus)
        settings["architectures"] = [config.class_name]
    if config and settings:
        table = with_config(table, replace(config, settings={**config.settings, **settings}))
    rounded = _as_rounded(sums, dtype) if fp8 is None else _as_quantized_again(sums, fit.base, fp8)
    return SummedModel(table, settings, bool(ties.broken), bool(vocabulary), _rounding_loss(rounded), notes)


def _notes(fit: Fit, copies: Sequence[str], vocabulary: tuple[int, int] | None, ties: MergedTies) -> Iterator[str]:
    if copies:
        yield f"Took the trained {folded_text(copies, 4)} from the adapter."
    if vocabulary:
        yield f"The vocabulary has {vocabulary[1]:,} tokens, not the base's {vocabulary[0]:,}."
    for names in ties.broken:
        yield f"{' and '.join(names)} are no longer the same, so they are untied."
    if fit.packed:
        is_held = any(each.decoded_from for each in fit.adapter.checkpoint.tensors.values())
        way = " Without --base, the update is added to the checkpoint's own." if is_held else ""
        yield f"The run trained on quantized weights, which the base's are only close to.{way}"
    if fit.added:
        yield f"The adapter's names have `{fit.added}` before the base's."


def _summed(
    fit: Fit, weights: Weights, updates: Updates, ties: MergedTies, keeps_dtypes: bool
) -> tuple[dict[str, Entry], dict[str, tuple[Merged, DType]]]:
    usual, kept, sums = commonest_dtype(fit.base.tensors.values()), ArrayCache(), {}
    entries = dict(weights.entries)
    for name, entry in weights.entries.items():
        if not isinstance(entry, Tensor) or name in ties.follows:
            continue
        before, data = fit.base.tensors.get(name), entry.data
        if (name in updates.sums or name in updates.token_rows) and (not entry.holds_numbers or data.dtype is FLOAT64):
            message = f"has {name} as {data.dtype}, and only float32, bfloat16 and float16 are merged into"
            raise UnsupportedError("unmergeable", message, fit.base.location, GIVE_16_BIT)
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
        if isinstance(data, Merged) and held:
            sums[name] = data, held.dtype
        role = before.role if before else entry.role
        entries[name] = Tensor(entry.shape, held if held and keeps_dtypes else data, role, copy=held)
    for name, leader in ties.follows.items():
        first = entries[leader]
        # Once the config unties one pair, loading ties none.
        entries[name] = replace(first, tied_to=leader) if isinstance(first, Tensor) and not ties.broken else first
    return rekeyed(entries, lambda name: name), sums


def _of_other_class(fit: Fit, weights: Weights, base_config: ModelConfig | None) -> set[str]:
    """What the base has for its own task, and the trained class has no place for."""
    new = fit.base.model.architecture
    if new is None or base_config is None or new.config.class_name == base_config.class_name:
        return set()
    old, expected = fit.base.model.under(base_config).architecture, expected_of(new.name, new.config.settings)
    return {
        name
        for name in fit.base.entries.keys() - weights.copied
        if (old is not None and old.has(name) and not new.has(name))
        or (is_head(name) and not any(map(expected.has_place_for, new.spellings(name))))
    }


def _as_other_class(table: Checkpoint, surplus: Collection[str]) -> Checkpoint:
    new = table.model.architecture
    assert new is not None
    notes = [f"The config now names {new.name}, which has the adapter's head."]
    if surplus:
        notes.append(f"Left out the base's own head: {folded_text(sorted(surplus), 4)}.")
    present = set(map(template, table.entries))
    warnings = []
    if unsaved := [name for name in new.parts[0].record.get("names", "").split() if name not in present]:
        message = f"lacks {some_of(unsaved)}, which {new.name} has and the base has not, so a loader will make it up"
        hint = "The run started it at random. Add it to `modules_to_save`, or merge a checkpoint with frozen weights."
        warnings.append(Problem("adapter-incomplete", message, str(table.location), hint))
    return amended(table, notes=notes, warnings=warnings)


def _as_rounded(sums: Mapping[str, tuple[Merged, DType]], dtype: DType | None) -> list[tuple[Merged, Data]]:
    return [(each, cast(each, dtype or held)) for each, held in sums.values() if (dtype or held) is not FLOAT32]


def _as_quantized_again(
    sums: Mapping[str, tuple[Merged, DType]], base: Checkpoint, scheme: Scheme
) -> list[tuple[Merged, Data]]:
    """A quantized weight with a small update rounds back to itself. A plain one has no such pull, and is left out."""
    again = (each for name, (each, _) in sums.items() if name in base.tensors and base.tensors[name].decoded_from)
    return [(each, round_trip(each, each.update.rows.length, each.update.columns.length, scheme)) for each in again]


def _rounding_loss(sums: Sequence[tuple[Merged, Data]]) -> float | None:
    """The norm of the rounding error over the norm of the update, from samples. None if nothing is rounded."""
    error = update = 0.0
    with Reader() as reader, one_blas_thread(), np.errstate(all="ignore"):
        # A stride that is no whole number does not land on the same module of every layer.
        for index in dict.fromkeys(len(sums) * step // _SAMPLED_WEIGHTS for step in range(_SAMPLED_WEIGHTS) if sums):
            exact, stored = sums[index]
            count = min(exact.numel, _SAMPLE_NUMEL)
            starts = {(exact.numel - count) * place // (_SAMPLED_PLACES - 1) for place in range(_SAMPLED_PLACES)}
            for start in sorted(starts):
                data = (exact.weight, exact, stored)
                raws = reader.read(*((each, start, start + count) for each in data))
                before, after, rounded = (as_numbers(raw, each.dtype) for raw, each in zip(raws, data, strict=True))
                share = exact.numel / (count * len(starts))
                error += share * float(np.square(rounded - after, dtype=np.float64).sum())
                update += share * float(np.square(after - before, dtype=np.float64).sum())
            exact.forget()  # this read checked no checksum, so the write must not build on it
    return math.sqrt(error / update) if update > 0 and math.isfinite(error + update) else None
