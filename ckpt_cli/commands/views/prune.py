"""What `prune` shows."""

from __future__ import annotations

from ckpt_cli.commands.document import Cell, Detail, Document, Headline, Row, Table, Tone
from ckpt_cli.commands.views.cells import step
from ckpt_cli.core.formatting import counted, size_text
from ckpt_cli.core.operations.prune.operation import Pruning

_TONES = {"keep": Tone.GOOD, "slim": Tone.NOTE, "delete": Tone.WARNING, "leave": Tone.BAD}


def prune_view(pruning: Pruning, detail: Detail) -> Document:
    """Every row is shown, since each is something to agree to."""
    rows: list[Row] = [
        [
            each.name,
            step(each.step),
            size_text(each.bytes),
            Cell(each.action, _TONES[each.action]),
            size_text(each.freed_bytes) if each.action in ("slim", "delete") else "",
            "; ".join(each.reasons),
        ]
        for each in pruning.checkpoints
    ]
    yield Table(["Checkpoint", ">Step", ">Size", "Action", ">Frees", "Why"], rows)
    if not detail.folds and (files := _files(pruning)):
        yield Table(["Action", "File"], files)
    changed = sum(each.action in ("slim", "delete") for each in pruning.checkpoints)
    gain = f"{size_text(pruning.freed_bytes)} from {counted(changed, 'checkpoint')}"
    if not changed:
        sentences = ["There is nothing to prune." if pruning.is_whole else "Nothing was pruned."]
    elif pruning.applied:
        sentences = [f"Freed {gain}."]
    else:
        room = f", and needs {size_text(pruning.needed_bytes)} of free space meanwhile" if pruning.needed_bytes else ""
        sentences = [
            f"This would free {gain}{room}.",
            f"Nothing was changed. {'--all lists the files, and ' * detail.folds}--apply does it.",
        ]
    yield Headline(sentences, pruning.is_whole)


def _files(pruning: Pruning) -> list[Row]:
    rows: list[Row] = []
    for each in pruning.checkpoints:
        rows += [[Cell("remove", Tone.WARNING), path] for path in each.removed]
        rows += [[Cell("write", Tone.NOTE), path] for path in each.written]
    return rows
