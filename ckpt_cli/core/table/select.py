"""Which keys are written, and under which names."""

from __future__ import annotations

from dataclasses import replace

from ckpt_cli.core import hints
from ckpt_cli.core.errors import CkptError, Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.table.checkpoint import Checkpoint, Role, amended
from ckpt_cli.core.table.keys import KeyRules, rekeyed


def with_rules(checkpoint: Checkpoint, rules: KeyRules, reports_unused: bool = True) -> Checkpoint:
    if not rules:
        return checkpoint
    entries = rules.apply(checkpoint.entries)
    if not entries:
        hint = f"{hints.command('inspect', *checkpoint.arguments, '--tensors')} lists the names."
        raise CkptError("no-tensors", "no key is left by --include and --exclude", checkpoint.location, hint)
    standing = [
        each for each in checkpoint.warnings if each.kind != "assumed-tie" or any(map(rules.keeps, each.tensors))
    ]
    unused = rules.unused(checkpoint.entries) if reports_unused else []
    renamed = replace(checkpoint, entries=entries, warnings=[*standing, *unused])
    return replace(renamed, module_versions=None) if rules.strip_prefix or rules.rename else renamed


def without_ties(checkpoint: Checkpoint) -> Checkpoint:
    return without(checkpoint, {name for name, tensor in checkpoint.tensors.items() if tensor.tied_to})


def without_frozen(checkpoint: Checkpoint) -> Checkpoint:
    roles = {name: tensor.role for name, tensor in checkpoint.tensors.items()}
    dropped = {name for name, role in roles.items() if role is Role.FROZEN}
    checkpoint = without(checkpoint, dropped | {name for name, entry in checkpoint.absent.items() if entry.tied_to})
    if not (unknown := [name for name, role in roles.items() if role is Role.UNKNOWN]):
        return checkpoint
    message = f"does not record whether these were frozen, so they are kept: {folded_text(unknown)}"
    return amended(
        checkpoint, warnings=[Problem("frozen-unknown", message, str(checkpoint.location), None, (*unknown,))]
    )


def without(checkpoint: Checkpoint, names: set[str]) -> Checkpoint:
    return amended(checkpoint, rekeyed(checkpoint.entries, lambda name: None if name in names else name))
