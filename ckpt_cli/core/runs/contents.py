"""What only the values tell of a save that is to replace another."""

from __future__ import annotations

from collections.abc import Sequence

from ckpt_cli.core.stream.engine import Stream, StreamOptions
from ckpt_cli.core.table.checkpoint import Checkpoint


def differing_weights(a: Checkpoint, b: Checkpoint, options: StreamOptions) -> list[str]:
    """Among those that both hold in one dtype and shape."""
    pairs = {
        name: (one.data, other.data)
        for name, one in a.tensors.items()
        if (other := b.tensors.get(name)) and (one.dtype, one.shape) == (other.dtype, other.shape)
    }
    differing: set[int] = set()

    def visit(row: int, _: int, buffers: Sequence[memoryview]) -> None:
        if bytes(buffers[0]) != bytes(buffers[1]):
            differing.add(row)

    with Stream(options, a.is_remote or b.is_remote) as stream:
        stream.scan("Comparing weights", list(pairs.values()), visit)
    return [name for row, name in enumerate(pairs) if row in differing]
