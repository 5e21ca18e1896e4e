"""Statistics of each tensor's values, streamed. numpy is slow to import, so that waits until values are read."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ckpt_cli.core.records import json_fields
from ckpt_cli.core.stream.engine import Stream, StreamOptions
from ckpt_cli.core.table.checkpoint import Checkpoint

_BLOCK_NUMEL = 1 << 17  # its float64 copy stays in the cache, however large the window


@json_fields("min", "max", "mean", "std", "zeros", "nan", "inf")
@dataclass(frozen=True)
class Statistics:
    """Of the finite values; complex ones count by their magnitude."""

    finite: int = 0
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    spread: float = 0.0  # the root of the summed squared deviations, which overflows later than the sum
    zeros: int = 0
    nan: int = 0
    inf: int = 0

    @property
    def std(self) -> float | None:
        """With Bessel's correction, as `torch.std` has."""
        return self.spread / math.sqrt(self.finite - 1) if self.finite > 1 else None

    def __add__(self, other: Statistics) -> Statistics:
        finite, own, others = self.finite + other.finite, self.mean or 0.0, other.mean or 0.0
        share, shift = other.finite / max(finite, 1), others - own
        bounds = [each for each in (self.min, self.max, other.min, other.max) if each is not None]
        return Statistics(
            finite,
            min(bounds, default=None),
            max(bounds, default=None),
            own + shift * share if finite else None,
            math.hypot(self.spread, other.spread, shift * math.sqrt(self.finite * share)),
            self.zeros + other.zeros,
            self.nan + other.nan,
            self.inf + other.inf,
        )

    @classmethod
    def of(cls, values: Any) -> Statistics:
        import numpy as np

        values = np.abs(values) if values.dtype.kind == "c" else values
        low, high, nan, inf = float(values.min()), float(values.max()), 0, 0
        if not (math.isfinite(low) and math.isfinite(high)):
            nan, inf = int(np.isnan(values).sum()), int(np.isinf(values).sum())
            values = values[np.isfinite(values)]
            if not len(values):
                return cls(nan=nan, inf=inf)
            low, high = float(values.min()), float(values.max())
        wide, scale = values.astype(np.float64), max(-low, high)
        scale = scale if scale > 1e100 else 1.0
        if scale != 1:
            wide /= scale
        mean = float(wide.mean())
        wide -= mean
        spread = math.sqrt(float(np.einsum("i,i", wide, wide))) * scale
        return cls(len(values), low, high, mean * scale, spread, int(np.count_nonzero(values == 0)), nan, inf)


def statistics_of(checkpoint: Checkpoint, options: StreamOptions) -> dict[str, Statistics]:
    import numpy as np

    from ckpt_cli.core.data.casts import as_numbers

    # Codes that are still there are not read, and their own values say nothing of the weights.
    tensors = {name: each for name, each in checkpoint.tensors.items() if not (each.is_quantized and each.scheme)}
    names = [name for name, tensor in tensors.items() if not tensor.tied_to]
    totals, lock = dict.fromkeys(names, Statistics()), threading.Lock()

    def visit(row: int, _: int, buffers: Sequence[memoryview]) -> None:
        raw, dtype = buffers[0], tensors[names[row]].dtype
        step = _BLOCK_NUMEL * dtype.itemsize
        with np.errstate(all="ignore"):
            blocks = (Statistics.of(as_numbers(raw[at : at + step], dtype)) for at in range(0, len(raw), step))
            part = sum(blocks, Statistics())
        with lock:
            totals[names[row]] += part

    with Stream(options, checkpoint.is_remote) as stream:
        stream.scan("Reading weights", [[tensors[name].data] for name in names], visit)
    return {name: totals[tensor.tied_to or name] for name, tensor in tensors.items()}
