"""Takes the steps of a commit plan at a URL.

Objects can only be replaced one at a time, so everything is uploaded out of sight, checked, and then brought in.
docs/urls.md says what each back end does.
"""

from __future__ import annotations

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
from ckpt_cli.core.publish.guards import exists_error, require_same_kind
from ckpt_cli.core.publish.plan import CommitPlan, commit, plan_bundle, run_number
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
class _Staging:
    """What the leader found and decided before the first upload."""

    number: int
    """Marks this run's temporary names."""
    defers_commits: bool
    old: Sequence[str]
    plan: CommitPlan


class RemoteExecutor:
    _staging: _Staging

    def __init__(self, location: RemoteLocation, bundle: Bundle, force: bool) -> None:
        self._location, self._bundle, self._force = location, bundle, force
        self._shards = bundle.shards
        self._files = {file.name: file for file in bundle.files}
        self._uploads: dict[str, Upload] = {}
        self._undo: list[str] = []
        """What the leader removes after a failure, in this order."""

    def _place(self, name: str) -> RemoteLocation:
        if self._bundle.replaces is not None:
            return self._location / name
        return replace(self._location, path=self._location.path + name.removeprefix(self._bundle.entry_point))

    def _partial(self, name: str) -> str:
        return f"{name}.{self._staging.number}.ckpt-partial"

    def _is_partial(self, name: str) -> bool:
        """Whether it is a temporary name of this run, or of an earlier one with the same output."""
        match, pattern = _PARTIAL.fullmatch(name), self._bundle.replaces
        if match is None or pattern is None:
            return match is not None and match[1] == self._location.name
        return match[1] in self._shards or bool(pattern.fullmatch(match[1])) or not _OTHER_OUTPUT.fullmatch(match[1])

    def _uploaded_as(self, name: str) -> str:
        if bridge := self._staging.plan.bridges.get(name):
            return bridge
        return name if self._staging.defers_commits else self._partial(name)

    def _as_uploaded(self, file: OutputFile) -> OutputFile:
        bridge_index = self._staging.plan.bridge_index
        if bridge_index is not None and file.name == self._bundle.entry_point:
            return OutputFile.of(file.name, bridge_index)
        return file

    def _look(self) -> tuple[list[str], bool]:
        """The names of the output that is there, if we may replace it, and whether they are only debris."""
        pattern, location = self._bundle.replaces, self._location
        location.filesystem.invalidate_cache()
        found = location.describe()
        if found is None:
            return [], False
        require_same_kind(location, found.is_folder, pattern is not None)
        names = list(location.listing()) if pattern else [self._bundle.entry_point]
        old = list(filter(pattern.fullmatch, names)) if pattern else names
        # Shards beside our mark, with nothing that names them, were left by a run that could not clean up.
        is_debris = any(map(self._is_partial, names)) and not any(map(is_entry_point, old))
        if old and not self._force and not is_debris:
            raise exists_error(location, old if pattern else ())
        return old, is_debris

    def check(self) -> int | None:
        self._look()
        return None

    def _prepare(self) -> _Staging:
        (old, is_debris), number = self._look(), run_number()
        defers = defers_commits(self._place(f"{self._bundle.entry_point}.{number}.ckpt-partial"))
        old_side_files = [file.name for file in self._bundle.side_files if self._place(file.name).is_file()]
        return _Staging(number, defers, old, plan_bundle(self._bundle, old, old_side_files, is_debris))

    @contextmanager
    def staged(self, workers: Workers) -> Iterator[None]:
        self._staging = by_leader(workers, self._prepare)
        self._undo = [self._uploaded_as(name) for name in self._files if self._uploaded_as(name) != name]
        try:
            yield
        finally:
            for upload in self._uploads.values():
                upload.discard()
            if workers.rank == 0:
                with suppress(CkptError):  # the failure that brought us here is the one to report
                    self.remove(self._undo)

    def write(self, stream: Stream, files: Iterable[OutputFile]) -> dict[str, NonFinite]:
        own = [self._as_uploaded(file) for file in files]
        stream.progress.begin("Uploading", sum(file.nbytes for file in own))
        in_flight = min(_UPLOADS_IN_FLIGHT, len(own))

        def upload(file: OutputFile) -> dict[str, NonFinite]:
            if file.is_safetensors:
                validate_header(read_checked(file.parts[0]), file.nbytes, self._place(file.name))
            return self._send(file, lambda write: write_in_order(stream, file, write, in_flight))

        return {name: counts for found in map_in_threads(upload, own, in_flight) for name, counts in found.items()}

    def _send(self, file: OutputFile, fill: Callable[[Write], T]) -> T:
        place = self._place(self._uploaded_as(file.name))
        upload = self._uploads[file.name] = Upload(place, file.nbytes, self._staging.defers_commits)
        return upload.send(fill)

    def publish(self, workers: Workers) -> None:
        plan = self._staging.plan

        def conclude() -> None:
            commit(plan, self)
            with suppress(CkptError):  # the output is whole, and some credentials may only add objects
                self._sweep()

        try:
            by_leader(workers, self._begin)
            # Only the worker that began an upload can finish it.
            workers.together(lambda: self._finish_uploads([*plan.bridges, *plan.added]))
            by_leader(workers, conclude)
        except CkptError as error:
            if error.hint is not None:
                raise
            state = "It holds the earlier weights or the new ones, whole. " if self._staging.old else ""
            raise CkptError(error.kind, error.message, error.path, f"{state}Run the same command again.") from error

    def _begin(self) -> None:
        staging, entry_point = self._staging, self._bundle.entry_point
        if set(self._look()[0]) - set(staging.plan.bridges.values()) != set(staging.old):
            hint = "Wait until the other job has finished, or choose another output."
            raise CkptError("target-busy", "was written to by another job meanwhile", self._location, hint)
        # The entry point goes first, so that it never names a file that is gone; and the mark goes last.
        self._undo[:0] = [name for name in (entry_point, *staging.plan.added) if name not in staging.old]
        if self._shards and not staging.old and staging.defers_commits:  # otherwise the index's own upload is the mark
            self._undo.append(self._partial(entry_point))
            Upload(self._place(self._partial(entry_point)), 1, is_deferred=False).send(lambda write: write(b"\n"))

    def _finish_uploads(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._uploads:
                self._uploads[name].commit()
                del self._uploads[name]

    def _bring_in(self, file: OutputFile) -> None:
        self._finish_uploads([file.name])
        if not self._staging.defers_commits:
            move(self._place(self._partial(file.name)), self._place(file.name), file.nbytes)

    def add(self, plan: CommitPlan) -> None:
        self.replace(plan.added)  # bridged shards were uploaded under their other names

    def switch(self, plan: CommitPlan) -> None:
        (entry_point,) = plan.switched
        if entry_point in self._staging.old:
            self._undo = []  # a request that fails may still have taken effect, and then the new files are needed
        self._bring_in(self._as_uploaded(self._files[entry_point]))
        self._undo = []

    def leave_bridge(self, plan: CommitPlan) -> None:
        def take_name(name: str) -> None:
            copy(self._place(plan.bridges[name]), self._place(name), self._files[name].nbytes)

        self._undo = list(plan.bridges)  # a copy may stop half-way
        map_in_threads(take_name, list(plan.bridges), _UPLOADS_IN_FLIGHT)
        self._undo = []
        index = self._files[self._bundle.entry_point]
        self._send(index, lambda write: write(read_checked(index.parts[0])))

    def replace(self, names: Sequence[str]) -> None:
        for name in names:
            self._bring_in(self._files[name])

    def remove(self, names: Sequence[str]) -> None:
        for name in names:
            remove(self._place(name))

    def _sweep(self) -> None:
        """Removes our mark, and what failed runs have left."""
        if self._bundle.replaces or not self._staging.defers_commits:
            root = self._location if self._bundle.replaces else self._location.parent
            # The mark is in the entry point's folder, and goes last.
            inner = dict.fromkeys(posixpath.dirname(name) for name in [self._bundle.entry_point, *self._shards])
            for path in reversed(inner if self._bundle.replaces else [""]):
                folder = root / path if path else root
                folder.forget()
                for name in folder.listing():
                    if self._is_partial(posixpath.join(path, name)):
                        remove(folder / name)
