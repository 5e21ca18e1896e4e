"""Publishes on a mounted file system. At every instant a loader finds the whole old output or the whole new."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from ckpt_cli.core.containers.safetensors_file import validate
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.retry import attempt, io_error
from ckpt_cli.core.io.system import sync_folder
from ckpt_cli.core.publish.bundle import Bundle, Workers, by_leader, is_entry_point
from ckpt_cli.core.publish.guards import exists_error, require_room
from ckpt_cli.core.publish.staging import Staging
from ckpt_cli.core.stream.engine import Stream
from ckpt_cli.core.stream.output import NonFinite, OutputFile
from ckpt_cli.core.stream.write_local import write_files

_BRIDGE_INDEX = "bridge.index"


class LocalTarget:
    def __init__(self, location: Location, bundle: Bundle, force: bool, fsync: bool) -> None:
        self._path = Path(os.path.abspath(location.path))
        self._location, self._bundle, self._force, self._fsync = location, bundle, force, fsync
        self._staging = Staging(self._path, inside=bundle.replaces is not None and self._path.is_dir())

    def check(self) -> int | None:
        """Raises if the output cannot be written; returns the free bytes."""
        is_folder = self._bundle.replaces is not None
        if os.path.exists(self._path) and self._path.is_dir() != is_folder:
            kinds = ("a file", "a folder")
            message = f"is {kinds[not is_folder]}, and the output is {kinds[is_folder]}"
            raise CkptError("exists", message, self._location, "Choose another output.")
        self._require_force()
        return require_room(self._path, sum(file.nbytes for file in self._bundle.files))

    def _old_names(self) -> list[str]:
        pattern = self._bundle.replaces
        return sorted(filter(pattern.fullmatch, os.listdir(self._path))) if pattern and self._path.is_dir() else []

    def _require_force(self) -> None:
        if not self._force and (self._old_names() or (not self._bundle.replaces and os.path.lexists(self._path))):
            raise exists_error(self._location, self._old_names())

    @contextmanager
    def staged(self, workers: Workers) -> Iterator[None]:
        with ExitStack() as stack:

            def begin() -> None:
                beside = Staging(self._path)
                if beside.root != self._staging.root and beside.root.exists():
                    with beside:  # left by a killed run from before the folder existed
                        pass
                stack.enter_context(self._staging)
                self.check()

            by_leader(workers, begin)
            yield

    def write(self, stream: Stream, files: Sequence[OutputFile]) -> dict[str, NonFinite]:
        work = self._staging.work
        if not work.is_dir():
            hint = "With --distributed, the output must be on a file system that all workers share, or a URL."
            raise CkptError("not-shared", "the work folder that rank 0 made is not visible here", work, hint)
        non_finite = write_files(stream, files, work, self._fsync)
        for file in files:
            if file.is_safetensors:
                validate(str(work / file.name), self._location)
        return non_finite

    def publish(self, workers: Workers) -> None:
        by_leader(workers, self._publish)

    def _publish(self) -> None:
        work = self._staging.work
        try:
            self._require_force()  # it may have appeared since we began
            if self._bundle.replaces is None:
                move(work / self._bundle.entry_point, self._path)
                self._sync(self._path.parent)
            elif self._path.is_dir():
                self._publish_into_folder()
            else:
                self._sync(work)
                move(work, self._path)
                self._sync(self._path.parent)
        except OSError as error:
            raise io_error(error, "write", self._location) from error

    def _publish_into_folder(self) -> None:
        bundle, old = self._bundle, self._old_names()
        shards = [file.name for file in bundle.weights if file.name != bundle.entry_point]
        side_files = [file.name for file in bundle.side_files]
        replacing = [name for name in side_files if os.path.lexists(self._path / name)]
        adding = [name for name in side_files if name not in replacing]
        if set(shards) & set(old):
            old += self._bridge(shards, old)
        else:
            adding += shards
            shards = []
        self._note(adding, bundle.entry_point)
        self._move_in([*adding, *shards])
        self._move_in([bundle.entry_point, *replacing])
        self._remove(set(old) - {file.name for file in bundle.files})

    def _bridge(self, shards: Sequence[str], old: Sequence[str]) -> list[str]:
        """Old and new shards have the same names, so first switch to the new ones under other names."""
        work = self._staging.work
        mark = next(f".bridge{number}." for number in count() if not any(f".bridge{number}." in name for name in old))

        def renamed(name: str) -> str:
            return mark.join(name.rsplit(".", 1))

        with Stream() as stream:
            index = self._bundle.index_file(renamed)
            write_files(stream, [OutputFile(_BRIDGE_INDEX, index.parts)], work, self._fsync)
        self._note([renamed(name) for name in shards], _BRIDGE_INDEX)
        for name in shards:
            try:
                os.link(work / name, self._path / renamed(name))
            except OSError:  # a mount without hard links
                shutil.copyfile(work / name, self._path / renamed(name))
        self._sync(self._path)
        move(work / _BRIDGE_INDEX, self._path / index.name)
        self._sync(self._path)
        return [renamed(name) for name in shards]

    def _note(self, names: Sequence[str], until_moved: str) -> None:
        if self._staging.root.parent == self._path:
            self._staging.will_add(names, until_moved)

    def _move_in(self, names: Iterable[str]) -> None:
        for name in names:
            (self._path / name).parent.mkdir(exist_ok=True)
            move(self._staging.work / name, self._path / name)
        self._sync(self._path)

    def _remove(self, names: Iterable[str]) -> None:
        # An index goes before its shards, so that none ever names a file that is gone.
        for name in sorted(names, key=lambda name: (not is_entry_point(name), name)):
            (self._path / name).unlink(missing_ok=True)
        self._sync(self._path)

    def _sync(self, folder: Path) -> None:
        if self._fsync:
            sync_folder(folder)


def move(source: Path, target: Path) -> None:
    attempt(lambda: os.replace(source, target), "write", target)
