"""`--dtype`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from ckpt_cli.core.data.computed import cast, widened
from ckpt_cli.core.dtypes import BY_PRECISION, FLOAT32, DType
from ckpt_cli.core.table.checkpoint import Checkpoint, Entry, Tensor, amended


def in_dtype(checkpoint: Checkpoint, dtype: DType, kept: Collection[str] = ()) -> Checkpoint:
    """fp32 only widens 16-bit tensors: float64 and float8 would lose or gain nothing by it."""

    def converted(entry: Entry) -> Entry:
        if not isinstance(entry, Tensor) or not entry.holds_numbers:
            return entry
        data = widened(entry.data) if dtype is FLOAT32 else cast(entry.data, dtype)
        return entry if data is entry.data else replace(entry, data=data)

    entries = checkpoint.entries.items()
    return amended(checkpoint, {name: entry if name in kept else converted(entry) for name, entry in entries})


def trained_dtype(checkpoint: Checkpoint) -> DType:
    """The one in which the model held most of its weights, whatever the optimizer's masters have."""
    if checkpoint.run.precision in BY_PRECISION:
        return BY_PRECISION[checkpoint.run.precision]
    sizes = Counter({FLOAT32: 0})
    for tensor in checkpoint.tensors.values():
        if tensor.holds_numbers:
            sizes[tensor.model_dtype or tensor.stored_dtype] += tensor.numel
    commonest = sizes.most_common(1)[0][0]
    return commonest if commonest in BY_PRECISION.values() else FLOAT32
