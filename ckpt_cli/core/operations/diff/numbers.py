"""How two runs of elements differ.

Blocks that stay in the cache are worked in float32, and their results added in float64. A block whose
squares would overflow or vanish, or that holds NaN or Inf, takes a slower path that is safe for any values.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from ckpt_cli.core.data.casts import Array, aligned_empty, as_numbers, cast_into, same_bytes
from ckpt_cli.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from ckpt_cli.core.records import json_fields

_BLOCK_NUMEL = 1 << 18
_PROBE_NUMEL = 16
# Sums of squares between these bounds are safe in float32.
_LEAST_SQUARES, _MOST_SQUARES = 1e-24, 1e36
_per_thread = threading.local()

Rounding = tuple[str, DType]
"""The side ("a" or "b") that is the other one rounded, and to what."""
ROUNDINGS: frozenset[Rounding] = frozenset((side, dtype) for side in "ab" for dtype in (BFLOAT16, FLOAT16))
STATISTICS = ("max_abs", "rel_l2", "cosine", "changed_share", "numel", "non_finite_a", "non_finite_b")


@dataclass(frozen=True)
class Tolerance:
    """As in `torch.allclose`: |a - b| <= atol + rtol * |b|."""

    atol: float = 0.0
    rtol: float = 0.0

    def __bool__(self) -> bool:
        return bool(self.atol or self.rtol)


@json_fields(*STATISTICS)
@dataclass(frozen=True, slots=True)
class Difference:
    """Norms and the cosine are taken over the positions where both sides are finite."""

    numel: int = 0
    unequal: int = 0
    changed: int = 0
    """Elements that are unequal, and outside the tolerance."""
    largest: float = 0.0
    norm_a: float = 0.0
    norm_b: float = 0.0
    distance: float = 0.0
    alignment: float = 0.0  # the cosine; 0 where a norm is
    non_finite_a: int = 0
    non_finite_b: int = 0
    non_finite_changed: int = 0
    roundings: frozenset[Rounding] = ROUNDINGS
    """Those that would explain every unequal element."""

    @property
    def max_abs(self) -> float:
        return math.inf if self.non_finite_changed else self.largest

    @property
    def rel_l2(self) -> float:
        """|a - b| / |a|."""
        if self.non_finite_changed or (self.distance and not self.norm_a):
            return math.inf
        return self.distance / self.norm_a if self.distance else 0.0

    @property
    def cosine(self) -> float | None:
        return max(-1.0, min(1.0, self.alignment)) if self.norm_a and self.norm_b else None

    @property
    def changed_share(self) -> float:
        return self.changed / self.numel if self.numel else 0.0

    def __add__(self, other: Difference) -> Difference:
        norm_a, norm_b = math.hypot(self.norm_a, other.norm_a), math.hypot(self.norm_b, other.norm_b)
        alignment = 0.0
        if norm_a and norm_b:
            alignment = self.alignment * (self.norm_a / norm_a) * (self.norm_b / norm_b)
            alignment += other.alignment * (other.norm_a / norm_a) * (other.norm_b / norm_b)
        return Difference(
            self.numel + other.numel,
            self.unequal + other.unequal,
            self.changed + other.changed,
            max(self.largest, other.largest),
            norm_a,
            norm_b,
            math.hypot(self.distance, other.distance),
            alignment,
            self.non_finite_a + other.non_finite_a,
            self.non_finite_b + other.non_finite_b,
            self.non_finite_changed + other.non_finite_changed,
            self.roundings & other.roundings,
        )


def pooled(parts: Iterable[Difference]) -> Difference:
    return reduce(Difference.__add__, parts)


def difference(
    raw_a: memoryview,
    dtype_a: DType,
    raw_b: memoryview,
    dtype_b: DType,
    tolerance: Tolerance,
    roundings: frozenset[Rounding] = ROUNDINGS,
) -> Difference:
    """`roundings` are those that earlier parts of the same tensors have not ruled out."""
    total, given = None, roundings
    size_a, size_b = dtype_a.itemsize, dtype_b.itemsize
    with np.errstate(all="ignore"):
        for start in range(0, len(raw_a) // size_a, _BLOCK_NUMEL):
            one = raw_a[start * size_a : (start + _BLOCK_NUMEL) * size_a]
            other = raw_b[start * size_b : (start + _BLOCK_NUMEL) * size_b]
            a = _numbers(one, dtype_a, 0)
            b = a if dtype_a is dtype_b and same_bytes(one, other) else _numbers(other, dtype_b, 1)
            part = _quick(a, b, tolerance) if a.dtype == b.dtype == np.float32 else None
            part = part or _careful(a, b, tolerance)
            if part.unequal and roundings:
                is_floating = dtype_a.is_floating and dtype_b.is_floating
                roundings = frozenset(each for each in roundings if is_floating and _is_rounded(a, b, each))
            total = part if total is None else total + part
    total = total or Difference()
    # Those that were passed in are already in the caller's total.
    return total if roundings == given else replace(total, roundings=roundings)


def squares_along(raws: Sequence[memoryview], dtypes: Sequence[DType]) -> list[tuple[float, float, bool]]:
    """For each of several floating runs: its sum of squares, that of its gap to the one before, and if it is finite."""
    own, moved, is_finite = [0.0] * len(raws), [0.0] * len(raws), [True] * len(raws)
    with np.errstate(all="ignore"):
        for start in range(0, len(raws[0]) // dtypes[0].itemsize, _BLOCK_NUMEL):
            before = None
            for index, (raw, dtype) in enumerate(zip(raws, dtypes, strict=True)):
                values = _numbers(
                    raw[start * dtype.itemsize : (start + _BLOCK_NUMEL) * dtype.itemsize], dtype, index % 2
                )
                before = values if before is None else before
                squares = gap = None
                if values.dtype == before.dtype == np.float32 and (squares := _squares(values)) is not None:
                    gap = (
                        0.0
                        if before is values
                        else _squares(np.subtract(values, before, out=_workspace(2, len(values))))
                    )
                if squares is None or gap is None:
                    alone, pair = _careful(values, values, Tolerance()), _careful(values, before, Tolerance())
                    squares, gap = alone.norm_a * alone.norm_a, pair.distance * pair.distance
                    is_finite[index] &= not alone.non_finite_a
                    gap = gap or (math.inf if pair.non_finite_changed else 0.0)
                own[index], moved[index], before = own[index] + squares, moved[index] + gap, values
    return list(zip(own, moved, is_finite, strict=True))


def _workspace(row: int, numel: int) -> Array:
    if not hasattr(_per_thread, "rows"):
        _per_thread.rows = aligned_empty(5 * _BLOCK_NUMEL, np.float32).reshape(5, -1)
    rows: Array = _per_thread.rows
    return rows[row, :numel]


def _flags(numel: int) -> Array:
    return _workspace(4, _BLOCK_NUMEL).view(np.bool_)[:numel]


def _numbers(raw: memoryview, dtype: DType, row: int) -> Array:
    """As float32, if that holds them exactly."""
    if dtype.itemsize > 2 or dtype.name.startswith("float8"):
        return as_numbers(raw, dtype)
    wide = _workspace(row, len(raw) // dtype.itemsize)
    cast_into(raw, dtype, wide.data.cast("B"), FLOAT32)
    return wide


def _squares(values: Array) -> float | None:
    """None if float32 cannot be trusted with them."""
    total = float(np.dot(values, values))
    is_safe = _LEAST_SQUARES < total < _MOST_SQUARES or (total == 0 and not np.count_nonzero(values != 0))
    return total if is_safe else None


def _quick(a: Array, b: Array, tolerance: Tolerance) -> Difference | None:
    numel, squares_a = len(a), _squares(a)
    if squares_a is None:
        return None
    norm_a = math.sqrt(squares_a)
    unequal = 0 if a is b else int(np.count_nonzero(np.not_equal(a, b, out=_flags(numel))))
    if not unequal:
        return Difference(numel, norm_a=norm_a, norm_b=norm_a, alignment=1.0)
    gap = np.subtract(a, b, out=_workspace(2, numel))
    squares_b, squares_gap = _squares(b), _squares(gap)
    if squares_b is None or squares_gap is None:
        return None
    norm_b, distance = math.sqrt(squares_b), math.sqrt(squares_gap)
    if 4 * squares_gap < squares_a:
        # Near 1, this keeps the digits that a float32 product would lose.
        alignment = 1 - (squares_gap - (norm_a - norm_b) ** 2) / (2 * norm_a * norm_b)
    else:
        alignment = float(np.dot(a, b)) / (norm_a * norm_b) if norm_a and norm_b else 0.0
    largest, changed = max(float(gap.max()), -float(gap.min())), unequal
    if tolerance:
        allowed = np.abs(b, out=_workspace(3, numel))
        allowed *= np.float32(tolerance.rtol)
        allowed += np.float32(tolerance.atol)
        changed = int(np.count_nonzero(np.greater(np.abs(gap, out=gap), allowed, out=_flags(numel))))
    return Difference(numel, unequal, changed, largest, norm_a, norm_b, distance, alignment)


def _careful(a: Array, b: Array, tolerance: Tolerance) -> Difference:
    numel, finite_a, finite_b = len(a), np.isfinite(a), np.isfinite(b)
    both = finite_a & finite_b
    non_finite_changed = 0
    if not both.all():
        odd_a, odd_b = a[~both], b[~both]
        non_finite_changed = int(np.count_nonzero((odd_a != odd_b) & ~(np.isnan(odd_a) & np.isnan(odd_b))))
        a, b = a[both], b[both]
    is_complex = "c" in (a.dtype.kind, b.dtype.kind)
    wide_a, wide_b = (side.astype(np.complex128 if is_complex else np.float64) for side in (a, b))
    gap = np.abs(wide_a - wide_b)
    if not is_complex and any(side.dtype.kind in "iu" and side.itemsize == 8 for side in (a, b)):
        # float64 runs out of digits at 2**53, where Python's numbers still compare exactly.
        for index in np.flatnonzero((np.abs(wide_a) >= 2.0**53) & (a != b if a.dtype == b.dtype else True)):
            one, other = a[index].item(), b[index].item()
            gap[index] = abs(int(one) - int(other))
    unequal = int(np.count_nonzero(gap))
    changed = int(np.count_nonzero(gap > tolerance.atol + tolerance.rtol * np.abs(wide_b))) if tolerance else unequal
    (norm_a, unit_a), (norm_b, unit_b) = _direction(wide_a), _direction(wide_b)
    return Difference(
        numel,
        unequal + non_finite_changed,
        changed + non_finite_changed,
        float(gap.max(initial=0.0)),
        norm_a,
        norm_b,
        _direction(gap)[0],
        float(np.vdot(unit_a, unit_b).real),
        numel - int(np.count_nonzero(finite_a)),
        numel - int(np.count_nonzero(finite_b)),
        non_finite_changed,
    )


def _direction(values: Array) -> tuple[float, Array]:
    """The norm, and `values` over it. They are scaled first, so that no square overflows or vanishes."""
    scale = float(np.abs(values).max(initial=0.0))
    if not scale or math.isinf(scale):
        return scale, np.zeros_like(values)
    scaled = values / scale
    length = math.sqrt(float(np.vdot(scaled, scaled).real))
    scaled /= length
    return scale * length, scaled


def _is_rounded(a: Array, b: Array, rounding: Rounding) -> bool:
    side, dtype = rounding
    exact, rounded = (a, b) if side == "b" else (b, a)
    for numel in (min(_PROBE_NUMEL, len(a)), len(a)):
        source = np.ascontiguousarray(exact[:numel], np.float32)
        halves = _workspace(2, numel).data.cast("B")[: 2 * numel]
        cast_into(source.data.cast("B"), FLOAT32, halves, dtype)
        expected = _numbers(halves, dtype, 3)
        if np.count_nonzero(expected != rounded[:numel]) and not np.array_equal(expected, rounded[:numel], True):
            return False
    return True
