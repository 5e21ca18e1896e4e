"""From one table to another. A transform reads no weights and writes no file; it says what it did in the table."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import reduce

from ckpt_cli.core.table.checkpoint import Checkpoint

Transform = Callable[[Checkpoint], Checkpoint]


def transformed(checkpoint: Checkpoint, transforms: Iterable[Transform]) -> Checkpoint:
    return reduce(lambda table, transform: transform(table), transforms, checkpoint)
