"""Publishes to a URL. Uploads stay invisible until all are complete and checked; the index comes last."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from ckpt_cli.core.containers.safetensors_file import validate_header
from ckpt_cli.core.io.remote import RemoteLocation
from ckpt_cli.core.publish.bundle import Bundle, Workers, by_leader, is_entry_point
from ckpt_cli.core.publish.guards import exists_error
from ckpt_cli.core.stream.engine import Stream, read_checked
from ckpt_cli.core.stream.output import NonFinite, OutputFile
from ckpt_cli.core.stream.threads import map_in_threads
from ckpt_cli.core.stream.write_in_order import write_in_order

_UPLOADS_IN_FLIGHT = 3
_LEAST_PART_NBYTES = 8 << 20
_MOST_PARTS = 9000  # S3 allows 10,000


class RemoteTarget:
    def __init__(self, location: RemoteLocation, bundle: Bundle, force: bool) -> None:
        self._location, self._bundle, self._force = location, bundle, force
        self._uploads: dict[str, Any] = {}

    def _place(self, name: str) -> RemoteLocation:
        return self._location if self._bundle.replaces is None else self._location / name

    def _old_names(self) -> list[str]:
        pattern, location = self._bundle.replaces, self._location
        location.filesystem.invalidate_cache()
        if pattern is None:
            return [self._bundle.entry_point] if location.describe() else []
        return list(filter(pattern.fullmatch, location.listing())) if location.is_folder() else []

    def check(self) -> int | None:
        if not self._force and (old := self._old_names()):
            raise exists_error(self._location, old if self._bundle.replaces else ())
        return None

    @contextmanager
    def staged(self, workers: Workers) -> Iterator[None]:
        by_leader(workers, self.check)
        try:
            yield
        finally:
            for name in list(self._uploads):
                self._discard(name)

    def _discard(self, name: str) -> None:
        upload = self._uploads.pop(name, None)
        if upload is not None:
            with suppress(Exception):  # the failure that brought us here is the one to report
                upload.discard()
            with suppress(AttributeError):
                upload.closed = True  # or the back end would finish it when it is collected

    def write(self, stream: Stream, files: Sequence[OutputFile]) -> dict[str, NonFinite]:
        stream.progress.begin("Uploading", sum(file.nbytes for file in files))
        in_flight = min(_UPLOADS_IN_FLIGHT, len(files))

        def upload(file: OutputFile) -> dict[str, NonFinite]:
            place = self._place(file.name)
            if file.is_safetensors:
                validate_header(read_checked(file.parts[0]), file.nbytes, place)

            def send() -> dict[str, NonFinite]:
                self._discard(file.name)
                part_nbytes = max(_LEAST_PART_NBYTES, file.nbytes // _MOST_PARTS)
                sink = place.filesystem.open(place.path, "wb", block_size=part_nbytes, autocommit=False)
                self._uploads[file.name] = sink
                non_finite = write_in_order(stream, file, sink.write, in_flight)
                sink.close()
                return non_finite

            return place.call(send, "write")

        return {name: counts for found in map_in_threads(upload, files, in_flight) for name, counts in found.items()}

    def publish(self, workers: Workers) -> None:
        entry_point, new = self._bundle.entry_point, {file.name for file in self._bundle.files}

        def withdraw() -> list[str]:
            self.check()
            old = self._old_names()
            # Objects cannot be swapped together. A loader must find no index, rather than a mix of shards.
            if (new - {entry_point}) & set(old) and entry_point in old:
                self._remove([entry_point])
            return old

        old = by_leader(workers, withdraw)
        workers.together(lambda: self._commit([name for name in self._uploads if name != entry_point]))
        workers.together(lambda: self._commit(list(self._uploads)))
        by_leader(workers, lambda: self._remove(sorted(set(old) - new, key=lambda name: not is_entry_point(name))))

    def _commit(self, names: Sequence[str]) -> None:
        for name in names:
            self._place(name).call(self._uploads[name].commit, "write")
            del self._uploads[name]

    def _remove(self, names: Sequence[str]) -> None:
        for place in map(self._place, names):
            place.call(partial(place.filesystem.rm_file, place.path), "remove")
