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
from ckpt_cli.core.io.remote import location_of
from ckpt_cli.core.layouts import registry
from ckpt_cli.core.layouts.layout import Resized
from ckpt_cli.core.layouts.options import ResizeOptions
from ckpt_cli.core.publish.write import Published, WriteOptions, publish_tree
from ckpt_cli.core.runs.choose import Choice
from ckpt_cli.core.runs.examine import Finding
from ckpt_cli.core.runs.opening import PathLike
from ckpt_cli.core.runs.replacing import only_if_superseded
from ckpt_cli.core.runs.resize import resize
from ckpt_cli.core.stream.output import OutputFile
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.table.gate import Gate
from ckpt_cli.core.trainers import lightning_progress
from ckpt_cli.core.trainers.names import LATEST_FILES, SET_ASIDE, pointer_name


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
        else:
            return (
                None if to is None else cls(location_of(to), resize if is_resized else None, fix_progress, accumulation)
            )
        raise CkptError("usage", message, hint=hint)


@dataclass(frozen=True)
class Copied:
    path: Location
    """What a resume is given."""
    unchecked: Sequence[str]
    notes: Sequence[str] = ()
    resized: Resized | None = None
    has_fixed_progress: bool = False


def can_check_while_copying(finding: Finding, options: CopyOptions) -> bool:
    source, checkpoint = finding.candidate.source, finding.checkpoint
    if options.resize is not None or source is None or checkpoint is None:
        return options.resize is not None
    return registry.layout_of(checkpoint).weights_in(checkpoint) is not None and not (
        finding.candidate.other_models or finding.is_slimmed
    )


def copy_checkpoint(choice: Choice, options: CopyOptions, write: WriteOptions, is_verified: bool, gate: Gate) -> Copied:
    """Unless `is_verified`, any value that is not finite raises `DamagedError`, though it may be a harmless one."""
    finding, candidate, checkpoint, to = choice.finding, choice.candidate, choice.finding.checkpoint, options.to
    assert checkpoint is not None
    assert candidate.source is not None
    may_replace = only_if_superseded(to, choice, write.stream)
    if options.resize is not None:
        if finding.problems:
            hint = f"{convert_command(checkpoint)} saves its weights, which load at any world size."
            if finding.without_masters:
                hint = "Its model file loads at any world size, with `load_module_only=True`."
            message = "is the best checkpoint left, but is damaged, so it cannot be partitioned again"
            raise CkptError("damaged-copy", message, candidate.path, hint, finding.problems)
        made = resize(candidate, checkpoint, to, options.resize, write, gate, may_replace)
        return Copied(to if candidate.is_wrapped else to / candidate.source.name, finding.unchecked, made.notes, made)
    if options.fix_progress and "loops" not in checkpoint.client_state:
        message = "is not a checkpoint of Lightning's Trainer, so it has no batch progress"
        raise CkptError("usage", message, candidate.path, "Leave out --fix-progress.")
    lag = lightning_progress.lag_of(checkpoint, options.accumulation) if options.fix_progress else None
    sources, left_out = _sound_files(finding)
    weights = {str(file) for file in checkpoint.files}
    weights_in = None if is_verified else candidate.source.layout.weights_in(checkpoint)
    files = []
    for name, file in sources.items():
        if lag is not None and str(file) in weights and "optim_states" not in name:
            saved = read_torch(file)
            lightning_progress.correct(saved, lag)
            watched = {tensor.storage: name for tensor in _floating_tensors(saved)} if weights_in else None
            files.append(replace(torch_file(name, saved, watched), audience=audience_of_copy(name, file)))
        else:
            tensors = _floating_tensors(weights_in(file) if weights_in and str(file) in weights else None)
            files.append(checked_copy(name, file, [each.typed for each in tensors if isinstance(each.typed, Piece)]))
    tag = candidate.primary if candidate.tag and not candidate.is_wrapped else checkpoint.tag
    if tag is not None:
        files.append(OutputFile.of(pointer_name(checkpoint.layout), os.fsencode(tag)))

    def approve(published: Published) -> None:
        if published.non_finite:
            raise DamagedError.of([not_finite(list(published.non_finite), candidate.path)])

    publish_tree(files, to, list(sources.values()), write, approve, may_replace, checkpoint.files)
    unchecked = [str(file) for file in checkpoint.files if not has_crcs(file)] if not is_verified else []
    notes = [f"Left out of the copy: {some_of(left_out)}."] if left_out else []
    if options.fix_progress:
        notes.append(f"Corrected the batch progress: {lag}." if lag else "The batch progress was right already.")
    path = to if candidate.is_wrapped else to / candidate.primary
    return Copied(path, [*finding.unchecked, *unchecked], notes, has_fixed_progress=lag is not None)


def convert_command(checkpoint: Checkpoint) -> str:
    return hints.command("convert-zero", *checkpoint.arguments, "OUT")


def _sound_files(finding: Finding) -> tuple[dict[str, File], list[str]]:
    """By their names in the copy; and the names of those that are damaged, or are of no use without those."""
    candidate, checkpoint = finding.candidate, finding.checkpoint
    assert checkpoint is not None
    if candidate.is_wrapped:
        files: dict[str, File] = {}
        models = [each.name for each in candidate.other_models if finding.is_intact]
        for name, listed in candidate.path.listing().items():
            is_other_tag = (
                listed.is_folder
                and name not in (checkpoint.tag, *models)
                and registry.TAGS.holds((candidate.path / name).listing())
            )
            if name not in (*LATEST_FILES, SET_ASIDE) and not is_other_tag:
                files |= _opened_below(candidate.path / name, name)
    else:
        files = _opened_below(candidate.path, candidate.primary)
    for file in checkpoint.files if candidate.also and candidate.tag else ():
        if registry.TAGS.owns(file.location.name):
            files[f"{candidate.tag if candidate.is_wrapped else candidate.primary}/{file.location.name}"] = file
    needed = {str(file) for file in checkpoint.files}
    damaged = {problem.path for problem in finding.problems}
    if damaged & needed or (damaged and not (finding.loads_in_deepspeed or finding.is_slimmed)):
        hint = f"{convert_command(checkpoint)} saves its weights, which are sound."
        raise CkptError(
            "damaged-copy", "cannot be copied, since a file of its weights is damaged", candidate.path, hint
        )
    has_lost_shards = finding.without_masters and candidate.tag is not None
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
