"""Carries out one change. It may be killed at any moment: nothing goes before its successor has been read back."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from operator import and_
from pathlib import Path

from ckpt_cli.core.errors import CkptError, DamagedError
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.health.finite import written_findings
from ckpt_cli.core.health.verify import check_the_rest, verify
from ckpt_cli.core.io import page_cache
from ckpt_cli.core.io.location import File, Location
from ckpt_cli.core.layouts import registry
from ckpt_cli.core.layouts.files import read_file
from ckpt_cli.core.operations.prune.change import EXACTLY, Change, Rewrite, entries_below, path_from
from ckpt_cli.core.publish.guards import require_room
from ckpt_cli.core.publish.transaction import Transaction
from ckpt_cli.core.stream.engine import Stream, StreamOptions
from ckpt_cli.core.stream.write_local import write_files
from ckpt_cli.core.table.checkpoint import Checkpoint


def carry_out(
    change: Change, top: Location, transaction: Transaction, stream: StreamOptions, last_look: Callable[[], object]
) -> None:
    """`top` is the checkpoint's own folder or file. `last_look` runs before anything is replaced, and may raise."""
    require_room(transaction.work, change.needed_nbytes)
    for checkpoint in change.to_verify:
        if problems := verify(checkpoint, stream).problems:
            raise DamagedError.of(problems)
    moves = {}
    for number, (place, content) in enumerate(change.notes.items()):
        moves[place] = transaction.write(f"note-{number}", content)
        with contextlib.suppress(CkptError):  # whose note it is matters less than that it is there
            _take_over_status(moves[place], change.removals[-1:])
    for number, rewrite in enumerate(change.rewrites):
        moves[rewrite.place] = _written(rewrite, transaction.work / str(number), stream)
    last_look()
    for file in (*change.removals, *(file for each in change.rewrites for file in each.table.files)):
        file.ensure_unchanged()
    if change.takes_all:
        if entries_below(top).difference(path_from(top, file) for file in change.removals):
            raise CkptError("source-changed", "has gained a file since it was looked at", top, "Run this again.")
        transaction.discard([Path(top.path)])  # in one step, so that no half of a checkpoint is ever seen
    else:
        doomed = [Path(file.location.path) for file in change.removals]
        folders = sorted({each for path in doomed for each in path.parents if each.is_relative_to(top.path)})
        with _keeping_times([Path(top.path), *folders] if top.is_folder() else []):
            for place, path in moves.items():
                transaction.move(path, Path(place.path))
            transaction.discard(doomed)
            for folder in reversed(folders):
                with contextlib.suppress(OSError):  # it is not empty
                    folder.rmdir()
    transaction.clear()


@contextlib.contextmanager
def _keeping_times(folders: Sequence[Path]) -> Iterator[None]:
    """Trainer rotates its checkpoints by the times of their folders, and would take a slimmed one for the newest."""
    before = {folder: folder.stat() for folder in folders}
    try:
        yield
    finally:
        for folder, status in before.items():
            with contextlib.suppress(FileNotFoundError, PermissionError):
                os.utime(folder, ns=(status.st_atime_ns, status.st_mtime_ns))


def _written(rewrite: Rewrite, folder: Path, options: StreamOptions) -> Path:
    table, path = rewrite.table, folder / rewrite.content.name
    folder.mkdir(mode=0o700)  # the weights may be private
    with Stream(options) as stream:
        stream.progress.begin("Writing", rewrite.content.nbytes)
        non_finite = write_files(stream, [rewrite.content], folder, fsync=True)
    if problems := written_findings(non_finite, table.entries):
        raise CkptError.of(problems)
    page_cache.drop_file(path)
    if rewrite.source is None:
        copy = read_file(Location(str(path)), None)
    else:
        copy = registry.SLIMMED.read(replace(rewrite.source, location=Location(str(folder))), EXACTLY)
    _require_same(table, copy, options)
    _take_over_status(path, table.files)
    return path


def _take_over_status(path: Path, replaced: Sequence[File]) -> None:
    """It gets their owner, group and age, the attributes of the newest, and the permissions that all of them give."""
    found = {file: os.stat(file.location.path) for file in replaced}
    newest = max(found, key=lambda file: found[file].st_mtime_ns)
    shutil.copystat(newest.location.path, path)
    os.chmod(path, reduce(and_, (stat.S_IMODE(status.st_mode) for status in found.values())))
    (owner, *others), own = {(status.st_uid, status.st_gid) for status in found.values()}, path.stat()
    if others:
        message = "has files of several owners or groups, and one file cannot keep them all"
        raise CkptError("permission", message, newest.location.parent, "Give them the same owner and group.")
    try:
        if (own.st_uid, own.st_gid) != owner:
            os.chown(path, *owner)
    except PermissionError:
        message = f"belongs to the user and group {owner[0]}:{owner[1]}, to whom this account cannot give a new file"
        raise CkptError("permission", message, newest, "Run prune as that user.") from None


def _require_same(table: Checkpoint, copy: Checkpoint, options: StreamOptions) -> None:
    from ckpt_cli.core.data.casts import same_bytes  # numpy is slow to import

    def described(checkpoint: Checkpoint, name: str) -> object:
        tensor = checkpoint.tensors.get(name)
        return (tensor.shape, tensor.dtype) if tensor else type(checkpoint.entries.get(name))

    differing = {name for name in (*table.entries, *copy.entries) if described(table, name) != described(copy, name)}
    names = [name for name in table.tensors if name not in differing]

    def compare(row: int, _: int, buffers: Sequence[memoryview]) -> None:
        if not same_bytes(*buffers):
            differing.add(names[row])

    with Stream(options) as stream:
        if stream.crc_checker is not None:
            stream.crc_checker.remembers_whole_reads = True
        stream.scan("Comparing", [[table.tensors[name].data, copy.tensors[name].data] for name in names], compare)
        check_the_rest(stream, copy)  # whatever else the file holds
    if differing:
        message = f"its weights did not read back as they were written: {folded_text(sorted(differing))}"
        raise CkptError("not-written", message, table.location, "The disk may be failing.")
