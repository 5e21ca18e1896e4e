"""The two records that `.metadata` has for every chunk, read as phrases into small tuples.

A record that is spelled in any other way, such as across the end of a frame, stays an `Instance`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from ckpt_cli.core.containers.nodes import Global, Size
from ckpt_cli.core.containers.phrases import COUNT, GET, SHAPE, SIZE, UNBUILT, Phrase, compiled, operand
from ckpt_cli.core.data.tiles import Shape

_CHUNK_CLASS = Global("torch.distributed.checkpoint.metadata", "ChunkStorageMetadata")
_INDEX_CLASS = Global("torch.distributed.checkpoint.metadata", "MetadataIndex")
_PARTS = {
    b"get": GET,
    b"count": COUNT,
    b"new": GET + rb"\)\x81\x94\}\x94\(",
    b"size": rb"%b(?:%b\x94?\x85\x94R\x94)?" % (GET, SHAPE),
    b"text": rb"(?:%b|\x8c.[^\x94]{0,255}\x94)" % GET,
}
# ChunkStorageMetadata{offsets, sizes}
_CHUNK = rb"%(new)b%(get)b%(size)b%(get)b%(size)bub" % _PARTS
# MetadataIndex{fqn, index, offset}, then _StorageInfo{relative_path, offset, length, transform_descriptors}.
# Cut into stretches that come up again and again, so that each is worked out once.
_PLACE = (
    rb"(%(new)b%(get)b%(text)b)(%(get)b(?:%(count)b|N)%(get)b%(size)bub)"
    rb"(%(new)b%(get)b%(text)b%(get)b)(%(count)b)(%(get)b%(count)b(?:%(get)bN)?ub)"
) % _PARTS
_INSTRUCTION = rb"%(get)b|%(count)b|\x8c.[^\x94]*|." % _PARTS
_LONGEST_RUN = 1000  # then the instructions are counted against their limit
_MOST_STRETCHES = 1 << 15


class Chunk(NamedTuple):
    corner: Shape
    size: Shape


class Index(tuple[str, Shape]):
    """An item's name, and the corner of one of its chunks."""

    __slots__ = ()


class ChunkPlace(tuple[str, int, int]):
    """A file's name, an offset and a length."""

    __slots__ = ()


_Stretch = tuple[Any, list[Any], int]
"""What it means, what it adds to the memo, and its number of instructions."""


def record_phrases(data: bytes, memo: list[Any]) -> Mapping[Global, Phrase]:
    def reader(meaning: Callable[[list[Any]], Any]) -> Callable[[bytes], _Stretch | None]:
        return lru_cache(_MOST_STRETCHES)(lambda spelled: _stretch(spelled, memo, meaning))

    chunk_in, name_in, corner_in, file_in, length_in = map(reader, (_chunk, _name, _corner, _file, _length))

    def chunks(position: int, stack: list[Any]) -> tuple[int, int] | None:
        match, operations = compiled(_CHUNK).match, 0
        for _ in range(_LONGEST_RUN):
            if (found := match(data, position)) is None or (chunk := chunk_in(found[0])) is None:
                break
            stack.append(chunk[0])
            memo.extend(chunk[1])
            position, operations = found.end(), operations + chunk[2]
        return (position, operations) if operations else None

    def places(position: int, stack: list[Any]) -> tuple[int, int] | None:
        match, operations = compiled(_PLACE).match, 0
        for _ in range(_LONGEST_RUN):
            if (found := match(data, position)) is None:
                break
            first, second, third, offset, last = found.groups()
            name, corner, file, length = name_in(first), corner_in(second), file_in(third), length_in(last)
            if name is None or corner is None or file is None or length is None:
                break
            stack += Index((name[0], corner[0])), ChunkPlace((file[0], operand(offset), length[0]))
            memo.extend(name[1] + corner[1] + file[1])
            position, operations = found.end(), operations + name[2] + corner[2] + file[2] + 1 + length[2]
        return (position, operations) if operations else None

    return {_CHUNK_CLASS: chunks, _INDEX_CLASS: places}


def _stretch(spelled: bytes, memo: list[Any], meaning: Callable[[list[Any]], Any]) -> _Stretch | None:
    """The patterns have settled the structure. What is left is the row of classes, field names and values."""
    instructions = compiled(_INSTRUCTION).findall(spelled)
    row: list[Any] = []
    # `made` is what a MEMOIZE after this instruction would store. Only texts and sizes are built.
    memoized, fetched_at, made = [], 0, UNBUILT
    for instruction in instructions:
        op, last, made = instruction[:1], made, UNBUILT
        if op == b"\x94":  # MEMOIZE
            memoized.append(last)
        elif op in b"hj":  # BINGET, LONG_BINGET
            if (index := operand(instruction)) >= len(memo):
                return None
            fetched_at = len(row)
            row.append(memo[index])
        elif op in b"KMJ\x8a":  # the integers
            row.append(operand(instruction))
        elif op == b"N":  # NONE
            row.append(None)
        elif op == b"\x8c":  # SHORT_BINUNICODE
            if len(instruction) != 2 + instruction[1] or not instruction[2:].isascii():
                return None
            row.append(made := instruction[2:].decode())
        elif op == b"R":  # REDUCE, of the class that was fetched last
            if row[fetched_at] != SIZE:
                return None
            row[fetched_at:] = [made := Size(row[fetched_at + 1 :])]
    meant = meaning(row)
    if type(meant) is Chunk:
        memoized[0] = meant  # Megatron also saves each rank's plan, which fetches its chunks again
    return None if meant is None else (meant, memoized, len(instructions))


def _is_shape(value: Any) -> bool:
    """A size that was fetched may hold any integers."""
    return type(value) is Size and all(0 <= size < 2**63 for size in value)


def _chunk(row: list[Any]) -> Chunk | None:
    match row:
        case [maker, "offsets", corner, "sizes", size] if maker == _CHUNK_CLASS and all(map(_is_shape, row[2::2])):
            return Chunk(tuple(corner), tuple(size))
    return None


def _name(row: list[Any]) -> str | None:
    return row[2] if row[:2] == [_INDEX_CLASS, "fqn"] and type(row[2]) is str else None


def _corner(row: list[Any]) -> Shape | None:
    return tuple(row[3]) if row[::2] == ["index", "offset"] and _is_shape(row[3]) else None


def _file(row: list[Any]) -> str | None:
    match row:
        case [Global(), "relative_path", str(name), "offset"]:
            return name
    return None


def _length(row: list[Any]) -> int | None:
    return int(row[1]) if row[::2] in (["length"], ["length", "transform_descriptors"]) else None
