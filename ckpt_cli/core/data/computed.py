"""Elements that are computed from stored ones: casts, sums, and copies that must agree."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ckpt_cli.core.data.pieces import Batch, Data
from ckpt_cli.core.dtypes import FLOAT32, FLOAT64, DType
from ckpt_cli.core.errors import CkptError


class Cast(Data):
    __slots__ = ("source",)

    def __init__(self, source: Data, dtype: DType) -> None:
        self.source, self.dtype, self.numel = source, dtype, source.numel

    @property
    def uncast(self) -> Data:
        return self.source

    @property
    def spread(self) -> int:
        return self.source.spread

    @property
    def fan_in(self) -> int:
        return self.source.fan_in

    @property
    def sources(self) -> Sequence[Data]:
        return [self.source] if self.dtype.itemsize > self.source.dtype.itemsize else []

    def request(
        self, start: int, stop: int, out: memoryview, batch: Batch, if_finite: Callable[[], object] = lambda: None
    ) -> None:
        """`if_finite` is called where the cast itself has shown that `out` holds no NaN or Inf."""
        from ckpt_cli.core.data.casts import cast_into

        raw = requested(self.source, start, stop, batch)

        def convert() -> None:
            is_known_finite = cast_into(raw, self.source.dtype, out, self.dtype)
            if is_known_finite:
                if_finite()

        batch.then(convert)


def cast(data: Data, dtype: DType) -> Data:
    """Floating `data` as float32, bfloat16 or float16, rounded as torch rounds."""
    if isinstance(data, Cast) and data.dtype is FLOAT32 and data.source.dtype.itemsize < 4:
        data = data.source  # widening lost nothing, so it can be undone
    return data if data.dtype is dtype else Cast(data.for_rounding() if dtype.itemsize == 2 else data, dtype)


def widened(data: Data) -> Data:
    """16-bit floats as float32, and everything else as it is."""
    return cast(data, FLOAT32) if data.dtype.is_floating and data.dtype.itemsize == 2 else data


class Sum(Data):
    """The sum of floating `terms`, added in order, over `divisor`."""

    __slots__ = ("divisor", "terms")

    def __init__(self, terms: Sequence[Data], divisor: float = 1.0) -> None:
        if not all(term.dtype.is_floating for term in terms):
            raise ValueError("only floating tensors can be summed, averaged or scaled")
        self.dtype = FLOAT64 if all(term.dtype is FLOAT64 for term in terms) else FLOAT32
        self.terms = [cast(term, self.dtype) for term in terms]
        self.numel, self.divisor = terms[0].numel, divisor

    def request(self, start: int, stop: int, out: memoryview, batch: Batch) -> None:
        import numpy as np

        self.terms[0].request(start, stop, out, batch)
        others = [requested(term, start, stop, batch) for term in self.terms[1:]]

        def add() -> None:
            total = np.frombuffer(out, self.dtype.name)
            with np.errstate(all="ignore"):
                for other in others:
                    total += np.frombuffer(other, self.dtype.name)
                total /= self.divisor

        batch.then(add)


class Rejoined(Data):
    """float32 values, from the bfloat16 that they were rounded to and the signed 16 bits that were rounded away."""

    __slots__ = ("remainders", "rounded")

    def __init__(self, rounded: Data, remainders: Data) -> None:
        self.rounded, self.remainders, self.dtype, self.numel = rounded, remainders, FLOAT32, rounded.numel

    @property
    def spread(self) -> int:
        return max(self.rounded.spread, self.remainders.spread)

    def request(self, start: int, stop: int, out: memoryview, batch: Batch) -> None:
        import numpy as np

        high, low = (requested(each, start, stop, batch) for each in (self.rounded, self.remainders))

        def join() -> None:
            # A negative remainder borrows the one that rounding up had added.
            bits = np.frombuffer(out, np.int32)
            np.left_shift(np.frombuffer(high, np.int16), 16, out=bits, dtype=np.int32)
            with np.errstate(invalid="ignore"):
                bits += np.frombuffer(low, self.remainders.dtype.name).astype(np.int32)

        batch.then(join)


class Replicas(Data):
    """The first of several copies. Reading it raises `disagreement()` unless all are the same."""

    __slots__ = ("copies", "disagreement")

    def __init__(self, copies: Sequence[Data], disagreement: Callable[[], Exception]) -> None:
        if any(copy.dtype is not copies[0].dtype or copy.numel != copies[0].numel for copy in copies):
            raise ValueError("its copies differ in size or dtype")
        self.copies, self.disagreement = copies, disagreement
        self.dtype, self.numel = copies[0].dtype, copies[0].numel

    @property
    def spread(self) -> int:
        return self.copies[0].spread

    @property
    def sources(self) -> Sequence[Data]:
        return self.copies

    def request(self, start: int, stop: int, out: memoryview, batch: Batch) -> None:
        self.copies[0].request(start, stop, out, batch)
        others = [requested(copy, start, stop, batch) for copy in self.copies[1:]]

        def compare() -> None:
            first = bytes(out)
            if any(bytes(other) != first for other in others):
                raise self.disagreement()

        batch.then(compare)


def requested(data: Data, start: int, stop: int, batch: Batch) -> memoryview:
    raw = batch.scratch((stop - start) * data.dtype.itemsize)
    data.request(start, stop, raw, batch)
    return raw


class NoValues(Data):
    """The elements of a tensor on the meta device."""

    __slots__ = ()

    def __init__(self, dtype: DType, numel: int) -> None:
        self.dtype, self.numel = dtype, numel

    def request(self, start: int, stop: int, out: memoryview, batch: Batch) -> None:
        raise CkptError("no-values", "a tensor is on the meta device, and has no values")
