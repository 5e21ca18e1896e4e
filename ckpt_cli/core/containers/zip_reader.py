"""The directory of a zip archive, as torch writes it: stored entries, zip64, and CRCs that may be off."""

from __future__ import annotations

import struct
import threading
from array import array
from bisect import bisect_left
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from operator import itemgetter

from ckpt_cli.core import limits
from ckpt_cli.core.data.blob import Blob
from ckpt_cli.core.errors import UnsupportedError
from ckpt_cli.core.io.location import File, corrupt, truncated

LOCAL_HEADER = struct.Struct("<4sHHHHHIIIHH")
CENTRAL_HEADER = struct.Struct("<4sHHHHHHIIIHHHHHII")
END_RECORD = struct.Struct("<4sHHHHIIH")
END_RECORD_64 = struct.Struct("<4sQHHIIQQQQ")
END_LOCATOR_64 = struct.Struct("<4sIQI")
LOCAL_MAGIC = b"PK\x03\x04"
CENTRAL_MAGIC = b"PK\x01\x02"
END_MAGIC = b"PK\x05\x06"
END_MAGIC_64 = b"PK\x06\x06"
LOCATOR_MAGIC = b"PK\x06\x07"
ZIP64_FIELD = 1
OVERFLOW_32 = 0xFFFFFFFF

_CENTRAL_FIELDS = struct.Struct("<4s4xHH4xIIIHHH8xI").unpack_from  # those of CENTRAL_HEADER that are read
_LONGEST_NAME_NBYTES = 256
_GAPS_AT_ONCE = 16
_TAIL_NBYTES = (2048, 66_000)  # the usual case, then room for the longest comment


class LocalHeaders:
    """Where each entry's data starts. One read finds that for a row of small entries."""

    def __init__(self, file: File, positions: Iterable[int]) -> None:
        self._file, self._positions = file, array("q", sorted(positions))
        self._starts = array("q", bytes(8 * len(self._positions)))
        self._lock = threading.Lock()

    def start(self, position: int) -> int:
        """Negative if no header lies there."""
        index = bisect_left(self._positions, position)
        if not self._starts[index]:
            first, last = self._farthest_neighbour(index, -1), self._farthest_neighbour(index, 1)
            # Threads that want neighbours wait for one read. Large entries are found side by side.
            with self._lock if last > first else nullcontext():
                if not self._starts[index]:
                    self._read(first, last)
        return self._starts[index]

    def _farthest_neighbour(self, index: int, step: int) -> int:
        positions, gap = self._positions, self._file.location.cheap_gap_nbytes
        stretch = positions[index] // (_GAPS_AT_ONCE * gap)
        while 0 <= index + step < len(positions) and positions[index + step] // (_GAPS_AT_ONCE * gap) == stretch:
            if abs(positions[index + step] - positions[index]) > gap:
                break
            index += step
        return index

    def _read(self, first: int, last: int) -> None:
        positions = self._positions
        raw = self._file.read(positions[first], positions[last] + LOCAL_HEADER.size - positions[first])
        for index in range(first, last + 1):
            magic, *_, name_nbytes, extra_nbytes = LOCAL_HEADER.unpack_from(raw, positions[index] - positions[first])
            start = positions[index] + LOCAL_HEADER.size + name_nbytes + extra_nbytes
            self._starts[index] = start if magic == LOCAL_MAGIC else -1

    def __reduce__(self) -> tuple[object, ...]:
        """Workers send each other entries, and a lock cannot be pickled."""
        return LocalHeaders, (self._file, self._positions)


class ZipEntry(Blob):
    """Its position is that of its local header, whose own lengths say where the data starts."""

    __slots__ = ("_start",)

    def __init__(
        self, file: File, position: int, nbytes: int, crc: int | None, label: str, headers: LocalHeaders
    ) -> None:
        super().__init__(file, position, nbytes, crc, label)
        self._start: int | LocalHeaders = headers

    @property
    def is_placed(self) -> bool:
        return isinstance(self._start, int)

    def start(self) -> int:
        start = self._start
        if not isinstance(start, int):
            start = start.start(self.position)
            if start < 0 or start + self.nbytes > self.file.nbytes:
                raise corrupt(self.file, f"the header of entry {self.label} is not what the directory says")
            self._start = start
        return start


@dataclass(frozen=True)
class ZipDirectory:
    file: File
    records: dict[str, tuple[int, int, int]]
    """Position, size and CRC by name, without the archive's root folder."""
    compressed: frozenset[str]
    has_crcs: bool
    headers: LocalHeaders

    def entry(self, name: str) -> ZipEntry:
        if name in self.compressed:
            raise UnsupportedError(
                "compressed-zip",
                f"entry {name} is compressed or encrypted, which torch.save never does",
                self.file,
                "If the file was zipped again, pack it without compression (zip -0).",
            )
        if name not in self.records:
            raise corrupt(self.file, f"its entry {name[:80]} is missing")
        position, nbytes, crc = self.records[name]
        return ZipEntry(self.file, position, nbytes, crc if self.has_crcs else None, name, self.headers)

    def is_empty(self, name: str) -> bool:
        return name in self.records and not self.records[name][1] and name not in self.compressed

    def stored_entries(self) -> list[ZipEntry]:
        """Those whose CRC covers their bytes as they lie in the file, in the file's order."""
        return sorted(map(self.entry, self.records.keys() - self.compressed), key=lambda entry: entry.position)


def is_one_archive(file: File) -> bool:
    """A `.distcp` file begins like one, but holds many end to end."""
    return not file.location.name.endswith(".distcp") and file.read(0, min(file.nbytes, 4)) == LOCAL_MAGIC


def root_folder(file: File) -> str | None:
    """The folder that holds the first entry. Given a path, `torch.save` names it after the file."""
    head = file.read(0, min(file.nbytes, LOCAL_HEADER.size + _LONGEST_NAME_NBYTES))
    if not head.startswith(LOCAL_MAGIC):
        return None
    return head[LOCAL_HEADER.size :].partition(b"/")[0].decode("utf-8", "replace")


def read_directory(file: File, origin: int = 0, nbytes: int | None = None) -> ZipDirectory:
    """The archive that fills `nbytes` of `file` from `origin`."""
    nbytes = file.nbytes - origin if nbytes is None else nbytes
    count, offset, listing = _read_listing(file, origin, nbytes)
    records: dict[str, tuple[int, int, int]] = {}
    compressed, root, at = set(), None, 0
    try:
        for _ in range(count):
            magic, flags, method, crc, packed, size, name_n, extra_n, comment_n, position = _CENTRAL_FIELDS(listing, at)
            at += CENTRAL_HEADER.size
            path = listing[at : at + name_n].decode("utf-8", "replace")
            if OVERFLOW_32 in (size, packed, position):
                extra = listing[at + name_n : at + name_n + extra_n]
                size, packed, position = _widened(extra, size, packed, position)
            at += name_n + extra_n + comment_n
            folder, _, name = path.partition("/")
            root = folder if root is None else root
            if magic != CENTRAL_MAGIC or position + packed > offset or (folder == root and name in records):
                raise corrupt(file, "its zip directory contradicts itself or the file's size")
            if folder != root:
                if root and path.endswith("/version"):  # torch puts everything under one folder
                    raise corrupt(file, "its zip directory has entries under two different folders")
                continue
            if method or flags & 1:
                compressed.add(name)
            elif size != packed:
                raise corrupt(file, f"its zip directory gives two sizes for entry {name[:80]}")
            records[name] = (origin + position, size, crc)
    except struct.error:
        raise corrupt(file, "its zip directory ends too early") from None
    # With `set_crc32_options(False)`, torch writes 0 for every entry.
    has_crcs = any(crc for _, _, crc in records.values())
    headers = LocalHeaders(file, map(itemgetter(0), records.values()))
    return ZipDirectory(file, records, frozenset(compressed), has_crcs, headers)


def _read_listing(file: File, origin: int, nbytes: int) -> tuple[int, int, bytes]:
    """The number of entries, the directory's offset in the archive, and its bytes."""
    for wanted in _TAIL_NBYTES:
        tail_offset = max(0, nbytes - wanted)
        tail = file.read(origin + tail_offset, nbytes - tail_offset)
        end = tail.rfind(END_MAGIC, 0, len(tail) - END_RECORD.size + len(END_MAGIC))
        if end >= 0:
            break
    else:
        raise truncated(file, f"it ends after {nbytes:,} bytes, where its zip directory was expected")
    *_, count, size, offset, _ = END_RECORD.unpack_from(tail, end)
    locator = end - END_LOCATOR_64.size
    if locator >= 0 and tail.startswith(LOCATOR_MAGIC, locator):
        record = END_LOCATOR_64.unpack_from(tail, locator)[2] - tail_offset
        if not 0 <= record <= locator - END_RECORD_64.size or not tail.startswith(END_MAGIC_64, record):
            raise corrupt(file, "its zip directory is not where it should be; bytes were lost or added")
        *_, count, size, offset = END_RECORD_64.unpack_from(tail, record)
    if offset + size > nbytes or count * CENTRAL_HEADER.size > size:
        raise corrupt(file, f"its zip directory lies outside the file's {nbytes:,} bytes")
    limits.enforce(size, limits.HEADER_NBYTES, "the size of its zip directory in bytes", file)
    if offset >= tail_offset:
        return count, offset, tail[offset - tail_offset :][:size]
    return count, offset, file.read(origin + offset, size)


def _widened(extra: bytes, *values: int) -> list[int]:
    """`values`, with each that overflowed taken in turn from the zip64 extra field."""
    at = 0
    while True:
        kind, nbytes = struct.unpack_from("<HH", extra, at)
        if kind == ZIP64_FIELD:
            wide = iter(struct.unpack_from(f"<{values.count(OVERFLOW_32)}Q", extra, at + 4))
            return [next(wide) if value == OVERFLOW_32 else value for value in values]
        at += 4 + nbytes
