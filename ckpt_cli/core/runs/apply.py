"""Carries out repairs. Nothing is deleted or overwritten, and it may be killed at any moment."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from ckpt_cli.core.containers.copies import checked_copy, files_below
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.retry import io_error
from ckpt_cli.core.publish.guards import require_room
from ckpt_cli.core.publish.transaction import Transaction
from ckpt_cli.core.stream.engine import Stream, StreamOptions
from ckpt_cli.core.stream.write_local import write_files
from ckpt_cli.core.trainers.actions import Action, Verb


def run_transaction(home: Location) -> Transaction:
    """Whatever changes a run in place takes this one lock."""
    return Transaction(Path(home.path) / "restore", shown_as=home)


def apply_repairs(
    actions: Sequence[Action], home: Location, stream: StreamOptions, before_first: Callable[[], object]
) -> None:
    """`home` is the folder that is locked meanwhile. `before_first` runs under that lock, and may raise."""
    transaction = run_transaction(home)
    if not actions and not transaction.root.exists():
        return
    with transaction:  # which also clears what a killed run left
        if actions:
            before_first()
        for action in actions:
            try:
                _perform(action, transaction, stream)
            except OSError as error:
                raise io_error(error, "repair", action.path) from error


def _perform(action: Action, transaction: Transaction, stream: StreamOptions) -> None:
    path, work = Path(action.path.path), transaction.work
    source = path
    if action.verb is Verb.REPOINT and path.is_file():  # copied, so that there is never a moment without a `latest`
        source = transaction.write("old", path.read_bytes())
    elif action.verb is Verb.COPY:
        files = [checked_copy(name, each.open()) for name, each in files_below(action.path, "copy")]
        require_room(work, nbytes := sum(file.nbytes for file in files))
        with Stream(stream) as reading:
            reading.progress.begin("Writing", nbytes)
            write_files(reading, files, work, fsync=True)
        transaction.sync_folders((work / file.name).parent for file in files)
        source = work / "copy"
    if action.to is not None:
        transaction.move(source, Path(action.to.path), may_replace=False)
    if action.verb is Verb.LINK:
        (work / "link").symlink_to(action.tag or "")
        transaction.move(work / "link", path)
    if action.verb is Verb.REPOINT:
        transaction.move(transaction.write("pointer", os.fsencode(action.tag or "")), path)
