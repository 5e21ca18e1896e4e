"""The arithmetic of ggml's blocks. Q8_0 is written with the bytes of ggml's reference, in few passes of numpy."""

from __future__ import annotations

import math

import gguf
import numpy as np

from ckpt_cli.core.data.casts import Array
from ckpt_cli.core.data.kernels import INT8, narrow
from ckpt_cli.core.dtypes import FLOAT16

_BLOCKS_A_PASS = 1 << 15
_Q8_0 = np.dtype([("scale", "<f2"), ("codes", "V32")])
_BLOCK_STARTS = np.arange(_BLOCKS_A_PASS) * 32
_LEAST_OVERFLOWING = 65520 * 127  # a larger value's scale is Inf in float16


def quantize_q8_0(values: memoryview, out: memoryview) -> None:
    """`values` are float32, and are overwritten."""
    rows, blocks = np.frombuffer(values, np.float32).reshape(-1, 32), np.frombuffer(out, _Q8_0)
    with np.errstate(all="ignore"):
        for start in range(0, len(rows), _BLOCKS_A_PASS):
            _quantize(rows[start : start + _BLOCKS_A_PASS], blocks[start : start + _BLOCKS_A_PASS])


def _quantize(rows: Array, blocks: Array) -> None:
    # Magnitudes order as their bits do, with NaN on top. `max` along so short an axis is six times as slow.
    magnitudes = np.abs(rows).view(np.uint32).reshape(-1)
    scales = np.maximum.reduceat(magnitudes, _BLOCK_STARTS[: len(rows)]).view(np.float32) / np.float32(127)
    inverses = np.float32(1) / scales
    rows *= inverses[:, None]
    codes = round_to_codes(rows)
    if not math.isfinite(scales.dot(inverses)):
        codes[~np.isfinite(scales * inverses)] = 0  # blocks of zeros or nearly so, and those with NaN or Inf
    narrow(scales, halves := np.empty(len(rows), np.float16), FLOAT16)
    blocks["scale"] = halves
    blocks["codes"] = codes.view("V32")[:, 0]


def round_to_codes(values: Array) -> Array:
    """Halves go away from zero, as in ggml. `values` are overwritten."""
    bits = values.view(np.uint32)
    bits |= 1  # a half's last bit is clear, so this tips the halves and no other value
    narrow(values, codes := np.empty(values.shape, np.int8), INT8)
    return codes


def has_finite_scales(raw: memoryview) -> bool:
    """`raw` begins with the high byte of a Q8_0 block's scale."""
    return int(np.frombuffer(raw, np.uint8)[:: _Q8_0.itemsize].max(initial=0)) < 0x7C


def count_overflows(values: memoryview) -> int:
    """The finite float32 values that are too large for Q8_0."""
    magnitudes = np.abs(np.frombuffer(values, np.float32))
    return int(np.count_nonzero(np.isfinite(magnitudes) & (magnitudes >= _LEAST_OVERFLOWING)))


def can_decode(type_name: str) -> bool:
    kind = gguf.GGMLQuantizationType[type_name]
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def dequantized(raw: memoryview, type_name: str) -> Array:
    if not len(raw):
        return np.empty(0, np.float32)
    with np.errstate(all="ignore"):
        numbers = gguf.dequantize(np.frombuffer(raw, np.uint8), gguf.GGMLQuantizationType[type_name])
    return np.ascontiguousarray(numbers, np.float32).reshape(-1)
