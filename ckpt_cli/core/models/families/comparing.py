"""Two tables of one model from different trainers, brought under the same names."""

from __future__ import annotations

import re
from dataclasses import replace

from ckpt_cli.core import hints
from ckpt_cli.core.errors import CkptError, Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.layouts.megatron.records import FRAMEWORK as MEGATRON
from ckpt_cli.core.models.families import as_transformers, has_trainers_names
from ckpt_cli.core.models.families.decoder import EMBEDDING
from ckpt_cli.core.table.checkpoint import Checkpoint, amended

# What megatron-core's own layers call a tensor, and what Transformer Engine's do.
_SPELLINGS = (
    (re.compile(r"\.input_layernorm\."), ".self_attention.linear_qkv.layer_norm_"),
    (re.compile(r"\.pre_mlp_layernorm\."), ".mlp.linear_fc1.layer_norm_"),
    (re.compile(r"\.local_experts\.(\d+)\.(.*)"), r".\2\1"),
)


def across_trainers(a: Checkpoint, b: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
    """The notes of each say what was done to it, or why that could not be done."""
    if a.framework == b.framework == MEGATRON:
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
    renamed = {
        name: spelled
        for name in table.entries
        if name not in other.entries
        for pattern, replacement in _SPELLINGS
        if (spelled := pattern.sub(replacement, name)) in other.entries and spelled not in table.entries
    }
    if not renamed:
        return table
    entries = {renamed.get(name, name): entry for name, entry in table.entries.items()}
    note = f"Compared under Transformer Engine's names, as the other side has them: {folded_text(renamed, 3)}."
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
