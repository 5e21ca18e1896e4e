"""Matches a checkpoint's keys against a model's. Only the two tables are read."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.matching import causes
from ckpt_cli.core.matching.renames import Rename, infer_renames, shapes_of, sure_pairs
from ckpt_cli.core.matching.report import RENAMES, Cause, Key, Match, OtherDtype, OtherShape
from ckpt_cli.core.matching.unused import trained_among
from ckpt_cli.core.models.hub_names.fitting import is_old_buffer
from ckpt_cli.core.models.model import BuiltModule, Model
from ckpt_cli.core.models.ties import find_twins, first_names
from ckpt_cli.core.names import find_prefixes, is_head
from ckpt_cli.core.table.checkpoint import Absent, Checkpoint, Entry, Tensor, Value, count_parameters, is_extra_state
from ckpt_cli.core.table.keys import KeyRules

_COUNTER = "num_batches_tracked"
# A config does not record `base_model_prefix`. For a model that transformers lacks, it is the type or one of these.
_USUAL_PREFIXES = ("model.", "transformer.", "roberta.", "deberta.", "bert.")
_RESIZABLE = ("vocabulary", "head")


def match(checkpoint: Checkpoint, model: Checkpoint, auto_rename: bool = False) -> Match:
    renames = infer_renames(shapes_of(checkpoint.entries), shapes_of(model.entries))
    sure = [rename for rename in renames if rename.doubt is None]
    if auto_rename and sure:
        return _once_renamed(checkpoint, model, renames)
    found = _Matcher(checkpoint, model, renames).report()
    is_explained = all(group.cause.kind in RENAMES or group.cause.is_harmless for group in found.groups)
    if sure and not (is_explained and found.coverage_if_renamed == 1):
        return replace(found, if_renamed=_once_renamed(checkpoint, model, renames))
    return found


def _once_renamed(checkpoint: Checkpoint, model: Checkpoint, renames: Sequence[Rename]) -> Match:
    sure = [rename for rename in renames if rename.doubt is None]
    rules = KeyRules(rename=[rename.rule for rename in sure])
    renamed = replace(checkpoint, entries=rules.apply(checkpoint.entries))
    doubtful = [
        replace(rename, pairs={rules.new_name(old): new for old, new in rename.pairs.items()})
        for rename in renames[len(sure) :]
    ]
    return replace(_Matcher(renamed, model, doubtful).report(), applied_renames=sure)


def lost_by_filling(found: Match, resized: Collection[str]) -> tuple[list[str], list[str]]:
    """The trained keys that `--fill` would leave unused, and the keys that it would take from the model instead."""
    saved, wanted = found.checkpoint.entries, found.model.entries
    unfit = [key.name for key in found.shape_mismatch if key.name not in resized]
    filled = [*(key.name for key in found.missing if not key.cause.is_harmless), *unfit]
    unused = [key.name for key in found.unexpected if not key.cause.is_harmless]
    unused += [found.sources[name] for name in filled if name in found.sources]
    return trained_among({name: saved[name] for name in unused}, {name: wanted[name] for name in filled}), filled


def _shape(entry: Entry) -> Shape | None:
    if isinstance(entry, Tensor):
        return entry.shape
    return (0,) if isinstance(entry, Absent) and entry.is_hollow else None


def _fits(name: str, saved: Entry, wanted: Entry) -> bool:
    if isinstance(saved, Absent) or isinstance(wanted, Absent):
        return False
    if isinstance(wanted, Value) or is_extra_state(name):
        return True
    # torch still takes a scalar that was saved, as before 0.4, with shape [1].
    return isinstance(saved, Tensor) and (saved.shape == wanted.shape or (saved.shape, wanted.shape) == ((1,), ()))


class _Matcher:
    def __init__(self, checkpoint: Checkpoint, model: Checkpoint, renames: Sequence[Rename]) -> None:
        self._checkpoint, self._model, self._renames = checkpoint, model, renames
        self._built = model.model.built or BuiltModule()
        prefix, prefixed = _base_prefix(checkpoint.entries, model.model)
        self._ties = first_names(model)
        self._prefix_cause = causes.base_prefix(prefix)
        self._sources = {name: name for name in model.entries if name in checkpoint.entries} | prefixed
        sure = sure_pairs(renames)
        self._sources_if_renamed = {new: old for old, new in sure.items()} | self._sources
        self._loaded = self._fitting(self._sources)
        self._loaded_if_renamed = self._fitting(self._sources_if_renamed) if sure else self._loaded
        self._filled = {self._ties.get(name, name) for name in self._loaded_if_renamed}
        self._used = {
            getattr(checkpoint.entries[saved], "tied_to", None) or saved
            for saved in map(self._sources_if_renamed.__getitem__, self._loaded_if_renamed)
        }
        rules = KeyRules(rename=[rename.rule for rename in renames if rename.doubt is None])
        names = {old: new for new, old in prefixed.items()} | sure
        names |= {name: rules.new_name(name) for name in checkpoint.entries if rules and name not in names}
        self._left_out = _left_out_ties(checkpoint, model, names)
        self._diagnosis = causes.Diagnosis(checkpoint, model, names)
        self._renamed: tuple[dict[str, Cause], dict[str, Cause]] = ({}, {})
        for rename in reversed(renames):
            if rename.is_guess and any(map(is_head, [*rename.pairs, *rename.pairs.values()])):
                continue  # another task's head is the likelier cause
            cause = causes.of_rename(rename)
            self._renamed[0].update(dict.fromkeys(rename.pairs, cause))
            self._renamed[1].update(dict.fromkeys(rename.pairs.values(), cause))

    def _fitting(self, sources: Mapping[str, str]) -> list[str]:
        saved = self._checkpoint.entries
        return [
            name
            for name, wanted in self._model.entries.items()
            if name in sources and _fits(name, saved[sources[name]], wanted)
        ]

    def report(self) -> Match:
        saved, wanted = self._checkpoint.entries, self._model.entries
        loaded, prefixed = set(self._loaded), set(self._sources.values())
        filled = {self._ties.get(name, name) for name in loaded}
        missing, shapes, dtypes = [], [], []
        for name, entry in wanted.items():
            own = saved[self._sources[name]] if name in self._sources else None
            if own is None:
                missing.append(Key(name, _shape(entry), self._why_missing(name, filled)))
            elif isinstance(own, Absent) and not own.is_hollow:
                is_filled = self._ties.get(name, name) in filled
                missing.append(
                    Key(name, _shape(entry), causes.TIED if is_filled else self._diagnosis.absent(own, False))
                )
            elif name not in loaded:
                shapes.append(OtherShape(name, _shape(own), _shape(entry), self._why_unfit(name, own, entry)))
            elif isinstance(own, Tensor) and isinstance(entry, Tensor) and own.dtype is not entry.dtype:
                dtypes.append(OtherDtype(name, own.dtype.name, entry.dtype.name))
            if name in loaded and name not in saved:
                missing.append(Key(name, _shape(entry), self._prefix_cause))
        unexpected = [
            Key(name, _shape(entry), self._prefix_cause if name in prefixed else self._why_unexpected(name, entry))
            for name, entry in saved.items()
            if name not in wanted
        ]
        parameters, covered = self._parameters(wanted), self._parameters(filled)
        found = Match(
            self._checkpoint,
            self._model,
            self._sources,
            self._ties | self._left_out,
            self._loaded,
            missing,
            unexpected,
            shapes,
            dtypes,
            parameters,
            covered,
            self._share(covered, parameters, self._loaded),
            self._share(self._parameters(self._filled), parameters, self._loaded_if_renamed),
            self._renames,
        )
        offers_fill = any(key.cause.without_fill for key in (*missing, *unexpected))
        resized = [key.name for key in shapes if key.cause.kind in _RESIZABLE]
        if missing and offers_fill and lost_by_filling(found, resized)[0]:
            return replace(
                found,
                missing=[replace(key, cause=key.cause.without_fill or key.cause) for key in missing],
                unexpected=[replace(key, cause=key.cause.without_fill or key.cause) for key in unexpected],
            )
        return found

    def _parameters(self, names: Collection[str]) -> int:
        entries = {name: self._model.entries[name] for name in names if name not in self._ties}
        return count_parameters({name: each for name, each in entries.items() if not self._is_old_buffer(name, each)})

    def _share(self, covered: int, parameters: int, loaded: Collection[str]) -> float:
        """By keys where the model has no parameters, or some of unknown size."""
        if parameters and not self._model.absent:
            return covered / parameters
        return len(loaded) / max(1, len(self._model.entries))

    def _why_missing(self, name: str, filled: Collection[str]) -> Cause:
        first = self._ties.get(name, name)
        if first in filled:
            return causes.TIED
        if name in self._renamed[1]:
            return self._renamed[1][name]
        if first in self._filled:
            return causes.TIED
        if name.endswith(_COUNTER):
            return causes.COUNTER
        if self._is_old_buffer(name, self._model.entries[name]):
            return causes.STALE
        if any(re.search(pattern, name) for pattern in self._built.optional):
            return causes.WAIVED
        if (saved := self._sources_if_renamed.get(first)) is not None:  # tied to a weight that does not fit
            return self._why_unfit(first, self._checkpoint.entries[saved], self._model.entries[first])
        return self._diagnosis.missing(name)

    def _why_unexpected(self, name: str, entry: Entry) -> Cause:
        if name in self._renamed[0]:
            return self._renamed[0][name]
        if isinstance(entry, Tensor) and ((entry.tied_to or name) in self._used or name in self._left_out):
            return causes.TIED
        if name.endswith(_COUNTER):
            return causes.COUNTER
        if self._is_old_buffer(name, entry):
            return causes.STALE
        if any(re.search(pattern, name) for pattern in self._built.ignored):
            return causes.WAIVED
        return self._diagnosis.unexpected(name)

    def _why_unfit(self, name: str, saved: Entry, wanted: Entry) -> Cause:
        for is_the_models, entry in enumerate((saved, wanted)):
            if isinstance(entry, Absent):
                return self._diagnosis.absent(entry, bool(is_the_models))
        return self._diagnosis.other_shape(name, _shape(saved) or (), _shape(wanted) or ())

    def _is_old_buffer(self, name: str, entry: Entry) -> bool:
        return self._model.model.config is not None and is_old_buffer(name, entry)


def _left_out_ties(checkpoint: Checkpoint, model: Checkpoint, names: Mapping[str, str]) -> dict[str, str]:
    """Keys of the checkpoint that `save_pretrained` left out of the model's folder as tied, each with its twin there.

    `names` gives the checkpoint's keys as the model would.
    """
    if model.model.built is not None or model.model.config is None:
        return {}
    saved, wanted = checkpoint.tensors, model.tensors
    spare = {name: key for key in saved if (name := names.get(key, key)) not in model.entries}
    twins = find_twins(model, spare, model.model.usual_ties)
    return {spare[name]: first for name, first in twins.items() if saved[spare[name]].shape == wanted[first].shape}


def _base_prefix(saved: Collection[str], model: Model) -> tuple[str, dict[str, str]]:
    """As transformers does between a base model and one with a head: the prefix, and the keys that it matches."""
    wanted = model.entries
    if model.config is None:
        return "", {}
    unexpected, missing = {name for name in saved if name not in wanted}, {name for name in wanted if name not in saved}
    added = find_prefixes(missing, unexpected.__contains__, deepest=1)
    dropped = find_prefixes(unexpected, missing.__contains__, deepest=1)
    if not (added or dropped):
        return "", {}
    for prefix in _base_prefixes(model):
        if prefix in added and not any(name.startswith(prefix) for name in saved):
            return prefix, {prefix + name: name for name in saved if name in unexpected and prefix + name in missing}
        if prefix in dropped and not any(name.startswith(prefix) for name in wanted):
            return prefix, {name: prefix + name for name in wanted if name in missing and prefix + name in unexpected}
    return "", {}


def _base_prefixes(model: Model) -> Sequence[str]:
    if model.built is not None:
        return [model.built.base_prefix]
    if model.architecture is not None:
        return [model.architecture.prefix]
    assert model.config is not None
    return [f"{model.config.model_type}.".replace("-", "_"), *_USUAL_PREFIXES]
