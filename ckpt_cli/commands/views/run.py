"""The list of a run's checkpoints."""

from __future__ import annotations

import os
import re
import time

from ckpt_cli.commands.document import Cell, Detail, Document, Heading, Paragraph, Table, Tone, more
from ckpt_cli.commands.views.cells import step
from ckpt_cli.core.formatting import counted, size_text
from ckpt_cli.core.operations.inspect.summary import Inspection
from ckpt_cli.core.runs.health import State
from ckpt_cli.core.runs.status import Status

_TONES = {State.RESUMABLE: Tone.GOOD, State.WEIGHTS_ONLY: Tone.NOTE, State.BEING_WRITTEN: Tone.WARNING}
_UNITS = (("d", 86400), ("h", 3600), ("min", 60))


def run_view(inspection: Inspection, detail: Detail) -> Document:
    tags = inspection.tags
    earlier = len(tags) - len(detail.first(tags))
    shown = [tag for index, tag in enumerate(tags) if index >= earlier or tag.best or tag.path == inspection.path]
    if not shown:
        return
    metric = re.sub("^eval_(?!loss$)", "", inspection.metric_name or "")  # 80 columns have no room for it
    titles = ["Checkpoint", ">Step", ">Age", ">Size", "State", ">Loss", f">{metric}", ""]
    rows = [_row(tag, inspection) for tag in shown]
    used = [index for index in range(len(titles)) if any(row[index].text for row in rows)]
    yield Heading("Checkpoints")
    yield Table([titles[index] for index in used], [[row[index] for index in used] for row in rows])
    yield from more(len(tags) - len(shown), "earlier checkpoint")
    for tag, row in zip(shown, rows, strict=True):
        if tag.state not in _TONES and tag.problems:
            yield Paragraph(f"{row[0].text}: {tag.problems[0].kind}", Tone.BAD)
    if listed := sum(_is_only_listed(tag) for tag in tags):
        note = f"* {counted(listed, 'checkpoint')} judged by file names and sizes alone; --tag opens one."
        yield Paragraph(note, Tone.QUIET)


def _row(tag: Status, inspection: Inspection) -> list[Cell]:
    save = tag.save
    state = tag.state.value.replace("-", " ") + ("*" if _is_only_listed(tag) else "")
    # In a run of several folders each has a `latest` of its own, which says nothing about the run.
    is_here = save.source is not None and save.source.save_folder == inspection.root
    is_latest = tag.latest and (is_here or save.run is not None)
    marks = {"latest": is_latest, "best": tag.best, "shown": tag.path == inspection.path}
    has_twin = (save.other_models and not save.adapters) or save.shares_folder
    place = tag.path if has_twin else str(save.path)
    is_alone = len({each.save.path.parent for each in inspection.tags}) == 1 and not has_twin
    return [
        Cell(tag.name if is_here else save.name if is_alone else os.path.relpath(place, str(inspection.root))),
        Cell(step(tag.step)),
        Cell(_age(tag.modified)),
        Cell(size_text(tag.bytes)),
        Cell(state, _TONES.get(tag.state, Tone.BAD)),
        *(Cell("" if value is None else f"{value:.4g}") for value in (tag.loss, tag.metric)),
        Cell(", ".join(mark for mark, applies in marks.items() if applies), Tone.NOTE),
    ]


def _is_only_listed(tag: Status) -> bool:
    return tag.judged_by == "listing"


def _age(modified: float | None) -> str:
    if modified is None:
        return ""
    seconds = time.time() - modified
    return next((f"{seconds // size:.0f} {unit}" for unit, size in _UNITS if seconds >= size), "now")
