"""What a comparison finds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.dtypes import BY_NAME, FLOAT32
from ckpt_cli.core.errors import Problem
from ckpt_cli.core.formatting import counted
from ckpt_cli.core.io.location import File, Location
from ckpt_cli.core.matching.renames import Rename
from ckpt_cli.core.names import INDEX
from ckpt_cli.core.operations.diff.numbers import STATISTICS, Difference, Tolerance, pooled
from ckpt_cli.core.operations.diff.settings import ChangedSetting, SettingsDiff
from ckpt_cli.core.records import Alias, json_fields, named
from ckpt_cli.core.table.checkpoint import Checkpoint

_SHARED_FIELDS = ("equal", "verdict", "verdicts", "only_in_a", "only_in_b", "changed", "notes", "warnings")


class _Measured:
    """A record that has the statistics of its `difference` as its own."""

    __slots__ = ()
    max_abs = Alias[float | None]("difference.max_abs")
    rel_l2 = Alias[float | None]("difference.rel_l2")
    cosine = Alias[float | None]("difference.cosine")
    changed_share = Alias[float | None]("difference.changed_share")
    numel = Alias[int | None]("difference.numel")
    non_finite_a = Alias[int | None]("difference.non_finite_a")
    non_finite_b = Alias[int | None]("difference.non_finite_b")


@dataclass(frozen=True, slots=True)
class OneSided:
    name: str
    shape: Shape | None
    dtype: str | None
    renamed: bool = False
    """Whether the other side has it under another name."""


@json_fields("name", "name_in_b", "state", *STATISTICS)
@dataclass(frozen=True, slots=True)
class Compared(_Measured):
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


@json_fields("name", "tensors", "changed_tensors", *STATISTICS)
@dataclass(frozen=True)
class LayerDrift(_Measured):
    name: str
    difference: Difference
    tensors: int
    changed_tensors: int


@json_fields("side", "rule", "cause", "keys", "unambiguous", flag=lambda each: each.flag if each.is_flag else None)
@dataclass(frozen=True, kw_only=True)
class SideRename(Rename):
    side: str
    is_flag: bool
    """Whether it is right as a flag, which applies to both sides."""


@dataclass(frozen=True)
class OneSidedSetting:
    name: str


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
    allow_rounding: bool = False


def _settings(settings: SettingsDiff | None) -> dict[str, object] | None:
    if settings is None:
        return None
    return {"only_in_a": named(settings.only_in_a), "only_in_b": named(settings.only_in_b), "changed": settings.changed}


@json_fields(
    *_SHARED_FIELDS,
    *("a", "b", "shape_mismatch", "dtype_mismatch", "not_compared", "layers", "renames", "not_checkable"),
    compared=lambda diff: len(diff.compared),
    metadata=lambda diff: _settings(diff.metadata),
)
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
    renames: Sequence[SideRename] = ()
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
        if self.only_in_a or self.only_in_b or self.shape_mismatch or self.not_compared:
            return False
        if not (metadata.has_same_keys if strictness.keys_only else metadata.equal):
            return False
        if strictness.allow_rounding and self.is_rounded:
            return True
        return not self.changed and (strictness.ignore_dtype or not self.dtype_mismatch)

    @property
    def is_rounded(self) -> bool:
        """Whether one side is the other, with some or all of its tensors rounded to nearest in a 16-bit type."""
        # GGUF's quantized types are no dtypes, and are read as float32.
        dtypes = {
            each.name: {"a": BY_NAME.get(each.a, FLOAT32), "b": BY_NAME.get(each.b, FLOAT32)}
            for each in self.dtype_mismatch
        }
        if not self.strictness.ignore_dtype and not all(
            dtype.is_floating for pair in dtypes.values() for dtype in pair.values()
        ):
            return False
        sides = {"a", "b"}
        for each in self.changed:
            if each.difference is None or each.difference.non_finite_changed:  # an overflow is no rounding
                return False
            stored = dtypes.get(each.name, {})
            sides &= {
                side
                for side, dtype in each.difference.roundings
                if stored.get(side, dtype) is dtype or stored[side].itemsize > 2
            }
        return bool(sides)

    @cached_property
    def layers(self) -> list[LayerDrift]:
        """The weights' drift, pooled by numbered layer, or by module outside the layers."""
        members: dict[str, list[Difference]] = {}
        for each in self.compared:
            if each.state is None and each.difference is not None and each.difference.numel:
                members.setdefault(layer_of(each.name), []).append(each.difference)
        layers = [
            LayerDrift(name, pooled(parts), len(parts), sum(part.changed > 0 for part in parts))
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


@json_fields(
    *_SHARED_FIELDS,
    a=lambda diff: {"path": diff.a},
    b=lambda diff: {"path": diff.b},
    compared=lambda diff: len(diff.compared),
)
@dataclass(frozen=True)
class ArgumentsDiff:
    a: Location
    b: Location
    settings: SettingsDiff
    keys_only: bool = False
    notes: Sequence[str] = ()
    warnings: Sequence[Problem] = ()

    @property
    def compared(self) -> list[str]:
        return [*self.settings.same, *(each.name for each in self.settings.changed)]

    @property
    def files(self) -> list[File]:
        return [self.a.open(), self.b.open()]

    @property
    def equal(self) -> bool:
        return self.settings.has_same_keys if self.keys_only else self.settings.equal

    @property
    def only_in_a(self) -> list[OneSidedSetting]:
        return [OneSidedSetting(name) for name in self.settings.only_in_a]

    @property
    def only_in_b(self) -> list[OneSidedSetting]:
        return [OneSidedSetting(name) for name in self.settings.only_in_b]

    @property
    def changed(self) -> list[ChangedSetting]:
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
