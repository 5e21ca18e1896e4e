"""numkong's vector kernels. numpy and ml_dtypes cast small floats one element at a time.

Every cast here is from or to float32, since numkong rounds twice between two small types on some processors.
"""

from __future__ import annotations

import typing
from functools import cache
from typing import Any

import numkong
import numpy as np
from numpy.typing import NDArray

from ckpt_cli.core.dtypes import BFLOAT16, BY_NAME, FLOAT8_E4M3, FLOAT16, DType

INT8 = BY_NAME["int8"]
_NAMES: dict[DType, Any] = {BFLOAT16: "bf16", FLOAT16: "f16", FLOAT8_E4M3: "e4m3", INT8: "int8"}


def widen(small: NDArray[Any], dtype: DType, out: NDArray[Any]) -> None:
    """`small` holds the bits of `dtype`, and `out` is float32."""
    if _is_exact(dtype):
        numkong.astype(_typed(small, _NAMES[dtype]), "float32", out=_typed(out, "float32"))
    else:
        np.copyto(out, small.view(dtype.name))


def narrow(values: NDArray[Any], out: NDArray[Any], dtype: DType) -> None:
    """Rounds float32 to nearest even. NaN survives only in float16, and e4m3 ends at 448."""
    if _is_exact(dtype):
        numkong.astype(_typed(values, "float32"), _NAMES[dtype], out=_typed(out, _NAMES[dtype]))
    else:
        np.copyto(out.view(dtype.name), np.rint(values) if dtype is INT8 else values, casting="unsafe")


@cache
def _is_exact(dtype: DType) -> bool:
    """Each processor has its own kernels, and RISC-V's lose float16's subnormals. So they are tried on hard values."""
    if dtype is FLOAT16:
        values = np.array([2**-25, 3 * 2**-25, -(2**-15), 1 + 2**-11, 1 + 3 * 2**-11, 65519, 65520, -1e9], np.float32)
    elif dtype is INT8:
        values = np.array([0.5, -0.5, 0.75, -0.75, 1.5, 2.5, -126.5, 127], np.float32)
    else:
        return True
    values = np.tile(values, 8)  # enough to fill the widest vector
    with np.errstate(over="ignore"):
        wanted = (np.rint(values) if dtype is INT8 else values).astype(dtype.name)
    small, wide = np.empty_like(wanted), np.empty_like(values)
    numkong.astype(values, _NAMES[dtype], out=small)
    numkong.astype(wanted, "float32", out=wide)
    return small.tobytes() == wanted.tobytes() and np.array_equal(wide, wanted)


def squared_distance(one: NDArray[Any], other: NDArray[Any]) -> float:
    return typing.cast("float", numkong.sqeuclidean(one.ravel(), other.ravel()))


def squared_norm(values: NDArray[Any]) -> float:
    """numpy's `dot` would start threads of its own."""
    return typing.cast("float", numkong.dot(values.ravel(), values.ravel()))


def _typed(array: NDArray[Any], name: Any) -> Any:
    """numpy has no name for some of the types, and spells an unaligned array's in a way that numkong does not know."""
    assert array.flags.c_contiguous
    return numkong.from_pointer(array.ctypes.data, array.size, name, owner=array)
