"""Flat runs of elements, and the ways in which checkpoints string them together."""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Protocol

from ckpt_cli.core.data.blob import Blob
from ckpt_cli.core.dtypes import UINT8, DType

# Dealing copies every byte once more, which pays only where it saves many small pieces.
_LEAST_DEALT_RANKS = 4
_WIDEST_DEALT_NBYTES = 64 << 10


class Batch(Protocol):
    """Collects reads so that neighbours can be merged. Steps run after all reads, in the order given."""

    def fetch(self, blob: Blob, offset: int, out: memoryview) -> None: ...

    def fetch_striped(self, data: Stripes, out: memoryview) -> None:
        """All of `data`, together with its neighbours in the same ranks."""

    def for_rereading(self, data: Data, start: int, stop: int) -> Data:
        """What to ask instead of `data` for a range that other batches will read too."""

    def expect_overlap(self) -> None:
        """The batches for the neighbouring ranges read some of the same bytes."""

    def then(self, step: Callable[[], object]) -> None: ...

    def scratch(self, nbytes: int) -> memoryview: ...

    def read_now(self, data: Data) -> memoryview:
        """For what a request must know before it can be planned. The bytes last until the next call."""


class Data(ABC):
    """`numel` elements of one dtype, in row-major order."""

    __slots__ = ("dtype", "numel")
    dtype: DType
    numel: int

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def type_name(self) -> str:
        """Of the type in which the elements are stored, which may be a quantized one."""
        return self.dtype.name

    @property
    def spread(self) -> int:
        """Over how many places neighbouring elements are dealt out; wide data wants large batches."""
        return 1

    @property
    def fan_in(self) -> int:
        """How many elements are read for each that it gives; much of that wants small batches."""
        return 1

    @property
    def is_by_product(self) -> bool:
        """It is worked out while other data of its table is read, so it is cheapest to ask for it last."""
        return False

    @property
    def sources(self) -> Sequence[Data]:
        """The data whose elements it gives in some order. None are named where their values cannot be had back."""
        return ()

    @property
    def uncast(self) -> Data:
        """The same elements in the dtype that they had before they were cast."""
        return self

    def for_rounding(self) -> Data:
        """What to cast to 16 bits. Computed data may answer so that its own rounding does not count twice."""
        return self

    @abstractmethod
    def request(self, start: int, stop: int, out: memoryview, batch: Batch) -> None:
        """Arrange for `out` to hold elements `start` to `stop` once `batch` has run."""

    def slice(self, start: int, stop: int) -> Data:
        assert 0 <= start <= stop <= self.numel, (start, stop, self.numel)
        return self if stop - start == self.numel else self._slice(start, stop)

    def _slice(self, start: int, stop: int) -> Data:
        return _Subrange(self, start, stop)


class Piece(Data):
    """Elements that lie side by side in one file."""

    __slots__ = ("blob", "offset")

    def __init__(self, blob: Blob, offset: int, dtype: DType, numel: int) -> None:
        self.blob, self.offset, self.dtype, self.numel = blob, offset, dtype, numel

    def request(self, start: int, stop: int, out: memoryview, batch: Batch) -> None:
        batch.fetch(self.blob, self.offset + start * self.dtype.itemsize, out)

    def _slice(self, start: int, stop: int) -> Data:
        return Piece(self.blob, self.offset + start * self.dtype.itemsize, self.dtype, stop - start)


class InMemory(Data):
    __slots__ = ("content",)

    def __init__(self, content: bytes | memoryview, dtype: DType = UINT8) -> None:
        self.content, self.dtype, self.numel = content, dtype, len(content) // dtype.itemsize

    def request(self, start: int, stop: int, out: memoryview, batch: Batch) -> None:
        size = self.dtype.itemsize
        out[:] = memoryview(self.content)[start * size : stop * size]


class Zeros(Data):
    __slots__ = ()

    def __init__(self, dtype: DType, numel: int) -> None:
        self.dtype, self.numel = dtype, numel

    def request(self, start: int, stop: int, out: memoryview, batch: Batch) -> None:
        out[:] = bytes(len(out))


class _Subrange(Data):
    __slots__ = ("first", "whole")

    def __init__(self, whole: Data, start: int, stop: int) -> None:
        self.whole, self.first, self.dtype, self.numel = whole, start, whole.dtype, stop - start

    @property
    def spread(self) -> int:
        return self.whole.spread

    @property
    def sources(self) -> Sequence[Data]:
        return [self.whole]

    def request(self, start: int, stop: int, out: memoryview, batch: Batch) -> None:
        self.whole.request(self.first + start, self.first + stop, out, batch)

    def _slice(self, start: int, stop: int) -> Data:
        return _Subrange(self.whole, self.first + start, self.first + stop)


class _Chain(Data):
    __slots__ = ("_spread", "parts", "starts")

    def __init__(self, parts: Sequence[Data]) -> None:
        self.parts = parts
        self.starts = [0, *accumulate(part.numel for part in parts)]
        self.dtype, self.numel = parts[0].dtype, self.starts[-1]
        self._spread = max(part.spread for part in parts)

    @property
    def spread(self) -> int:
        return self._spread

    @property
    def sources(self) -> Sequence[Data]:
        return self.parts

    def request(self, start: int, stop: int, out: memoryview, batch: Batch) -> None:
        size, index, position = self.dtype.itemsize, bisect_right(self.starts, start) - 1, start
        while position < stop:
            first, end = self.starts[index], min(stop, self.starts[index + 1])
            target = out[(position - start) * size : (end - start) * size]
            self.parts[index].request(position - first, end - first, target, batch)
            index, position = index + 1, end


def chain(parts: Sequence[Data]) -> Data:
    """`parts`, end to end. There must be one at least, and those with elements must share a dtype."""
    filled = [part for part in parts if part.numel] or [parts[0]]
    if any(part.dtype is not filled[0].dtype for part in filled):
        raise ValueError("the pieces of one tensor have different dtypes")
    return filled[0] if len(filled) == 1 else _Chain(filled)


class Stripes(Data):
    """`width` elements from `offset` of each rank in turn, cut to `numel`: a stage 3 parameter.

    Its pieces are worked out when it is read, so the table does not grow with ranks times tensors.
    """

    __slots__ = ("offset", "ranks", "width")

    def __init__(self, ranks: Sequence[Data], offset: int, width: int, numel: int) -> None:
        self.ranks, self.offset, self.width = ranks, offset, width
        self.dtype, self.numel = ranks[0].dtype, numel

    @property
    def spread(self) -> int:
        return len(self.ranks)

    @property
    def sources(self) -> Sequence[Data]:
        return self.ranks

    def request(self, start: int, stop: int, out: memoryview, batch: Batch) -> None:
        size, width, offset, ranks = self.dtype.itemsize, self.width, self.offset, self.ranks
        position = start
        while position < stop:
            rank, within = divmod(position, width)
            count = min(width - within, stop - position)
            at = (position - start) * size
            ranks[rank].request(offset + within, offset + within + count, out[at : at + count * size], batch)
            position += count


class FlatStripes(Stripes):
    """One of many parameters that lie side by side in the same `ranks`."""

    __slots__ = ()

    def request(self, start: int, stop: int, out: memoryview, batch: Batch) -> None:
        is_narrow = self.width * self.dtype.itemsize < _WIDEST_DEALT_NBYTES and len(self.ranks) >= _LEAST_DEALT_RANKS
        if is_narrow and stop - start == self.numel > 0:
            batch.fetch_striped(self, out)
        else:
            super().request(start, stop, out, batch)


class Deferred(Data):
    """Data whose place takes a read to find, such as one chunk among a million."""

    __slots__ = ("_find", "_found")

    def __init__(self, dtype: DType, numel: int, find: Callable[[], Data]) -> None:
        self.dtype, self.numel, self._find = dtype, numel, find
        self._found: Data | None = None

    def request(self, start: int, stop: int, out: memoryview, batch: Batch) -> None:
        found = self._found or self._find()
        self._found = found if stop < self.numel else None
        found.request(start, stop, out, batch)
