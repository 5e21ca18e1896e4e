"""`inspect --report`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from ckpt_cli.commands import inspect_text as words
from ckpt_cli.commands.report.document import (
    EVERYTHING,
    IN_REPORT,
    Bar,
    Block,
    Chart,
    Detail,
    Facts,
    Heading,
    Paragraph,
    Tone,
    Verdict,
    more,
)
from ckpt_cli.commands.report.files import Reports
from ckpt_cli.core.containers.plain import plain
from ckpt_cli.core.folding import fold
from ckpt_cli.core.formatting import counted, size_text
from ckpt_cli.core.operations.inspect.operation import Inspection
from ckpt_cli.core.operations.inspect.summary import parameter_groups

_LONGEST_VALUE = 300


def write_inspection(reports: Reports, inspection: Inspection, show_all: bool) -> None:
    blocks = _blocks(inspection, EVERYTHING if show_all else IN_REPORT)
    inputs = inspection.checkpoint.files if inspection.checkpoint else ()
    reports.write("ckpt inspect", blocks, inspection.warnings, inputs)


def _blocks(inspection: Inspection, detail: Detail) -> Iterator[Block]:
    checkpoint, source = inspection.checkpoint, inspection.source
    yield _verdict(inspection)
    path = str(source.location if source else inspection.located.root)
    yield Facts([("Path", path), *(words.facts(checkpoint) if checkpoint else [])])
    if inspection.problems:
        yield Heading("Problems", Tone.BAD)
        shown = detail.first(inspection.problems)
        yield from (Paragraph(f"{each}. {each.hint or ''}".strip()) for each in shown)
        yield from more(len(inspection.problems) - len(shown), "more problem")
    if inspection.tags:
        yield Heading("Tags")
        root = inspection.located.root
        rows = [
            [*words.tag_cells(status, root), "latest" * (status.source.is_latest and status.source.save_folder == root)]
            for status in reversed(inspection.tags)
        ]
        yield from detail.table(["Tag", ">Step", "State", ""], rows)
    if checkpoint is None:
        return
    total = sum(inspection.nbytes.values())
    yield Heading(words.size_title(checkpoint))
    yield Chart(
        [Bar(label, n / total, size_text(n)) for label, n in words.labelled_bytes(inspection.nbytes, checkpoint)]
    )
    if groups := parameter_groups(checkpoint):
        yield Heading("Parameter groups")
        rows = [
            [str(index), f"{group.count.tensors:,}", f"{group.count.elements:,}", _value(group.settings, detail)]
            for index, group in enumerate(groups)
        ]
        yield from detail.table([">Group", ">Tensors", ">Elements", "Settings"], rows)
    if checkpoint.client_state:
        yield Heading("Client state")
        state = plain(dict(checkpoint.client_state))
        yield from detail.table(["Key", "Value"], [[key, _value(value, detail)] for key, value in state.items()])
    yield Heading("Tensors")
    entries = checkpoint.entries
    folds = fold(entries, lambda name: words.entry_cells(entries[name]) if detail.folds else name)
    yield from detail.table(
        words.ENTRY_COLUMNS, [[each.label, *words.entry_cells(entries[each.names[0]])] for each in folds]
    )
    if inspection.statistics is not None:
        yield Heading("Values")
        yield from detail.table(words.STATISTICS_COLUMNS, words.statistics_rows(inspection.statistics, detail.folds))


def _verdict(inspection: Inspection) -> Verdict:
    if inspection.problems:
        return Verdict([f"Damaged: {counted(len(inspection.problems), 'problem')}."], is_good=False)
    return Verdict(words.good_verdict(inspection.verification), is_good=True)


def _value(value: Any, detail: Detail) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if detail.rows is None or len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}... (see --all)"
