"""Reads a GGUF file's header, and proves it against the file's size.

The gguf package's own reader maps a local file, sets no limits, and takes seconds over a vocabulary.
"""

from __future__ import annotations

import hashlib
import struct
from dataclasses import dataclass
from math import prod
from typing import Any

import gguf
import numpy as np

from ckpt_cli.core import dtypes, limits
from ckpt_cli.core.data.blob import Blob
from ckpt_cli.core.data.ggml import BlockType, GgmlNumbers
from ckpt_cli.core.data.ggml_kernels import can_decode
from ckpt_cli.core.data.pieces import Data, Piece
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.errors import UnsupportedError
from ckpt_cli.core.io.location import File, corrupt, truncated

PLAIN_TYPES = {
    gguf.GGMLQuantizationType[name]: dtypes.BY_SAFETENSORS_CODE[name]
    for name in ("F32", "F16", "BF16", "F64", "I8", "I16", "I32", "I64")
}
_SCALARS = {
    gguf.GGUFValueType[name].value: struct.Struct(f"<{code}")
    for name, code in zip(
        ("UINT8", "INT8", "UINT16", "INT16", "UINT32", "INT32", "FLOAT32", "BOOL", "UINT64", "INT64", "FLOAT64"),
        "BbHhIif?Qqd",
        strict=True,
    )
}
_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")
_VERSIONS = (2, 3)
_MOST_DIMENSIONS = 4
_MOST_LISTED = 64
_MOST_NESTING = 8
_READ_NBYTES = 1 << 20


@dataclass(frozen=True)
class GgufTensor:
    shape: Shape
    """Row-major, as torch gives it. The file lists it reversed."""
    type_name: str
    data: Data | None
    """None for a type that cannot be decoded."""


@dataclass(frozen=True)
class GgufContent:
    metadata: dict[str, Any]
    """A long array, such as a vocabulary, is given as its length and a digest."""
    tensors: dict[str, GgufTensor]


def read_gguf(file: File) -> GgufContent:
    header = _Header(file)
    header.take(4)
    version = header.number(_U32)
    if version not in _VERSIONS:
        if int.from_bytes(_U32.pack(version), "big") in _VERSIONS:
            raise UnsupportedError("big-endian", "is a big-endian GGUF file, which is not read", file)
        raise UnsupportedError("unknown-format", f"is GGUF version {version:,}; expected 2 or 3", file)
    tensor_count, key_count = header.number(_U64), header.number(_U64)
    limits.enforce(tensor_count, limits.TENSOR_COUNT, "its number of tensors", file)
    limits.enforce(key_count, limits.TENSOR_COUNT, "its number of metadata keys", file)
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        key = header.new_name(metadata)
        metadata[key] = header.value(header.number(_U32))
    listed: dict[str, tuple[Shape, int, int]] = {}
    for _ in range(tensor_count):
        name = header.new_name(listed)
        if (rank := header.number(_U32)) > _MOST_DIMENSIONS:
            raise corrupt(file, f"{name:.200} has {rank:,} dimensions; expected at most {_MOST_DIMENSIONS}")
        shape = tuple(header.number(_U64) for _ in range(rank))[::-1]
        listed[name] = shape, header.number(_U32), header.number(_U64)
    alignment = metadata.get(gguf.Keys.General.ALIGNMENT, gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise corrupt(file, f"its alignment is {alignment!r:.40}; expected a power of two")
    return GgufContent(metadata, _placed(listed, header.position + -header.position % alignment, alignment, file))


def _placed(listed: dict[str, tuple[Shape, int, int]], start: int, alignment: int, file: File) -> dict[str, GgufTensor]:
    """As llama.cpp demands, each tensor follows the one before it, with only padding between them."""
    tensors, end, is_end_known = {}, 0, True
    for name, (shape, code, offset) in listed.items():
        due = end + -end % alignment
        if offset < due or offset % alignment or (is_end_known and offset > due):
            raise corrupt(file, f"{name:.200} lies at byte {offset:,} of the data; expected {due:,}")
        if prod(filter(None, shape)) > limits.BROADCAST_NUMEL and 0 in shape:
            raise limits.exceeded(f"the shape of the empty {name:.200}", limits.BROADCAST_NUMEL, file)
        kind = _block_type(code)
        is_end_known = kind is not None
        if kind is not None and prod(shape[-1:]) % kind.numel:
            raise corrupt(file, f"the rows of {name:.200} are not whole {kind.name} blocks of {kind.numel}")
        nbytes = prod(shape) // kind.numel * kind.nbytes if kind else 0
        end = offset + nbytes
        if start + end > file.nbytes:
            raise truncated(file, f"{name:.200} ends at byte {start + end:,}, and the file has {file.nbytes:,}")
        data = _data(Blob(file, start + offset, nbytes), code, kind) if kind else None
        tensors[name] = GgufTensor(shape, kind.name if kind else f"number {code}", data)
    if is_end_known and file.nbytes > start + end + -end % alignment:
        raise corrupt(file, f"its tensors end at byte {start + end:,}, but it has {file.nbytes:,}")
    return tensors


def _block_type(code: int) -> BlockType | None:
    """None for a type that is newer than the gguf package."""
    try:
        kind = gguf.GGMLQuantizationType(code)
    except ValueError:
        return None
    return BlockType(kind.name, *gguf.GGML_QUANT_SIZES[kind])


def _data(blob: Blob, code: int, kind: BlockType) -> Data | None:
    if dtype := PLAIN_TYPES.get(gguf.GGMLQuantizationType(code)):
        return Piece(blob, 0, dtype, blob.nbytes // dtype.itemsize)
    return GgmlNumbers(Piece(blob, 0, dtypes.UINT8, blob.nbytes), kind) if can_decode(kind.name) else None


class _Header:
    """A header does not say how long it is, so it is read as far as it is parsed."""

    def __init__(self, file: File) -> None:
        self._file, self._raw = file, bytearray()
        self._values = 0
        self.position = 0

    def take(self, nbytes: int) -> int:
        """Where in the buffer the next `nbytes` begin."""
        start, file = self.position, self._file
        self.position += nbytes
        if self.position > (held := len(self._raw)):
            if self.position > file.nbytes:
                raise truncated(file, f"its header runs to byte {self.position:,}, and it has {file.nbytes:,}")
            limits.enforce(self.position, limits.HEADER_NBYTES, "the size of its header", file)
            self._raw += file.read(held, min(file.nbytes, self.position + _READ_NBYTES) - held)
        return start

    def number(self, form: struct.Struct) -> Any:
        return form.unpack_from(self._raw, self.take(form.size))[0]

    def text(self) -> str:
        start = self.take(self.number(_U64))
        return self._raw[start : self.position].decode(errors="backslashreplace")

    def new_name(self, taken: dict[str, Any]) -> str:
        if (name := self.text()) in taken:
            raise corrupt(self._file, f"its header has the name {name!r:.200} twice")
        return name

    def value(self, code: int, depth: int = 0) -> Any:
        if code == gguf.GGUFValueType.FLOAT32:  # as 1e-06, and not 9.999999974752427e-07
            return float(str(np.float32(self.number(_SCALARS[code]))))
        if code in _SCALARS:
            return self.number(_SCALARS[code])
        if code == gguf.GGUFValueType.STRING:
            return self.text()
        if code != gguf.GGUFValueType.ARRAY:
            raise corrupt(self._file, f"its metadata has a value of type {code:,}, which GGUF does not have")
        limits.enforce(depth, _MOST_NESTING, "the nesting of its metadata", self._file)
        return self._array(self.number(_U32), self.number(_U64), depth + 1)

    def _array(self, code: int, count: int, depth: int) -> Any:
        self._values += count
        limits.enforce(self._values, limits.JSON_VALUES, "the number of values in its metadata", self._file)
        if count <= _MOST_LISTED:
            return [self.value(code, depth) for _ in range(count)]
        start = self.position
        if code in _SCALARS:
            self.take(count * _SCALARS[code].size)
        elif code == gguf.GGUFValueType.STRING:
            for _ in range(count):
                self.take(self.number(_U64))
        else:
            for _ in range(count):
                self.value(code, depth)
        return f"{count:,} values, with SHA-256 {hashlib.sha256(self._raw[start : self.position]).hexdigest()[:16]}"
