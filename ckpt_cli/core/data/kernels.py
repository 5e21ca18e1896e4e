"""numkong's vector kernels. numpy and ml_dtypes cast small floats one element at a time.

Every cast here is from or to float32, since numkong rounds twice between two small types on some processors.
"""

from __future__ import annotations

from functools import cache
from math import inf
from typing import Any

import numkong
import numpy as np
from numpy.typing import NDArray

from ckpt_cli.core.dtypes import BFLOAT16, BY_NAME, FLOAT8_E4M3, FLOAT16, FLOAT32, DType

INT8 = BY_NAME["int8"]
_NAMES: dict[DType, Any] = {FLOAT32: "float32", BFLOAT16: "bf16", FLOAT16: "f16", FLOAT8_E4M3: "e4m3", INT8: "int8"}
# What subnormals, ties and the ends of each range must round to.
_HARD_VALUES: dict[DType, dict[float, float]] = {
    BFLOAT16: {2**-134: 0, -3 * 2**-134: -(2**-132), 257: 256, 257.001: 258, 259: 260, 3.4e38: inf},
    FLOAT16: {2**-25: 0, -3 * 2**-25: -(2**-23), 2049: 2048, 2049.001: 2050, 2051: 2052, 65519: 65504, 65520: inf},
    FLOAT8_E4M3: {2**-10: 0, -3 * 2**-10: -(2**-8), 17: 16, 17.001: 18, 19: 20, 448.001: 448, -1e9: -448},
    INT8: {0.5: 0, 0.5001: 1, -0.75: -1, 1.5: 2, -126.5: -126, 127.001: 127},
}


def widen(small: NDArray[Any], dtype: DType, out: NDArray[Any]) -> None:
    """`small` holds the bits of `dtype`, and `out` is float32."""
    if is_exact(dtype):
        _run_kernel(small, dtype, out, FLOAT32)
    else:
        np.copyto(out, _named(small, dtype))


def narrow(values: NDArray[Any], out: NDArray[Any], dtype: DType) -> None:
    """Rounds float32 to nearest even. Only float16 is sure to keep a NaN, and e4m3 ends at 448."""
    if is_exact(dtype):
        _run_kernel(values, FLOAT32, out, dtype)
        return
    if dtype is INT8:
        values = np.rint(values)
    elif dtype is FLOAT8_E4M3:
        values = values.clip(-448, 448)
    np.copyto(_named(out, dtype), values, casting="unsafe")


@cache
def is_exact(dtype: DType) -> bool:
    """Each processor and release has its own kernels, and some instructions flush subnormals. So they are tried."""
    pairs = list(_HARD_VALUES[dtype].items()) * 11  # for the widest vector, and a rest
    values, wanted = np.array(pairs, np.float32).T.copy()
    small = np.empty(len(values), f"u{dtype.itemsize}")
    _run_kernel(values, FLOAT32, small, dtype)
    _run_kernel(small, dtype, values, FLOAT32)
    return np.array_equal(values, wanted)


def _run_kernel(values: NDArray[Any], source: DType, out: NDArray[Any], target: DType) -> None:
    numkong.astype(_typed(values, source), _NAMES[target], out=_typed(out, target))


def _typed(array: NDArray[Any], dtype: DType) -> Any:
    """numpy has no name for some of the types, and spells an unaligned array's in a way that numkong does not know."""
    assert array.flags.c_contiguous
    assert array.itemsize == dtype.itemsize
    return numkong.from_pointer(array.ctypes.data, array.size, _NAMES[dtype], owner=array)


def _named(bits: NDArray[Any], dtype: DType) -> NDArray[Any]:
    import ml_dtypes  # slow to import, so only here

    return bits.view(getattr(ml_dtypes, dtype.name, dtype.name))
