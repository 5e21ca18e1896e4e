"""Reads and lays out safetensors files. The safetensors library has the last word on each one's validity."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Container, Mapping
from functools import lru_cache
from itertools import accumulate
from json.encoder import encode_basestring_ascii as _quoted
from math import prod
from typing import Any

from zlib_ng import zlib_ng

from ckpt_cli.core import dtypes, limits
from ckpt_cli.core.containers.nodes import TorchTensor
from ckpt_cli.core.data.blob import WHOLE_DATA, Blob
from ckpt_cli.core.data.pieces import Data, InMemory, Piece
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.errors import UnsupportedError, some_of
from ckpt_cli.core.io.location import File, corrupt, truncated
from ckpt_cli.core.io.text import text_of
from ckpt_cli.core.stream.output import CrcOf, OutputFile

_LENGTH_NBYTES = 8
_ALIGNMENT = 64
_METADATA = "__metadata__"
CRC = "ckpt_crc32"
"""Of all the data, in hexadecimal. The format has no checksum of its own."""
_PACKED_CODES = ("F4", "F6_E2M3", "F6_E3M2")


def read_safetensors(file: File) -> dict[str, TorchTensor]:
    """The file's tensors, in the order of its header."""
    return read_with_metadata(file)[0]


def read_with_metadata(file: File) -> tuple[dict[str, TorchTensor], Any]:
    header_nbytes = int.from_bytes(file.read(0, _LENGTH_NBYTES), "little")
    origin = _LENGTH_NBYTES + header_nbytes
    if origin > file.nbytes:
        raise truncated(file, f"its header alone should have {origin:,} bytes, found {file.nbytes:,}")
    limits.enforce(header_nbytes, limits.HEADER_NBYTES, "the size of its header in bytes", file)
    raw = file.read(_LENGTH_NBYTES, header_nbytes)
    header = parse_json(raw, file, "header")
    metadata = header.pop(_METADATA, None)
    crc = re.fullmatch("[0-9a-f]{8}", str(metadata.get(CRC))) if isinstance(metadata, dict) else None
    limits.enforce(len(header), limits.TENSOR_COUNT, "its number of tensors", file)
    blob = Blob(file, origin, file.nbytes - origin, int(crc[0], 16) if crc else None, WHOLE_DATA)
    spans = {name: _parse_entry(name, entry, file) for name, entry in header.items()}
    position = 0
    for start, stop in sorted((start, stop) for _, _, start, stop in spans.values()):
        if start != position:
            raise corrupt(file, f"its tensors overlap or leave a gap at byte {origin + position:,}")
        position = stop
    if position > blob.nbytes:
        raise truncated(file, f"expected {origin + position:,} bytes, found {file.nbytes:,}")
    if position < blob.nbytes:
        raise corrupt(file, f"expected {origin + position:,} bytes, found {file.nbytes:,}")
    if file.location.is_remote:
        validate_header(header_nbytes.to_bytes(_LENGTH_NBYTES, "little") + raw, file.nbytes, file)
    else:
        validate(file.location.path, file)
    return {
        name: TorchTensor.of(Piece(blob, start, dtype, prod(shape)), shape)
        for name, (dtype, shape, start, _) in spans.items()
    }, metadata


def parse_json(raw: bytes, path: object, what: str) -> dict[str, Any]:
    """A JSON object. A key that stands twice is an error, because one of its values would be lost."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if len(found) < len(pairs):
            raise ValueError("a key stands twice")
        return found

    values = raw.count(b",") + raw.count(b"[") + raw.count(b"{")
    limits.enforce(values, limits.JSON_VALUES, f"the number of values in its {what}", path)
    try:
        text = raw.decode() if what == "header" else text_of(raw, path, "corrupt")  # no editor saves a header
        value = json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise corrupt(path, f"its {what} is not valid JSON: {str(error)[:120]}") from None
    if not isinstance(value, dict):
        raise corrupt(path, f"its {what} is not a JSON object")
    return value


def _parse_entry(name: str, entry: Any, file: File) -> tuple[dtypes.DType, Shape, int, int]:
    try:
        code, shape, (start, stop) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
        if code in _PACKED_CODES:
            raise UnsupportedError("dtype", f"{name} has the packed dtype {code}, which is not read", file)
        dtype = dtypes.BY_SAFETENSORS_CODE[code]
    except (KeyError, TypeError, ValueError):
        raise corrupt(file, f"its header does not give {name[:200]} a known dtype, shape and place") from None
    limits.enforce(len(shape), limits.DIMENSIONS, "a tensor's number of dimensions", file)
    if not all(type(size) is int and 0 <= size < 2**63 for size in (*shape, start, stop)) or (
        stop - start != prod(shape) * dtype.itemsize
    ):
        raise corrupt(file, f"the shape of {name[:200]} does not match its number of bytes")
    return dtype, shape, start, stop


def validate(path: str, shown_as: object) -> None:
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise corrupt(shown_as, f"the safetensors library rejects it: {error}") from None
    except (OSError, MemoryError):
        pass  # it maps the whole file, which a memory cap or a mount may forbid; our own checks stand


def validate_header(header: bytes, file_nbytes: int, shown_as: object) -> None:
    """Validate a file that is not on a local disk, through a sparse stand-in with the same header."""
    with tempfile.NamedTemporaryFile() as stand_in:
        try:
            stand_in.write(header)
            stand_in.truncate(file_nbytes)
            stand_in.flush()
        except OSError:
            return
        validate(stand_in.name, shown_as)


def safetensors_file(
    name: str,
    tensors: Mapping[str, tuple[Shape, Data]],
    watched: Container[str],
    metadata: Mapping[str, str] | None = None,
) -> OutputFile:
    """Keys keep their order; data goes by descending element size, so that every tensor is aligned.

    By-products go last where that keeps them aligned.

    If `metadata` has the key `CRC`, the checksum is filled in last. An upload must read the data twice for that.
    """
    unfit = [key for key, (_, data) in tensors.items() if not data.dtype.safetensors_code or not _is_key(key)]
    if unfit:
        raise UnsupportedError(
            "dtype",
            f"safetensors cannot hold the dtype or the name of {some_of(unfit)}",
            name,
            "Write a torch file (.pt), or leave them out with --exclude.",
        )
    laid_out = sorted(tensors, key=lambda key: -tensors[key][1].dtype.itemsize)
    early = [key for key in laid_out if not tensors[key][1].is_by_product]
    if len(early) < len(laid_out) and not sum(tensors[key][1].nbytes for key in early) % _ALIGNMENT:
        laid_out = [*early, *(key for key in laid_out if tensors[key][1].is_by_product)]
    payload = [tensors[key][1] for key in laid_out]
    starts = dict(zip(laid_out, accumulate((data.nbytes for data in payload), initial=0), strict=False))
    # As text at once: a dict for each of 100,000 tensors would take several times the memory.
    listing = bytearray()
    for key, (shape, data) in tensors.items():
        start, described = starts[key], _described(data.dtype.safetensors_code, tuple(shape))
        listing += f',{_quoted(key)}:{{{described},"data_offsets":[{start},{start + data.nbytes}]}}'.encode()
    noted = {"format": "pt", **(metadata or {})}
    labels = {index: key for index, key in enumerate(laid_out, 1) if key in watched}
    if CRC not in noted:
        return OutputFile(name, [InMemory(_header_bytes(noted, listing)), *payload], labels, is_safetensors=True)

    def with_crc(crc_of: CrcOf) -> bytes:
        crc = 0
        for index, part in enumerate(payload, 1):
            crc = zlib_ng.crc32_combine(crc, crc_of(index), part.nbytes)
        return _header_bytes(noted | {CRC: f"{crc:08x}"}, listing)

    stand_in = InMemory(_header_bytes(noted | {CRC: "0" * 8}, listing))
    parts, summed = [stand_in, *payload], range(1, len(payload) + 1)
    return OutputFile(name, parts, labels, summed, {0: with_crc}, is_safetensors=True)


@lru_cache(1024)
def _described(code: str, shape: Shape) -> str:
    return f'"dtype":"{code}","shape":[{",".join(map(str, shape))}]'


def _header_bytes(metadata: Mapping[str, str], listing: bytearray) -> bytes:
    opening = json.dumps({_METADATA: metadata}, separators=(",", ":")).removesuffix("}").encode()
    nbytes = len(opening) + len(listing) + 1
    padding = b" " * (-(_LENGTH_NBYTES + nbytes) % _ALIGNMENT)
    return b"".join([(nbytes + len(padding)).to_bytes(_LENGTH_NBYTES, "little"), opening, listing, b"}", padding])


def _is_key(key: str) -> bool:
    return key != _METADATA and (key.isascii() or key.encode("utf-8", "ignore").decode() == key)
