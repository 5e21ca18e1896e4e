"""Brings two tables under the same names, so that they can be compared key by key. Notes say what was done to each."""

from __future__ import annotations

import re
from dataclasses import replace

from ckpt_cli.core import hints
from ckpt_cli.core.errors import CkptError, Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.matching.align import Alignment, ModuleTree, align
from ckpt_cli.core.matching.match import match
from ckpt_cli.core.matching.report import Match
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.families import as_transformers, dialect_of, for_model, has_trainers_names, renames_mislead
from ckpt_cli.core.models.families.decoders import EMBEDDING
from ckpt_cli.core.models.families.megatron import MEGATRON
from ckpt_cli.core.models.families.megatron.rules import ENGINE_NAMES
from ckpt_cli.core.models.hub_names.saving import dropped_on_loading
from ckpt_cli.core.models.mapping.rules import renamed
from ckpt_cli.core.models.ties import find_twins, recorded_ties, with_twins
from ckpt_cli.core.table.checkpoint import Checkpoint, amended, with_config
from ckpt_cli.core.table.select import without

_LAYER = re.compile(r".*?\.\d+\.")
_NAMINGS = {"hub": "the names that `save_pretrained` writes", "state-dict": "transformers' in-memory names"}


def comparable(a: Checkpoint, b: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
    """Both under one naming, and with the same tied names."""
    if a.model.shapes == b.model.shapes:
        return a, b
    a, b = _without_unloaded(a, b), _without_unloaded(b, a)
    if (named := _named_like(b, a)) is not b:
        b = named
    else:
        a = _named_like(a, b)
    a, b = _with_obstacle_noted(a, b), _with_obstacle_noted(b, a)
    return _with_ties_of(a, b), _with_ties_of(b, a)


def match_across(checkpoint: Checkpoint, model: Checkpoint, auto_rename: bool = False) -> Match:
    """As `match`, after what `from_pretrained` would do to the names."""
    model = _without_unloaded(model, checkpoint)
    named = _named_like(checkpoint, model)
    saved, wanted = _with_obstacle_noted(named, model), _with_obstacle_noted(model, named)
    config = model.model.config or checkpoint.model.config
    saved, wanted = _with_copies_marked(saved, wanted, config), _with_copies_marked(wanted, saved, config)
    found = match(saved, wanted, auto_rename)
    # The namings show only once a wrapper's prefix is gone.
    if found.applied_renames and (later := _named_like(found.checkpoint, model)) is not found.checkpoint:
        return replace(match(later, found.model), applied_renames=found.applied_renames, is_mapped=True)
    return replace(found, is_mapped=named is not checkpoint)


def _named_like(table: Checkpoint, other: Checkpoint) -> Checkpoint:
    """`table` under the naming of `other`, with a note; or `table` itself."""
    alignment = align(table, other)
    if not alignment.is_mapped:
        return table
    model = table.model.under(other.model.config or table.model.config)
    assert model.architecture is not None
    own = _NAMINGS.get(model.naming, "the names of another release of transformers")
    note = (
        f"It has {own} for {model.architecture.name}. "
        "Its tensors were compared as the other side names and shapes them."
    )
    return amended(alignment.a, notes=[note])


def _with_obstacle_noted(table: Checkpoint, other: Checkpoint) -> Checkpoint:
    """Names that differ only for want of an operation must not pass for a difference between the models."""
    if table.entries.keys() <= other.entries.keys():
        return table
    obstacle = Alignment(table, ModuleTree(other)).obstacle
    return amended(table, notes=[f"It was compared under its own names. It {obstacle.message}."]) if obstacle else table


def _is_saved(table: Checkpoint) -> bool:
    """Whether `save_pretrained` may have written it, which no longer writes pickles."""
    return bool(table.files) and all(file.location.name.endswith((".safetensors", ".json")) for file in table.files)


def _without_unloaded(table: Checkpoint, other: Checkpoint) -> Checkpoint:
    """A run cannot hold what transformers drops on loading, so an export that has it does not differ by that."""
    if not _is_saved(table) or _is_saved(other) or table.model.architecture is None:
        return table
    dropped = dropped_on_loading(table, table.model.architecture)
    # Megatron trains a prediction head, and its experts may only be fused otherwise.
    trained = tuple({found[0] for name in dropped & other.entries.keys() if (found := _LAYER.match(name))})
    names = {name for name in dropped - other.entries.keys() if not name.startswith(trained)}
    note = f"Not compared, as transformers drops them on loading: {folded_text(sorted(names), 3)}."
    return amended(without(table, names), notes=[note]) if names else table


def _with_copies_marked(table: Checkpoint, other: Checkpoint, config: ModelConfig | None) -> Checkpoint:
    """safetensors records no ties, so a copy that `other` leaves out would be taken for a weight of its own."""
    spare = [name for name, each in table.tensors.items() if name not in other.entries and each.tied_to is None]
    return with_twins(table, find_twins(with_config(table, config), spare))


def _with_ties_of(table: Checkpoint, other: Checkpoint) -> Checkpoint:
    """`table`, with the tied names that `other` has and that it leaves out."""
    twins = find_twins(table, [name for name in other.tensors if name not in table.entries], recorded_ties(other))
    note = f"It leaves out tied names, so their twins were compared in their place: {folded_text(twins, 3)}."
    return amended(with_twins(table, twins), notes=[note]) if twins else table


def across_trainers(a: Checkpoint, b: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
    """The notes of each say what was done to it, or why that could not be done."""
    if MEGATRON.recognises(a) and MEGATRON.recognises(b):
        a = _spelled_like(a, b)
        return a, _spelled_like(b, a)
    return _with_shared_names(a, b), _with_shared_names(b, a)


def _is_transformers(table: Checkpoint) -> bool:
    return EMBEDDING in table.entries or "model.language_model.embed_tokens.weight" in table.entries


def mapped_for(checkpoint: Checkpoint, model: Checkpoint) -> Checkpoint | None:
    """A trainer's own tensors as an export would have them, even if some do not fit. None if they need no mapping."""
    config = model.model.config
    if config is None or not has_trainers_names(checkpoint) or not _is_transformers(model):
        return None
    return for_model(checkpoint, config, must_fit=False)


def renaming_is_not_enough(checkpoint: Checkpoint, model: Checkpoint) -> list[Problem]:
    """With torchtitan's Llama, renames make every key and shape fit, and the model talks nonsense."""
    config = model.model.config
    if not renames_mislead(checkpoint, model):
        return []
    message = "has its trainer's own names. Renaming is not enough, since rows may be fused or in another order"
    if has_trainers_names(model):
        hint = "Weights are mapped only to transformers' names. The way back needs that trainer's own converter."
        return [Problem("trainer-names", message, str(model.location), hint)]
    base = config.location.parent if config and model.model.folders else "MODEL"
    hint = f"{hints.command('convert-zero', checkpoint.location, 'OUT', '--base', base)} writes it for transformers."
    return [Problem("trainer-names", message, str(checkpoint.location), hint)]


def _spelled_like(table: Checkpoint, other: Checkpoint) -> Checkpoint:
    spelled = {
        name: new
        for name, (new, _) in renamed(table.entries, ENGINE_NAMES, "save").items()
        if name not in other.entries and new in other.entries and new not in table.entries
    }
    if not spelled:
        return table
    entries = {spelled.get(name, name): entry for name, entry in table.entries.items()}
    note = f"Compared under Transformer Engine's names, as the other side has them: {folded_text(spelled, 3)}."
    return amended(replace(table, entries=entries), notes=[note])


def _with_shared_names(table: Checkpoint, other: Checkpoint) -> Checkpoint:
    is_third_naming = dialect_of(other) not in (None, dialect_of(table))
    if not has_trainers_names(table) or not (_is_transformers(other) or is_third_naming):
        return table
    config = other.model.config or table.model.config
    if config is None:
        note = "It has its trainer's own names. With a config.json beside either side, they are mapped for comparing."
        return amended(table, notes=[note])
    try:
        return as_transformers(table, config)
    except CkptError as error:
        return amended(table, notes=[f"It keeps its trainer's own names, since {error.path} {error.message}."])
