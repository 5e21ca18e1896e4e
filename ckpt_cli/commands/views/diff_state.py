"""What `diff-state` shows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

from ckpt_cli.commands.document import (
    Bar,
    Chart,
    Code,
    Detail,
    Document,
    Facts,
    Heading,
    Headline,
    Paragraph,
    Table,
    Tone,
    more,
)
from ckpt_cli.commands.views.cells import before_and_after, described, number, shape
from ckpt_cli.core.folding import fold
from ckpt_cli.core.formatting import counted, share_text
from ckpt_cli.core.names import INDEX
from ckpt_cli.core.operations.diff.numbers import Difference, pooled
from ckpt_cli.core.operations.diff.report import ArgumentsDiff, Compared, LayerDrift, OneSided, StateDiff
from ckpt_cli.core.operations.diff.settings import SettingsDiff

_BARS_PER_ROW = 4
_LONGEST_LEADING_TABLE = 20


def diff_view(diff: StateDiff | ArgumentsDiff, detail: Detail) -> Document:
    yield Headline([each.message for each in diff.verdicts], diff.equal)
    if isinstance(diff, ArgumentsDiff):
        yield Facts([("A", str(diff.a)), ("B", str(diff.b))])
        yield from _settings(diff.settings, "", detail)
        return
    yield Facts([("A", described(diff.a)), ("B", described(diff.b))])
    yield from _renames(diff)
    yield from _one_sided("Only in A", diff.only_in_a, detail)
    yield from _one_sided("Only in B", diff.only_in_b, detail)
    yield from _structure(diff, detail)
    weights = [each for each in diff.changed if each.state is None]
    sections = [_changes("Changed values", weights, detail), _drift(diff.layers, detail)]
    # A long table would bury the chart.
    for section in sections if len(detail.first(weights)) <= _LONGEST_LEADING_TABLE else reversed(sections):
        yield from section
    yield from _changes("Changed optimizer state", [each for each in diff.changed if each.state is not None], detail)
    if diff.metadata is not None:
        yield from _settings(diff.metadata, "Metadata: ", detail)


def _renames(diff: StateDiff) -> Document:
    if not diff.renames:
        return
    yield Heading("Other names")
    for rename in diff.renames:
        doubt = f" Not compared, as this is uncertain: {rename.doubt}." if rename.doubt else ""
        keys = counted(len(rename.pairs), "key")
        yield Paragraph(f"{keys} of {diff.renamed_side.upper()} match once {rename.description}.{doubt}")
        if diff.are_renames_flags:
            yield Code([rename.flag])
    if not diff.strictness.auto_rename and any(rename.doubt is None for rename in diff.renames):
        yield Paragraph("With --auto-rename, the names do not count as a difference.", Tone.QUIET)


def _one_sided(title: str, keys: Sequence[OneSided], detail: Detail) -> Document:
    rows = [[key.name, shape(key.shape), key.dtype or "-"] for key in keys if not (key.renamed and detail.folds)]
    if rows:
        yield Heading(f"{title} ({len(rows):,})")
        yield from detail.folded_table(["Key", ">Shape", "Dtype"], rows)


def _structure(diff: StateDiff, detail: Detail) -> Document:
    def overlap(difference: Difference | None) -> str:
        return "" if difference is None else "changed" if difference.changed else "unchanged"

    if diff.shape_mismatch:
        yield Heading(f"Other shapes ({len(diff.shape_mismatch):,})")
        rows = [[each.name, shape(each.a), shape(each.b), overlap(each.overlap)] for each in diff.shape_mismatch]
        yield from detail.folded_table(["Tensor", ">A", ">B", "Shared rows"], rows)
    pairs = {(each.a, each.b) for each in diff.dtype_mismatch}
    # One cast of everything is said in the verdict.
    if pairs and not (detail.folds and len(pairs) == 1 and len(diff.dtype_mismatch) >= len(diff.compared)):
        yield Heading(f"Other dtypes ({len(diff.dtype_mismatch):,})")
        rows = [[each.name, each.a, each.b] for each in diff.dtype_mismatch]
        yield from detail.folded_table(["Tensor", "A", "B"], rows)
    if diff.not_compared:
        yield Heading(f"Not compared ({len(diff.not_compared):,})")
        rows = [[each.name, f"in {each.side.upper()}, {each.reason}"] for each in diff.not_compared]
        yield from detail.folded_table(["Key", "Why"], rows)


def _changes(title: str, changed: Sequence[Compared], detail: Detail) -> Document:
    if not changed:
        return
    shown = detail.first(changed)
    has_non_finite = any(each.difference and each.difference.non_finite_changed for each in shown)

    def row(each: Compared) -> list[str]:
        found = each.difference
        if found is None:
            return [each.name, "-", "-", "-", "-"]
        cosine = "-" if found.cosine is None else f"{found.cosine:.4f}"
        third = f"{found.non_finite_a:,}/{found.non_finite_b:,}" if has_non_finite else cosine
        return [each.name, number(found.max_abs), number(found.rel_l2), third, share_text(found.changed_share)]

    yield Heading(f"{title} ({len(changed):,}), largest first")
    columns = ["Tensor", ">Max abs", ">Rel L2", ">NaN A/B" if has_non_finite else ">Cosine", ">Changed"]
    yield Table(columns, [row(each) for each in shown])
    yield from more(len(changed) - len(shown), "more tensor")


def _drift(layers: Sequence[LayerDrift], detail: Detail) -> Document:
    if len(layers) < 2 or not any(layer.changed_tensors for layer in layers):
        return
    drifts = [
        (fold(layer.name for layer in run)[0].label, pooled(layer.difference for layer in run))
        for run in _runs(layers, detail)
    ]
    shown = detail.times(_BARS_PER_ROW + 1).first(drifts)
    longest = max((each.rel_l2 for _, each in drifts if math.isfinite(each.rel_l2)), default=0.0) or 1.0

    def bar(label: str, found: Difference) -> Bar:
        if not found.changed:
            return Bar(label, 0.0, "within tol." if found.unequal else "unchanged", Tone.QUIET)
        if math.isinf(found.rel_l2):
            return Bar(label, 1.0, "NaN/Inf", Tone.BAD) if found.non_finite_changed else Bar(label, 1.0, "from zero")
        return Bar(label, found.rel_l2 / longest, f"{found.rel_l2:.2e}")

    yield Heading("Drift by layer (relative L2)")
    yield Chart([bar(*each) for each in shown])
    yield from more(len(drifts) - len(shown))


def _runs(layers: Sequence[LayerDrift], detail: Detail) -> Iterator[Sequence[LayerDrift]]:
    """Neighbours that did not move share a bar. In a very deep model, so do a few that did."""
    moved = sum(layer.changed_tensors > 0 for layer in layers)
    size = 1 if detail.rows is None else max(1, math.ceil(moved / (detail.rows * _BARS_PER_ROW)))

    def kind(layer: LayerDrift) -> tuple[str, bool, bool]:
        stack = INDEX.sub("0", layer.name) if detail.folds else layer.name
        return stack, layer.changed_tensors > 0, math.isinf(layer.difference.rel_l2)

    for (_, has_moved, is_unbounded), members in groupby(layers, kind):
        run = list(members)
        step = size if has_moved and not is_unbounded else len(run)
        yield from (run[start : start + step] for start in range(0, len(run), step))


def _settings(settings: SettingsDiff, prefix: str, detail: Detail) -> Document:
    def title(text: str, count: int) -> Heading:
        return Heading(f"{prefix}{text if prefix else text[0].upper() + text[1:]} ({count:,})")

    # Settings are few, and each one matters.
    detail = detail.times(5)
    if settings.changed:
        yield title("changed", len(settings.changed))
        rows = [[each.name, *map(detail.shortened, before_and_after(each.a, each.b))] for each in settings.changed]
        yield from detail.table(["Setting", "A", "B"], rows)
    for side, names in (("A", settings.only_in_a), ("B", settings.only_in_b)):
        if names:
            yield title(f"only in {side}", len(names))
            yield from detail.table([""], [[name] for name in names])
