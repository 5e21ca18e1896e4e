"""`--base`: fills the weights that a checkpoint never saved from the model that training began with."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from ckpt_cli.core.checkpoint import Absent, Checkpoint, Entry, Role, Tensor
from ckpt_cli.core.errors import CkptError, Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.formatting import counted, shape_text
from ckpt_cli.core.frameworks.peft import is_adapter_key
from ckpt_cli.core.keys import rekeyed

# PEFT moves the layers that it wraps one level down.
_PEFT_LEVELS = re.compile(r"\.(base_layer|original_module|token_adapter)(?![^.])")
_DEEPEST_PREFIX = 6


@dataclass(frozen=True)
class Filled:
    entries: dict[str, Entry]
    notes: list[str] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)


def fill_from_base(checkpoint: Checkpoint, base: Checkpoint) -> Filled:
    """Keys that are listed without data are filled. So are unlisted ones, if the save may have left keys out."""
    entries = dict(checkpoint.entries)
    listed = _listed_modules(checkpoint)
    may_omit = checkpoint.training is None or checkpoint.training.excludes_frozen is not False
    if not may_omit and not checkpoint.absent:
        return Filled(entries)
    modules = listed or _implied_modules(entries)
    # The deepest module wins: `q_proj.base_layer` holds what the base calls `q_proj`.
    homes = {_PEFT_LEVELS.sub("", path): path for path in sorted(modules, key=len)}
    dropped, added = _prefixes(homes, base)
    filled, unplaced, reshaped = [], [], []
    names: dict[str, str] = {}
    for name, tensor in base.tensors.items():
        owner, dot, leaf = (added + name.removeprefix(dropped)).rpartition(".")
        names[name] = own_name = f"{homes.get(owner, owner)}{dot}{leaf}"
        own = entries.get(own_name)
        if isinstance(own, Tensor) and own.shape != tensor.shape:
            reshaped.append(f"{own_name} {shape_text(own.shape)} against {shape_text(tensor.shape)}")
        elif own is None and listed and owner not in homes:
            unplaced.append(name)
        elif isinstance(own, Absent) or (own is None and may_omit):
            tied_to = names.get(tensor.tied_to or "")
            entries[own_name] = replace(tensor, role=Role.FROZEN, tied_to=tied_to if tied_to in filled else None)
            filled.append(own_name)
    for name, entry in entries.items():
        first = entries.get(entry.tied_to or "") if isinstance(entry, Absent) else None
        if isinstance(entry, Absent) and isinstance(first, Tensor):
            entries[name] = replace(first, tied_to=entry.tied_to)

    warnings = []
    if reshaped:
        message = f"differs in shape from the checkpoint, so it may be another model: {folded_text(reshaped, 3)}"
        warnings.append(Problem("base-differs", message, str(base.location)))
    if unplaced and checkpoint.training and checkpoint.training.excludes_frozen:
        message = f"has weights that fit no module of the checkpoint, and were not used: {folded_text(unplaced)}"
        hint = "If they are frozen weights that the running model holds under other names, the output lacks them."
        warnings.append(Problem("base-unused", message, str(base.location), hint, tuple(unplaced)))
    order = {path: position for position, path in enumerate(listed)}
    in_order = sorted(entries, key=lambda name: order.get(name.rpartition(".")[0], len(order))) if filled else entries
    note = f"Took {counted(len(filled), 'tensor')} from {base.location}" + (
        f": {folded_text(filled, 4)}." if filled else "."
    )
    return Filled(rekeyed({name: entries[name] for name in in_order}, lambda name: name), [note], warnings)


def _listed_modules(checkpoint: Checkpoint) -> list[str]:
    """A state dict's `_metadata` names every module, even those whose parameters were left out."""
    versions = checkpoint.module_versions
    paths = versions.get("_metadata") if isinstance(versions, dict) else None
    return [str(path) for path in paths] if isinstance(paths, dict) else []


def _implied_modules(entries: Mapping[str, Entry]) -> list[str]:
    modules = []
    for name in entries:
        parts = name.split(".")
        depth = next((depth for depth, part in enumerate(parts) if is_adapter_key(part)), None)
        if depth is None:
            modules.append(".".join(parts[:-1]))
        else:
            modules.append(
                ".".join([*parts[:depth], "original_module" if parts[depth] == "modules_to_save" else "base_layer"])
            )
    return modules


def _prefixes(modules: Collection[str], base: Checkpoint) -> tuple[str, str]:
    """What to take from, and put before, the base's keys so that most fall in a module of the checkpoint."""
    owners = {name.rpartition(".")[0] for name in base.tensors}
    firsts = {f"{owner.partition('.')[0]}." for owner in owners if "." in owner}
    inner = {(first, owner.removeprefix(first)) for owner in owners for first in firsts if owner.startswith(first)}
    droppable: dict[str, list[str]] = {owner: [""] for owner in owners}
    for first, owner in inner:
        droppable.setdefault(owner, []).append(first)
    votes: Counter[tuple[str, str]] = Counter()
    for path in modules:
        parts = path.split(".")
        for depth in range(min(len(parts), _DEEPEST_PREFIX + 1)):
            added = "".join(f"{part}." for part in parts[:depth])
            votes.update((dropped, added) for dropped in droppable.get(".".join(parts[depth:]), ()))
    if not votes:
        raise CkptError(
            "base-differs",
            "has no key in common with the checkpoint",
            base.location,
            "Give the model that training began with.",
        )
    most = max(votes.values())
    best = sorted((pair for pair, count in votes.items() if count == most), key=lambda pair: (len(pair[0]), pair))
    if rivals := [added for dropped, added in best[1:] if dropped == best[0][0]]:
        message = f"fits under more than one prefix of the checkpoint: `{best[0][1]}` and `{rivals[0]}`"
        raise CkptError(
            "ambiguous-key", message, base.location, "Give a base whose keys already have the right prefix."
        )
    return best[0]
