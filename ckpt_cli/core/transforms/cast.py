"""`--dtype`."""

from __future__ import annotations

from dataclasses import replace

from ckpt_cli.core.checkpoint import Checkpoint, Entry, Tensor, amended
from ckpt_cli.core.data.computed import cast, widened
from ckpt_cli.core.dtypes import FLOAT32, DType


def in_dtype(checkpoint: Checkpoint, dtype: DType) -> Checkpoint:
    """fp32 only widens 16-bit tensors: float64 and float8 would lose or gain nothing by it."""

    def converted(entry: Entry) -> Entry:
        if not isinstance(entry, Tensor) or not entry.holds_numbers:
            return entry
        data = widened(entry.data) if dtype is FLOAT32 else cast(entry.data, dtype)
        return entry if data is entry.data else replace(entry, data=data)

    return amended(checkpoint, {name: converted(entry) for name, entry in checkpoint.entries.items()})
