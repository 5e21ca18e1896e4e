"""Tensors that stay on disk until they are asked for."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection
from typing import Any

from ckpt_cli.core.checkpoint import Checkpoint, Tensor
from ckpt_cli.core.stream.engine import Stream, StreamOptions
from ckpt_cli.live.loading import check_crcs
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


def lazy_state_dict(checkpoint: Checkpoint, deferred: Collection[str]) -> OrderedDict[str, Any]:
    """The names in `deferred` get a `LazyTensor`, and the others are read now."""
    # A CRC covers a rank's whole partition, so checking it for each tensor would read everything each time.
    check_crcs(checkpoint, checkpoint.tensors.values())
    state: OrderedDict[str, Any] = OrderedDict()
    for name, tensor in checkpoint.tensors.items():
        if tensor.tied_to in state:
            state[name] = state[tensor.tied_to or name]
        else:
            lazy = LazyTensor(tensor, checkpoint.is_remote)
            state[name] = lazy if name in deferred else lazy.contiguous()
    return state
