"""Makes a state dict that the model takes: what loads, what is resized, and what is filled in from the model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

from ckpt_cli.core.data.computed import NoValues, cast
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.dtypes import FLOAT32
from ckpt_cli.core.matching.causes import TRANSPOSED
from ckpt_cli.core.matching.match import lost_by_filling
from ckpt_cli.core.matching.report import Match
from ckpt_cli.core.table import cutting
from ckpt_cli.core.table.checkpoint import Entry, Tensor, Value, count_parameters


@dataclass(frozen=True)
class Adapted:
    """`entries` has the model's names, in the model's order."""

    entries: Mapping[str, Entry]
    resized: Sequence[str]
    filled: Sequence[str]
    dropped: Sequence[str]
    """Keys of the checkpoint that are not in `entries`."""
    coverage: float
    """With the overlap of resized tensors, and without what was filled in."""
    loads: bool
    needs_values: Sequence[str]
    """Keys that need values which the model does not have."""
    unused: Sequence[str]
    """Trained keys of the checkpoint that may be the true values of `filled`."""


def adapt(match: Match, resize: bool, fill: bool) -> Adapted:
    saved, model = match.checkpoint.entries, match.model
    ties = match.ties
    entries = {name: _first(saved, match.sources[name]) for name in match.loaded}
    resized = _resizable(match) if resize else {}
    filled, needs_values = [], []
    overlaps: dict[str, int] = {}
    for name, (own, wanted) in resized.items():
        entries[name], overlap = _resized(own, wanted)
        is_parameter = count_parameters({name: replace(wanted, tied_to=None)}) > 0
        overlaps[ties.get(name, name)] = overlap if is_parameter else 0
        if overlap < wanted.numel and not _has_values(wanted):
            needs_values.append(name)
    # A tied name takes its twin's new values. The model's own would overwrite them on loading.
    twins = {ties.get(name, name): entry for name, entry in entries.items()}
    if fill:
        for name in [name for name in model.entries if name not in entries]:
            if ties.get(name, name) in twins:
                entries[name] = twins[ties.get(name, name)]
                continue
            entries[name] = _first(model.entries, name)
            filled.append(name)
            if not _has_values(model.entries[name]):
                needs_values.append(name)

    used = {match.sources[name] for name in [*match.loaded, *resized]}
    counted = {ties.get(name, name) for name in match.loaded}
    gained = sum(numel for name, numel in overlaps.items() if name not in counted)
    is_whole = len(resized) == len(match.shape_mismatch)
    is_whole &= all(key.cause.is_harmless or ties.get(key.name, key.name) in twins for key in match.missing)
    is_whole &= all(key.cause.is_harmless for key in match.unexpected)
    # Filling in keys that the checkpoint has under other names gives a file that loads, and an untrained model.
    unused = lost_by_filling(match, resized)[0] if filled else []
    return Adapted(
        _with_ties({name: entries[name] for name in model.entries if name in entries}),
        list(resized),
        filled,
        [name for name in saved if name not in used],
        (match.loaded_parameters + gained) / match.parameters if gained else match.coverage,
        bool(used) and (is_whole or (fill and not unused and not needs_values)),
        needs_values,
        unused,
    )


def _resizable(match: Match) -> dict[str, tuple[Tensor, Tensor]]:
    """For each key of another shape that can be resized: the checkpoint's tensor, and the model's."""
    saved, wanted = match.checkpoint.tensors, match.model.tensors
    names = [key.name for key in match.shape_mismatch if key.cause.kind != TRANSPOSED.kind]
    pairs = {name: (saved.get(match.sources[name]), wanted.get(name)) for name in names}
    return {name: (own, other) for name, (own, other) in pairs.items() if own and other and _is_resizable(own, other)}


def _has_values(entry: Entry) -> bool:
    return isinstance(entry, Value) or (isinstance(entry, Tensor) and not isinstance(entry.data, NoValues))


def _first(entries: Mapping[str, Entry], name: str) -> Entry:
    entry = entries[name]
    return entries[entry.tied_to] if isinstance(entry, Tensor) and entry.tied_to else entry


def _is_resizable(saved: Tensor, wanted: Tensor) -> bool:
    is_same_kind = saved.dtype is wanted.dtype or (saved.dtype.is_floating and wanted.dtype.is_floating)
    return is_same_kind and len(saved.shape) == len(wanted.shape) and saved.numel > 0 and wanted.numel > 0


def _resized(saved: Tensor, wanted: Tensor) -> tuple[Tensor, int]:
    """The corner that both have from the checkpoint, and the rest from the model; and that corner's size."""
    dtype = saved.dtype if saved.dtype is wanted.dtype or saved.dtype.itemsize > 1 else FLOAT32
    own, rest = (Tensor(each.shape, cast(each.data, dtype), saved.role) for each in (saved, wanted))
    return cutting.overlay(own, rest), prod(map(min, saved.shape, wanted.shape))


def _with_ties(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Entries come from two tables, under new names, so only the very same data counts as tied."""
    firsts: dict[tuple[int, Shape], str] = {}
    tied = dict(entries)
    for name, entry in entries.items():
        if isinstance(entry, Tensor):
            first = firsts.setdefault((id(entry.data), entry.shape), name)
            tied[name] = replace(entry, tied_to=None if first == name else first)
    return tied
