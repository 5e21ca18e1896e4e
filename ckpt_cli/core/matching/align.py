"""Lays one table over another of the same model, whatever naming, prefix or adapter each has."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ckpt_cli.core.adapters.keys import is_adapter_key, without_levels, wrapped_module
from ckpt_cli.core.errors import Problem, UnsupportedError
from ckpt_cli.core.formatting import shape_text
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.hub_names import to_hub, to_state_dict
from ckpt_cli.core.models.model import TieGroups
from ckpt_cli.core.models.ties import find_twins
from ckpt_cli.core.names import find_prefixes, module_of
from ckpt_cli.core.table.checkpoint import Checkpoint


def align(a: Checkpoint, b: Checkpoint, release: Checkpoint | None = None) -> Alignment:
    """`a` under that one of transformers' namings which fits `b` best. It keeps its own unless another fits better.

    Releases of one model differ in their saved names. `release` shows which are meant, where `b` cannot.
    """
    best, config = Alignment(a, ModuleTree(b)), _shared_config(a, b)
    if config is None or a.model.built is not None:
        return best
    if a.model.shapes.items() <= b.model.shapes.items() or best.is_exact:
        return best
    for table in _other_namings(a, config, b, release or b):
        rival = Alignment(table, best.modules, is_mapped=True)
        if table is not a and rival.score > best.score:
            best = rival
            if best.is_exact:
                break
    return best


def _other_namings(a: Checkpoint, config: ModelConfig, b: Checkpoint, release: Checkpoint) -> Iterator[Checkpoint]:
    model = a.model.under(config)
    if model.architecture is None:
        return
    # Under a wrapper's prefix, only some of the rules would apply.
    if model.prefixes and {"", model.architecture.prefix}.isdisjoint(model.prefixes):
        return
    with contextlib.suppress(UnsupportedError):  # `Alignment.obstacle` reports it
        in_memory = to_state_dict(a, config, like=b)
        yield in_memory
        yield to_hub(in_memory, config, base=release)
        yield to_hub(in_memory, config)


def _shared_config(a: Checkpoint, b: Checkpoint) -> ModelConfig | None:
    return b.model.config or a.model.config


class ModuleTree:
    """The modules of a table, with the levels that PEFT puts between them."""

    def __init__(self, table: Checkpoint) -> None:
        self.table = table

    @cached_property
    def listed(self) -> dict[str, int]:
        """Each module's place in the state dict's `_metadata`, which also has those whose weights were left out."""
        versions = self.table.module_versions
        paths = versions.get("_metadata") if isinstance(versions, dict) else None
        return {str(path): place for place, path in enumerate(paths)} if isinstance(paths, dict) else {}

    @cached_property
    def paths(self) -> dict[str, str]:
        """By the plain model's name for each. The deepest wins: `q_proj.base_layer` is the plain `q_proj`."""
        paths = self.listed or dict.fromkeys(map(wrapped_module, self.table.entries))
        return {without_levels(path): path for path in sorted(paths, key=len)}


@dataclass(frozen=True)
class PrefixShift:
    """What is taken from the front of a's names, and what is put there, to give b's."""

    dropped: str = ""
    added: str = ""
    shared_modules: int = 0


@dataclass(frozen=True)
class Alignment:
    """Where each tensor of `a` lies in `b`."""

    a: Checkpoint
    modules: ModuleTree
    """Those of `b`."""
    is_mapped: bool = False
    """`a` was given another naming than it had."""

    @property
    def b(self) -> Checkpoint:
        return self.modules.table

    @property
    def shift(self) -> PrefixShift:
        return self._shifts[0] if self._shifts else PrefixShift()

    def moved_to_b(self, name: str) -> str:
        return self.shift.added + name.removeprefix(self.shift.dropped)

    def moved_to_a(self, name: str) -> str:
        """A head that lies outside their common part keeps its name."""
        shift = self.shift
        return shift.dropped + name.removeprefix(shift.added) if name.startswith(shift.added) else name

    @cached_property
    def names(self) -> dict[str, str]:
        """For each tensor of `a`, the name that it has in `b`, or would have there."""
        paths, moved = self.modules.paths, ((name, self.moved_to_b(name).rpartition(".")) for name in self.a.tensors)
        return {name: f"{paths.get(module, module)}{dot}{leaf}" for name, (module, dot, leaf) in moved}

    @cached_property
    def pairs(self) -> dict[str, str]:
        """Those of `names` that `b` has."""
        return {name: other for name, other in self.names.items() if other in self.b.entries}

    @cached_property
    def leftovers(self) -> dict[str, str]:
        """Those of `names` that `b` lacks."""
        return {name: other for name, other in self.names.items() if other not in self.b.entries}

    @cached_property
    def unplaced(self) -> list[str]:
        """The leftovers for which `b` is known to have no module."""
        if not self.modules.listed:
            return []
        return [name for name in self.leftovers if module_of(self.moved_to_b(name)) not in self.modules.paths]

    @cached_property
    def other_shapes(self) -> list[str]:
        """A description of each pair whose shapes differ."""
        a, b = self.a.tensors, self.b.tensors
        return [
            f"{other} {shape_text(b[other].shape)} against {shape_text(a[name].shape)}"
            for name, other in self.pairs.items()
            if other in b and b[other].shape != a[name].shape
        ]

    def twins_of_leftovers(self, ties: TieGroups) -> dict[str, str]:
        """For each leftover that `b` holds under a tied name: that name. `ties` has a's names, the result b's."""
        suspected = [[self.names[name] for name in group] for group in ties]
        return find_twins(self.b, list(self.leftovers.values()), suspected)

    @property
    def doubts(self) -> list[Problem]:
        """Other prefixes that fit as well, with `a` as the base of the checkpoint `b`."""
        best, path = self.shift, str(self.a.location)
        for rival in self._shifts[1:]:
            if rival.dropped == best.dropped:
                message = f"fits under more than one prefix of the checkpoint: `{best.added}` and `{rival.added}`"
                return [
                    Problem("ambiguous-key", message, path, "Give a base whose keys already have the right prefix.")
                ]
        for rival in self._shifts[1:]:
            if best.dropped and rival.added == best.added:
                both = f"`{best.dropped}` and `{rival.dropped}`"
                message = f"has the checkpoint's modules under more than one prefix: {both}"
                return [Problem("ambiguous-key", message, path, "Give a base that has only the part that was trained.")]
        return []

    @cached_property
    def obstacle(self) -> UnsupportedError | None:
        """Why `a` cannot be given transformers' in-memory names, if it cannot."""
        try:
            to_state_dict(self.a, _shared_config(self.a, self.b), like=self.b)
        except UnsupportedError as error:
            return error
        return None

    @property
    def is_exact(self) -> bool:
        """Whether `a`, as it stands, has every module of `b`, and every tensor but an adapter's in the same shape."""
        if self.shift != PrefixShift("", "", len(self.modules.paths)) or self.other_shapes:
            return False
        return all(map(is_adapter_key, self.b.tensors.keys() - self.pairs.values()))

    @cached_property
    def score(self) -> tuple[float, ...]:
        """Higher is better. An adapter, or a save without frozen weights, may have modules and no pair at all."""
        same_names = len(self.a.entries.keys() & self.b.entries.keys())
        return (
            max(len(self.pairs), same_names),
            -len(self.other_shapes),
            self.shift.shared_modules,
            -len(self.unplaced) / max(1, len(self.names)),
            not (self.shift.dropped and self.shift.added),
            same_names,
        )

    @cached_property
    def _shifts(self) -> Sequence[PrefixShift]:
        """All that put the most modules of `a` on modules of `b`, the plainest first. At most one part is dropped."""
        own, paths = set(map(module_of, self.a.tensors)), self.modules.paths
        endings = own | {module.partition(".")[2] for module in own if "." in module}
        shifts: list[PrefixShift] = []
        most = 0
        for added, at_most in find_prefixes(paths, endings.__contains__).most_common():
            if at_most < most:
                break
            inner = {path.removeprefix(added) for path in paths if path.startswith(added)}
            counts = find_prefixes(own, inner.__contains__, deepest=1)
            shifts += [PrefixShift(dropped, added, count) for dropped, count in counts.items()]
            most = max(most, *counts.values())
        best = [shift for shift in shifts if shift.shared_modules == most]
        return sorted(best, key=lambda shift: (len(shift.dropped), shift.dropped, shift.added))
