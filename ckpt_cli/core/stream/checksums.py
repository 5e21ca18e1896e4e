"""CRC-32 of data that is read in any order, by any thread or process."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from functools import reduce
from operator import xor

from zlib_ng import zlib_ng

from ckpt_cli.core.data.blob import WHOLE_DATA, Blob
from ckpt_cli.core.errors import DamagedError, Problem
from ckpt_cli.core.io.location import COPY_AGAIN

crc32 = zlib_ng.crc32

_MOST_RANGES = 4096
_MOST_CLAIMS = 32  # windows that overlap are read at about the same time


class PartialCrc:
    """CRCs of ranges of one run of bytes. Ranges that meet are joined, so few are ever held."""

    __slots__ = ("_by_start", "_start_of")

    def __init__(self) -> None:
        self._by_start: dict[int, tuple[int, int]] = {}
        self._start_of: dict[int, int] = {}

    def is_too_scattered_for(self, start: int, stop: int) -> bool:
        return len(self._by_start) >= _MOST_RANGES and start not in self._start_of and stop not in self._by_start

    def add(self, start: int, stop: int, crc: int) -> None:
        if start in self._start_of:
            earlier = self._start_of.pop(start)
            crc, start = zlib_ng.crc32_combine(self._by_start.pop(earlier)[1], crc, stop - start), earlier
            if stop not in self._by_start and stop not in self._start_of:  # as nearly always
                self._by_start[start], self._start_of[stop] = (stop, crc), start
                return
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


class _Tracked:
    """A blob that has been read in part.

    Resizing reads a crumb of each of 100,000 tensors at a time, which is too many ranges to hold. A CRC is linear, so
    the crumbs are only summed. If that sum does not come out right, they count as unread.
    """

    __slots__ = ("blob", "claims", "crumbs", "nbytes_seen", "partial")

    def __init__(self, blob: Blob) -> None:
        self.blob, self.partial, self.nbytes_seen = blob, PartialCrc(), 0
        self.crumbs: int | None = 0
        self.claims: tuple[tuple[int, int], ...] = ()

    def claim(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The parts of the range between the claims that it touches. With those it becomes one claim."""
        touched = sorted((low, high) for low, high in self.claims if low <= stop and high >= start)
        others = [each for each in self.claims if each not in touched]
        edges = [start, *(edge for each in touched for edge in each), stop]
        self.claims = (*others, (min(edges), max(edges)))[-_MOST_CLAIMS:]
        return [(low, high) for low, high in zip(edges[::2], edges[1::2], strict=True) if low < high]

    def add(self, start: int, stop: int, crc: int) -> int | None:
        """The CRC of the whole, once that is known."""
        nbytes = self.blob.nbytes
        if self.crumbs is not None and self.partial.is_too_scattered_for(start, stop):
            self.crumbs ^= zlib_ng.crc32_combine(crc, 0, nbytes - stop)
        else:
            self.partial.add(start, stop, crc)
        self.nbytes_seen += stop - start
        if self.crumbs and self.nbytes_seen == nbytes:
            shifted = (zlib_ng.crc32_combine(each, 0, nbytes - end) for _, end, each in self.partial.ranges())
            if reduce(xor, shifted, self.crumbs) == self.blob.crc:
                return self.blob.crc
        return self.partial.whole(nbytes)

    def gaps(self) -> list[tuple[int, int]]:
        self.crumbs = None
        return self.partial.gaps(self.blob.nbytes)


class CrcChecker:
    """Tracks each checksummed blob from its first byte read until its CRC has been compared."""

    def __init__(self) -> None:
        self.remembers_whole_reads = False
        """Whether `is_tracking` also knows the blobs that were read in one piece, which takes memory for each."""
        self._lock = threading.Lock()
        self._open: dict[tuple[str, int], _Tracked] = {}
        self._settled: set[tuple[str, int]] = set()
        self._problems: dict[tuple[str | None, str], Problem] = {}

    @property
    def problems(self) -> list[Problem]:
        return sorted(self._problems.values(), key=str)

    def record(self, blob: Blob, start: int, stop: int, crc: int) -> None:
        key = (blob.file.location.path, blob.position)
        if stop - start == blob.nbytes:
            self._compare(blob, crc)
            if self.remembers_whole_reads:
                self._settled.add(key)
            return
        with self._lock:
            if key in self._settled:
                return
            tracked = self._open.get(key) or self._open.setdefault(key, _Tracked(blob))
            whole = tracked.add(start, stop, crc)
            if whole is not None:
                del self._open[key]
                self._settled.add(key)
                self._compare(blob, whole)

    def claim(self, blob: Blob, start: int, stop: int) -> list[tuple[int, int]]:
        """The parts of a range that nobody has claimed of late, which the caller should `record`.

        The CRCs of ranges that overlap cannot be joined, so one of them would be read again at the end. A claim only
        saves that read: whatever is never recorded is still among the `gaps`.
        """
        key = (blob.file.location.path, blob.position)
        with self._lock:
            if key in self._settled:
                return []
            return (self._open.get(key) or self._open.setdefault(key, _Tracked(blob))).claim(start, stop)

    def _compare(self, blob: Blob, crc: int) -> None:
        if crc != blob.crc:
            problem = crc_mismatch(blob, crc)
            self._problems[problem.path, problem.message] = problem

    def gaps(self) -> Iterator[tuple[Blob, int, int]]:
        """What has yet to be read of blobs that were read in part."""
        with self._lock:
            found = [(each.blob, each.gaps()) for each in self._open.values()]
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
        partial = [(each.blob, each.partial.ranges()) for each in self._open.values()]
        self._open.clear()
        return partial


def read_blob(blob: Blob) -> bytes:
    content = blob.file.read(blob.start(), blob.nbytes)
    if blob.crc is not None and crc32(content) != blob.crc:
        raise DamagedError.of([crc_mismatch(blob, crc32(content))])
    return content


def crc_mismatch(blob: Blob, found: int) -> Problem:
    if blob.label == WHOLE_DATA:
        message = (
            f"is corrupt, or a script saved it again with its old metadata: its data should have the checksum "
            f"(CRC-32) {blob.crc:08x}, found {found:08x}"
        )
        hint = (
            f"{COPY_AGAIN} If it was edited on purpose, save it without the key `ckpt_crc32` in its metadata, "
            "or convert it once with --no-crc."
        )
        return Problem("crc-mismatch", message, str(blob.file), hint)
    return Problem(
        "crc-mismatch",
        f"is corrupt: entry {blob.label} should have the checksum (CRC-32) {blob.crc:08x}, found {found:08x}",
        str(blob.file),
        f"Its bytes changed after it was saved. {COPY_AGAIN}",
    )
