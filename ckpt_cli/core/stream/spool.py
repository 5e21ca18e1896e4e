"""Temporary local copies of remote data that is read many times over, as a large transposed tensor is."""

from __future__ import annotations

import tempfile
import threading
from collections import OrderedDict
from collections.abc import Sequence

from ckpt_cli.core.data.pieces import Batch, Data
from ckpt_cli.core.io import system

_BLOCK_NBYTES = 64 << 20
_READ_NBYTES = 16 << 20
_MOST_BLOCKS = 64


class _Block:
    """Its file goes when the last thread has let go of it."""

    def __init__(self, data: Data) -> None:
        self.data, self.lock, self.is_filled = data, threading.Lock(), False
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.descriptor = self._file.fileno()

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def fill(self, batch: Batch, waits: bool) -> None:
        if self.lock.acquire(blocking=waits):
            try:
                data, size = self.data, self.data.dtype.itemsize
                for start in range(0, 0 if self.is_filled else data.numel, _READ_NBYTES // size):
                    part = data.slice(start, min(start + _READ_NBYTES // size, data.numel))
                    system.write_at(self.descriptor, batch.read_now(part), start * size)
                self.is_filled = True
            finally:
                self.lock.release()


class Spool:
    def __init__(self) -> None:
        self._blocks: OrderedDict[tuple[Data, int], _Block] = OrderedDict()
        self._lock = threading.Lock()
        self._has_room = True

    def copy_of(self, data: Data, start: int, stop: int, batch: Batch) -> Data:
        """Stands for `data` between `start` and `stop`. It is `data` itself if no copy can be made."""
        step = _BLOCK_NBYTES // data.dtype.itemsize
        numbers = range(start // step, -(-stop // step))
        if len(numbers) > _MOST_BLOCKS or not self._has_room:
            return data
        try:
            blocks = [self._block(data, number, step) for number in numbers]
            for waits in (False, True):  # first those that no other thread is fetching
                for block in blocks:
                    block.fill(batch, waits)
        except OSError:
            self._has_room = False
            self.clear()
            return data
        return _Spooled(data, blocks, numbers[0])

    def clear(self) -> None:
        with self._lock:
            self._blocks.clear()

    def _block(self, data: Data, number: int, step: int) -> _Block:
        with self._lock:
            block = self._blocks.pop((data, number), None)
            block = block or _Block(data.slice(number * step, min((number + 1) * step, data.numel)))
            self._blocks[data, number] = block
            if len(self._blocks) > _MOST_BLOCKS:
                self._blocks.popitem(last=False)
            return block


class _Spooled(Data):
    __slots__ = ("_blocks", "_first")

    def __init__(self, data: Data, blocks: Sequence[_Block], first: int) -> None:
        self.dtype, self.numel, self._blocks, self._first = data.dtype, data.numel, blocks, first

    def request(self, start: int, stop: int, out: memoryview, batch: Batch) -> None:
        done = 0
        while done < len(out):
            number, within = divmod(start * self.dtype.itemsize + done, _BLOCK_NBYTES)
            block, part = self._blocks[number - self._first], out[done : done + _BLOCK_NBYTES - within]
            count = system.read_at(block.descriptor, part, within)
            assert count == len(part)
            done += count
