"""A weight plus a low-rank product, as lazy data that the engine computes window by window."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from ckpt_cli.core.data.casts import Array, aligned_empty
from ckpt_cli.core.data.computed import cast
from ckpt_cli.core.data.pieces import Batch, Data
from ckpt_cli.core.data.tiles import strided
from ckpt_cli.core.dtypes import FLOAT32

# BLAS sums in another order for another number of rows. So products are taken over blocks that are fixed in the
# tensor, and no element depends on where a window begins. Fewer rows would spend their time packing the other factor.
_BLOCK_NUMEL = 1 << 16
_LEAST_BLOCK_ROWS = 16
_READ_NUMEL = 1 << 19
_KEPT_NBYTES = 32 << 20
_LEAST_KEPT, _MOST_KEPT = 2, 32  # several files are written at once, and DoRA keeps two arrays for a weight


@dataclass(frozen=True)
class Factor:
    """A or B, seen as one `[length, rank]` matrix for each expert.

    PEFT stores A as `[experts, rank, length]` and B as `[length, rank, experts]`.
    """

    data: Data
    rank: int
    is_b: bool
    experts: int = 1

    @property
    def length(self) -> int:
        return self.data.numel // (self.rank * self.experts)

    def stored(self, expert: int, first: int, last: int) -> Data:
        """What `decoded` needs for these rows."""
        data, rank, length = cast(self.data, FLOAT32), self.rank, self.length
        if self.is_b:
            return data.slice(first * rank * self.experts, last * rank * self.experts)
        return strided(data, expert * rank * length + first, (rank, last - first), (length, 1))

    def decoded(self, raw: memoryview, expert: int) -> Array:
        values = np.frombuffer(raw, np.float32)
        if self.is_b:
            return np.ascontiguousarray(values.reshape(-1, self.rank, self.experts)[:, :, expert])
        return np.ascontiguousarray(values.reshape(self.rank, -1).T)


@dataclass(frozen=True)
class Update:
    """`scale * rows @ columns.T`. With a `magnitude`, each output of the sum is then given that length (DoRA)."""

    rows: Factor
    columns: Factor
    scale: float
    magnitude: Data | None = None

    @property
    def outputs_are_rows(self) -> bool:
        return self.rows.is_b


class ArrayCache:
    """What every window of one weight needs. Only the latest are kept, so memory does not grow with the adapter."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._arrays: OrderedDict[Hashable, Array] = OrderedDict()
        self._nbytes = 0

    def get(self, key: Hashable, make: Callable[[], Array]) -> Array:
        with self._lock:
            if key in self._arrays:
                self._arrays.move_to_end(key)
                return self._arrays[key]
        array = make()
        with self._lock:
            self._nbytes += 0 if key in self._arrays else array.nbytes
            self._arrays[key] = array
            while len(self._arrays) > (_LEAST_KEPT if self._nbytes > _KEPT_NBYTES else _MOST_KEPT):
                self._nbytes -= self._arrays.popitem(last=False)[1].nbytes
        return array

    def clear(self) -> None:
        with self._lock:
            self._arrays.clear()
            self._nbytes = 0


class _ProductBuffers(threading.local):
    def __init__(self) -> None:
        self.product = aligned_empty(_BLOCK_NUMEL, np.float32)
        self.holds: tuple[Merged, int, int] | None = None


_workspace = _ProductBuffers()


class Merged(Data):
    """`weight` with its update, in float32."""

    __slots__ = ("_block_rows", "_height", "_kept", "_lock", "_width", "update", "weight")

    def __init__(self, weight: Data, update: Update, kept: ArrayCache) -> None:
        self.weight, self.update = cast(weight, FLOAT32), update
        self.dtype, self.numel = FLOAT32, weight.numel
        self._height, self._width = update.rows.length, update.columns.length
        assert self.numel == update.rows.experts * self._height * self._width
        self._block_rows = max(_LEAST_BLOCK_ROWS, _BLOCK_NUMEL // self._width)
        self._kept, self._lock = kept, threading.RLock()

    @property
    def spread(self) -> int:
        return self.weight.spread

    def request(self, start: int, stop: int, out: memoryview, batch: Batch) -> None:
        update, width = self.update, self._width
        if update.magnitude is None:
            self._request_sum(start, stop, out, batch)
            return
        first, last = start // width, -(-stop // width)
        raw = batch.scratch(4 * (last - first) * width)
        self._request_sum(first * width, last * width, raw, batch)
        if update.outputs_are_rows:
            lengths = batch.scratch(4 * (last - first))
            cast(update.magnitude, FLOAT32).request(first, last, lengths, batch)
        else:
            stretch = self._shared("stretch", lambda: self._column_stretch(batch))

        def rescale() -> None:
            rows = np.frombuffer(raw, np.float32).reshape(-1, width)
            with np.errstate(all="ignore"):
                if update.outputs_are_rows:
                    rows *= (np.frombuffer(lengths, np.float32) / np.sqrt(np.square(rows).sum(axis=1)))[:, None]
                else:
                    rows *= stretch
            out[:] = raw[4 * (start - first * width) : 4 * (stop - first * width)]

        batch.then(rescale)

    def forget(self) -> None:
        """Drops what earlier reads left behind."""
        self._kept.clear()
        _workspace.holds = None

    def _request_sum(self, start: int, stop: int, out: memoryview, batch: Batch) -> None:
        self.weight.request(start, stop, out, batch)
        total, size = np.frombuffer(out, np.float32), self._height * self._width
        for expert in range(start // size, -(-stop // size)):
            low, high = max(start, expert * size), min(stop, (expert + 1) * size)
            self._request_addition(expert, low - expert * size, total[low - start : high - start], batch)

    def _request_addition(self, expert: int, start: int, total: Array, batch: Batch) -> None:
        """Adds to `total` the update of one expert's matrix, from its element `start` on."""
        factor, width, step = self.update.rows, self._width, self._block_rows
        stop = start + len(total)
        first, last = start // width // step * step, min(self._height, -(-stop // (width * step)) * step)
        stored = factor.stored(expert, first, last)
        raw = batch.scratch(stored.nbytes)
        stored.request(0, stored.numel, raw, batch)
        columns = self._shared(expert, lambda: self._scaled_columns(expert, batch))

        def add() -> None:
            rows = factor.decoded(raw, expert)
            with np.errstate(all="ignore"):
                for row in range(first, last, step):
                    product = self._product(expert, row, rows[row - first : row - first + step], columns)
                    low, high = max(start, row * width), min(stop, row * width + len(product))
                    total[low - start : high - start] += product[low - row * width : high - row * width]

        batch.then(add)

    def _product(self, expert: int, row: int, rows: Array, columns: Array) -> Array:
        numel, space = len(rows) * self._width, _workspace
        if len(space.product) < numel:
            space.product, space.holds = aligned_empty(numel, np.float32), None
        # A weight that is written transposed is asked for in many short runs of the same block.
        if space.holds != (self, expert, row):
            np.matmul(rows, columns, out=space.product[:numel].reshape(len(rows), -1))
            space.holds = (self, expert, row)
        return space.product[:numel]

    def _shared(self, key: Hashable, make: Callable[[], Array]) -> Array:
        with self._lock:
            return self._kept.get((self, key), make)

    def _scaled_columns(self, expert: int, batch: Batch) -> Array:
        factor = self.update.columns
        columns = np.empty((factor.rank, self._width), np.float32)
        step = max(1, _READ_NUMEL // (factor.rank * (factor.experts if factor.is_b else 1)))
        for first in range(0, self._width, step):
            last = min(self._width, first + step)
            columns[:, first:last] = factor.decoded(batch.read_now(factor.stored(expert, first, last)), expert).T
        with np.errstate(all="ignore"):
            columns *= self.update.scale
        return columns

    def _column_stretch(self, batch: Batch) -> Array:
        """A column's norm takes a pass over the whole weight, before any of it can be written."""
        update, width = self.update, self._width
        assert update.magnitude is not None
        plain = Merged(self.weight, Update(update.rows, update.columns, update.scale), self._kept)
        squares, step = np.zeros(width, np.float64), max(1, _READ_NUMEL // width) * width
        with np.errstate(all="ignore"):
            for start in range(0, self.numel, step):
                raw = batch.read_now(plain.slice(start, min(self.numel, start + step)))
                squares += np.square(np.frombuffer(raw, np.float32).reshape(-1, width)).sum(axis=0, dtype=np.float64)
            lengths = np.frombuffer(batch.read_now(cast(update.magnitude, FLOAT32)), np.float32)
            stretch: Array = (lengths / np.sqrt(squares)).astype(np.float32)
        return stretch
