"""ggml's quantized types. A run of blocks is bytes, and `GgmlNumbers` is the float32 values that it stands for."""

from __future__ import annotations

from dataclasses import dataclass

from ckpt_cli.core.data.computed import cast
from ckpt_cli.core.data.pieces import Batch, Data
from ckpt_cli.core.dtypes import FLOAT32, UINT8


@dataclass(frozen=True)
class BlockType:
    name: str
    """As llama.cpp spells it, such as `Q8_0`."""
    numel: int
    nbytes: int


Q8_0 = BlockType("Q8_0", 32, 34)


class GgmlNumbers(Data):
    __slots__ = ("block_type", "blocks")

    def __init__(self, blocks: Data, block_type: BlockType) -> None:
        self.blocks, self.block_type = blocks, block_type
        self.dtype, self.numel = FLOAT32, blocks.numel // block_type.nbytes * block_type.numel

    @property
    def type_name(self) -> str:
        return self.block_type.name.lower()

    @property
    def spread(self) -> int:
        return self.blocks.spread

    def request(self, start: int, stop: int, out: memoryview, batch: Batch) -> None:
        from ckpt_cli.core.data.ggml_kernels import dequantized

        kind = self.block_type
        first, last = start // kind.numel, -(-stop // kind.numel)
        raw = batch.scratch((last - first) * kind.nbytes)
        self.blocks.request(first * kind.nbytes, last * kind.nbytes, raw, batch)

        def decode() -> None:
            skipped = start - first * kind.numel
            out[:] = dequantized(raw, kind.name)[skipped : skipped + stop - start].data.cast("B")

        batch.then(decode)


_LEAST_SPREAD = 128  # for long windows: the threads hand over the GIL a few dozen times in each


class Q8Blocks(Data):
    """The bytes of `source` as Q8_0. A range need not begin or end with a block."""

    __slots__ = ("source",)

    def __init__(self, source: Data) -> None:
        self.source = cast(source, FLOAT32)
        self.dtype, self.numel = UINT8, source.numel // Q8_0.numel * Q8_0.nbytes

    @property
    def spread(self) -> int:
        return max(_LEAST_SPREAD, self.source.spread)

    @property
    def fan_in(self) -> int:
        # The engine gives bytes four times the window of numbers, and each of these bytes takes a float32 to make.
        return 16 * self.source.fan_in

    def request(self, start: int, stop: int, out: memoryview, batch: Batch) -> None:
        from ckpt_cli.core.data.ggml_kernels import quantize_q8_0

        first, last = start // Q8_0.nbytes, -(-stop // Q8_0.nbytes)
        values = batch.scratch((last - first) * Q8_0.numel * FLOAT32.itemsize)
        blocks = batch.scratch((last - first) * Q8_0.nbytes)
        batch.expect_overlap()
        self.source.request(first * Q8_0.numel, last * Q8_0.numel, values, batch)

        def encode() -> None:
            quantize_q8_0(values, blocks)
            skipped = start - first * Q8_0.nbytes
            out[:] = blocks[skipped : skipped + stop - start]

        batch.then(encode)

    def spoilt(self, start: int, raw: memoryview) -> tuple[int, int]:
        """Where `raw` holds the bytes from `start`: the range of `source` to search for NaN, Inf and overflow.

        It is empty if every scale is finite. A block belongs to the range that has its scale's high byte.
        """
        from ckpt_cli.core.data.ggml_kernels import has_finite_scales

        skipped = (1 - start) % Q8_0.nbytes
        if has_finite_scales(raw[skipped:]):
            return 0, 0
        first, count = (start + skipped) // Q8_0.nbytes, len(range(skipped, len(raw), Q8_0.nbytes))
        return first * Q8_0.numel, (first + count) * Q8_0.numel


def as_q8_0(data: Data) -> GgmlNumbers:
    return GgmlNumbers(Q8Blocks(data), Q8_0)
