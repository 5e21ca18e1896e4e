"""What a comparison finds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ckpt_cli.core.checkpoint import Checkpoint
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.errors import Problem
from ckpt_cli.core.formatting import counted
from ckpt_cli.core.io.location import File, Location
from ckpt_cli.core.matching.edits import INDEX
from ckpt_cli.core.matching.renames import Rename
from ckpt_cli.core.operations.diff.numbers import Difference, Tolerance
from ckpt_cli.core.operations.diff.settings import ChangedSetting, SettingsDiff


@dataclass(frozen=True, slots=True)
class OneSided:
    name: str
    shape: Shape | None
    dtype: str | None
    is_renamed: bool = False
    """Whether the other side has it under another name."""


@dataclass(frozen=True, slots=True)
class Compared:
    name: str
    """As A has it. An optimizer's state is `parameter:exp_avg`."""
    name_in_b: str
    difference: Difference | None
    """None for extra state that is not a tensor, and differs."""
    state: str | None = None
    is_alias: bool = False
    """Tied on both sides to a tensor that is listed before it."""

    @property
    def is_changed(self) -> bool:
        return self.difference is None or self.difference.changed > 0

    @property
    def max_abs(self) -> float | None:
        return self.difference.max_abs if self.difference else None

    @property
    def rel_l2(self) -> float | None:
        return self.difference.rel_l2 if self.difference else None


@dataclass(frozen=True, slots=True)
class ShapePair:
    name: str
    a: Shape | None
    b: Shape | None
    overlap: Difference | None = None
    """Of the first rows, where only the number of rows differs."""


@dataclass(frozen=True, slots=True)
class DtypePair:
    name: str
    a: str
    b: str


@dataclass(frozen=True, slots=True)
class Unread:
    name: str
    side: str
    reason: str


@dataclass(frozen=True)
class Layer:
    name: str
    difference: Difference
    tensors: int
    changed_tensors: int


@dataclass(frozen=True)
class Verdict:
    """`kind` is stable, for scripts."""

    kind: str
    message: str


@dataclass(frozen=True)
class Strictness:
    """What counts as a difference."""

    tolerance: Tolerance = field(default_factory=Tolerance)
    keys_only: bool = False
    ignore_dtype: bool = False
    auto_rename: bool = False


@dataclass(frozen=True)
class StateDiff:
    a: Checkpoint = field(repr=False)
    b: Checkpoint = field(repr=False)
    strictness: Strictness
    only_in_a: Sequence[OneSided]
    only_in_b: Sequence[OneSided]
    shape_mismatch: Sequence[ShapePair]
    dtype_mismatch: Sequence[DtypePair]
    not_compared: Sequence[Unread]
    compared: Sequence[Compared] = field(repr=False)
    """Every pair of equal shape, changed or not. With `keys_only`, no values were read for them."""
    renames: Sequence[Rename] = ()
    renamed_side: str = "a"
    are_renames_flags: bool = True
    """Whether the rules are right as flags, which apply to both sides."""
    metadata: SettingsDiff | None = None
    not_checkable: Sequence[str] = ()
    verdicts: Sequence[Verdict] = ()
    warnings: Sequence[Problem] = ()

    @property
    def files(self) -> list[File]:
        return [*self.a.files, *self.b.files]

    @property
    def notes(self) -> list[str]:
        return [f"{side}: {note}" for side, each in (("A", self.a), ("B", self.b)) for note in each.notes]

    @cached_property
    def changed(self) -> list[Compared]:
        """The largest change first."""
        changed = (each for each in self.compared if each.is_changed)
        return sorted(changed, key=lambda each: (each.state is not None, -(each.rel_l2 or 0), -(each.max_abs or 0)))

    @property
    def equal(self) -> bool:
        strictness, metadata = self.strictness, self.metadata or SettingsDiff()
        if self.only_in_a or self.only_in_b or self.shape_mismatch or self.changed or self.not_compared:
            return False
        is_same_metadata = metadata.has_same_keys if strictness.keys_only else metadata.equal
        return is_same_metadata and (strictness.ignore_dtype or not self.dtype_mismatch)

    @cached_property
    def layers(self) -> list[Layer]:
        """The weights' drift, pooled by numbered layer, or by module outside the layers."""
        members: dict[str, list[Difference]] = {}
        for each in self.compared:
            if each.state is None and each.difference is not None and each.difference.numel:
                members.setdefault(layer_of(each.name), []).append(each.difference)
        layers = [
            Layer(name, sum(parts[1:], parts[0]), len(parts), sum(part.changed > 0 for part in parts))
            for name, parts in members.items()
        ]
        # safetensors sorts its keys as text, which puts layer 10 before layer 2.
        stacks = {stack: order for order, stack in enumerate(dict.fromkeys(INDEX.sub("", name) for name in members))}
        return sorted(layers, key=lambda each: (stacks[INDEX.sub("", each.name)], len(each.name), each.name))

    @property
    def verdict(self) -> str:
        return " ".join(each.message for each in self.verdicts)

    def __str__(self) -> str:
        return self.verdict


def layer_of(name: str) -> str:
    index = INDEX.search(name)
    return name[: index.end()] if index else name.rpartition(".")[0] or name


@dataclass(frozen=True)
class ArgumentsDiff:
    a: Location
    b: Location
    settings: SettingsDiff
    keys_only: bool = False
    notes: Sequence[str] = ()
    warnings: Sequence[Problem] = ()

    @property
    def files(self) -> list[File]:
        return [self.a.open(), self.b.open()]

    @property
    def equal(self) -> bool:
        return self.settings.has_same_keys if self.keys_only else self.settings.equal

    @property
    def only_in_a(self) -> list[OneSided]:
        return [OneSided(name, None, None) for name in self.settings.only_in_a]

    @property
    def only_in_b(self) -> list[OneSided]:
        return [OneSided(name, None, None) for name in self.settings.only_in_b]

    @property
    def changed(self) -> Sequence[ChangedSetting]:
        return self.settings.changed

    @property
    def verdicts(self) -> list[Verdict]:
        settings = self.settings
        if settings.equal:
            return [Verdict("identical", f"Identical: the same {counted(len(settings.same), 'setting')}.")]
        if self.equal:
            return [Verdict("same-keys", f"The keys are the same; {settings.summary}.")]
        return [Verdict("settings", f"The settings differ: {settings.summary}.")]

    @property
    def verdict(self) -> str:
        return self.verdicts[0].message

    def __str__(self) -> str:
        return self.verdict
