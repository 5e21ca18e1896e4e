"""One tensor, or a slice of one, as a numpy array."""

from __future__ import annotations

import operator
from typing import Any

from ckpt_cli.core.data.casts import Array, as_numbers
from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.data.tiles import Shape, row_major_strides, strided
from ckpt_cli.core.stream.engine import Stream, read_into


def read_array(data: Data, shape: Shape, index: Any, verify: bool, is_remote: bool) -> Array:
    """What numpy's `[index]` would give. Without `verify`, a checksum over more than that is not compared."""
    parts = _one_for_each_dimension(index, len(shape))
    spans = [_span(part, size, dim) for dim, (part, size) in enumerate(zip(parts, shape, strict=True))]
    forwards = [span if span.step > 0 else span[::-1] for span in spans]
    steps = list(zip(forwards, row_major_strides(shape), strict=True))
    sizes = tuple(map(len, spans))
    offset = sum(span.start * stride for span, stride in steps)
    wanted = strided(data, offset, sizes, tuple(span.step * stride if len(span) > 1 else 1 for span, stride in steps))

    raw = memoryview(bytearray(wanted.nbytes))
    with Stream(remote=is_remote, bridges_gaps=False) as stream:
        read_into(stream, wanted, raw)
        if stream.crc_checker is not None and not verify:
            stream.crc_checker.hand_over()
    # Slices that ran backwards are turned round, and a dimension that a number picked from is dropped.
    turns = [
        slice(None, None, 1 if span.step > 0 else -1) if isinstance(part, slice) else 0
        for part, span in zip(parts, spans, strict=True)
    ]
    array: Array = as_numbers(raw, data.dtype).reshape(sizes)[(*turns, ...)]
    return array if array.flags.c_contiguous else array.copy()


def _one_for_each_dimension(index: Any, ndim: int) -> list[Any]:
    parts = list(index) if isinstance(index, tuple) else [index]
    at = next((at for at, part in enumerate(parts) if part is ...), len(parts))
    before, after = parts[:at], parts[at + 1 :]
    if len(before + after) > ndim:
        raise IndexError(f"the index has {len(before + after)} dimensions, and the tensor has {ndim}")
    return [*before, *[slice(None)] * (ndim - len(before + after)), *after]


def _span(part: Any, size: int, dim: int) -> range:
    if isinstance(part, slice):
        return range(size)[part]
    if isinstance(part, bool) or not hasattr(part, "__index__"):
        raise TypeError(f"an index may hold integers, slices and one ellipsis; found {type(part).__name__}")
    position = operator.index(part)
    if not -size <= position < size:
        raise IndexError(f"{position} is outside dimension {dim}, whose size is {size}")
    return range(position % size, position % size + 1)
