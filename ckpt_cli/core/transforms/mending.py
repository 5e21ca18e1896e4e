"""Changes to a stale config that the weights themselves settle: the class, labels, tokens, layers and ties."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ckpt_cli.core.adapters.keys import is_adapter_key
from ckpt_cli.core.errors import UnsupportedError
from ckpt_cli.core.models.architecture import Architecture, architectures_of, derived
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.config_changes import config_changes, label_changes, vocabulary_change
from ckpt_cli.core.models.hub_names import to_state_dict
from ckpt_cli.core.models.hub_names.fitting import counts_in, stack_indices, unwrapped
from ckpt_cli.core.models.hub_names.loading import LoadReport, load_report, without_bare_models
from ckpt_cli.core.models.ties import broken_ties
from ckpt_cli.core.names import is_head, is_vocabulary
from ckpt_cli.core.table.checkpoint import Checkpoint, with_config

_WRAPPED_CLASS = re.compile(r"(?:FSDP|DDP|Replicate)+(\w+)")
_FOR_EACH_LAYER = re.compile(r"\w*(layer_types|layers_block_type|per_layer|no_rope_layers)")


@dataclass(frozen=True)
class Evidence:
    """What is known beside the weights. A model with fewer rows or layers than its config may be a part of one."""

    fixed: Collection[str] = ()
    """The top-level settings that the user gave."""
    token_count: int | None = None
    """Of the run's tokenizer."""
    has_every_layer: bool = False
    """The save lists all that the model held."""
    in_release: Collection[str] = ()


@dataclass(frozen=True)
class Mended:
    changes: Mapping[str, Any] = field(default_factory=dict)
    """Top-level settings with their new values."""
    reasons: Sequence[str] = ()
    is_complete: bool = False
    """Under the mended config, the table lacks nothing and has nothing to spare."""
    rivals: Sequence[str] = ()
    """The classes that have these weights, if there are several."""

    def plus(self, changes: Mapping[str, Any], reason: str) -> Mended:
        return replace(self, changes={**self.changes, **changes}, reasons=[*self.reasons, reason])

    @property
    def notes(self) -> list[str]:
        return [f"To fit the weights, the config now {', and '.join(self.reasons)}."] if self.reasons else []


def mended_config(table: Checkpoint, config: ModelConfig, evidence: Evidence) -> Mended:
    """What is left wrong is refused later."""
    if config.remote_classes or any(map(is_adapter_key, table.entries)):
        return Mended()
    mended, wrapped = Mended(), _WRAPPED_CLASS.fullmatch(config.class_name or "")
    if wrapped and wrapped[1] in derived()["classes"] and "architectures" not in evidence.fixed:
        mended = mended.plus({"architectures": [wrapped[1]]}, f"names {wrapped[1]}, not its wrapper {wrapped[0]}")
    with contextlib.suppress(UnsupportedError):
        named = config.changed(mended.changes)
        own = to_state_dict(unwrapped(with_config(table, named)), named)
        if own.model.architecture is not None:
            return _Mending(own, config, evidence).run(mended)
    return mended


class _Mending:
    """A change is kept only if it leaves fewer faults. `table` has state-dict names."""

    def __init__(self, table: Checkpoint, config: ModelConfig, evidence: Evidence) -> None:
        self._table, self._config, self._evidence = table, config, evidence

    def run(self, mended: Mended) -> Mended:
        mended = self._with_tokens_and_ties(mended)
        own, report = self._with_counts(mended)
        if report.fault_count and "architectures" not in self._evidence.fixed:
            fitting = list(self._other_classes(mended, report))
            if len(fitting) == 1:
                return replace(fitting[0], is_complete=True)
            own = replace(own, rivals=[each.changes["architectures"][0] for each in fitting])
        return replace(own, is_complete=not report.fault_count and bool(report.expected.shapes))

    def _architecture(self, changes: Mapping[str, Any]) -> Architecture:
        architecture = self._table.model.under(self._config.changed(changes)).architecture
        assert architecture is not None
        return architecture

    def _report(self, changes: Mapping[str, Any]) -> LoadReport:
        return load_report(self._table, self._architecture(changes))

    def _is_free(self, changes: Mapping[str, Any]) -> bool:
        return changes.keys().isdisjoint(self._evidence.fixed)

    def _with_tokens_and_ties(self, mended: Mended) -> Mended:
        table, config, tokens = self._table, self._config, self._evidence.token_count
        if vocabulary := vocabulary_change(table.tensors, table, config, True, table.location):
            before, after = vocabulary
            changes = config_changes(config, vocabulary, False, {})
            # Fewer rows may be one rank's, unless the tokenizer needs no more.
            is_settled = after > before or (tokens is not None and tokens <= after)
            trial = self._report({**mended.changes, **changes})
            # Some embeddings have several rows for each token.
            is_settled &= trial.fault_count <= self._report(mended.changes).fault_count
            if config.settings.get("is_encoder_decoder"):  # each side may have a vocabulary of its own
                is_settled &= trial.is_proven
            if is_settled and self._is_free(changes):
                mended = mended.plus(changes, f"has {after:,} tokens, not {before:,}")
        ties = {} if config.settings.get("is_encoder_decoder") else broken_ties(table)
        if ties and all(is_vocabulary(name) for pair in ties.items() for name in pair):
            changes = config_changes(config.changed(mended.changes), None, True, {})
            if self._is_free(changes):
                mended = mended.plus(changes, "unties the output layer, which differs from the embedding")
        return mended

    def _with_counts(self, mended: Mended) -> tuple[Mended, LoadReport]:
        report = self._report(mended.changes)
        for propose in (self._layer_counts, self._label_counts):
            for changes, reason in list(propose(mended, report)) if report.fault_count else []:
                trial = self._report({**mended.changes, **changes})
                if trial.fault_count < report.fault_count and self._is_free(changes):
                    mended, report = mended.plus(changes, reason), trial
        return mended, report

    def _label_counts(self, mended: Mended, report: LoadReport) -> Iterator[tuple[Mapping[str, Any], str]]:
        rows = {shape[0] for name, shape, _ in report.reshaped if shape and is_head(name) and not is_vocabulary(name)}
        for count in sorted({*rows, *(each - 1 for each in rows)} - {0, -1}):  # a detector has a row for "nothing"
            if changes := label_changes(self._config, count):
                yield changes, f"has {count:,} labels (--set id2label='[\"a\", ...]' names them)"

    def _layer_counts(self, mended: Mended, report: LoadReport) -> Iterator[tuple[Mapping[str, Any], str]]:
        architecture = self._architecture(mended.changes)
        for part in architecture.parts:
            for stack, keys in part.record.get("stacks", {}).items():
                held = set(stack_indices(self._table, part, stack, architecture).values())
                if not held or held != set(range(len(held))):
                    continue
                for key, count in counts_in(part, keys).items():
                    lists = _resized_lists(part.settings, len(held))
                    if lists is not None and (len(held) > count or self._evidence.has_every_layer):
                        changes = _in_section(architecture.config.settings, part.settings, {key: len(held), **lists})
                        yield changes, f"has {key} {len(held)}, not {count}"

    def _other_classes(self, mended: Mended, report: LoadReport) -> Iterator[Mended]:
        """Those whose keys are exactly the table's. A head that is only missing may have been lost."""
        named, tensors = self._architecture(mended.changes), self._table.tensors
        has_other_head = set(without_bare_models(report, named).unexpected) - set(self._evidence.in_release)
        is_bare = bool(report.missing) and report.expected.shapes.keys().isdisjoint(tensors)
        if not (has_other_head or is_bare):
            return
        for rival in architectures_of(self._config.changed({"architectures": None})):
            if rival.name != named.name and all(map(rival.has, report.unexpected)):
                fitted, trial = self._with_counts(mended.plus({"architectures": [rival.name]}, f"names {rival.name}"))
                is_exact = all(name in trial.expected.shapes for name in report.unexpected if name in has_other_head)
                spare = (name for name in tensors if name not in trial.expected.shapes and is_head(name))
                is_spelled_so = 2 * len(tensors.keys() & trial.expected.shapes.keys()) > len(tensors)
                if not trial.fault_count and is_exact and is_spelled_so and not any(spare):
                    yield fitted


def _resized_lists(section: Mapping[str, Any], count: int) -> dict[str, Any] | None:
    """The settings that have an entry for each layer. None if the layers differ, since no file says which are left."""
    lists = {key: each for key, each in section.items() if _FOR_EACH_LAYER.fullmatch(key) and isinstance(each, list)}
    if any(each != values[0] for values in lists.values() for each in values):
        return None
    return {key: values[:1] * count for key, values in lists.items()}


def _in_section(settings: Mapping[str, Any], section: Mapping[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """The top-level changes that make `changes` in this section."""
    if settings is section:
        return changes
    for key, inner in settings.items():
        if isinstance(inner, dict) and (found := _in_section(inner, section, changes)):
            return {key: inner | found}
    return {}
