"""An adapter's folder, as `PeftModel.from_pretrained` loads it."""

from __future__ import annotations

from ckpt_cli.core.adapters.config import ADAPTER_WEIGHTS
from ckpt_cli.core.layouts.files import ADAPTER_FILES
from ckpt_cli.core.publish.bundle import Bundle
from ckpt_cli.core.writers.safetensors import SafetensorsWriter
from ckpt_cli.core.writers.writer import Content, Writer


class PeftWriter(Writer):
    name = "peft"
    title = "an adapter"
    writes_folders = is_adapter = is_readable = True

    def folder(self, content: Content) -> Bundle:
        weights = SafetensorsWriter().file(ADAPTER_WEIGHTS, content)
        return Bundle([weights], ADAPTER_FILES, side_files=content.side_files)
