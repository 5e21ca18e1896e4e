"""CRC-32 of data that is read in any order, by any thread or process."""

from __future__ import annotations

import threading
from collections.abc import Iterator

from zlib_ng import zlib_ng

from ckpt_cli.core.data.blob import Blob
from ckpt_cli.core.errors import Problem
from ckpt_cli.core.io.location import COPY_AGAIN

crc32 = zlib_ng.crc32


class PartialCrc:
    """CRCs of ranges of one run of bytes. Ranges that meet are joined, so few are ever held."""

    __slots__ = ("_by_start", "_start_of")

    def __init__(self) -> None:
        self._by_start: dict[int, tuple[int, int]] = {}
        self._start_of: dict[int, int] = {}

    def add(self, start: int, stop: int, crc: int) -> None:
        if start in self._start_of:
            earlier = self._start_of[start]
            crc, start = zlib_ng.crc32_combine(self._take(earlier)[1], crc, stop - start), earlier
        if stop in self._by_start:
            later_stop, later_crc = self._take(stop)
            crc, stop = zlib_ng.crc32_combine(crc, later_crc, later_stop - stop), later_stop
        # Bytes that are read twice give ranges with a common end; the longer one stays.
        if self._by_start.get(start, (0, 0))[0] >= stop or self._start_of.get(stop, stop) <= start:
            return
        if start in self._by_start:
            self._take(start)
        if stop in self._start_of:
            self._take(self._start_of[stop])
        self._by_start[start] = (stop, crc)
        self._start_of[stop] = start

    def _take(self, start: int) -> tuple[int, int]:
        stop, crc = self._by_start.pop(start)
        del self._start_of[stop]
        return stop, crc

    def whole(self, nbytes: int) -> int | None:
        """The CRC of all `nbytes`, if all have been seen."""
        stop, crc = self._by_start.get(0, (0, 0))
        return crc if stop == nbytes else None

    def ranges(self) -> list[tuple[int, int, int]]:
        return [(start, stop, crc) for start, (stop, crc) in sorted(self._by_start.items())]

    def gaps(self, nbytes: int) -> list[tuple[int, int]]:
        """The ranges that, once added, complete the whole. Drops ranges that overlap earlier ones."""
        gaps, position = [], 0
        for start, stop, _ in self.ranges():
            if start < position:
                self._take(start)
                continue
            if start > position:
                gaps.append((position, start))
            position = stop
        return [*gaps, (position, nbytes)] if position < nbytes else gaps


class CrcChecker:
    """Tracks each checksummed blob from its first byte read until its CRC has been compared."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[tuple[str, int], tuple[Blob, PartialCrc]] = {}
        self._settled: set[tuple[str, int]] = set()
        self._problems: dict[tuple[str | None, str], Problem] = {}

    @property
    def problems(self) -> list[Problem]:
        return sorted(self._problems.values(), key=str)

    def record(self, blob: Blob, start: int, stop: int, crc: int) -> None:
        if stop - start == blob.nbytes:
            self._compare(blob, crc)
            return
        key = (blob.file.location.path, blob.position)
        with self._lock:
            if key in self._settled:
                return
            if key not in self._open:
                self._open[key] = (blob, PartialCrc())
            partial = self._open[key][1]
            partial.add(start, stop, crc)
            whole = partial.whole(blob.nbytes)
            if whole is not None:
                del self._open[key]
                self._settled.add(key)
                self._compare(blob, whole)

    def _compare(self, blob: Blob, crc: int) -> None:
        if crc != blob.crc:
            problem = crc_mismatch(blob, crc)
            self._problems[problem.path, problem.message] = problem

    def gaps(self) -> Iterator[tuple[Blob, int, int]]:
        """What has yet to be read of blobs that were read in part."""
        with self._lock:
            found = [(blob, partial.gaps(blob.nbytes)) for blob, partial in self._open.values()]
        return ((blob, start, stop) for blob, gaps in found for start, stop in gaps)

    def is_tracking(self, blob: Blob) -> bool:
        """Whether this blob's CRC has been, or will be, compared without anyone asking for more of it."""
        key = (blob.file.location.path, blob.position)
        return key in self._open or key in self._settled

    @property
    def is_settled(self) -> bool:
        return not self._open

    def hand_over(self) -> list[tuple[Blob, list[tuple[int, int, int]]]]:
        """Give up the blobs that were read in part, for another process's checker to `record`."""
        partial = [(blob, partial.ranges()) for blob, partial in self._open.values()]
        self._open.clear()
        return partial


def crc_mismatch(blob: Blob, found: int) -> Problem:
    return Problem(
        "crc-mismatch",
        f"is corrupt: entry {blob.label} should have the checksum (CRC-32) {blob.crc:08x}, found {found:08x}",
        str(blob.file),
        f"Its bytes changed after it was saved. {COPY_AGAIN}",
    )
