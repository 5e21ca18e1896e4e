"""Two tables of one model from different trainers, brought under the same names."""

from __future__ import annotations

from dataclasses import replace

from ckpt_cli.core import hints
from ckpt_cli.core.errors import CkptError, Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.models.families import as_transformers, has_trainers_names
from ckpt_cli.core.models.families.decoders import EMBEDDING
from ckpt_cli.core.models.families.megatron import ENGINE_NAMES, MEGATRON
from ckpt_cli.core.models.mapping.rules import renamed
from ckpt_cli.core.table.checkpoint import Checkpoint, amended


def across_trainers(a: Checkpoint, b: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
    """The notes of each say what was done to it, or why that could not be done."""
    if MEGATRON.recognises(a) and MEGATRON.recognises(b):
        a = _spelled_like(a, b)
        return a, _spelled_like(b, a)
    return _with_shared_names(a, b), _with_shared_names(b, a)


def renaming_is_not_enough(checkpoint: Checkpoint, model: Checkpoint) -> list[Problem]:
    """With torchtitan's Llama, renames make every key and shape fit, and the model talks nonsense."""
    config = model.model.config
    if not has_trainers_names(checkpoint) or EMBEDDING not in model.entries:
        return []
    message = "has its trainer's own names. Renaming is not enough, since rows may be fused or in another order"
    base = config.location.parent if config else "MODEL"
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
    is_third_naming = has_trainers_names(other) and other.framework != table.framework
    if not has_trainers_names(table) or not (EMBEDDING in other.entries or is_third_naming):
        return table
    config = other.model.config or table.model.config
    if config is None:
        note = "It has its trainer's own names. With a config.json beside either side, they are mapped for comparing."
        return amended(table, notes=[note])
    try:
        return as_transformers(table, config)
    except CkptError as error:
        return amended(table, notes=[f"It keeps its trainer's own names, since {error.path} {error.message}."])
