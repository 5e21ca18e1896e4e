"""A torch file that keeps a save's own structure around its weights. Only `prune` writes one, so it has no name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeGuard

from ckpt_cli.core.containers.nodes import TorchTensor
from ckpt_cli.core.containers.torch_writer import torch_file
from ckpt_cli.core.stream.output import OutputFile
from ckpt_cli.core.writers.writer import Content, Writer


class RewritingWriter(Writer):
    def __init__(self, saved: Any, state_dict: Mapping[Any, Any]) -> None:
        """`saved` is all that the file will hold, and `state_dict` the part of it that has the weights."""
        self._saved, self._state_dict = saved, state_dict

    def file(self, name: str, content: Content) -> OutputFile:
        watched = {
            stored.storage: key
            for key, tensor in content.tensors.items()
            if tensor.holds_numbers and not tensor.tied_to and _fills_storage(stored := self._state_dict.get(key))
        }
        return torch_file(name, self._saved, watched, metadata=content.metadata)


def _fills_storage(value: Any) -> TypeGuard[TorchTensor]:
    return isinstance(value, TorchTensor) and value.numel == value.storage.data.numel
