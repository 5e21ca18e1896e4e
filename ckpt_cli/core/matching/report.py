"""What a match finds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from operator import attrgetter

from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.formatting import counted, share_text
from ckpt_cli.core.matching.renames import Rename
from ckpt_cli.core.records import Alias, json_fields
from ckpt_cli.core.table.checkpoint import Checkpoint

RENAMES = ("wrapper", "renamed")
"""The kinds of cause that a suggested rename cures."""
MATCH_FIELDS = (
    *("loads", "loads_strictly", "verdict", "checkpoint", "model", "coverage", "coverage_if_renamed", "parameters"),
    *("missing", "unexpected", "shape_mismatch", "dtype_mismatch", "causes", "suggested_renames", "applied_renames"),
)


@dataclass(frozen=True)
class Cause:
    """`kind` is stable, for scripts; the rest is for people."""

    kind: str
    message: str
    hint: str | None = None
    is_harmless: bool = False
    without_fill: Cause | None = field(default=None, repr=False, compare=False)
    """Where the hint offers `--fill`: the same cause, for a match in which filling would lose trained weights."""


@json_fields("name", "shape", "harmless", cause=attrgetter("cause.kind"))
@dataclass(frozen=True)
class Key:
    """A key that only one side has."""

    name: str
    shape: Shape | None
    cause: Cause

    harmless = Alias[bool]("cause.is_harmless")


@json_fields("name", "checkpoint", "model", cause=attrgetter("cause.kind"))
@dataclass(frozen=True)
class OtherShape:
    name: str
    checkpoint_shape: Shape | None
    model_shape: Shape | None
    cause: Cause

    checkpoint = Alias[Shape | None]("checkpoint_shape")
    model = Alias[Shape | None]("model_shape")


@json_fields("name", "checkpoint", "model")
@dataclass(frozen=True)
class OtherDtype:
    name: str
    checkpoint_dtype: str
    model_dtype: str

    checkpoint = Alias[str]("checkpoint_dtype")
    model = Alias[str]("model_dtype")


@json_fields("kind", "message", "hint", "harmless", "keys")
@dataclass(frozen=True)
class Group:
    cause: Cause
    missing: list[Key] = field(default_factory=list)
    unexpected: list[Key] = field(default_factory=list)
    shape_mismatch: list[OtherShape] = field(default_factory=list)

    kind = Alias[str]("cause.kind")
    message = Alias[str]("cause.message")
    hint = Alias[str | None]("cause.hint")
    harmless = Alias[bool]("cause.is_harmless")

    @property
    def keys(self) -> int:
        return len(self.missing) + len(self.unexpected) + len(self.shape_mismatch)


@json_fields(*MATCH_FIELDS, loaded=lambda match: len(match.loaded))
@dataclass(frozen=True)
class Match:
    """`missing`, `unexpected` and `shape_mismatch` are the keys that `load_state_dict` would name."""

    checkpoint: Checkpoint = field(repr=False)
    """With every rename applied."""
    model: Checkpoint = field(repr=False)
    sources: Mapping[str, str] = field(repr=False)
    """For each key of the model that the checkpoint has, in any shape: its name there."""
    ties: Mapping[str, str] = field(repr=False)
    """For each tied name of the model, even one that its files leave out: the first name of that tensor."""
    loaded: Sequence[str] = field(repr=False)
    """The model's keys that take the checkpoint's values."""
    missing: Sequence[Key]
    unexpected: Sequence[Key]
    shape_mismatch: Sequence[OtherShape]
    dtype_mismatch: Sequence[OtherDtype]
    parameters: int
    loaded_parameters: int
    coverage: float
    """The share of the model's parameters that load."""
    coverage_if_renamed: float
    """The same, once the unambiguous renames are applied."""
    suggested_renames: Sequence[Rename] = ()
    applied_renames: Sequence[Rename] = ()
    if_renamed: Match | None = field(default=None, repr=False)
    """The match once the unambiguous renames are applied, where they would not cure everything."""
    is_mapped: bool = False
    """The checkpoint had the other of transformers' two namings, which `load_state_dict` does not take."""
    is_adapter: bool = False
    """The checkpoint is an adapter, and `model` has the keys that PEFT looks for on its base."""

    causes = Alias[list[Group]]("groups")

    @property
    def loads(self) -> bool:
        """Whether every difference is harmless."""
        return bool(self.loaded) and all(group.cause.is_harmless for group in self.groups)

    @property
    def loads_strictly(self) -> bool:
        return bool(self.loaded) and not (self.missing or self.unexpected or self.shape_mismatch or self.is_mapped)

    @property
    def missing_keys(self) -> list[str]:
        return [key.name for key in self.missing]

    @property
    def unexpected_keys(self) -> list[str]:
        return [key.name for key in self.unexpected]

    @cached_property
    def groups(self) -> list[Group]:
        """The differences by cause, harmless ones last."""
        groups: dict[Cause, Group] = {}
        for side in ("missing", "unexpected", "shape_mismatch"):
            for cause, keys in groupby(getattr(self, side), attrgetter("cause")):
                getattr(groups.setdefault(cause, Group(cause)), side).extend(keys)
        return sorted(groups.values(), key=lambda group: group.cause.is_harmless)

    @property
    def verdict(self) -> str:
        if self.is_adapter and self.loads:
            return (
                f"The adapter applies to this base: PEFT finds a place for all {counted(len(self.loaded), 'tensor')}."
            )
        if self.is_adapter:
            found = f"{len(self.loaded):,} of its {counted(len(self.checkpoint.entries), 'tensor')}"
            return f"The adapter does not apply to this base as it is: PEFT finds a place for {found}."
        if not self.loaded:
            return "Nothing loads: no key of the checkpoint matches the model in both name and shape."
        if self.loads:
            rest = "" if self.loads_strictly else " The keys that differ are harmless, but `strict=True` rejects them."
            rest = " `from_pretrained` maps the names; `load_state_dict` does not." if self.is_mapped else rest
            return f"It loads: {share_text(self.coverage)} of the model's parameters are covered.{rest}"
        harmful = {
            "missing": sum(not key.cause.is_harmless for key in self.missing),
            "unexpected": sum(not key.cause.is_harmless for key in self.unexpected),
            "of another shape": len(self.shape_mismatch),
        }
        counts = ", ".join(f"{counted(count, 'key')} {what}" for what, count in harmful.items() if count)
        return f"It does not load: {counts}. {share_text(self.coverage)} of the model's parameters are covered."

    def __str__(self) -> str:
        lines = [self.verdict]
        for group in self.groups:
            names = [key.name for key in [*group.missing, *group.unexpected]]
            names += [key.name for key in group.shape_mismatch]
            lines.append(f"{group.cause.message}: {folded_text(names, 3)}")
        lines += [f"Try rename=r'{rename.rule}'" for rename in self.suggested_renames]
        return "\n".join(lines)
