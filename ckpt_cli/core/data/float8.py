"""Float8 e4m3 and its rounding error, with numkong's vector kernels. ml_dtypes takes one element at a time."""

from __future__ import annotations

import typing
from typing import Any

import numkong
from numpy.typing import NDArray


def decode_e4m3(codes: NDArray[Any], out: NDArray[Any]) -> None:
    numkong.astype(_as_e4m3(codes), "float32", out=out)


def encode_e4m3(values: NDArray[Any], out: NDArray[Any]) -> None:
    """Rounds to nearest even. Whatever lies beyond 448, and NaN, becomes 448."""
    numkong.astype(values, "e4m3", out=_as_e4m3(out))


def squared_distance(one: NDArray[Any], other: NDArray[Any]) -> float:
    return typing.cast("float", numkong.sqeuclidean(one.ravel(), other.ravel()))


def squared_norm(values: NDArray[Any]) -> float:
    """numpy's `dot` would start threads of its own."""
    return typing.cast("float", numkong.dot(values.ravel(), values.ravel()))


def _as_e4m3(codes: NDArray[Any]) -> Any:
    assert codes.flags.c_contiguous
    return numkong.from_pointer(codes.ctypes.data, codes.shape, "e4m3", owner=codes)
