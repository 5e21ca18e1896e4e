"""Pairs the entries of two tables, then streams their values side by side."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.matching.renames import Rename, infer_renames, shapes_of, sure_pairs
from ckpt_cli.core.models.families import renames_mislead
from ckpt_cli.core.operations.diff.extra_state import data_to_compare
from ckpt_cli.core.operations.diff.numbers import Difference, Tolerance, difference
from ckpt_cli.core.operations.diff.report import (
    Compared,
    DtypePair,
    OneSided,
    ShapePair,
    SideRename,
    StateDiff,
    Strictness,
    Unread,
)
from ckpt_cli.core.stream.engine import Stream, StreamOptions
from ckpt_cli.core.table.checkpoint import Absent, Checkpoint, Entry, Tensor, Value


def compare_tables(
    a: Checkpoint, b: Checkpoint, strictness: Strictness, optimizer: bool, options: StreamOptions
) -> StateDiff:
    renames, side, are_flags = ([], "a", True) if renames_mislead(a, b) else _renames(a.entries, b.entries)
    renamed = sure_pairs(renames) if side == "a" else {new: old for old, new in sure_pairs(renames).items()}
    plan = _ComparisonPlan(strictness, optimizer)
    for name, entry in a.entries.items():
        name_in_b = renamed.get(name, name)
        if name_in_b in b.entries:
            plan.add(name, name_in_b, entry, b.entries[name_in_b])

    with Stream(options, a.is_remote or b.is_remote) as stream:
        totals = _differences(stream, plan.rows, strictness.tolerance)
    compared = [each if row is None else replace(each, difference=totals[row]) for each, row in plan.compared]
    for position, rows in plan.inner_rows.items():
        if any(totals[row].changed for row in rows):
            compared[position] = replace(compared[position], difference=None)
    return StateDiff(
        a,
        b,
        strictness,
        [*_one_sided(a.entries, b.entries, set(renamed), strictness), *plan.states_in_a],
        [*_one_sided(b.entries, a.entries, set(renamed.values()), strictness), *plan.states_in_b],
        [each if row is None else replace(each, overlap=totals[row]) for each, row in plan.shapes],
        plan.dtypes,
        plan.unread,
        compared,
        [SideRename(each.edit, each.pairs, each.doubt, side=side, is_flag=are_flags) for each in renames],
        side,
        are_flags,
        not_checkable=sorted(map(str, stream.unchecked)),
    )


def _renames(a: Mapping[str, Entry], b: Mapping[str, Entry]) -> tuple[list[Rename], str, bool]:
    """Flags apply to both sides, so rules that leave the other side alone are preferred: removing, not adding."""
    if a.keys() <= b.keys() or b.keys() <= a.keys():
        return [], "a", True
    sides = [("a", shapes_of(a), shapes_of(b)), ("b", shapes_of(b), shapes_of(a))]
    # The side with the longer keys is the one more likely to have a wrapper.
    sides.sort(key=lambda side: -sum(map(len, side[1])) / len(side[1]))
    found: list[tuple[list[Rename], str, bool]] = []
    for side, source, target in sides:
        renames = infer_renames(source, target)
        sure = [rename for rename in renames if rename.doubt is None]
        found.append((renames, side, not any(rename.edit.moves(list(target)) for rename in sure or renames)))
        if sure and found[-1][2]:
            break
    return max(found, key=lambda each: (len(sure_pairs(each[0])), bool(each[0]), each[2]))


def _one_sided(
    own: Mapping[str, Entry], other: Mapping[str, Entry], renamed: set[str], strictness: Strictness
) -> list[OneSided]:
    return [
        OneSided(name, entry.shape, entry.data.type_name, name in renamed)
        if isinstance(entry, Tensor)
        else OneSided(name, None, None, name in renamed)
        for name, entry in own.items()
        if name not in other and not (strictness.auto_rename and name in renamed)
    ]


@dataclass
class _ComparisonPlan:
    """Records whose numbers are yet to be read, each with its index in `rows`."""

    strictness: Strictness
    optimizer: bool
    rows: list[tuple[Data, Data]] = field(default_factory=list)
    compared: list[tuple[Compared, int | None]] = field(default_factory=list)
    inner_rows: dict[int, list[int]] = field(default_factory=dict)
    """For extra state, by its index in `compared`: the rows of the tensors inside it."""
    shapes: list[tuple[ShapePair, int | None]] = field(default_factory=list)
    dtypes: list[DtypePair] = field(default_factory=list)
    unread: list[Unread] = field(default_factory=list)
    states_in_a: list[OneSided] = field(default_factory=list)
    states_in_b: list[OneSided] = field(default_factory=list)
    _known: dict[Hashable, int] = field(default_factory=dict)

    def add(self, name: str, name_in_b: str, a: Entry, b: Entry) -> None:
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            self._tensors(name, name_in_b, a, b)
        elif isinstance(a, Value) and isinstance(b, Value):
            pairs = [] if self.strictness.keys_only else data_to_compare(a.node, b.node)
            self.inner_rows[len(self.compared)] = [self._row(object(), *pair) for pair in pairs or ()]
            self.compared.append((Compared(name, name_in_b, None if pairs is None else Difference()), None))
        elif isinstance(a, Absent):
            self.unread.append(Unread(name, "a", a.reason))
        elif isinstance(b, Absent):
            self.unread.append(Unread(name, "b", b.reason))
        else:
            self.shapes.append((ShapePair(name, getattr(a, "shape", None), getattr(b, "shape", None)), None))

    def _tensors(self, name: str, name_in_b: str, a: Tensor, b: Tensor) -> None:
        firsts = (a.tied_to or name, b.tied_to or name_in_b)
        if a.data.type_name != b.data.type_name:
            self.dtypes.append(DtypePair(name, a.data.type_name, b.data.type_name))
        if a.shape != b.shape:
            row = None
            if a.shape and b.shape and a.shape[1:] == b.shape[1:] and not self.strictness.keys_only:
                numel = min(a.numel, b.numel)
                row = self._row(firsts, a.data.slice(0, numel), b.data.slice(0, numel))
            self.shapes.append((ShapePair(name, a.shape, b.shape), row))
            return
        self._compare(Compared(name, name_in_b, Difference(), is_alias=firsts in self._known), firsts, a.data, b.data)
        if self.optimizer and not (a.tied_to and b.tied_to):
            self._states(name, name_in_b, a, b)

    def _states(self, name: str, name_in_b: str, a: Tensor, b: Tensor) -> None:
        for state in dict.fromkeys([*a.states, *b.states]):
            label, label_in_b = f"{name}:{state}", f"{name_in_b}:{state}"
            if state not in b.states:
                self.states_in_a.append(OneSided(label, a.shape, a.states[state].dtype.name))
            elif state not in a.states:
                self.states_in_b.append(OneSided(label_in_b, b.shape, b.states[state].dtype.name))
            else:
                one, other = a.states[state], b.states[state]
                if one.dtype is not other.dtype:
                    self.dtypes.append(DtypePair(label, one.dtype.name, other.dtype.name))
                self._compare(Compared(label, label_in_b, Difference(), str(state)), object(), one, other)

    def _compare(self, record: Compared, identity: Hashable, a: Data, b: Data) -> None:
        self.compared.append((record, None if self.strictness.keys_only else self._row(identity, a, b)))

    def _row(self, identity: Hashable, a: Data, b: Data) -> int:
        if identity not in self._known:
            self._known[identity] = len(self.rows)
            self.rows.append((a, b))
        return self._known[identity]


def _differences(stream: Stream, rows: Sequence[tuple[Data, Data]], tolerance: Tolerance) -> list[Difference]:
    totals, lock = [Difference()] * len(rows), threading.Lock()
    # Parts are added in order, so that the last digits do not depend on which thread was quicker.
    positions = [0] * len(rows)
    early: dict[tuple[int, int], Difference] = {}

    def visit(row: int, start: int, buffers: Sequence[memoryview]) -> None:
        a, b = rows[row]
        part = difference(buffers[0], a.dtype, buffers[1], b.dtype, tolerance, totals[row].roundings)
        with lock:
            early[row, start] = part
            while (ready := early.pop((row, positions[row]), None)) is not None:
                totals[row] = totals[row] + ready if positions[row] else ready
                positions[row] += ready.numel

    stream.scan("Comparing", rows, visit)
    assert positions == [a.numel for a, _ in rows]
    return totals
