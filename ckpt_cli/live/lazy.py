"""Tensors that stay on disk until they are asked for."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ckpt_cli.core.health.finite import damaged_in, not_finite
from ckpt_cli.core.stream.engine import Stream, StreamOptions
from ckpt_cli.core.table.checkpoint import Checkpoint, Tensor
from ckpt_cli.core.table.gate import Gate
from ckpt_cli.live.gating import pass_gate
from ckpt_cli.live.loading import left_inert, read_state_dict
from ckpt_cli.live.tensors import import_torch, read_tensor


class LazyTensor:
    """Stands for a tensor of this `shape` and `dtype`, as DeepSpeed's `GatheredTensor` does."""

    shape: Any
    dtype: Any

    def __init__(self, tensor: Tensor, is_remote: bool) -> None:
        torch = import_torch("Loading tensors")
        self.shape, self.dtype = torch.Size(tensor.shape), getattr(torch, tensor.dtype.name)
        self._tensor, self._is_remote = tensor, is_remote

    def contiguous(self) -> Any:
        """Reads it, anew on every call. Raises if its files have changed since they were checked."""
        with Stream(StreamOptions(check_crc=False), self._is_remote) as stream:
            return read_tensor(stream, self._tensor.data, self._tensor.shape)

    def __repr__(self) -> str:
        return f"LazyTensor(shape={list(self.shape)}, dtype={self.dtype})"


def lazy_state_dict(checkpoint: Checkpoint, deferred: Collection[str], trusted: bool, gate: Gate) -> dict[str, Any]:
    """The names in `deferred`, which are weights, get a `LazyTensor`. The others are read now."""
    tensors = checkpoint.tensors
    # A CRC covers a rank's whole partition, so checking it for each tensor would read everything each time.
    with Stream(remote=checkpoint.is_remote) as stream:
        damaged = damaged_in(tensors, stream)
    pass_gate(gate, [not_finite(damaged, checkpoint.location)] if damaged else [])
    lazy = {name: each for name, each in tensors.items() if name in deferred and each.holds_numbers}
    rest = {name: entry for name, entry in checkpoint.entries.items() if name not in lazy}
    state = read_state_dict(replace(checkpoint, entries=rest), None, trusted)
    pass_gate(gate, left_inert(state, checkpoint))
    for name, tensor in lazy.items():
        first = tensor.tied_to or name
        state[name] = state[first] if first in state else LazyTensor(tensor, checkpoint.is_remote)
    return OrderedDict((name, state[name]) for name in checkpoint.entries)
