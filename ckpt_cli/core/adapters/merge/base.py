"""The base as the trained model held it: its class, its in-memory names, and every tied name."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ckpt_cli.core.adapters.layers import Adapter
from ckpt_cli.core.adapters.placement import Fit
from ckpt_cli.core.data.computed import cast
from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.dtypes import FLOAT32
from ckpt_cli.core.errors import UnsupportedError
from ckpt_cli.core.matching.model import BuiltModel
from ckpt_cli.core.models.architecture import Architecture, architecture_of, derived
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.hub_names import to_hub, to_state_dict
from ckpt_cli.core.models.hub_names.saving import dropped_on_loading
from ckpt_cli.core.names import EMBEDDING, LM_HEAD, is_head
from ckpt_cli.core.stream.samples import samples
from ckpt_cli.core.table.checkpoint import Checkpoint, Tensor, amended
from ckpt_cli.core.table.keys import rekeyed

_TASKS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_LITERAL = re.compile(r"[\w.]+\.(weight|bias)")


def trained_config(adapter: Adapter, config: ModelConfig | None) -> ModelConfig | None:
    """The base's config, naming the class that was trained: a classifier's base is usually a language model."""
    heads = [name for name in adapter.copies if is_head(name)]
    if config is None or config.model_type is None or adapter.config is None or not heads:
        return config
    mapping, task = adapter.config["auto_mapping"], _TASKS.get(adapter.config["task_type"])
    named = mapping.get("base_model_class") if isinstance(mapping, dict) else None
    for name, record in derived()["classes"].items():
        if record.get("type") == config.model_type and (name.endswith(task) if task else name == named):
            return replace(config, settings={**config.settings, "architectures": [name]})
    return config


def fit_to(adapter: Adapter, base: Checkpoint, config: ModelConfig | None) -> Fit:
    """An adapter has the names that its release of transformers held in memory, which in 4 were those on disk."""
    fits = []
    for table in _namings(adapter, base, config):
        fits.append(Fit(adapter, table))
        if not fits[-1].misfits and not (fits[-1].dropped and fits[-1].added):
            return fits[-1]
    return min(fits, key=lambda fit: len(fit.misfits))


def lacking_in(fit: Fit, config: ModelConfig | None) -> list[str]:
    """Without the layers that only the base's files have, such as those that predict further tokens."""
    architecture = architecture_of(config, fit.base.entries) if fit.lacking else None
    dropped = dropped_on_loading(fit.base, architecture) if architecture else ()
    return [name for name in fit.lacking if name not in dropped]


def _namings(adapter: Adapter, base: Checkpoint, config: ModelConfig | None) -> Iterator[Checkpoint]:
    if isinstance(base, BuiltModel):
        yield base
        return
    in_memory = with_memory_names(base, config)
    architecture = architecture_of(config, in_memory.entries)
    if architecture is None:
        yield _with_ties(base, _head_tie(adapter, base, config))
        return
    loaded = _with_prefix(in_memory, architecture)
    loaded = _with_ties(loaded, _declared_ties(loaded, architecture))
    yield loaded
    with contextlib.suppress(UnsupportedError):
        if (saved := to_hub(loaded, config, base)) is not loaded:
            yield saved


def with_memory_names(table: Checkpoint, config: ModelConfig | None) -> Checkpoint:
    """Or with its own, for the few models that have no mapping. An adapter may not touch what they store otherwise."""
    try:
        return to_state_dict(table, config)
    except UnsupportedError:
        return table


def _with_prefix(base: Checkpoint, architecture: Architecture) -> Checkpoint:
    """`from_pretrained` adds or removes it, as between GPT-2's release and its model with a head."""
    prefix = architecture.prefix
    is_wanted = any(part.path == prefix for part in architecture.parts)
    if not prefix or not is_wanted or any(name.startswith(prefix) for name in base.entries):
        return base

    def spelled(name: str) -> str:
        return name if architecture.has(name) and architecture.spelled(name) == name else prefix + name

    return amended(base, rekeyed(base.entries, spelled))


def _declared_ties(base: Checkpoint, architecture: Architecture) -> dict[str, list[str]]:
    names = dict.fromkeys(base.tensors)
    for part in architecture.parts:
        for pair in part.record.get("ties", {}).items():
            names.update(dict.fromkeys(part.path + name for name in pair if _LITERAL.fullmatch(name)))
    config = architecture.config
    if config.settings.get("is_encoder_decoder"):  # they share their embeddings even where the config unties the head
        tied = replace(config, settings={**config.settings, "tie_word_embeddings": True})
        architecture = architecture_of(tied, base.entries) or architecture
    return architecture.ties(names)


def is_shared_by_pattern(name: str, architecture: Architecture) -> bool:
    """Loading gives it to other modules too, whose names only the model itself knows."""
    return any(
        name.startswith(part.path) and re.match(source, name[len(part.path) :])
        for part in architecture.parts
        for target, source in part.record.get("ties", {}).items()
        if not _LITERAL.fullmatch(target)
    )


def _head_tie(adapter: Adapter, base: Checkpoint, config: ModelConfig | None) -> dict[str, list[str]]:
    """For a model that transformers does not have, the usual tie, if anything shows that it has such a head."""
    named = [*adapter.copies, *adapter.held, *(f"{layer.module}.weight" for layer in adapter.layers), *base.entries]
    tables = list(filter(EMBEDDING.search, base.tensors))
    is_untied = config is not None and config.settings.get("tie_word_embeddings") is False
    return {LM_HEAD: tables} if LM_HEAD in named and len(tables) == 1 and not is_untied else {}


def _with_ties(base: Checkpoint, ties: Mapping[str, Sequence[str]]) -> Checkpoint:
    """Names that the files leave out are added. Two that are both stored are tied only if their values agree."""
    groups: dict[str, list[str]] = {}
    for target, sources in ties.items():
        if len(sources) == 1:
            group = next((each for each in groups.values() if sources[0] in each), None)
            (group or groups.setdefault(sources[0], [sources[0]])).append(target)
    entries = dict(base.entries)
    for group in groups.values():
        stored = next((name for name in group if name in base.tensors), None)
        if stored is None:
            continue
        first = base.tensors[stored].tied_to or stored
        for name in (name for name in group if name != first):
            own = entries.get(name)
            if own is None or (isinstance(own, Tensor) and look_alike(own, base.tensors[first])):
                entries[name] = replace(base.tensors[first], tied_to=first)
    return amended(base, entries)


def look_alike(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and have_same_ends(one.data, other.data)


def have_same_ends(one: Data, other: Data) -> bool:
    if one is other:
        return True
    return len(set(samples([cast(each, FLOAT32) if each.dtype.is_floating else each for each in (one, other)]))) == 1
