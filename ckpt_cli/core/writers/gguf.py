"""GGUF, for llama.cpp: a whole model with its config and tokenizer, or a LoRA adapter for `--lora`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

from ckpt_cli.core import hints
from ckpt_cli.core.io.location import File, Location
from ckpt_cli.core.layouts.gguf import OURS, gguf_table
from ckpt_cli.core.stream.output import OutputFile
from ckpt_cli.core.transforms.packaging import Package, PackageRequest
from ckpt_cli.core.writers.writer import Content, Writer

_OF_LLAMA_QUANTIZE = re.compile(r"Q[2-6]_K(_[SML])?|Q[45]_[01]|IQ[1-4]_(XXS|XS|S|M|NL)|TQ[12]_0")


class GgufWriter(Writer):
    """Its methods import what they need, since the gguf package brings numpy into every command's start-up."""

    name = container = "gguf"
    title = "a GGUF model"
    suffixes = ("gguf",)
    quantizations: ClassVar[Sequence[str]] = ("q8_0",)
    embeds_config = has_hub_names = is_readable = True

    def package(self, request: PackageRequest) -> Package:
        from ckpt_cli.core.gguf.model import gguf_model

        return gguf_model(request)

    def other_way_to(self, quantization: str, out: Location) -> str | None:
        if not _OF_LLAMA_QUANTIZE.fullmatch(kind := quantization.upper().replace("-", "_")):
            return None
        result = out.parent / f"{out.name.rpartition('.')[0]}-{kind}.gguf"
        return (
            f"Run the same command without --quantize, and then `llama-quantize {hints.arguments(out, result, kind)}`."
        )

    def file(self, name: str, content: Content) -> OutputFile:
        from ckpt_cli.core.containers.gguf_writer import gguf_file

        noted = {key.replace("ckpt_", OURS, 1): value for key, value in content.metadata.items()}
        described = {key: (tensor.shape, tensor.data) for key, tensor in content.tensors.items()}
        return gguf_file(name, described, {**content.header, **noted})

    def metadata_in(self, file: File) -> Mapping[str, str]:
        return gguf_table(file).metadata


class GgufLoraWriter(GgufWriter):
    name = "gguf-lora"
    title = "a GGUF adapter"
    quantizations = ()
    is_adapter = True

    def package(self, request: PackageRequest) -> Package:
        from ckpt_cli.core.gguf.adapter import gguf_adapter

        return gguf_adapter(request)

    def other_way_to(self, quantization: str, out: Location) -> str | None:
        return None
