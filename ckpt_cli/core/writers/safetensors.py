"""safetensors, as one file or as a model's folder."""

from __future__ import annotations

from ckpt_cli.core.containers.safetensors_file import CRC, safetensors_file
from ckpt_cli.core.publish.bundle import Bundle
from ckpt_cli.core.stream.output import OutputFile
from ckpt_cli.core.table.schemes import WRITTEN
from ckpt_cli.core.writers.shards import sharded
from ckpt_cli.core.writers.writer import Content, Writer


class SafetensorsWriter(Writer):
    name = title = "safetensors"
    suffixes = ("safetensors",)
    quantizations = tuple(WRITTEN)
    writes_folders = has_hub_names = is_readable = True

    def file(self, name: str, content: Content) -> OutputFile:
        tensors = content.tensors
        described = {key: (tensor.shape, tensor.data) for key, tensor in tensors.items()}
        # No FP8 code is Inf, so a weight that was not finite shows only in its scales.
        watched = {key for key, tensor in tensors.items() if tensor.holds_numbers or tensor.is_fp8_scale}
        return safetensors_file(name, described, watched, {**content.metadata, CRC: ""})

    def folder(self, content: Content) -> Bundle:
        return sharded(self, content, "model", "safetensors")
