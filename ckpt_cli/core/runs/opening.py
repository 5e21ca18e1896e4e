"""From a path to a table. Every command comes in here."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ckpt_cli.core import limits
from ckpt_cli.core.checkpoint import Checkpoint
from ckpt_cli.core.containers.rebuild import PastLimitError
from ckpt_cli.core.errors import CkptError, DamagedError, Problem, UnsupportedError, some_of
from ckpt_cli.core.frameworks import huggingface, lightning
from ckpt_cli.core.health.spot_check import spot_check
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.remote import location_of
from ckpt_cli.core.layouts.dcp import read_dcp
from ckpt_cli.core.layouts.deepspeed.read.tag import read_tag
from ckpt_cli.core.layouts.deepspeed.tag_files import holds_tag_files, scan_tag
from ckpt_cli.core.layouts.files import NUMBERED_SHARD, read_file
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.runs.locate import Kind, Located, Source, locate

PathLike = str | os.PathLike[str] | Location
_MOST_ALTERNATIVES = 5
# What goes wrong when a file parses, but holds other things than its layout promises.
_SURPRISES = (AttributeError, ArithmeticError, LookupError, RecursionError, StopIteration, TypeError, ValueError)


@dataclass(frozen=True)
class Status:
    """What opening a source showed. Its data was not read, so its CRCs are unchecked."""

    source: Source
    global_steps: int | None
    problems: Sequence[Problem]
    is_unread: bool = False
    """Its layout is one that we refuse, so it may be healthy."""

    @property
    def is_complete(self) -> bool:
        return not self.problems


def open_checkpoint(path: PathLike, options: ReadOptions | None = None) -> Checkpoint:
    options = options or ReadOptions()
    located = locate_for(path, options)
    source = None
    try:
        source, notes = choose(located, options)
        checkpoint = open_source(source, options)
    except DamagedError as error:
        raise with_alternatives(error, located, source, options) from None
    return replace(
        checkpoint, notes=[*notes, *checkpoint.notes], warnings=[*checkpoint.warnings, *spot_check(checkpoint)]
    )


def locate_for(path: PathLike, options: ReadOptions) -> Located:
    return locate(location_of(path), options.tag, as_plain_file=options.key is not None)


def choose(located: Located, options: ReadOptions) -> tuple[Source, list[str]]:
    """The source that is meant, and notes that say why."""
    if located.trouble is not None:
        raise DamagedError.of([located.trouble])
    if located.pick is not None:
        return located.pick, located.notes
    statuses = [status_of(source, options) for source in located.rivals]
    complete = [status for status in statuses if status.is_complete]
    if not complete:
        problems = [problem for status in statuses for problem in status.problems]
        if all(status.is_unread for status in statuses):
            raise UnsupportedError.of(problems)
        raise DamagedError(
            "no-complete-tag", "has no `latest` file, and no tag is complete", located.root, more=problems
        )
    best = max(reversed(complete), key=lambda status: status.global_steps or 0).source
    note = f"There is no `latest` file; took {best.name}, the complete tag with the highest step."
    if passed := [status.source.name for status in statuses if not status.is_complete]:
        note += f" Not complete: {some_of(passed)}."
    return best, [*located.notes, note]


def open_source(source: Source, options: ReadOptions) -> Checkpoint:
    try:
        checkpoint = _read(source, options)
    except PastLimitError as error:
        raise limits.exceeded(error.args[0], error.args[1], source.location) from None
    except _SURPRISES as error:
        raise UnsupportedError(
            "unexpected-structure",
            f"does not have the structure that its kind of checkpoint has ({type(error).__name__}: {error!s:.200})",
            source.location,
            "It is corrupt, or was written by modified code. If it loads in its framework, "
            "please report this with the output of --debug.",
        ) from error
    tag = source.name if source.kind is Kind.TAG else None
    checkpoint = replace(checkpoint, tag=tag, save_folder=source.save_folder)
    return huggingface.recognise(lightning.recognise(checkpoint))


def _read(source: Source, options: ReadOptions) -> Checkpoint:
    if source.kind is Kind.TAG:
        if options.key is not None:
            hint = "--include and --strip-prefix choose a part of the model."
            raise CkptError("usage", "--key is for nested files, and this is a DeepSpeed tag", source.location, hint)
        files = scan_tag(source.location, [same_tag_in(folder, source) for folder in options.also])
        if not files.sizes:
            raise DamagedError(
                "empty-tag", "holds none of a tag's files", source.location, "Its save died as it began."
            )
        return read_tag(files, options)
    if options.also:
        raise CkptError("usage", "--also is for DeepSpeed tags, and this is not one", source.location)
    if source.kind is Kind.DCP:
        return read_dcp(source.location, options.key)
    checkpoint = read_file(source.location, options.key)
    return replace(checkpoint, warnings=[*checkpoint.warnings, *_partial_file_warnings(checkpoint)])


def _partial_file_warnings(checkpoint: Checkpoint) -> list[Problem]:
    path = str(checkpoint.location)
    if NUMBERED_SHARD.fullmatch(checkpoint.location.name):
        return [Problem("one-shard", "is one shard of a larger model", path, "Give its folder to read them all.")]
    if {"ds_version", "dp_world_size"} <= checkpoint.client_state.keys() and checkpoint.key == "module":
        message = "is DeepSpeed's model file, which holds the model's own copy of the weights, not the fp32 masters"
        return [Problem("no-masters", message, path, "Give the tag folder, with its shards, to get the masters.")]
    return []


def same_tag_in(folder: Location, source: Source) -> Location:
    """Another node's folder may be given at any level: the tag, its save folder, or Trainer's output."""
    if not folder.is_folder():
        raise CkptError("not-found", "no such folder (given with --also)", folder)
    for each in (folder / source.name, folder / source.save_folder.name / source.name, folder):
        if each.is_folder() and holds_tag_files(each.listing()):
            return each
    raise DamagedError("missing-rank", f"holds no files of the tag {source.name} (given with --also)", folder)


def status_of(source: Source, options: ReadOptions) -> Status:
    try:
        checkpoint = open_source(source, ReadOptions(also=options.also, merge_tensor_parallel=False, thorough=True))
    except CkptError as error:
        return Status(source, None, error.problems, is_unread=not isinstance(error, DamagedError))
    return Status(source, checkpoint.training.global_steps if checkpoint.training else None, checkpoint.problems)


def with_alternatives(
    error: DamagedError, located: Located, source: Source | None, options: ReadOptions
) -> DamagedError:
    """`error`, with the intact neighbours added to its hint. We name them, but never switch unasked."""
    others = [each for each in reversed(located.choices) if source is None or each.location != source.location]
    intact: list[Source] = []
    for other in others:
        if len(intact) < _MOST_ALTERNATIVES and status_of(other, options).is_complete:
            intact.append(other)
    if not intact:
        return error
    names = [each.name if each.save_folder == located.root else each.save_folder.name for each in intact]
    advice = (
        f"Intact here: {', '.join(names)}. Choose one with --tag {shlex.quote(names[0])}, "
        f"or let `ckpt restore {shlex.quote(str(located.root))}` pick."
    )
    first = error.problems[0]
    return DamagedError.of(
        [replace(first, hint=f"{first.hint}\n{advice}" if first.hint else advice), *error.problems[1:]]
    )
