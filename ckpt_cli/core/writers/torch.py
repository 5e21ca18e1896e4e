"""What `torch.save` writes of a state dict, as one file or as a model's folder."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from ckpt_cli.core.containers.nodes import Ordered, Storage, TorchTensor
from ckpt_cli.core.containers.torch_writer import torch_file
from ckpt_cli.core.publish.bundle import Bundle
from ckpt_cli.core.stream.output import OutputFile
from ckpt_cli.core.table.checkpoint import Value
from ckpt_cli.core.writers.shards import sharded
from ckpt_cli.core.writers.writer import Content, Writer


class TorchWriter(Writer):
    name = container = "torch"
    title = "a torch file"
    suffixes: ClassVar[Sequence[str]] = ("pt", "pth", "bin")
    writes_folders = holds_objects = is_readable = True

    def file(self, name: str, content: Content) -> OutputFile:
        state_dict = Ordered(state=content.module_versions)
        watched: dict[Storage, str] = {}
        for key, entry in content.entries.items():
            if isinstance(entry, Value):
                state_dict[key] = entry.node
            elif entry.tied_to in state_dict:
                state_dict[key] = state_dict[entry.tied_to]
            else:
                state_dict[key] = TorchTensor.of(entry.data, entry.shape)
                if entry.holds_numbers:
                    watched[state_dict[key].storage] = key
        return torch_file(name, self.around(state_dict, content), watched, metadata=content.metadata)

    def around(self, state_dict: Ordered, content: Content) -> Any:
        """The object that the file holds."""
        return state_dict

    def folder(self, content: Content) -> Bundle:
        return sharded(self, content, "pytorch_model", "bin")
