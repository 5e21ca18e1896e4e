"""Writes, copies and removes single objects at a URL, without trusting a back end to have done as it was asked."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.remote import RemoteLocation

T = TypeVar("T")
Write = Callable[[bytes | memoryview], object]

_LEAST_PART_NBYTES = 8 << 20
_MOST_PARTS = 9000  # S3 allows 10,000
_LONGEST_COPY_S = 3600
_LOOKS_APART_S = 0.5


class Upload:
    """One object on its way. A deferred one stays invisible until `commit`; any other is there after `send`."""

    def __init__(self, place: RemoteLocation, nbytes: int, is_deferred: bool) -> None:
        self._place, self._nbytes, self._is_deferred = place, nbytes, is_deferred
        self._sink: Any = None

    def send(self, fill: Callable[[Write], T]) -> T:
        """`fill` writes all the content. It is called again after a fault that may pass."""
        place, part_nbytes = self._place, max(_LEAST_PART_NBYTES, self._nbytes // _MOST_PARTS)

        def once() -> T:
            if not place.filesystem.async_impl:  # object stores have no folders, and s3fs would make a bucket
                place.filesystem.makedirs(place.parent.path, exist_ok=True)
            self._sink = place.filesystem.open(
                place.path, "wb", block_size=part_nbytes, autocommit=not self._is_deferred
            )
            try:
                result = fill(self._sink.write)
                self._sink.close()
            except BaseException:
                self.discard()
                raise
            return result

        result = place.call(once, "write")
        if not self._is_deferred:
            self._sink = None
            _require_size(place, self._nbytes)
        return result

    def commit(self) -> None:
        if self._sink is not None:
            self._place.call(self._sink.commit, "write")
            self._sink = None
            _require_size(self._place, self._nbytes)

    def discard(self) -> None:
        sink, self._sink = self._sink, None
        with suppress(Exception):  # the failure that brought us here is the one to report
            sink.discard()
        with suppress(AttributeError):
            sink.closed = True  # or the back end would finish it when it is collected


def defers_commits(unused: RemoteLocation) -> bool:
    """Tries it out. Every back end takes `autocommit=False`, and some, such as adlfs 2026.8, then ignore it."""
    probe = Upload(unused, 1, is_deferred=True)
    probe.send(lambda write: write(b"\n"))
    try:
        is_visible = _size_now(unused) is not None
    finally:
        probe.discard()
    if is_visible:
        remove(unused)
    return not is_visible


def copy(source: RemoteLocation, target: RemoteLocation, nbytes: int) -> None:
    """Within the store where its back end can, and otherwise through this machine."""

    def in_store() -> bool:
        with suppress(NotImplementedError):
            source.filesystem.cp_file(source.path, target.path)
            return True
        return False

    def relay(write: Write) -> None:
        file = source.open()
        for start in range(0, nbytes, _LEAST_PART_NBYTES):
            write(file.read(start, min(_LEAST_PART_NBYTES, nbytes - start)))

    if target.call(in_store, "write"):
        # adlfs only starts a copy. Azure shows an empty blob until it is done, and needs the source until then.
        deadline = time.monotonic() + _LONGEST_COPY_S
        while nbytes and _size_now(target) == 0 and time.monotonic() < deadline:
            time.sleep(_LOOKS_APART_S)
        _require_size(target, nbytes)
    else:
        Upload(target, nbytes, is_deferred=False).send(relay)


def move(source: RemoteLocation, target: RemoteLocation, nbytes: int) -> None:
    """A rename where the store has one. Otherwise it is a copy, and the source stays."""
    from fsspec import AbstractFileSystem

    # fsspec's own `mv` would read the names as globs, and remove the source before anyone has looked at the copy.
    if type(source.filesystem).mv is AbstractFileSystem.mv:
        copy(source, target, nbytes)
    else:
        target.call(lambda: source.filesystem.mv(source.path, target.path), "write")
        _require_size(target, nbytes)


def remove(place: RemoteLocation) -> None:
    def once() -> None:
        with suppress(FileNotFoundError):
            place.filesystem.rm_file(place.path)

    place.call(once, "remove")


def _size_now(place: RemoteLocation) -> int | None:
    place.forget()
    found = place.describe()
    return None if found is None else found.nbytes


def _require_size(place: RemoteLocation, nbytes: int) -> None:
    if (found := _size_now(place)) != nbytes:
        has = "no such object" if found is None else f"{found:,}"
        raise CkptError("io", f"cannot write it: {nbytes:,} bytes were sent, and the store has {has}", place)
