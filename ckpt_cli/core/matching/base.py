"""Where each key of a base model lies in a checkpoint that wraps it, as a trainer's module or PEFT does."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from functools import cached_property

from ckpt_cli.core.adapters.keys import adapter_key, without_levels
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.formatting import shape_text
from ckpt_cli.core.table.checkpoint import Checkpoint

_DEEPEST_PREFIX = 6


class Counterparts:
    def __init__(self, checkpoint: Checkpoint, base: Checkpoint) -> None:
        self._checkpoint, self._base = checkpoint, base
        versions = checkpoint.module_versions
        paths = versions.get("_metadata") if isinstance(versions, dict) else None
        self.listed = {str(path): place for place, path in enumerate(paths if isinstance(paths, dict) else ())}
        """A state dict's `_metadata` names every module, even those whose parameters were left out."""
        # The deepest module wins: `q_proj.base_layer` holds what the base calls `q_proj`.
        modules = sorted(self.listed or _implied_modules(checkpoint.entries), key=len)
        self._homes = {without_levels(path): path for path in modules}
        if (prefixes := prefixes_between(self._homes, base)) is None:
            hint = "Give the model that training began with."
            raise CkptError("base-differs", "has no key in common with the checkpoint", base.location, hint)
        self._dropped, self._added = prefixes

    @cached_property
    def names(self) -> dict[str, str]:
        """For each key of the base, the name that it has, or would have, in the checkpoint."""
        moved = {name: self._moved(name).rpartition(".") for name in self._base.tensors}
        return {name: f"{self._homes.get(owner, owner)}{dot}{leaf}" for name, (owner, dot, leaf) in moved.items()}

    def has_module_for(self, name: str) -> bool:
        return not self.listed or self._moved(name).rpartition(".")[0] in self._homes

    def other_shapes(self) -> list[str]:
        own, base = self._checkpoint.tensors, self._base.tensors
        return [
            f"{own_name} {shape_text(own[own_name].shape)} against {shape_text(base[name].shape)}"
            for name, own_name in self.names.items()
            if own_name in own and own[own_name].shape != base[name].shape
        ]

    def _moved(self, name: str) -> str:
        return self._added + name.removeprefix(self._dropped)


def _implied_modules(names: Iterable[str]) -> list[str]:
    modules = []
    for name in names:
        key = adapter_key(name)
        if key is None:
            modules.append(name.rpartition(".")[0])
        else:
            level = "original_module" if key["holder"] == "modules_to_save" else "base_layer"
            modules.append(name[: key.start()] + level)
    return modules


def prefixes_between(modules: Collection[str], base: Checkpoint) -> tuple[str, str] | None:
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
        return None
    most = max(votes.values())
    best = sorted((pair for pair, count in votes.items() if count == most), key=lambda pair: (len(pair[0]), pair))
    if rivals := [added for dropped, added in best[1:] if dropped == best[0][0]]:
        message = f"fits under more than one prefix of the checkpoint: `{best[0][1]}` and `{rivals[0]}`"
        raise CkptError(
            "ambiguous-key", message, base.location, "Give a base whose keys already have the right prefix."
        )
    if best[0][0] and (rivals := [dropped for dropped, added in best[1:] if added == best[0][1]]):
        message = f"has the checkpoint's modules under more than one prefix: `{best[0][0]}` and `{rivals[0]}`"
        raise CkptError("ambiguous-key", message, base.location, "Give a base that has only the part that was trained.")
    return best[0]
