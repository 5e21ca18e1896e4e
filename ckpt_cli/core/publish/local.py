"""Publishes on a mounted file system. At every instant a loader finds the whole old output or the whole new."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

from ckpt_cli.core.containers.safetensors_file import validate
from ckpt_cli.core.data.pieces import InMemory
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.audience import PUBLIC, Audience, restrict
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.retry import io_error
from ckpt_cli.core.publish.bundle import Bundle, Workers, by_leader, is_entry_point
from ckpt_cli.core.publish.guards import exists_error, require_room
from ckpt_cli.core.publish.transaction import Transaction
from ckpt_cli.core.stream.engine import Stream, read_checked
from ckpt_cli.core.stream.output import NonFinite, OutputFile
from ckpt_cli.core.stream.write_local import write_files

_BRIDGE_INDEX = "bridge.index"
# The memory that the plans of the files in flight may take.
_BATCH_NBYTES = 16 << 20
_NBYTES_PER_PART = 600
# From about 40,000 tensors in one file, the library needs more memory for the header than the whole stream does.
# From its own limit on, it refuses the file at once.
_UNVALIDATED_HEADER_NBYTES = range(4 << 20, 100_000_000)


class LocalTarget:
    """The steps that all outputs on a disk share. Each kind says what is in its way, and how it moves in."""

    def __init__(self, location: Location, transaction: Transaction, nbytes: int, is_folder: bool) -> None:
        self._location, self._transaction, self._nbytes, self._is_folder = location, transaction, nbytes, is_folder
        self._path, self._work = transaction.target, transaction.work

    def _require_place(self) -> None:
        """Raises if something lies there that may not be replaced."""
        if os.path.exists(self._path) and self._path.is_dir() != self._is_folder:
            kinds = ("a file", "a folder")
            message = f"is {kinds[not self._is_folder]}, and the output is {kinds[self._is_folder]}"
            raise CkptError("exists", message, self._location, "Choose another output.")

    def _move_in(self) -> None:
        raise NotImplementedError

    def check(self) -> int | None:
        """Raises if the output cannot be written; returns the free bytes."""
        self._require_place()
        return require_room(self._path, self._nbytes)

    @contextmanager
    def staged(self, workers: Workers) -> Iterator[None]:
        with ExitStack() as stack:

            def begin() -> None:
                stack.enter_context(self._transaction)
                self.check()

            by_leader(workers, begin)
            yield

    def write(self, stream: Stream, files: Iterable[OutputFile], audience: Audience) -> dict[str, NonFinite]:
        """`audience` is that of the files that have none of their own."""
        if not self._work.is_dir():
            hint = "With --distributed, the output must be on a file system that all workers share, or a URL."
            raise CkptError("not-shared", "the work folder that rank 0 made is not visible here", self._work, hint)
        non_finite: dict[str, NonFinite] = {}
        for batch in _batches(file if file.audience else replace(file, audience=audience) for file in files):
            non_finite |= write_files(stream, batch, self._work, self._transaction.fsync)
            for file in batch:
                if file.is_safetensors and file.parts[0].nbytes not in _UNVALIDATED_HEADER_NBYTES:
                    validate(str(self._work / file.name), self._location)
        return non_finite

    def publish(self, workers: Workers) -> None:
        def commit() -> None:
            try:
                self._require_place()  # it may have changed since we began
                _close_private_folders(self._work)
                self._move_in()
            except OSError as error:
                raise io_error(error, "write", self._location) from error

        by_leader(workers, commit)


def _close_private_folders(path: Path) -> Audience:
    """A folder that holds only private files is private too."""
    if not path.is_dir():
        return Audience.of(path.stat())
    inner = {_close_private_folders(each) for each in path.iterdir()}
    widest = max(inner, key=lambda each: (each.is_public, each.group is not None), default=PUBLIC)
    restrict(path, widest)
    return widest


def _batches(files: Iterable[OutputFile]) -> Iterator[list[OutputFile]]:
    batch, held = [], 0
    for file in files:
        batch.append(file)
        held += sum(_NBYTES_PER_PART + (part.nbytes if isinstance(part, InMemory) else 0) for part in file.parts)
        if held >= _BATCH_NBYTES:
            yield batch
            batch, held = [], 0
    yield batch


class WeightsTarget(LocalTarget):
    """One file, or the weight files of a model folder."""

    def __init__(self, location: Location, bundle: Bundle, force: bool, fsync: bool) -> None:
        path, is_folder = Path(os.path.abspath(location.path)), bundle.replaces is not None
        transaction = Transaction(path, is_folder and path.is_dir(), fsync)
        super().__init__(location, transaction, sum(file.nbytes for file in bundle.files), is_folder)
        self._bundle, self._force = bundle, force

    def _old_names(self) -> list[str]:
        pattern = self._bundle.replaces
        return sorted(filter(pattern.fullmatch, os.listdir(self._path))) if pattern and self._path.is_dir() else []

    def _require_place(self) -> None:
        super()._require_place()
        if not self._force and (self._old_names() or (not self._is_folder and os.path.lexists(self._path))):
            raise exists_error(self._location, self._old_names())

    def _move_in(self) -> None:
        if not self._is_folder:
            self._transaction.move(self._work / self._bundle.entry_point, self._path)
        elif self._path.is_dir():
            self._move_into_folder()
        else:
            self._transaction.sync_folders([self._work])
            self._transaction.move(self._work, self._path)

    def _move_into_folder(self) -> None:
        bundle, transaction, old = self._bundle, self._transaction, self._old_names()
        shards = [file.name for file in bundle.weights if file.name != bundle.entry_point]
        side_files = [file.name for file in bundle.side_files]
        replacing = [name for name in side_files if os.path.lexists(self._path / name)]
        adding = [name for name in side_files if name not in replacing]
        if set(shards) & set(old):
            old += self._bridge(shards, old)
        else:
            adding += shards
            shards = []
        transaction.will_add(adding, bundle.entry_point)
        for names in ([*adding, *shards], [bundle.entry_point, *replacing]):
            transaction.move_all({self._work / name: self._path / name for name in names})
        # An index goes before its shards, so that none ever names a file that is gone.
        stale = sorted(set(old) - {file.name for file in bundle.files}, key=lambda n: (not is_entry_point(n), n))
        transaction.discard(self._path / name for name in stale)

    def _bridge(self, shards: Sequence[str], old: Sequence[str]) -> list[str]:
        """Old and new shards have the same names, so first switch to the new ones under other names."""
        transaction = self._transaction
        mark = next(f".bridge{number}." for number in count() if not any(f".bridge{number}." in name for name in old))

        def renamed(name: str) -> str:
            return mark.join(name.rsplit(".", 1))

        index = self._bundle.index_file(renamed)
        bridge = transaction.write(_BRIDGE_INDEX, read_checked(index.parts[0]))
        transaction.will_add([renamed(name) for name in shards], _BRIDGE_INDEX)
        for name in shards:
            transaction.link(self._work / name, self._path / renamed(name))
        transaction.sync_folders([self._path])
        transaction.move(bridge, self._path / index.name)
        return [renamed(name) for name in shards]
