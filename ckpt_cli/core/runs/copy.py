"""`restore --to`: a copy of one checkpoint, plain or resized, with its CRCs and values checked on the way through."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckpt_cli.core import hints
from ckpt_cli.core.containers.copies import audience_of_copy, checked_copy, files_below, has_crcs
from ckpt_cli.core.containers.nodes import TorchTensor, descendants
from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.containers.torch_writer import torch_file
from ckpt_cli.core.data.pieces import Piece
from ckpt_cli.core.errors import CkptError, DamagedError, some_of
from ckpt_cli.core.health.finite import not_finite
from ckpt_cli.core.io.location import File, Location
from ckpt_cli.core.io.remote import location_of, require_writable
from ckpt_cli.core.layouts import registry
from ckpt_cli.core.layouts.layout import Resized
from ckpt_cli.core.layouts.options import ResizeOptions
from ckpt_cli.core.publish.write import Published, WriteOptions, publish_tree
from ckpt_cli.core.runs.choose import ResumeChoice
from ckpt_cli.core.runs.health import Health
from ckpt_cli.core.runs.opening import PathLike
from ckpt_cli.core.runs.replacing import only_if_superseded
from ckpt_cli.core.runs.resize import resize
from ckpt_cli.core.runs.save import Save
from ckpt_cli.core.stream.output import OutputFile
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.table.gate import Gate
from ckpt_cli.core.table.optimizer_state import state_tensors
from ckpt_cli.core.trainers.actions import SET_ASIDE
from ckpt_cli.core.trainers.registry import TAGGED, TRAINERS
from ckpt_cli.core.trainers.trainer import Correction, FileRole


@dataclass(frozen=True)
class CopyOptions:
    to: Location
    resize: ResizeOptions | None = None
    fix_progress: bool = False
    accumulation: int | None = None
    """For `fix_progress`: the batches in a step."""

    @classmethod
    def of(
        cls, to: PathLike | None, resize: ResizeOptions, fix_progress: bool, accumulation: int | None
    ) -> CopyOptions | None:
        """From flags, which may not go together. None if they ask for no copy."""
        is_resized = resize != ResizeOptions()
        if to is None and (is_resized or fix_progress):
            message, hint = "--world-size, --stage and --fix-progress write a copy", "Say where, with --to DIR."
        elif is_resized and fix_progress:
            message = "--fix-progress cannot go with --world-size or --stage"
            hint = "Fix the progress first, then resize that."
        elif accumulation is not None and not fix_progress:
            message, hint = "--accumulate-grad-batches is for --fix-progress", "Add that flag, or leave this one out."
        elif to is None:
            return None
        else:
            require_writable(location := location_of(to))
            return cls(location, resize if is_resized else None, fix_progress, accumulation)
        raise CkptError("usage", message, hint=hint)


@dataclass(frozen=True)
class Copied:
    path: Location
    """What a resume is given."""
    unchecked: Sequence[str]
    notes: Sequence[str] = ()
    resized: Resized | None = None
    has_fixed_progress: bool = False


def can_check_while_copying(health: Health, options: CopyOptions) -> bool:
    source, checkpoint = health.save.source, health.checkpoint
    if options.resize is not None or source is None or checkpoint is None:
        return options.resize is not None
    has_optimizer_folder = any(
        (health.save.path / name).is_folder() for name in health.save.holding(FileRole.OPTIMIZER)
    )
    return registry.layout_of(checkpoint).weights_in(checkpoint) is not None and not (
        health.save.other_models or health.is_slimmed or has_optimizer_folder or health.save.outside_optimizer
    )


def copy_checkpoint(
    choice: ResumeChoice, options: CopyOptions, write: WriteOptions, is_verified: bool, gate: Gate
) -> Copied:
    """Unless `is_verified`, any value that is not finite raises `DamagedError`, though it may be a harmless one."""
    health, save, checkpoint, to = choice.health, choice.save, choice.health.checkpoint, options.to
    assert checkpoint is not None
    assert save.source is not None
    may_replace = only_if_superseded(to, choice, write.stream)
    if options.resize is not None:
        if health.problems:
            hint = f"{convert_command(checkpoint)} saves its weights, which load at any world size."
            if health.without_masters:
                hint = "Its model file loads at any world size, with `load_module_only=True`."
            message = "is the best checkpoint left, but is damaged, so it cannot be partitioned again"
            raise CkptError("damaged-copy", message, save.path, hint, health.problems)
        made, path = resize(save, checkpoint, to, options.resize, write, gate, may_replace)
        return Copied(path, health.unchecked, made.notes, made)
    correction = _progress_correction(save, checkpoint, options.accumulation) if options.fix_progress else None
    correct = correction.apply if correction else None
    sources, left_out = _sound_files(health)
    weights = {str(file) for file in checkpoint.files}
    weights_in = None if is_verified else save.source.layout.weights_in(checkpoint)
    files = []
    for name, file in sources.items():
        if correction and correct and str(file) in weights and correction.is_for(name):
            saved = read_torch(file)
            correct(saved)
            watched = {tensor.storage: name for tensor in _floating_tensors(saved)} if weights_in else None
            files.append(replace(torch_file(name, saved, watched), audience=audience_of_copy(name, file)))
        else:
            tensors = _floating_tensors(weights_in(file) if weights_in and str(file) in weights else None)
            if not is_verified and save.file_role(name) is FileRole.OPTIMIZER:
                tensors = state_tensors(read_torch(file))
            files.append(checked_copy(name, file, [each.typed for each in tensors if isinstance(each.typed, Piece)]))
    tag = save.primary if save.tag and not save.is_wrapped else checkpoint.tag
    if tag is not None:
        files.append(OutputFile.of(TAGGED.pointer_for(checkpoint), os.fsencode(tag)))

    def approve(published: Published) -> None:
        if published.non_finite:
            raise DamagedError.of([not_finite(list(published.non_finite), save.path)])

    publish_tree(files, to, list(sources.values()), write, approve, may_replace, checkpoint.files)
    unchecked = [str(file) for file in checkpoint.files if not has_crcs(file)] if not is_verified else []
    notes = [f"Left out of the copy: {some_of(left_out)}."] if left_out else []
    if correction is not None:
        notes.append(correction.note)
    path = to if save.is_wrapped else to / save.primary
    return Copied(path, [*health.unchecked, *unchecked], notes, has_fixed_progress=correct is not None)


def _progress_correction(save: Save, table: Checkpoint, accumulation: int | None) -> Correction:
    corrections = (trainer.progress_correction(table, accumulation) for trainer in TRAINERS)
    correction = next(filter(None, corrections), None)
    if correction is None:
        raise CkptError("usage", "records no batch progress to correct", save.path, "Leave out --fix-progress.")
    return correction


def convert_command(checkpoint: Checkpoint) -> str:
    return hints.command("convert-zero", *checkpoint.arguments, "OUT")


def _sound_files(health: Health) -> tuple[dict[str, File], list[str]]:
    """By their names in the copy; and the names of those that are damaged, or are of no use without those."""
    save, checkpoint = health.save, health.checkpoint
    assert checkpoint is not None
    if save.is_wrapped:
        files: dict[str, File] = {}
        models = [each.name for each in save.other_models if health.is_intact]
        for name, listed in save.path.listing().items():
            is_other_tag = (
                listed.is_folder
                and name not in (checkpoint.tag, *models)
                and registry.TAGS.holds((save.path / name).listing())
            )
            if name not in (*TAGGED.tag_pointers, SET_ASIDE) and not is_other_tag:
                files |= _opened_below(save.path / name, name)
        files |= {name: location.open() for name, location in save.outside_optimizer.items()}
    else:
        files = _opened_below(save.path, save.primary)
    for file in checkpoint.files if save.also and save.tag else ():
        if registry.TAGS.owns(file.location.name):
            files[f"{save.tag if save.is_wrapped else save.primary}/{file.location.name}"] = file
    needed = {str(file) for file in checkpoint.files}
    damaged = {problem.path for problem in health.problems}
    if damaged & needed or (damaged and not (health.trainer_can_load or health.is_slimmed)):
        hint = f"{convert_command(checkpoint)} saves its weights, which are sound."
        message = "cannot be copied, since a file of its weights is damaged"
        raise CkptError("damaged-copy", message, save.path, hint, health.problems)
    has_lost_shards = health.without_masters and save.tag is not None
    left_out = [
        name
        for name, file in files.items()
        if str(file) in damaged
        or (has_lost_shards and registry.TAGS.owns(file.location.name) and str(file) not in needed)
    ]
    return {name: file for name, file in files.items() if name not in left_out}, left_out


def _opened_below(path: Location, name: str) -> dict[str, File]:
    return {inner: location.open() for inner, location in files_below(path, name)}


def _floating_tensors(root: Any) -> Iterator[TorchTensor]:
    return (node for node in descendants(root) if isinstance(node, TorchTensor) and node.dtype.is_floating)
