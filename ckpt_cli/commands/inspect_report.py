"""`inspect --report`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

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
from ckpt_cli.commands.widgets import describe, number
from ckpt_cli.core.checkpoint import Absent, Checkpoint, Entry, Role, Tensor, count_parameters
from ckpt_cli.core.containers.plain import plain
from ckpt_cli.core.folding import fold
from ckpt_cli.core.inspect.operation import Inspection
from ckpt_cli.core.inspect.summary import parameter_groups
from ckpt_cli.core.words import counted, shape_text, size_text

if TYPE_CHECKING:
    from ckpt_cli.core.inspect.statistics import Statistics

_BYTES = {"moments": "optimizer moments", "copies": "model's copies", "other": "everything else"}
_LONGEST_VALUE = 300


def write_inspection(reports: Reports, inspection: Inspection, show_all: bool) -> None:
    if reports:
        blocks = _blocks(inspection, EVERYTHING if show_all else IN_REPORT)
        inputs = inspection.checkpoint.files if inspection.checkpoint else ()
        reports.write("ckpt inspect", blocks, inspection.warnings, inputs)


def _blocks(inspection: Inspection, detail: Detail) -> Iterator[Block]:
    checkpoint, source = inspection.checkpoint, inspection.source
    yield _verdict(inspection)
    path = str(source.location if source else inspection.located.root)
    yield Facts([("Path", path), *(_facts(checkpoint) if checkpoint else [])])
    if inspection.problems:
        yield Heading("Problems", Tone.BAD)
        shown = detail.first(inspection.problems)
        yield from (Paragraph(f"{each}. {each.hint or ''}".strip()) for each in shown)
        yield from more(len(inspection.problems) - len(shown), "more problem")
    if inspection.tags:
        yield Heading("Tags")
        root = inspection.located.root
        rows = [
            [
                status.source.name + " (latest)" * (status.source.is_latest and status.source.save_folder == root),
                "" if status.global_steps is None else f"{status.global_steps:,}",
                "complete" if status.is_complete else status.problems[0].kind,
            ]
            for status in reversed(inspection.tags)
        ]
        yield from detail.table(["Tag", ">Step", "State"], rows)
    if checkpoint is None:
        return
    total = sum(inspection.nbytes.values())
    yield Heading(f"{size_text(total)} in {counted(len(checkpoint.files), 'file')}")
    yield Chart([Bar(_BYTES.get(key, key), n / total, size_text(n)) for key, n in inspection.nbytes.items() if n])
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
    folds = fold(entries, lambda name: _details(entries[name]) if detail.folds else name)
    yield from detail.table(
        ["Name", ">Shape", "Dtype", ""], [[each.label, *_details(entries[each.names[0]])] for each in folds]
    )
    if inspection.statistics is not None:
        yield Heading("Values")
        columns = ["Tensor", ">Min", ">Max", ">Mean", ">Std", ">Zeros", ">NaN/Inf"]
        yield from detail.table(columns, list(_statistics(inspection.statistics, detail)))


def _verdict(inspection: Inspection) -> Verdict:
    checked = inspection.verification
    if inspection.problems:
        return Verdict([f"Damaged: {counted(len(inspection.problems), 'problem')}."], is_good=False)
    if checked is None:
        return Verdict(["Complete.", "The data was not checked; --verify reads it all."], is_good=True)
    findings = [f"CRCs match over {size_text(checked.checked_nbytes)}."] if checked.checked_nbytes else []
    if checked.unchecked:
        findings.append(f"Not checkable, for lack of a checksum: {counted(len(checked.unchecked), 'file')}.")
    return Verdict(["No damage found." if checked.unchecked else "Verified.", *findings], is_good=True)


def _facts(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    training = checkpoint.training
    facts = {
        "Layout": describe(checkpoint),
        "Key": checkpoint.key,
        "Precision": training.precision if training else None,
        "DeepSpeed": training.ds_version if training else None,
        "Framework": checkpoint.framework,
        "Parameters": f"{count_parameters(checkpoint.entries):,}",
    }
    return [(label, value) for label, value in facts.items() if value]


def _value(value: Any, detail: Detail) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if detail.rows is None or len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}... (see --all)"


def _details(entry: Entry) -> tuple[str, str, str]:
    if isinstance(entry, Tensor):
        role = "" if entry.role in (Role.TRAINABLE, Role.UNKNOWN) else entry.role.value.replace("_", " ")
        return shape_text(entry.shape), entry.dtype.name, f"tied to {entry.tied_to}" if entry.tied_to else role
    return "", "", "no values" if isinstance(entry, Absent) else "not a tensor"


def _statistics(statistics: Mapping[str, Statistics], detail: Detail) -> Iterator[list[str]]:
    def alike(name: str) -> object:
        return bool(statistics[name].nan or statistics[name].inf) if detail.folds else name

    for each in fold(statistics, alike):
        pooled = sum((statistics[name] for name in each.names[1:]), statistics[each.names[0]])
        values = [
            number(value if pooled.finite else None) for value in (pooled.min, pooled.max, pooled.mean, pooled.std)
        ]
        yield [each.label, *values, f"{pooled.zeros:,}", f"{pooled.nan + pooled.inf:,}"]
