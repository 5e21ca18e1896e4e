"""How a run's weights moved from each checkpoint to the next."""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from ckpt_cli.core.errors import DamagedError, Problem
from ckpt_cli.core.health.finite import NonFiniteCounter, damaged_among
from ckpt_cli.core.health.verify import verify
from ckpt_cli.core.runs.save import Save
from ckpt_cli.core.stream.engine import Stream, StreamOptions
from ckpt_cli.core.table.checkpoint import Checkpoint, Role, Tensor
from ckpt_cli.core.trainers.metrics import Metrics

_SIDE_BY_SIDE = 8
"""Checkpoints that are open at once. The last of them is read again, as the first of the next ones."""


@dataclass(frozen=True)
class Moment:
    name: str
    step: int | None
    loss: float | None
    metric: float | None
    norm: float
    distance: float | None
    """From the checkpoint before."""
    non_finite: Sequence[str]


@dataclass(frozen=True)
class LayerHistory:
    name: str
    norms: Sequence[float | None]
    distances: Sequence[float | None]
    """One for each checkpoint; None where it, or the one before, lacks the layer."""


@dataclass(frozen=True)
class LoggedLoss:
    step: int
    loss: float


@dataclass(frozen=True)
class History:
    """Norms and distances are Euclidean, over the finite values of parameters."""

    checkpoints: Sequence[Moment]
    layers: Sequence[LayerHistory]
    first_non_finite: Moment | None
    never_moved: Sequence[str]
    losses: Sequence[LoggedLoss]
    left_out: Sequence[Problem]
    """Why some checkpoints are not among them."""


@dataclass
class _MeasuredSave:
    save: Save
    squares: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    moved_squares: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    non_finite: Sequence[str] = ()


Opened = tuple[Save, Checkpoint]


def history_of(
    saves: Sequence[Save],
    open_save: Callable[[Save], Checkpoint | Problem],
    metrics: Metrics,
    stream: StreamOptions,
) -> History:
    measured: list[_MeasuredSave] = []
    left_out: list[Problem] = []
    group: list[Opened] = []
    for save in saves:
        opened = open_save(save)
        if isinstance(opened, Problem):
            left_out.append(opened)
        else:
            group.append((save, opened))
        if len(group) == _SIDE_BY_SIDE or save is saves[-1]:
            try:
                found = _measure(group, stream)
            except DamagedError:
                damage = [
                    [p for p in verify(table, stream).problems if p.kind != "masters-differ-from-copy"]
                    for _, table in group
                ]
                left_out += [problems[0] for problems in damage if problems]
                group = [each for each, problems in zip(group, damage, strict=True) if not problems]
                found = _measure(group, stream)
            measured += [each for each in found if not measured or each.save is not measured[-1].save]
            group = group[-1:]
    names = list(dict.fromkeys(name for each in measured for name in each.squares))
    layers = [
        LayerHistory(
            name,
            [_root(each.squares.get(name)) for each in measured],
            [_root(each.moved_squares.get(name)) for each in measured],
        )
        for name in names
    ]
    moments = [_moment(each, metrics) for each in measured]
    return History(
        moments,
        layers,
        next((each for each in moments if each.non_finite), None),
        [layer.name for layer in layers if set(layer.distances) == {None, 0.0}],
        [LoggedLoss(*point) for point in metrics.losses],
        left_out,
    )


def _root(squares: float | None) -> float | None:
    return None if squares is None else math.sqrt(squares)


def _moment(measured: _MeasuredSave, metrics: Metrics) -> Moment:
    save = measured.save
    return Moment(
        save.name,
        save.step,
        metrics.loss_at(save.step),
        metrics.metric_of(save.path, save.step),
        math.sqrt(sum(measured.squares.values())),
        _root(sum(measured.moved_squares.values()) if measured.moved_squares else None),
        measured.non_finite,
    )


def _rows(tables: Sequence[Checkpoint]) -> Iterator[tuple[str, int, list[Tensor]]]:
    """Each name with its tensors in consecutive checkpoints, for as long as its shape stays; and the first's index."""
    for name in dict.fromkeys(name for table in tables for name in table.tensors):
        found = ((index, table.tensors.get(name)) for index, table in enumerate(tables))
        held = ((index, each if each and each.holds_numbers and not each.tied_to else None) for index, each in found)
        for _, stretch in groupby(held, lambda pair: pair[1] and pair[1].shape):
            if tensors := [(index, each) for index, each in stretch if each]:
                yield name, tensors[0][0], [each for _, each in tensors]


def _measure(group: Sequence[Opened], options: StreamOptions) -> list[_MeasuredSave]:
    from ckpt_cli.core.operations.diff.numbers import squares_along  # numpy is slow to import
    from ckpt_cli.core.operations.diff.report import layer_of

    tables = [table for _, table in group]
    rows, counters, lock = list(_rows(tables)), [NonFiniteCounter() for _ in tables], threading.Lock()
    parts: defaultdict[tuple[int, int], dict[int, tuple[float, float]]] = defaultdict(dict)

    def visit(row: int, start: int, buffers: Sequence[memoryview]) -> None:
        name, first, tensors = rows[row]
        sums = squares_along(buffers, [tensor.dtype for tensor in tensors])
        for index, (tensor, raw, (own, moved, is_finite)) in enumerate(zip(tensors, buffers, sums, strict=True), first):
            if not is_finite:
                counters[index].add(name, tensor, raw)
            with lock:
                parts[row, index][start] = own, moved

    with Stream(options, any(table.is_remote for table in tables)) as stream:
        stream.scan("Reading weights", [[tensor.data for tensor in tensors] for _, _, tensors in rows], visit)
    found = [
        _MeasuredSave(save, non_finite=damaged_among(counter.found, table.entries))
        for (save, table), counter in zip(group, counters, strict=True)
    ]
    for row, (name, first, tensors) in enumerate(rows):
        for index, tensor in enumerate(tensors, first):
            if tensor.role is not Role.BUFFER:
                # fsum, so that the order in which threads finished does not show.
                sums = parts[row, index].values()
                found[index].squares[layer_of(name)] += math.fsum(own for own, _ in sums)
                if index > first:
                    found[index].moved_squares[layer_of(name)] += math.fsum(moved for _, moved in sums)
    return found
