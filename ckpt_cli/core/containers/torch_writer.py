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
from ckpt_cli.core.stream.output import CrcOf, OutputFile

METADATA_ENTRY = "ckpt_metadata.json"
_ALIGNMENT = 64
_ZIP64_VERSION = 45
_FLAGS = 0x0808  # UTF-8 names; the CRC follows the data, so the file can be written front to back
_EPOCH_DATE = 0x21  # 1980-01-01: no clock, so that the same input gives the same bytes
_DESCRIPTOR_MAGIC = b"PK\x07\x08"
_ZIP64_SIZES = struct.Struct("<HHQQ")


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
    entries: list[tuple[str, Data, Storage | None]] = [
        ("data.pkl", InMemory(pickled), None),
        ("byteorder", InMemory(b"little"), None),
        *((f"data/{key}", storage.data, storage) for key, storage in enumerate(storages)),
        ("version", InMemory(b"3\n"), None),
        *([(METADATA_ENTRY, InMemory(json.dumps(metadata).encode()), None)] if metadata else []),
    ]
    parts: list[Data] = []
    late: dict[int, Callable[[CrcOf], bytes]] = {}
    labels: dict[int, str] = {}
    records: list[tuple[bytes, int, int, int]] = []
    offset = 0
    for entry_name, data, storage in entries:
        path, index = f"{root}/{entry_name}".encode(), len(parts) + 1
        header = _local_header(path, offset, data.nbytes)
        late[index + 1] = partial(_descriptor, index, data.nbytes)
        parts += [InMemory(header), data, Zeros(UINT8, len(late[index + 1](_no_crc)))]
        if watched and storage is not None and storage in watched:
            labels[index] = watched[storage]
        records.append((path, index, offset, data.nbytes))
        offset += sum(part.nbytes for part in parts[-3:])
    late[len(parts)] = partial(_directory, records, offset)
    parts.append(Zeros(UINT8, len(_directory(records, offset, _no_crc))))
    return OutputFile(name, parts, labels, frozenset(index for _, index, _, _ in records), late)


def _no_crc(_: int) -> int:
    return 0


def _local_header(path: bytes, offset: int, nbytes: int) -> bytes:
    extra = _ZIP64_SIZES.pack(zip_format.ZIP64_FIELD, 16, 0, 0) if nbytes >= OVERFLOW_32 else b""
    padding = -(offset + zip_format.LOCAL_HEADER.size + len(path) + len(extra) + 4) % _ALIGNMENT
    extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
    fields = (_ZIP64_VERSION, _FLAGS, 0, 0, _EPOCH_DATE, 0, 0, 0, len(path), len(extra))
    return zip_format.LOCAL_HEADER.pack(zip_format.LOCAL_MAGIC, *fields) + path + extra


def _descriptor(index: int, nbytes: int, crc_of: CrcOf) -> bytes:
    return _DESCRIPTOR_MAGIC + struct.pack("<IQQ" if nbytes >= OVERFLOW_32 else "<III", crc_of(index), nbytes, nbytes)


def _directory(records: list[tuple[bytes, int, int, int]], offset: int, crc_of: CrcOf) -> bytes:
    listing = bytearray()
    for path, index, position, nbytes in records:
        wide = [value for value in (nbytes, nbytes, position) if value >= OVERFLOW_32]
        extra = struct.pack(f"<HH{len(wide)}Q", zip_format.ZIP64_FIELD, 8 * len(wide), *wide) if wide else b""
        size, position = min(nbytes, OVERFLOW_32), min(position, OVERFLOW_32)
        fields = (_ZIP64_VERSION, _ZIP64_VERSION, _FLAGS, 0, 0, _EPOCH_DATE, crc_of(index), size, size)
        lengths = (len(path), len(extra), 0, 0, 0, 0, position)
        listing += zip_format.CENTRAL_HEADER.pack(zip_format.CENTRAL_MAGIC, *fields, *lengths) + path + extra
    count, size = len(records), len(listing)
    rest_nbytes = zip_format.END_RECORD_64.size - 12  # what follows the record's magic and this length
    listing += zip_format.END_RECORD_64.pack(
        zip_format.END_MAGIC_64, rest_nbytes, _ZIP64_VERSION, _ZIP64_VERSION, 0, 0, count, count, size, offset
    )
    listing += zip_format.END_LOCATOR_64.pack(zip_format.LOCATOR_MAGIC, 0, offset + size, 1)
    count, size, offset = min(count, 0xFFFF), min(size, OVERFLOW_32), min(offset, OVERFLOW_32)
    return bytes(listing + zip_format.END_RECORD.pack(zip_format.END_MAGIC, 0, 0, count, count, size, offset, 0))
