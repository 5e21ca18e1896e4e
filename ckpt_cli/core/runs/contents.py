"""What only the values tell of a save that is to replace another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ckpt_cli.core.containers.nodes import TorchTensor, descendants
from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.runs.health import Health
from ckpt_cli.core.stream.engine import Stream, StreamOptions
from ckpt_cli.core.stream.output import NonFinite
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.trainers.trainer import FileRole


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


def has_nan_in_optimizer(health: Health, options: StreamOptions) -> bool:
    """The weights are still finite then, and the first step after a resume ends that."""
    rows = [[data] for data in _optimizer_state(health) if data.dtype.is_floating]
    damaged: set[int] = set()

    def visit(row: int, _: int, buffers: Sequence[memoryview]) -> None:
        if (counts := NonFinite.of(buffers[0], rows[row][0].dtype)) and counts.nan:
            damaged.add(row)

    with Stream(options, health.save.path.is_remote) as stream:
        stream.scan("Reading the optimizer", rows, visit)
    return bool(damaged)


def _optimizer_state(health: Health) -> Iterator[Data]:
    save, checkpoint = health.save, health.checkpoint
    assert checkpoint is not None
    for tensor in checkpoint.tensors.values():
        yield from tensor.states.values()
    files = (save.path / name for name in save.holding(FileRole.OPTIMIZER))
    for node in descendants([checkpoint.client_state, *(read_torch(each.open()) for each in files if each.is_file())]):
        if isinstance(node, dict) and "param_groups" in node:
            yield from (each.data for each in descendants(node.get("state")) if isinstance(each, TorchTensor))
