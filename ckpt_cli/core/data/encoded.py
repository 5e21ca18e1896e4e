"""A matrix as FP8 codes and scales, which the engine computes window by window.

In float32, a block's scale is its largest magnitude over 448, and a code is a value over that scale, rounded to nearest
even. Neither depends on where a window begins.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from ckpt_cli.core.data.casts import Array, aligned_empty, cast_into
from ckpt_cli.core.data.computed import cast, requested
from ckpt_cli.core.data.decoded import BlockGrid
from ckpt_cli.core.data.kernels import narrow, widen
from ckpt_cli.core.data.pieces import Batch, Data
from ckpt_cli.core.dtypes import FLOAT8_E4M3, FLOAT32

_LARGEST_CODE = np.float32(448)
_LEAST_SCALE = np.finfo(np.float32).smallest_normal
_STEP_NUMEL = 1 << 18  # its float32 copies stay in the cache, and a shorter step hands over the GIL too often
_READ_NUMEL = 1 << 19
# A window also reads the rest of the bands that it begins and ends in, so it should be a few bands long.
_SPREAD, _FAN_IN = 128, 2


class _StepBuffers(threading.local):
    def __init__(self) -> None:
        self.floats = aligned_empty(0, np.float32)

    def shaped(self, rows: int, columns: int) -> Array:
        """Two float32 arrays of that shape."""
        if len(self.floats) < 2 * rows * columns:
            self.floats = aligned_empty(2 * max(rows * columns, _STEP_NUMEL), np.float32)
        return self.floats[: 2 * rows * columns].reshape(2, rows, columns)


_buffers = _StepBuffers()


class Fp8Matrix:
    """What the codes and the scales of one matrix share. A scale that either has worked out is kept for the other."""

    def __init__(self, source: Data, grid: BlockGrid) -> None:
        self.source, self.grid = source if source.dtype.itemsize in (2, 4) else cast(source, FLOAT32), grid
        self._scales: tuple[Array, Array] | None = None
        self._squared_error = self._squared_norm = 0.0
        self._lock = threading.Lock()

    @property
    def relative_error(self) -> float | None:
        """The norm of the rounding error over that of the values, in the rows that have been coded."""
        is_known = 0 < self._squared_norm < math.inf
        return math.sqrt(self._squared_error / self._squared_norm) if is_known else None

    def scales(self) -> tuple[Array, Array]:
        """A row of scales for each band, and whether it is known yet."""
        with self._lock:
            if self._scales is None:
                bands = self.source.numel // (self.grid.rows * self.grid.columns) * self.grid.bands
                self._scales = np.empty((bands, self.grid.blocks_in_band), np.float32), np.zeros(bands, np.bool_)
            return self._scales

    def forget_scales(self) -> None:
        """They are worked out again if they are asked for. So memory does not grow with the model."""
        self._scales = None

    def scales_of(self, raw: memoryview, first: int) -> Array:
        """`raw` holds whole bands, from the row `first` on."""
        grid, dtype = self.grid, self.source.dtype
        bits = np.frombuffer(raw, f"u{dtype.itemsize}").reshape(-1, grid.columns)
        if grid.block_rows == 1:
            largest = _largest_magnitudes(bits, axis=1)[:, None]
        else:
            columns = np.stack([_largest_magnitudes(bits[rows], 0) for rows, _ in grid.runs(first, first + len(bits))])
            largest = np.maximum.reduceat(columns, np.arange(0, grid.columns, grid.block_columns), axis=1)
        scales = np.empty(largest.shape, np.float32)
        cast_into(_bytes_of(largest), dtype, _bytes_of(scales), FLOAT32)
        with np.errstate(all="ignore"):
            return np.where(scales == 0, np.float32(1), np.maximum(scales / _LARGEST_CODE, _LEAST_SCALE))

    def encode(self, raw: memoryview, factors: Array, codes: Array, is_counted: bool) -> None:
        """Fills `codes` from the same number of whole rows in `raw`."""
        widened, work = _buffers.shaped(*codes.shape)
        if self.source.dtype is FLOAT32:
            values = np.frombuffer(raw, np.float32).reshape(codes.shape)
        else:
            cast_into(raw, self.source.dtype, _bytes_of(values := widened), FLOAT32)
        np.divide(values, factors, out=work)
        narrow(work, codes, FLOAT8_E4M3)
        if is_counted:
            widen(codes, FLOAT8_E4M3, work)
            work *= factors
            work -= values
            # numkong's sums would hold the GIL.
            error, norm = (float(each.ravel().dot(each.ravel())) for each in (work, values))
            with self._lock:
                self._squared_error += error
                self._squared_norm += norm


def _largest_magnitudes(bits: Array, axis: int) -> Array:
    """Floats of one sign are ordered as their bits are, with NaN last. So two passes that store nothing find it."""
    magnitude = (1 << 8 * bits.itemsize - 1) - 1
    positive, negative = bits.view(f"i{bits.itemsize}").max(axis).view(bits.dtype), bits.max(axis)
    largest: Array = np.maximum(positive & magnitude, negative & magnitude)
    return largest


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


class Fp8Codes(Data):
    __slots__ = ("matrix",)

    def __init__(self, matrix: Fp8Matrix) -> None:
        self.matrix, self.dtype, self.numel = matrix, FLOAT8_E4M3, matrix.source.numel

    @property
    def spread(self) -> int:
        return max(_SPREAD, self.matrix.source.spread)

    @property
    def fan_in(self) -> int:
        return _FAN_IN * self.matrix.source.fan_in

    def request(self, start: int, stop: int, out: memoryview, batch: Batch) -> None:
        if start == stop:
            return
        matrix, grid, width = self.matrix, self.matrix.grid, self.matrix.grid.columns
        first, last = start // width, -(-stop // width)
        origin, end = grid.band_of(first), grid.band_of(last - 1) + 1
        scales, is_known = matrix.scales()
        unknown = origin + np.flatnonzero(~is_known[origin:end])
        bands = slice(int(unknown[0]), int(unknown[-1]) + 1) if len(unknown) else None
        low, high = first, last
        if bands is not None:
            low, high = min(first, grid.first_row(bands.start)), max(last, grid.first_row(bands.stop))
        batch.expect_overlap()
        raw, row_nbytes = (
            requested(matrix.source, low * width, high * width, batch),
            width * matrix.source.dtype.itemsize,
        )

        def rows(begin: int, finish: int) -> memoryview:
            return raw[(begin - low) * row_nbytes : (finish - low) * row_nbytes]

        def compute() -> None:
            if bands is not None:
                top = grid.first_row(bands.start)
                scales[bands] = matrix.scales_of(rows(top, grid.first_row(bands.stop)), top)
                is_known[bands] = True
            codes = np.frombuffer(out, np.uint8)
            with np.errstate(all="ignore"):
                for begin, finish, factors in _steps(grid, start, stop, scales):
                    left, right = begin * width, finish * width
                    if start <= left and right <= stop:
                        target = codes[left - start : right - start].reshape(-1, width)
                        matrix.encode(rows(begin, finish), factors, target, is_counted=True)
                    else:  # a row that two windows share counts for the one that has its beginning
                        row = np.empty((1, width), np.uint8)
                        matrix.encode(rows(begin, finish), factors, row, is_counted=start <= left)
                        codes[max(left - start, 0) : right - start] = row[0, max(start - left, 0) : stop - left]

        batch.then(compute)


def _steps(grid: BlockGrid, start: int, stop: int, scales: Array) -> Iterator[tuple[int, int, Array]]:
    """Ranges of the rows that these elements touch, each with its scales. A partial row is a range by itself."""
    width, step = grid.columns, max(1, _STEP_NUMEL // grid.columns)
    first, last = start // width, -(-stop // width)
    for run, _ in grid.runs(first, last):
        top, bottom = first + run.start, first + run.stop
        cuts = {
            *range(top, bottom, step),
            bottom,
            *(row for row in (-(-start // width), stop // width) if top < row < bottom),
        }
        band = grid.for_columns(scales[grid.band_of(top)][None])
        for begin, finish in pairwise(sorted(cuts)):
            yield begin, finish, grid.for_columns(scales[begin:finish]) if grid.block_rows == 1 else band


class Fp8Scales(Data):
    __slots__ = ("matrix",)

    def __init__(self, matrix: Fp8Matrix) -> None:
        grid = matrix.grid
        self.matrix, self.dtype = matrix, FLOAT32
        self.numel = grid.band_of(matrix.source.numel // grid.columns) * grid.blocks_in_band

    @property
    def is_by_product(self) -> bool:
        return True

    def request(self, start: int, stop: int, out: memoryview, batch: Batch) -> None:
        matrix, grid = self.matrix, self.matrix.grid
        scales, is_known = matrix.scales()
        last, step = -(-stop // grid.blocks_in_band), max(1, _READ_NUMEL // (grid.block_rows * grid.columns))
        for first in range(start // grid.blocks_in_band, last, step):
            bands = slice(first, min(last, first + step))
            if not is_known[bands].all():
                top, bottom = grid.first_row(bands.start), grid.first_row(bands.stop)
                raw = batch.read_now(matrix.source.slice(top * grid.columns, bottom * grid.columns))
                scales[bands] = matrix.scales_of(raw, top)
                is_known[bands] = True
        out[:] = _bytes_of(scales.ravel()[start:stop])
        if stop == self.numel:
            matrix.forget_scales()
