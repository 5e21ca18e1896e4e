"""Which key of a checkpoint is which key of a live module, by the mappings that the commands use."""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile

from ckpt_cli.core.matching.comparing import match_across
from ckpt_cli.core.matching.match import match
from ckpt_cli.core.matching.report import Match
from ckpt_cli.core.models.families import for_model, has_trainers_names
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.table.keys import KeyRules
from ckpt_cli.core.table.select import with_rules


def without_trainers_names(checkpoint: Checkpoint, model: Checkpoint) -> Checkpoint:
    """Megatron and torchtitan fuse rows and order them otherwise, which no rename would mend."""
    config = model.model.config
    if config is None or not has_trainers_names(checkpoint) or match(checkpoint, model).loads:
        return checkpoint
    return for_model(checkpoint, config)


def match_module(checkpoint: Checkpoint, model: Checkpoint, auto_rename: bool) -> Match:
    """Wrappers such as `module.` and `_orig_mod.` are known by name, so they are mended unasked."""
    found = match_across(checkpoint, model, auto_rename)
    wrappers = list(takewhile(lambda each: each.unambiguous and each.cause == "wrapper", found.suggested_renames))
    if found.loads or not wrappers:
        return found
    unwrapped = with_rules(found.checkpoint, KeyRules(rename=[each.rule for each in wrappers]))
    again = match_across(unwrapped, model)
    return replace(again, applied_renames=wrappers, is_mapped=found.is_mapped or again.is_mapped)
