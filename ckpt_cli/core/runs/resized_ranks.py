"""Lays out the resized copy of a save of rank files as a run with one step, which its trainer resumes."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from ckpt_cli.core.containers.copies import files_below
from ckpt_cli.core.errors import UnsupportedError
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.layout import Resized
from ckpt_cli.core.runs.save import Save
from ckpt_cli.core.stream.output import OutputFile
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.trainers.actions import SET_ASIDE
from ckpt_cli.core.trainers.registry import named


def as_run(save: Save, table: Checkpoint, plans: Sequence[Resized], to: Location) -> tuple[Resized, Location]:
    """One plan from those of the save's models; and the folder that the step will have."""
    trainer, first = named(table.framework), plans[0]
    assert trainer is not None  # the layout has refused rank files that no trainer loads
    step = Resized(first.world_size, has_replicas=any(each.has_replicas for each in plans))
    for source, plan in zip(save.sources, plans, strict=True):
        folder = source.location.path.removeprefix(save.path.path).strip("/")
        step.files += [partial(_moved, folder, make) for make in plan.files]
    superseded = {each for plan in plans for each in plan.superseded}
    for top in save.path.listing().keys() - {SET_ASIDE}:
        step.kept |= {name: file for name, file in files_below(save.path / top, top) if file not in superseded}
    for file in step.kept.values():
        if any(source.layout.owns(file.name) for source in save.sources):
            message = "is a rank file of no model that is known, so it would stay at the old world size"
            raise UnsupportedError("unexpected-structure", message, file, "Move its folder out of the step.")
    trainer.resize_ranks(step, table.run.world_size)
    pointer = trainer.pointer_text(save.primary)
    if pointer is None or trainer.pointer_file is None or to.name == save.primary:
        return step, to
    # The trainer reads the step from the folder's name.
    files = [partial(_moved, save.primary, make) for make in step.files]
    kept = {f"{save.primary}/{name}": file for name, file in step.kept.items()}
    run = replace(step, files=[*files, partial(OutputFile.of, trainer.pointer_file, pointer.encode())], kept=kept)
    return run, to / save.primary


def _moved(folder: str, make: Callable[[], OutputFile]) -> OutputFile:
    file = make()
    return replace(file, name=posixpath.join(folder, file.name))
