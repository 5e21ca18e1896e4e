"""Publishes to a URL. At every instant a loader finds the whole old output or the whole new.

Objects can only be replaced one at a time, so everything is uploaded out of sight, checked, and then brought in, with
the entry point as the switch. docs/urls.md says what each back end does.
"""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from ckpt_cli.core.containers.copies import files_below
from ckpt_cli.core.containers.safetensors_file import validate_header
from ckpt_cli.core.errors import CkptError, UnsupportedError
from ckpt_cli.core.io.remote import RemoteLocation
from ckpt_cli.core.io.upload import Upload, Write, copy, defers_commits, move, remove
from ckpt_cli.core.publish.bundle import Bundle, Workers, by_leader, is_entry_point
from ckpt_cli.core.publish.guards import exists_error
from ckpt_cli.core.stream.engine import Stream, read_checked
from ckpt_cli.core.stream.output import NonFinite, OutputFile
from ckpt_cli.core.stream.threads import map_in_threads
from ckpt_cli.core.stream.write_in_order import write_in_order

T = TypeVar("T")

_UPLOADS_IN_FLIGHT = 3
_PARTIAL = re.compile(r"(.+)\.\d+\.ckpt-partial")
_OTHER_OUTPUT = re.compile(r".*\.(safetensors|pt|pth|bin|ckpt)")


def require_vacant(folder: RemoteLocation, names: Sequence[str]) -> None:
    """For a checkpoint of these files, its entry point first. Only what a failed upload of them left may be there."""
    folder.filesystem.invalidate_cache()
    unfinished, has_files, has_mark = set(names[1:]), False, False
    for name, _ in files_below(folder, ".") if folder.describe() else ():
        name = name.removeprefix("./")
        is_mark = _PARTIAL.fullmatch(name) is not None
        has_files, has_mark = True, has_mark or is_mark
        if not is_mark and name not in unfinished:
            break
    else:
        if has_mark or not has_files:
            return
    message = "is not empty, and a checkpoint at a URL cannot be replaced in one step"
    raise UnsupportedError("exists", message, folder, "Choose a new URL, or write to a local folder.")


@dataclass(frozen=True)
class _Plan:
    """What the leader found before the first upload."""

    number: int
    """Marks this run's temporary names."""
    defers_commits: bool
    old: Sequence[str]
    old_side_files: Sequence[str]
    is_bridged: bool
    """Whether an old index names shards as ours are named. Ours then go in under other names first."""


class RemoteTarget:
    _plan: _Plan

    def __init__(self, location: RemoteLocation, bundle: Bundle, force: bool) -> None:
        self._location, self._bundle, self._force = location, bundle, force
        self._shards = [file.name for file in bundle.weights if file.name != bundle.entry_point]
        self._uploads: dict[str, Upload] = {}
        self._undo: list[str] = []
        """What the leader removes after a failure, in this order."""

    def _place(self, name: str) -> RemoteLocation:
        if self._bundle.replaces is not None:
            return self._location / name
        return replace(self._location, path=self._location.path + name.removeprefix(self._bundle.entry_point))

    def _partial(self, name: str) -> str:
        return f"{name}.{self._plan.number}.ckpt-partial"

    def _is_partial(self, name: str) -> bool:
        """Whether it is a temporary name of this run, or of an earlier one with the same output."""
        match, pattern = _PARTIAL.fullmatch(name), self._bundle.replaces
        if match is None or pattern is None:
            return match is not None and match[1] == self._location.name
        return match[1] in self._shards or bool(pattern.fullmatch(match[1])) or not _OTHER_OUTPUT.fullmatch(match[1])

    def _bridge(self, name: str) -> str:
        return f".bridge{self._plan.number}.".join(name.rsplit(".", 1))

    def _uploaded_as(self, name: str) -> str:
        if self._plan.is_bridged and name in self._shards:
            return self._bridge(name)
        return name if self._plan.defers_commits else self._partial(name)

    def _as_uploaded(self, file: OutputFile) -> OutputFile:
        is_bridge_index = self._plan.is_bridged and file.name == self._bundle.entry_point
        return self._bundle.index_file(self._bridge) if is_bridge_index else file

    def _look(self) -> list[str]:
        """The names of the output that is there, if we may replace it."""
        pattern, location = self._bundle.replaces, self._location
        location.filesystem.invalidate_cache()
        found = location.describe()
        if found is not None and found.is_folder != (pattern is not None):
            kinds = ("a file", "a folder")
            message = f"is {kinds[found.is_folder]}, and the output is {kinds[not found.is_folder]}"
            raise CkptError("exists", message, location, "Choose another output.")
        names = [] if found is None else list(location.listing()) if pattern else [self._bundle.entry_point]
        old = list(filter(pattern.fullmatch, names)) if pattern else names
        # Shards beside our mark, with nothing that names them, were left by a run that could not clean up.
        is_debris = any(map(self._is_partial, names)) and not any(map(is_entry_point, old))
        if old and not self._force and not is_debris:
            raise exists_error(location, old if pattern else ())
        return old

    def check(self) -> int | None:
        self._look()
        return None

    def _make_plan(self) -> _Plan:
        old, entry_point, number = self._look(), self._bundle.entry_point, int.from_bytes(os.urandom(4), "big")
        return _Plan(
            number,
            defers_commits(self._place(f"{entry_point}.{number}.ckpt-partial")),
            old,
            [file.name for file in self._bundle.side_files if self._place(file.name).is_file()],
            is_bridged=entry_point in old and not set(old).isdisjoint(self._shards),
        )

    @contextmanager
    def staged(self, workers: Workers) -> Iterator[None]:
        self._plan = by_leader(workers, self._make_plan)
        self._undo = [name for file in self._bundle.files if (name := self._uploaded_as(file.name)) != file.name]
        try:
            yield
        finally:
            for upload in self._uploads.values():
                upload.discard()
            if workers.rank == 0:
                with suppress(CkptError):  # the failure that brought us here is the one to report
                    self._remove(self._undo)

    def write(self, stream: Stream, files: Sequence[OutputFile]) -> dict[str, NonFinite]:
        files = [self._as_uploaded(file) for file in files]
        stream.progress.begin("Uploading", sum(file.nbytes for file in files))
        in_flight = min(_UPLOADS_IN_FLIGHT, len(files))

        def upload(file: OutputFile) -> dict[str, NonFinite]:
            if file.is_safetensors:
                validate_header(read_checked(file.parts[0]), file.nbytes, self._place(file.name))
            return self._send(file, lambda write: write_in_order(stream, file, write, in_flight))

        return {name: counts for found in map_in_threads(upload, files, in_flight) for name, counts in found.items()}

    def _send(self, file: OutputFile, fill: Callable[[Write], T]) -> T:
        place = self._place(self._uploaded_as(file.name))
        upload = self._uploads[file.name] = Upload(place, file.nbytes, self._plan.defers_commits)
        return upload.send(fill)

    def publish(self, workers: Workers) -> None:
        last = [self._bundle.entry_point, *self._plan.old_side_files]
        try:
            by_leader(workers, self._begin)
            workers.together(lambda: self._commit(each.name for each in self._bundle.files if each.name not in last))
            by_leader(workers, lambda: self._switch(last))
        except CkptError as error:
            if error.hint is not None:
                raise
            state = "It holds the earlier weights or the new ones, whole. " if self._plan.old else ""
            raise CkptError(error.kind, error.message, error.path, f"{state}Run the same command again.") from error

    def _begin(self) -> None:
        plan, entry_point = self._plan, self._bundle.entry_point
        ours = set(map(self._uploaded_as, self._shards)) - set(self._shards)
        if set(self._look()) - ours != set(plan.old):
            hint = "Wait until the other job has finished, or choose another output."
            raise CkptError("target-busy", "was written to by another job meanwhile", self._location, hint)
        # The entry point goes first, so that it never names a file that is gone; and the mark goes last.
        names = dict.fromkeys([entry_point, *(file.name for file in self._bundle.files)])
        self._undo = [name for name in names if name not in (*plan.old, *plan.old_side_files)] + self._undo
        if self._shards and not plan.old and plan.defers_commits:  # otherwise the index's own upload is the mark
            self._undo.append(self._partial(entry_point))
            Upload(self._place(self._partial(entry_point)), 1, is_deferred=False).send(lambda write: write(b"\n"))

    def _commit(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._uploads:
                self._uploads[name].commit()
                del self._uploads[name]

    def _bring_in(self, files: Iterable[OutputFile]) -> None:
        for file in files:
            self._commit([file.name])
            if self._uploaded_as(file.name) == self._partial(file.name):
                move(self._place(self._partial(file.name)), self._place(file.name), file.nbytes)

    def _switch(self, last: Sequence[str]) -> None:
        plan, bundle = self._plan, self._bundle
        files = {file.name: self._as_uploaded(file) for file in bundle.files}
        self._bring_in(file for name, file in files.items() if name not in last)
        if bundle.entry_point in plan.old:
            self._undo = []  # a request that fails may still have taken effect, and then the new files are needed
        self._bring_in([files[bundle.entry_point]])
        self._undo = []
        stale = sorted(set(plan.old) - files.keys())
        self._remove(filter(is_entry_point, stale))  # a loader might prefer one to ours
        self._bring_in(files[name] for name in plan.old_side_files)
        if plan.is_bridged:
            self._leave_bridge()
        self._remove(name for name in stale if not is_entry_point(name))
        with suppress(CkptError):  # the output is whole, and some credentials may only add objects
            self._sweep()

    def _leave_bridge(self) -> None:
        """Nothing names the old shards any more, so the new ones can take their names."""

        def take_name(file: OutputFile) -> None:
            copy(self._place(self._bridge(file.name)), self._place(file.name), file.nbytes)

        self._undo = list(self._shards)  # a copy may stop half-way
        map_in_threads(take_name, self._bundle.weights, _UPLOADS_IN_FLIGHT)
        self._undo = []
        index = self._bundle.index_file()
        self._send(index, lambda write: write(read_checked(index.parts[0])))
        self._bring_in([index])
        self._remove(map(self._bridge, self._shards))

    def _sweep(self) -> None:
        """Removes our mark, and what failed runs have left."""
        if self._bundle.replaces or not self._plan.defers_commits:
            root = self._location if self._bundle.replaces else self._location.parent
            # The mark is in the entry point's folder, and goes last.
            inner = dict.fromkeys(posixpath.dirname(name) for name in [self._bundle.entry_point, *self._shards])
            for path in reversed(inner if self._bundle.replaces else [""]):
                folder = root / path if path else root
                folder.forget()
                for name in folder.listing():
                    if self._is_partial(posixpath.join(path, name)):
                        remove(folder / name)

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            remove(self._place(name))
