"""The weighted mean of several runs of elements: summed in float64, in their order, and rounded once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import fsum

from ckpt_cli.core.data.pieces import Batch, Data
from ckpt_cli.core.dtypes import FLOAT32, FLOAT64

_BLOCK_NUMEL = 1 << 16  # the sum stays in the processor's cache


@dataclass(eq=False)
class Mean(Data):
    terms: Sequence[Data]
    weights: Sequence[float]
    look_at: Callable[[int, memoryview], object]
    """Is given each term's index and bytes wherever the mean is not finite. It may raise."""
    will_be_rounded: bool = False

    def __post_init__(self) -> None:
        self.dtype = FLOAT64 if any(term.dtype is FLOAT64 for term in self.terms) else FLOAT32
        self.numel = self.terms[0].numel

    @property
    def spread(self) -> int:
        return max(term.spread for term in self.terms)

    @property
    def fan_in(self) -> int:
        return len(self.terms)

    def for_rounding(self) -> Data:
        return replace(self, will_be_rounded=True)

    def _slice(self, start: int, stop: int) -> Data:
        return replace(self, terms=[term.slice(start, stop) for term in self.terms])

    def request(self, start: int, stop: int, out: memoryview, batch: Batch) -> None:
        raws = [batch.scratch((stop - start) * term.dtype.itemsize) for term in self.terms]
        for term, raw in zip(self.terms, raws, strict=True):
            term.request(start, stop, raw, batch)
        batch.then(lambda: self._compute(raws, out))

    def _compute(self, raws: Sequence[memoryview], out: memoryview) -> None:
        import numpy as np

        from ckpt_cli.core.data.casts import all_finite, as_numbers

        terms = [as_numbers(raw, term.dtype) for raw, term in zip(raws, self.terms, strict=True)]
        result, divisor = np.frombuffer(out, self.dtype.name), fsum(self.weights)
        sums, spare = np.empty((2, min(len(result), _BLOCK_NUMEL)))
        with np.errstate(all="ignore"):
            for start in range(0, len(result), _BLOCK_NUMEL):
                block, parts = (
                    result[start : start + _BLOCK_NUMEL],
                    [each[start : start + _BLOCK_NUMEL] for each in terms],
                )
                total, wide = sums[: len(block)], spare[: len(block)]
                for index, (part, weight) in enumerate(zip(parts, self.weights, strict=True)):
                    target = wide if index else total
                    np.copyto(target, part)
                    if weight != 1:
                        target *= weight
                    if index:
                        total += wide
                total /= divisor
                # float64 has no digits to spare, and a weight that is not positive would turn a mask's -inf into NaN.
                if self.dtype is FLOAT64 or min(self.weights) <= 0:
                    np.copyto(total, parts[0], where=np.logical_and.reduce([part == parts[0] for part in parts]))
                np.copyto(block, total, casting="same_kind")
                if self.will_be_rounded and self.dtype is FLOAT32:
                    # Only where float32 lands exactly between two 16-bit values could a second rounding go astray.
                    bits = block.view(np.uint32)
                    ties = np.flatnonzero((bits & 0xFFF) == 0)
                    exact, rounded = np.abs(total[ties]), np.abs(block[ties])
                    bits[ties] = bits[ties] + (exact > rounded) - (exact < rounded)
        if not all_finite(out, self.dtype):
            for index, raw in enumerate(raws):
                self.look_at(index, raw)
