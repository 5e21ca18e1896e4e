"""The numbers that quantized codes stand for, worked out in the same steps as each scheme's own library takes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ckpt_cli.core.data.computed import cast, requested
from ckpt_cli.core.data.pieces import Batch, Data
from ckpt_cli.core.dtypes import BFLOAT16, FLOAT32, UINT8, DType

if TYPE_CHECKING:
    from ckpt_cli.core.data.casts import Array

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E8M0_BIAS, _E8M0_NAN = 127, 255
_MXFP4_BLOCK = 32
_MXFP4_SPREAD = 128  # each window reads all the codes of its expert, so windows should be few


@dataclass(frozen=True)
class BlockGrid:
    """Matrices of `rows` by `columns`, end to end, each cut into blocks. Those at its far edges may be smaller.

    A band is one row of blocks. Bands and rows are counted over all the matrices.
    """

    rows: int
    columns: int
    block_rows: int
    block_columns: int

    @property
    def bands(self) -> int:
        """In each matrix."""
        return -(-self.rows // self.block_rows)

    @property
    def blocks_in_band(self) -> int:
        return -(-self.columns // self.block_columns)

    def band_of(self, row: int) -> int:
        matrix, within = divmod(row, self.rows)
        return matrix * self.bands + within // self.block_rows

    def first_row(self, band: int) -> int:
        matrix, within = divmod(band, self.bands)
        return matrix * self.rows + within * self.block_rows

    def runs(self, first: int, last: int) -> Iterator[tuple[slice, slice]]:
        """Cuts these rows into runs that one numpy call can scale: their rows from `first`, and their bands."""
        origin = self.band_of(first)
        if self.block_rows == 1:
            yield slice(0, last - first), slice(0, last - first)
            return
        for band in range(origin, self.band_of(last - 1) + 1):
            low, high = max(first, self.first_row(band)), min(last, self.first_row(band + 1))
            yield slice(low - first, high - first), slice(band - origin, band - origin + 1)

    def for_columns(self, scales: Array) -> Array:
        """The scales of some bands, in a shape that broadcasts over their rows."""
        if self.blocks_in_band == 1:
            return scales
        return scales.repeat(self.block_columns, axis=1)[:, : self.columns]


class ScaledCodes(Data):
    """Each 8-bit code times the scale of its block, and then times `factor`, in float32."""

    __slots__ = ("codes", "factor", "grid", "scales")

    def __init__(self, codes: Data, scales: Data, grid: BlockGrid, factor: float = 1.0) -> None:
        self.codes, self.scales, self.grid, self.factor = codes, scales, grid, factor
        self.dtype, self.numel = FLOAT32, codes.numel

    @property
    def spread(self) -> int:
        return self.codes.spread

    def request(self, start: int, stop: int, out: memoryview, batch: Batch) -> None:
        if start == stop:
            return
        grid, width = self.grid, self.grid.columns
        first_band, last_band = grid.band_of(start // width), grid.band_of((stop - 1) // width) + 1
        codes = requested(self.codes, start, stop, batch)
        scales = requested(self.scales, first_band * grid.blocks_in_band, last_band * grid.blocks_in_band, batch)
        batch.then(lambda: self._compute(start, codes, scales, out))

    def _compute(self, start: int, codes: memoryview, raw_scales: memoryview, out: memoryview) -> None:
        import numpy as np

        from ckpt_cli.core.data.casts import cast_into

        cast_into(codes, self.codes.dtype, out, FLOAT32)
        values, grid, width = np.frombuffer(out, np.float32), self.grid, self.grid.columns
        scales = _scales_in(raw_scales, self.scales.dtype).reshape(-1, grid.blocks_in_band)
        origin = grid.band_of(start // width)
        with np.errstate(all="ignore"):
            for row, column, box in _boxes(values, start, width):
                own = scales[grid.band_of(row) - origin :]
                for rows, bands in grid.runs(row, row + len(box)):
                    factors = grid.for_columns(own[bands])
                    box[rows] *= factors if grid.blocks_in_band == 1 else factors[:, column : column + box.shape[1]]
            if self.factor != 1:
                values *= np.float32(self.factor)


def _boxes(values: Array, start: int, width: int) -> Iterator[tuple[int, int, Array]]:
    """The end of a row, whole rows, and the start of a row: each with the row and column of its corner."""
    while len(values):
        row, column = divmod(start, width)
        if column or len(values) < width:
            shape = 1, min(width - column, len(values))
        else:
            shape = len(values) // width, width
        numel = shape[0] * shape[1]
        yield row, column, values[:numel].reshape(shape)
        values, start = values[numel:], start + numel


def _scales_in(raw: memoryview, dtype: DType) -> Array:
    """As float32. Bytes are exponents."""
    import numpy as np

    from ckpt_cli.core.data.casts import as_numbers

    if dtype is not UINT8:
        return as_numbers(raw, dtype).astype(np.float32, copy=False)
    powers = np.full(_E8M0_NAN + 1, np.nan, np.float32)
    powers[:_E8M0_NAN] = np.exp2(np.arange(_E8M0_NAN) - _E8M0_BIAS)
    scales: Array = powers.take(np.frombuffer(raw, np.uint8))
    return scales


@dataclass(frozen=True)
class NestedScales:
    """bitsandbytes' scales of scales."""

    table: Data
    absmax: Data
    block: int
    offset: float
    dtype: DType
    """What each step is rounded to. It is bfloat16 once a layer has run for inference on some CPUs."""


@dataclass(eq=False)
class FourBitCodes(Data):
    """bitsandbytes' NF4 and FP4: an entry of `table` times its block's `absmax`, rounded to `dtype`."""

    codes: Data
    """Two to a byte, the first in the high half. The bytes may be packed into any dtype."""
    table: Data
    absmax: Data
    nested: NestedScales | None
    block: int
    state: Data
    """The record that these settings came from. It is read again, so that its checksum is compared too."""
    numel: int
    dtype: DType

    def request(self, start: int, stop: int, out: memoryview, batch: Batch) -> None:
        if start == stop:
            return
        first, last = start // self.block, -(-stop // self.block)
        per_element = 2 * self.codes.dtype.itemsize
        low, high = first * self.block // per_element, min(self.codes.numel, -(-last * self.block // per_element))
        codes = requested(self.codes, low, high, batch)
        table = requested(cast(self.table, FLOAT32), 0, self.table.numel, batch)
        absmax = self._request_absmax(first, last, batch)
        if start == 0:
            requested(self.state, 0, self.state.numel, batch)

        def compute() -> None:
            import numpy as np

            from ckpt_cli.core.data.casts import cast_into

            entries, byte = np.frombuffer(table, np.float32), np.arange(256)
            pairs = np.stack([entries[byte >> 4], entries[byte & 15]], axis=1).view(np.uint64).ravel()
            values = np.zeros((last - first, self.block), np.float32)
            packed = np.frombuffer(codes, np.uint8)
            pairs.take(packed, out=values.view(np.uint64).ravel()[: len(packed)], mode="wrap")
            with np.errstate(all="ignore"):
                values *= np.frombuffer(absmax, np.float32)[:, None]
            wanted = values.ravel()[start - first * self.block : stop - first * self.block]
            cast_into(wanted.view(np.uint8).data, FLOAT32, out, self.dtype)

        batch.then(compute)

    def _request_absmax(self, first: int, last: int, batch: Batch) -> memoryview:
        nested = self.nested
        if nested is None:
            return requested(cast(self.absmax, FLOAT32), first, last, batch)
        low, high = first // nested.block, -(-last // nested.block)
        codes, out = requested(self.absmax, first, last, batch), batch.scratch(4 * (last - first))
        table = requested(cast(nested.table, FLOAT32), 0, nested.table.numel, batch)
        scales = requested(cast(nested.absmax, FLOAT32), low, high, batch)
        narrow = batch.scratch(nested.dtype.itemsize * (last - first))

        def round_step() -> None:
            from ckpt_cli.core.data.casts import cast_into

            if nested.dtype is not FLOAT32:
                cast_into(out, FLOAT32, narrow, nested.dtype)
                cast_into(narrow, nested.dtype, out, FLOAT32)

        def compute() -> None:
            import numpy as np

            absmax = np.frombuffer(out, np.float32)
            np.frombuffer(table, np.float32).take(np.frombuffer(codes, np.uint8), out=absmax)
            with np.errstate(all="ignore"):
                absmax *= np.frombuffer(scales, np.float32)[np.arange(first, last) // nested.block - low]
                round_step()
                absmax += np.float32(nested.offset)
                round_step()

        batch.then(compute)
        return out


class Mxfp4Experts(Data):
    """gpt-oss's experts, as `[experts, inputs, outputs]`. Their codes lie with the outputs first.

    A block is 32 inputs, two to a byte with the first in the low half, and one exponent. bfloat16 holds each exactly.
    """

    __slots__ = ("codes", "inputs", "outputs", "scales")

    def __init__(self, codes: Data, scales: Data, inputs: int, outputs: int) -> None:
        self.codes, self.scales, self.inputs, self.outputs = codes, scales, inputs, outputs
        self.dtype, self.numel = BFLOAT16, 2 * codes.numel

    @property
    def spread(self) -> int:
        return _MXFP4_SPREAD

    def request(self, start: int, stop: int, out: memoryview, batch: Batch) -> None:
        size = self.inputs * self.outputs
        position = start
        while position < stop:
            expert, within = divmod(position, size)
            end = min(stop, (expert + 1) * size)
            self._request_of(expert, within, out[2 * (position - start) : 2 * (end - start)], batch)
            position = end

    def _request_of(self, expert: int, start: int, out: memoryview, batch: Batch) -> None:
        def of_expert(data: Data) -> memoryview:
            numel = data.numel * self.inputs * self.outputs // self.numel
            first, last = expert * numel, (expert + 1) * numel
            return requested(batch.for_rereading(data, first, last), first, last, batch)

        raw_codes, raw_scales = of_expert(self.codes), of_expert(self.scales)

        def compute() -> None:
            import numpy as np

            from ckpt_cli.core.data.casts import cast_into

            codes = np.frombuffer(raw_codes, np.uint8).reshape(self.outputs, -1, _MXFP4_BLOCK // 2)
            exponents = np.frombuffer(raw_scales, np.uint8).reshape(self.outputs, -1)
            entries = np.array([*_E2M1, *(-each for each in _E2M1)], np.float32)
            values = np.empty((_MXFP4_BLOCK, self.outputs), np.float32)
            stop = start + len(out) // 2
            for block in range(start // values.size, -(-stop // values.size)):
                packed = np.ascontiguousarray(codes[:, block].T)
                values[0::2], values[1::2] = entries.take(packed & 15), entries.take(packed >> 4)
                with np.errstate(all="ignore"):
                    values *= _scales_in(np.ascontiguousarray(exponents[:, block]).data, UINT8)
                origin = block * values.size
                low, high = max(start, origin), min(stop, origin + values.size)
                wanted = values.ravel()[low - origin : high - origin].view(np.uint8).data
                cast_into(wanted, FLOAT32, out[2 * (low - start) : 2 * (high - start)], BFLOAT16)

        batch.then(compute)
