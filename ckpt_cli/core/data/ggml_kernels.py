"""The arithmetic of ggml's blocks. Q8_0 is written with the bytes of ggml's reference, in few passes of numpy."""

from __future__ import annotations

import gguf
import numpy as np

from ckpt_cli.core.data.casts import Array

_BLOCKS_A_PASS = 1 << 12
_Q8_0 = np.dtype([("scale", "<f2"), ("codes", "V32")])
_SIGN = np.uint32(0x80000000)
# Adding the float below one half and truncating rounds halves away from zero, and nothing else up.
_BELOW_HALF = np.nextafter(np.float32(0.5), np.float32(0)).view(np.uint32)
_LEAST_OVERFLOWING = 65520 * 127  # a larger value's scale is Inf in float16


def quantize_q8_0(values: memoryview, out: memoryview) -> None:
    """`values` are float32, and are overwritten."""
    rows, blocks = np.frombuffer(values, np.float32).reshape(-1, 32), np.frombuffer(out, _Q8_0)
    with np.errstate(all="ignore"):
        for start in range(0, len(rows), _BLOCKS_A_PASS):
            _quantize(rows[start : start + _BLOCKS_A_PASS], blocks[start : start + _BLOCKS_A_PASS])


def _quantize(rows: Array, blocks: Array) -> None:
    bits = rows.view(np.uint32)
    spare = bits & ~_SIGN
    # Magnitudes order as their bits do, with NaN on top. Halving is thrice as fast as `max` along so short an axis.
    largest = spare.reshape(-1)
    while len(largest) > len(rows):
        largest = np.maximum(largest[::2], largest[1::2])
    scales = largest.view(np.float32) / np.float32(127)
    inverses = np.float32(1) / scales
    inverses[scales == 0] = 0
    rows *= inverses[:, None]
    np.bitwise_and(bits, _SIGN, out=spare)
    spare |= _BELOW_HALF
    rows += spare.view(np.float32)
    blocks["scale"] = scales
    blocks["codes"] = rows.astype(np.int8).view("V32")[:, 0]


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
