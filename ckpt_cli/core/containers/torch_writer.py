"""Lays out a file as `torch.save` would: a stored zip with aligned data, so that it can be memory-mapped."""

from __future__ import annotations

import json
import struct
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from ckpt_cli.core.containers import zip_reader as zip_format
from ckpt_cli.core.containers.nodes import Storage
from ckpt_cli.core.containers.repickle import repickle
from ckpt_cli.core.containers.zip_reader import OVERFLOW_32
from ckpt_cli.core.data.pieces import Data, InMemory, Zeros
from ckpt_cli.core.dtypes import UINT8
from ckpt_cli.core.stream.checksums import crc32
from ckpt_cli.core.stream.output import CrcOf, OutputFile

METADATA_ENTRY = "ckpt_metadata.json"
_ALIGNMENT = 64
_ZIP64_VERSION = 45
_FLAGS = 0x0808  # UTF-8 names; the CRC follows the data, so the file can be written front to back
_EPOCH_DATE = 0x21  # 1980-01-01: no clock, so that the same input gives the same bytes
_DESCRIPTOR_MAGIC = b"PK\x07\x08"
_ZIP64_SIZES = struct.Struct("<HHQQ")
_CRC_OFFSET = 16  # in a central header
_MOST_COPIED_NBYTES = 1 << 16
_STAND_INS = {nbytes: Zeros(UINT8, nbytes) for nbytes in (16, 24)}  # for a descriptor, without and with zip64


def torch_file(
    name: str,
    value: Any,
    watched: Mapping[Storage, str] | None = None,
    records_name: bool = False,
    metadata: Mapping[str, str] | None = None,
) -> OutputFile:
    """`value` is made of nodes and plain Python data. `watched` storages are checked for NaN and Inf.

    With `records_name`, the archive's folder is named after the file, which shows if it is ever renamed.
    """
    root = PurePosixPath(name).stem if records_name else "archive"
    pickled, storages = repickle(value)
    archive = _Archive(root)
    archive.add("data.pkl", InMemory(memoryview(pickled)))
    archive.add("byteorder", InMemory(b"little"))
    for key, storage in enumerate(storages):
        archive.add(f"data/{key}", storage.data, watched.get(storage) if watched else None)
    archive.add("version", InMemory(b"3\n"))
    if metadata:
        archive.add(METADATA_ENTRY, InMemory(json.dumps(metadata).encode()))
    return archive.file(name)


class _Archive:
    """Bytes that are known now run together into one part, since stage 3 has an empty entry for each parameter."""

    def __init__(self, root: str) -> None:
        self._root, self._count, self._offset = root, 0, 0
        self._known, self._listing = bytearray(), bytearray()
        self._parts: list[Data] = []
        self._late: dict[int, Callable[[CrcOf], bytes]] = {}
        self._labels: dict[int, str] = {}
        self._crc_places: dict[int, int] = {}
        """For each part that is data: where in the listing its CRC belongs."""

    def add(self, name: str, data: Data, label: str | None = None) -> None:
        path, nbytes = f"{self._root}/{name}".encode(), data.nbytes
        header = _local_header(path, self._offset, nbytes)
        self._known += header
        content = b"" if not nbytes else data.content if isinstance(data, InMemory) and label is None else None
        is_known = content is not None and nbytes <= _MOST_COPIED_NBYTES
        crc = crc32(content) if content and is_known else 0
        descriptor = _descriptor(nbytes, crc)
        if is_known:
            self._known += content or b""
            self._known += descriptor
        else:
            index = len(self._parts) + 1
            self._parts += [InMemory(bytes(self._known)), data, _STAND_INS[len(descriptor)]]
            self._known.clear()
            self._late[index + 1] = partial(_late_descriptor, index, nbytes)
            self._crc_places[index] = len(self._listing) + _CRC_OFFSET
            if label is not None:
                self._labels[index] = label
        self._listing += _central_header(path, self._offset, nbytes, crc)
        self._count, self._offset = self._count + 1, self._offset + len(header) + nbytes + len(descriptor)

    def file(self, name: str) -> OutputFile:
        directory = self._listing + _end_records(self._count, len(self._listing), self._offset)
        parts = [*self._parts, InMemory(memoryview(self._known)), InMemory(memoryview(directory))]
        late = {len(parts) - 1: partial(_late_directory, directory, self._crc_places)} if self._crc_places else {}
        return OutputFile(name, parts, self._labels, self._crc_places, self._late | late)


def _local_header(path: bytes, offset: int, nbytes: int) -> bytes:
    extra = _ZIP64_SIZES.pack(zip_format.ZIP64_FIELD, 16, 0, 0) if nbytes >= OVERFLOW_32 else b""
    padding = -(offset + zip_format.LOCAL_HEADER.size + len(path) + len(extra) + 4) % _ALIGNMENT
    extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
    fields = (_ZIP64_VERSION, _FLAGS, 0, 0, _EPOCH_DATE, 0, 0, 0, len(path), len(extra))
    return zip_format.LOCAL_HEADER.pack(zip_format.LOCAL_MAGIC, *fields) + path + extra


def _descriptor(nbytes: int, crc: int) -> bytes:
    return _DESCRIPTOR_MAGIC + struct.pack("<IQQ" if nbytes >= OVERFLOW_32 else "<III", crc, nbytes, nbytes)


def _late_descriptor(index: int, nbytes: int, crc_of: CrcOf) -> bytes:
    return _descriptor(nbytes, crc_of(index))


def _central_header(path: bytes, position: int, nbytes: int, crc: int) -> bytes:
    wide = [value for value in (nbytes, nbytes, position) if value >= OVERFLOW_32]
    extra = struct.pack(f"<HH{len(wide)}Q", zip_format.ZIP64_FIELD, 8 * len(wide), *wide) if wide else b""
    size, position = min(nbytes, OVERFLOW_32), min(position, OVERFLOW_32)
    fields = (_ZIP64_VERSION, _ZIP64_VERSION, _FLAGS, 0, 0, _EPOCH_DATE, crc, size, size)
    lengths = (len(path), len(extra), 0, 0, 0, 0, position)
    return zip_format.CENTRAL_HEADER.pack(zip_format.CENTRAL_MAGIC, *fields, *lengths) + path + extra


def _late_directory(directory: bytearray, crc_places: Mapping[int, int], crc_of: CrcOf) -> bytes:
    filled = bytearray(directory)
    for index, place in crc_places.items():
        struct.pack_into("<I", filled, place, crc_of(index))
    return bytes(filled)


def _end_records(count: int, size: int, offset: int) -> bytes:
    rest_nbytes = zip_format.END_RECORD_64.size - 12  # what follows the record's magic and this length
    records = zip_format.END_RECORD_64.pack(
        zip_format.END_MAGIC_64, rest_nbytes, _ZIP64_VERSION, _ZIP64_VERSION, 0, 0, count, count, size, offset
    )
    records += zip_format.END_LOCATOR_64.pack(zip_format.LOCATOR_MAGIC, 0, offset + size, 1)
    count, size, offset = min(count, 0xFFFF), min(size, OVERFLOW_32), min(offset, OVERFLOW_32)
    return records + zip_format.END_RECORD.pack(zip_format.END_MAGIC, 0, 0, count, count, size, offset, 0)
