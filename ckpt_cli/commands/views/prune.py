"""What `prune` shows."""

from __future__ import annotations

from ckpt_cli.commands.document import Cell, Detail, Document, Row, Table, Tone, Verdict
from ckpt_cli.commands.views.cells import step
from ckpt_cli.core.formatting import counted, size_text
from ckpt_cli.core.operations.prune.operation import Pruning

_TONES = {"keep": Tone.GOOD, "slim": Tone.NOTE, "delete": Tone.WARNING, "leave": Tone.BAD}


def prune_view(pruning: Pruning, _: Detail) -> Document:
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
    changed = sum(each.action in ("slim", "delete") for each in pruning.checkpoints)
    gain = f"{size_text(pruning.freed_bytes)} from {counted(changed, 'checkpoint')}"
    if not changed:
        sentences = ["There is nothing to prune." if pruning.is_whole else "Nothing was pruned."]
    elif pruning.applied:
        sentences = [f"Freed {gain}."]
    else:
        room = f", and needs {size_text(pruning.needed_bytes)} of free space meanwhile" if pruning.needed_bytes else ""
        sentences = [f"This would free {gain}{room}.", "Nothing was changed. --apply does it."]
    yield Verdict(sentences, pruning.is_whole)
