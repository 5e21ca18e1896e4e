"""A copy of a checkpoint for another world size or ZeRO stage, with what its framework keeps beside it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ckpt_cli.core.containers.copies import checked_copy, files_below
from ckpt_cli.core.data.pieces import Piece
from ckpt_cli.core.dtypes import UINT8
from ckpt_cli.core.errors import DamagedError, UnsupportedError, some_of
from ckpt_cli.core.health.finite import damaged_in, holds_nan, nan_in_optimizer, not_finite
from ckpt_cli.core.health.spot_check import disagreements
from ckpt_cli.core.io.location import Listed, Location
from ckpt_cli.core.layouts import registry
from ckpt_cli.core.layouts.layout import Resized, Source
from ckpt_cli.core.layouts.options import FOR_RESUME, ResizeOptions
from ckpt_cli.core.layouts.registry import layout_of
from ckpt_cli.core.models.folders import side_files_in
from ckpt_cli.core.publish.transaction import SUFFIX
from ckpt_cli.core.publish.tree import MayReplace
from ckpt_cli.core.publish.write import Published, WriteOptions, publish_tree
from ckpt_cli.core.runs.doubts import for_a_resume
from ckpt_cli.core.runs.resized_ranks import as_run
from ckpt_cli.core.runs.save import Save
from ckpt_cli.core.runs.tables import open_source
from ckpt_cli.core.stream.engine import Stream
from ckpt_cli.core.stream.output import OutputFile
from ckpt_cli.core.table.checkpoint import Checkpoint, Role
from ckpt_cli.core.table.gate import Gate
from ckpt_cli.core.trainers.registry import RUN_FILES, TAGGED, TRAINERS, is_random_state, named, role_of, save_number
from ckpt_cli.core.trainers.trainer import FileRole, Trainer


@dataclass(frozen=True)
class _Lazily:
    """The plans of the files for thousands of ranks would not fit in memory together."""

    makers: Sequence[Callable[[], OutputFile]]

    def __iter__(self) -> Iterator[OutputFile]:
        return (make() for make in self.makers)


def resize(
    save: Save,
    table: Checkpoint,
    to: Location,
    options: ResizeOptions,
    write: WriteOptions,
    gate: Gate,
    may_replace: MayReplace = lambda *_: None,
) -> tuple[Resized, Location]:
    """Write a folder that the stock trainer resumes from under `options`. Also gives the path for that resume.

    `table` is the save, opened for a resume.
    Raises UnsupportedError or RefusedError before writing, and DamagedError before publishing.
    """
    source = save.source
    assert source is not None
    read = replace(FOR_RESUME, also=save.also)
    checkpoints, plans = [table, *(open_source(each, read) for each in save.other_models)], []
    for each, checkpoint in zip((source, *save.other_models), checkpoints, strict=True):
        if checkpoint.is_slimmed:
            message = "was slimmed to its weights, which load at any world size as they are"
            raise UnsupportedError("slimmed", message, each.location)
        if checkpoint.problems:
            raise DamagedError.of(checkpoint.problems)
        plans.append(plan := each.layout.resize(each, checkpoint, read, options))
        plan.warnings[:0] = for_a_resume([*checkpoint.warnings, *disagreements(checkpoint)])
    remarks = gate.check(warning for each in plans for warning in each.warnings)
    if source.is_tag:
        plan, path = _with_tags(source, table, plans, to), to if save.is_wrapped else to / source.name
    else:
        plan, path = as_run(save, table, plans, to)
    kept = {name: file.open() for top in plan.kept.items() for name, file in files_below(*top[::-1])}
    makers = plan.files + [partial(checked_copy, *each) for each in kept.items()]

    def approve(published: Published) -> None:
        # A flat tensor has many parameters, so it takes a second look to name and to judge them.
        for checkpoint, each in zip(checkpoints, plans, strict=True):
            is_cleared = each.watches_weights and not published.non_finite
            unseen = {
                name: one for name, one in checkpoint.tensors.items() if one.role is Role.BUFFER or not is_cleared
            }
            state = () if is_cleared else layout_of(checkpoint).optimizer_state(checkpoint)
            with Stream(write.stream, checkpoint.is_remote) as stream:
                names, has_nan = damaged_in(unseen, stream), holds_nan(state, stream)
                if each.unread:
                    rows = [[Piece(entry, 0, UINT8, entry.nbytes)] for entry in each.unread]
                    stream.scan("Checking CRCs", rows, lambda *_: None)
            if names:
                raise DamagedError.of([not_finite(names, checkpoint.location)])
            if has_nan:
                raise DamagedError.of([nan_in_optimizer(checkpoint.location)])

    made_from = [file for each in checkpoints for file in each.files]
    inputs = [*made_from, *kept.values()]
    publish_tree(_Lazily(makers), to, inputs, write, approve, may_replace, made_from)
    notes = dict.fromkeys([*plan.notes, *remarks.notes])
    return Resized(plan.world_size, plan.stage, notes=list(notes), warnings=list(remarks.warnings)), path


def _with_tags(source: Source, table: Checkpoint, plans: Sequence[Resized], to: Location) -> Resized:
    """The first plan, with the other models' tags, what lies beside them, and the pointer."""
    plan = plans[0]
    plan.kept |= _beside_tag(source, table, plan, to)
    for trainer in TRAINERS:
        trainer.resize(plan)
    for other in plans[1:]:
        plan.files += other.files
        plan.kept |= other.kept
        plan.notes += other.notes
    plan.files.append(partial(OutputFile.of, TAGGED.tag_pointers[0], os.fsencode(source.name)))
    return plan


def _beside_tag(source: Source, checkpoint: Checkpoint, plan: Resized, to: Location) -> dict[str, Location]:
    folder, run = source.save_folder, checkpoint.run
    listing, trainer = folder.listing(), named(checkpoint.framework)
    if trainer is None or not trainer.fills_folder:
        return _known_files(folder, listing, plan)

    def belongs(name: str) -> bool:
        if not listing[name].is_folder:
            return name not in TAGGED.tag_pointers and not is_random_state(name)
        inner = folder / name
        is_output = not (to.is_remote or inner.is_remote) and to.real_path().is_relative_to(inner.real_path())
        if is_output or name.endswith(SUFFIX) or save_number(name) is not None:
            return False
        held = inner.listing()
        return not registry.TAGS.holds(held) and held.keys().isdisjoint(TAGGED.tag_pointers)

    kept = {name: folder / name for name in listing if belongs(name)}
    for each in TRAINERS:
        kept |= _random_states(
            each, folder, listing, plan.world_size * run.tensor_parallel * run.pipeline_parallel, plan
        )
    return kept


def _known_files(folder: Location, listing: Mapping[str, Listed], plan: Resized) -> dict[str, Location]:
    """A plain save folder serves all its tags and may hold anything, so only what is known comes along."""
    own = (name for name in listing if name in RUN_FILES or role_of(name) is FileRole.CLOSING)
    found = {name: folder / name for name in own} | side_files_in([folder])
    left = [name for name in listing if not listing[name].is_folder and name not in (*found, *TAGGED.tag_pointers)]
    if left and not listing.keys().isdisjoint(TAGGED.tag_pointers):
        plan.notes.append(f"Left behind, as no part of the checkpoint: {some_of(left)}.")
    return found


def _random_states(
    trainer: Trainer, folder: Location, names: Iterable[str], process_count: int, plan: Resized
) -> dict[str, Location]:
    """One file for each process of the new run. Processes that the old run lacked take the others' in turn."""
    if trainer.random_states is None:
        return {}
    matches = filter(None, map(trainer.random_states.fullmatch, names))
    saved = {int(match[1] or 0): folder / match[0] for match in matches}
    if not saved:
        return {}
    if saved.keys() != set(range(process_count)):
        plan.notes.append("Random states are per process, so dropout will not draw as the old run would have.")
    donors = [saved[process] for process in sorted(saved)]
    return {
        trainer.random_state_name(process, process_count): saved.get(process, donors[process % len(donors)])
        for process in range(process_count)
    }
