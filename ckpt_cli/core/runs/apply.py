"""Carries out repairs. Nothing is deleted or overwritten, and it may be killed at any moment."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from ckpt_cli.core.containers.copies import checked_copy, files_below
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.retry import io_error
from ckpt_cli.core.io.system import sync_folder
from ckpt_cli.core.publish.guards import require_room
from ckpt_cli.core.publish.staging import Staging
from ckpt_cli.core.runs.repairs import Action, Verb
from ckpt_cli.core.stream.engine import Stream, StreamOptions
from ckpt_cli.core.stream.write_local import write_files


def apply_repairs(
    actions: Sequence[Action], home: Location, stream: StreamOptions, before_first: Callable[[], object]
) -> None:
    """`home` is the folder that is locked meanwhile. `before_first` runs under that lock, and may raise."""
    staging = Staging(Path(home.path) / "restore")
    if not actions and not staging.root.exists():
        return
    with staging:  # which also clears what a killed run left
        if actions:
            before_first()
        for action in actions:
            try:
                _perform(action, staging.work, stream)
            except OSError as error:
                raise io_error(error, "repair", action.path) from error


def _perform(action: Action, work: Path, stream: StreamOptions) -> None:
    path, to = Path(action.path.path), None if action.to is None else Path(action.to.path)
    if action.verb is Verb.REPOINT:
        if to is not None and path.is_file():  # copied, so that there is never a moment without a `latest`
            _move(_written(work / "old", path.read_bytes()), to)
        elif to is not None:
            _move(path, to)
        os.replace(_written(work / "pointer", os.fsencode(action.tag or "")), path)
        sync_folder(path.parent)
        return
    assert to is not None
    if action.verb is Verb.COPY:
        files = [checked_copy(name, each.open()) for name, each in files_below(action.path, "copy")]
        require_room(work, sum(file.nbytes for file in files))
        with Stream(stream) as reading:
            write_files(reading, files, work, fsync=True)
        for folder in {(work / file.name).parent for file in files}:
            sync_folder(folder)
        path = work / "copy"
    _move(path, to)


def _written(path: Path, content: bytes) -> Path:
    with open(path, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    return path


def _move(path: Path, to: Path) -> None:
    if os.path.lexists(to):
        raise CkptError("exists", "appeared while the run was being repaired", to, "Run this again.")
    to.parent.mkdir(exist_ok=True)
    os.rename(path, to)
    for folder in dict.fromkeys((to.parent, path.parent)):
        sync_folder(folder)
