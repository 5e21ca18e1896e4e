"""Runs of instructions that a large pickle repeats for every tensor, each read in one step.

A phrase begins where a known class or function is fetched from the memo. It gives what its instructions would have
given, or declines and leaves them to be read one by one. So no file is refused here that would otherwise be read.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from itertools import compress
from typing import Any

from ckpt_cli.core import limits
from ckpt_cli.core.containers.nodes import Global, Size, Storage
from ckpt_cli.core.containers.rebuild import checked_view
from ckpt_cli.core.data.tiles import Shape

Phrase = Callable[[int, list[Any]], tuple[int, int] | None]
"""From the position of the fetch and the stack, to the phrase's end and its number of instructions."""
Phrases = Callable[[bytes, list[Any]], Mapping[Global, Phrase]]
"""From a pickle and its memo. While phrases are in use, the memo is only appended to."""

UNBUILT = object()
"""In the memo, for what a phrase had no need to build. A pickle that fetches one is read again without phrases."""
SIZE = Global("torch", "Size")

GET = rb"(?:h.|j....)"
COUNT = rb"(?:K.|M..|J...[\x00-\x7f]|\x8a\x05....[\x00-\x7f])"
"""An integer that is not negative, and is below 2**39."""
SHAPE = rb"(?:%b(?:\x85|%b(?:\x86|%b\x87))|\)|\(%b{1,%d}t)" % (COUNT, COUNT, COUNT, COUNT, limits.DIMENSIONS)

_ORDERED_DICT = Global("collections", "OrderedDict")
_REBUILD_TENSOR = Global("torch._utils", "_rebuild_tensor_v2")
_PARTS = {
    b"get": GET,
    b"count": COUNT,
    b"shape": SHAPE,
    b"put": rb"(?:r(....))?",
    b"word": rb"X[\x01-\x0f]\0\0\0[0-9a-f:pu]{1,15}|" + GET,  # a storage's key, or a device such as `cuda:0`
}
# _rebuild_tensor_v2(persistent(("storage", class, key, device, numel)), offset, size, stride, grad, OrderedDict())
_TENSOR = (
    rb"%(get)b\(\((%(get)b)(%(get)b)(%(word)b)%(put)b(%(word)b)%(put)b(%(count)b)t%(put)bQ"
    rb"(%(count)b)(%(shape)b)%(put)b(%(shape)b)%(put)b([\x88\x89])(%(get)b)\)R%(put)bt%(put)bR%(put)b"
) % _PARTS
_TENSOR_OPERATIONS = 17  # beside those of its shapes, and the puts
# torch.Size(shape)
_SIZE = rb"%(get)b(%(shape)b)%(put)b\x85%(put)bR%(put)b" % _PARTS
_SIZE_OPERATIONS = 3
_INDICES = [struct.Struct(f"<{count}I").pack for count in range(9)]
_Form = tuple[Global, str, Shape, Shape, int]
"""What many tensors have in common: their storage's class, device, shape, strides and number of instructions."""
_LEAST_NBYTES = 2048  # a smaller pickle has no long puts, and is not worth compiling a pattern for


@cache
def compiled(pattern: bytes) -> re.Pattern[bytes]:
    return re.compile(pattern, re.DOTALL)


def operand(instruction: bytes) -> int:
    """Of a `GET` or a `COUNT`."""
    return int.from_bytes(instruction[2 if instruction[0] == 0x8A else 1 :], "little")


_usual_operand = lru_cache(1024)(operand)


@lru_cache(1024)
def _shape(spelled: bytes) -> tuple[Shape, int]:
    """With its number of instructions."""
    shape = tuple(map(operand, compiled(COUNT).findall(spelled)))
    return shape, len(shape) + 1 + spelled.startswith(b"(")


def torch_phrases(persistent: Callable[[Any], Any], data: bytes, memo: list[Any]) -> Mapping[Global, Phrase]:
    """For tensors and sizes, as `torch.save` and we spell them. `persistent` may be asked twice for one storage."""
    if len(data) < _LEAST_NBYTES:
        return {}
    match_tensor, match_size = compiled(_TENSOR).match, compiled(_SIZE).match

    def count_of(puts: tuple[bytes, ...]) -> int | None:
        """None unless they fill the memo's next places, in order."""
        spelled, first = b"".join(puts), len(memo)
        count = len(spelled) >> 2
        return count if spelled == _INDICES[count](*range(first, first + count)) else None

    def text(instruction: bytes) -> Any:
        if instruction[0] == 0x58:  # BINUNICODE
            return instruction[5:].decode() if len(instruction) == 5 + instruction[1] else None
        return memo[index] if (index := _usual_operand(instruction)) < len(memo) else None

    @lru_cache(1024)
    def form_of(label: bytes, kind: bytes, device: bytes, size: bytes, stride: bytes, hooks: bytes) -> _Form | None:
        said, storage_class, place, maker = map(text, (label, kind, device, hooks))
        if said != "storage" or type(storage_class) is not Global or type(place) is not str or maker != _ORDERED_DICT:
            return None
        (shape, in_shape), (strides, in_strides) = _shape(size), _shape(stride)
        return storage_class, place, shape, strides, _TENSOR_OPERATIONS + in_shape + in_strides

    def tensor(position: int, stack: list[Any]) -> tuple[int, int] | None:
        if (found := match_tensor(data, position)) is None:
            return None
        label, kind, key, p1, device, p2, numel, p3, offset, size, p4, stride, p5, grad, hooks, p6, p7, p8 = (
            found.groups(b"")
        )
        puts = p1, p2, p3, p4, p5, p6, p7, p8
        form, count, name = form_of(label, kind, device, size, stride, hooks), count_of(puts), text(key)
        if form is None or count is None or type(name) is not str:
            return None
        storage_class, place, shape, strides, operations = form
        storage = persistent(("storage", storage_class, name, place, _usual_operand(numel)))
        if type(storage) is not Storage:
            return None
        view = checked_view(storage, storage.data, _usual_operand(offset), shape, strides, grad == b"\x88")
        # In the order of the puts. The storage's reference, the hooks and the arguments are not built.
        memo.extend(compress((name, place, UNBUILT, shape, strides, UNBUILT, UNBUILT, view), puts))
        stack.append(view)
        return found.end(), operations + count

    def size(position: int, stack: list[Any]) -> tuple[int, int] | None:
        if (found := match_size(data, position)) is None:
            return None
        groups = found.groups(b"")
        if (count := count_of(groups[1:])) is None:
            return None
        shape, in_shape = _shape(groups[0])
        stack.append(Size(shape))  # not a shared one, which would show in the bytes that are written back
        memo.extend(compress((shape, UNBUILT, stack[-1]), groups[1:]))
        return found.end(), _SIZE_OPERATIONS + in_shape + count

    return {_REBUILD_TENSOR: tensor, SIZE: size}
