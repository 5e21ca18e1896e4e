"""Carries out one change. It may be killed at any moment: nothing goes before its successor has been read back."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ckpt_cli.core.checkpoint import Checkpoint
from ckpt_cli.core.errors import CkptError, DamagedError
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.health.finite import written_findings
from ckpt_cli.core.health.verify import verify
from ckpt_cli.core.io import page_cache
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts import registry
from ckpt_cli.core.layouts.files import read_file
from ckpt_cli.core.operations.prune.slimming import EXACTLY, Change, Rewrite
from ckpt_cli.core.publish.guards import require_room
from ckpt_cli.core.publish.transaction import Transaction
from ckpt_cli.core.runs.tables import open_source
from ckpt_cli.core.stream.engine import Stream, StreamOptions
from ckpt_cli.core.stream.write_local import write_files


def carry_out(
    change: Change, top: Location, transaction: Transaction, stream: StreamOptions, last_look: Callable[[], object]
) -> None:
    """`top` is the checkpoint's own folder or file. `last_look` runs before anything is replaced, and may raise."""
    require_room(transaction.work, change.needed_nbytes)
    folders = [transaction.work / str(number) for number in range(len(change.rewrites))]
    for rewrite, folder in zip(change.rewrites, folders, strict=True):
        _write(rewrite, folder, stream)
    for source in change.survivors if change.removals else ():
        if problems := verify(open_source(source, EXACTLY), stream).problems:
            raise DamagedError.of(problems)
    last_look()
    for file in (*change.removals, *(file for each in change.rewrites for file in each.table.files)):
        file.ensure_unchanged()
    for rewrite, folder in zip(change.rewrites, folders, strict=True):
        transaction.move(folder / rewrite.content.name, Path(rewrite.place.path))
    doomed = [Path(file.location.path) for file in change.removals]
    if not change.rewrites and _is_all_of(top, set(doomed)):
        transaction.discard([Path(top.path)])  # in one step, so that no half of a checkpoint is ever seen
    else:
        transaction.discard(doomed)
        for folder in sorted({each for path in doomed for each in path.parents}, reverse=True):
            if folder.is_relative_to(top.path):
                with contextlib.suppress(OSError):  # it is not empty
                    folder.rmdir()
    transaction.clear()


def _is_all_of(top: Location, doomed: set[Path]) -> bool:
    below = (Path(folder, name) for folder, folders, files in os.walk(top.path) for name in (*folders, *files))
    return all(path in doomed or (path.is_dir() and not path.is_symlink()) for path in below)


def _write(rewrite: Rewrite, folder: Path, options: StreamOptions) -> None:
    table, path = rewrite.table, folder / rewrite.content.name
    with Stream(options) as stream:
        stream.progress.begin("Writing", rewrite.content.nbytes)
        non_finite = write_files(stream, [rewrite.content], folder, fsync=True)
    if problems := written_findings(non_finite, table.entries):
        raise CkptError.of(problems)
    # The checkpoint keeps its age and its permissions.
    newest = max((os.stat(file.location.path) for file in table.files), key=lambda status: status.st_mtime_ns)
    os.utime(path, ns=(newest.st_atime_ns, newest.st_mtime_ns))
    os.chmod(path, newest.st_mode)
    page_cache.drop_file(path)
    if rewrite.source is None:
        copy = read_file(Location(str(path)), None)
    else:
        copy = registry.SLIMMED.read(replace(rewrite.source, location=Location(str(folder))), EXACTLY)
    _require_same(table, copy, options)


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
        stream.scan("Comparing", [[table.tensors[name].data, copy.tensors[name].data] for name in names], compare)
    if differing:
        message = f"its weights did not read back as they were written: {folded_text(sorted(differing))}"
        raise CkptError("not-written", message, table.location, "The disk may be failing.")
    if problems := verify(replace(copy, entries={}), options).problems:  # whatever else the file holds
        raise DamagedError.of(problems)
