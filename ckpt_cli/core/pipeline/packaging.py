"""The step for a format whose one file holds its config: the writer gives it names, types and a header."""

from __future__ import annotations

from dataclasses import replace

from ckpt_cli.core.adapters.config import ADAPTER_CONFIG, AdapterConfig
from ckpt_cli.core.containers.sniff import is_gguf
from ckpt_cli.core.errors import UnsupportedError
from ckpt_cli.core.layouts.gguf import GGUF
from ckpt_cli.core.models.model_files import ModelFiles
from ckpt_cli.core.pipeline.draft import Draft
from ckpt_cli.core.transforms.packaging import PackageRequest


def refuse_packaged(draft: Draft) -> Draft:
    """One plain file may keep llama.cpp's names and its order of rows. No loader of a model would take them."""
    message = "is a GGUF file, whose names and rows are not mapped back to those of transformers"
    if draft.table.layout == GGUF and draft.destination.has_config:
        hint = "Export the checkpoint that it was made from. `llama-quantize` changes the types of a GGUF file."
        raise UnsupportedError("unmapped", message, draft.table.location, hint)
    base = draft.options.base
    is_for_weights = draft.table.layout != GGUF and not draft.destination.writer.is_adapter
    if is_for_weights and base and base.is_file() and is_gguf(base.open()):
        raise UnsupportedError("unmapped", message, base, "Give the folder or the hub id of that model as --base.")
    return draft


def package(draft: Draft) -> Draft:
    writer, options = draft.destination.writer, draft.options
    if not writer.embeds_config:
        return draft
    inputs = {"--base": options.base, "--adapter": options.adapter, "--adapter-config": options.adapter_config}
    if draft.side.base and draft.side.base.layout == GGUF:  # it serves no output but a GGUF adapter
        del inputs["--base"]
    request = PackageRequest(
        draft.table,
        draft.side,
        draft.config,
        AdapterConfig.read(draft.files.by_name[ADAPTER_CONFIG]) if writer.is_adapter else None,
        draft.is_remote_code,
        options.dtype if options.quantize else draft.dtype,
        options.quantize,
        options.gate,
        draft.source,
        options.base,
        draft.destination.location,
        [word for flag, value in inputs.items() if value for word in (flag, value)],
    )
    made = writer.package(request)
    return replace(draft, table=made.table, header=made.header, files=ModelFiles(), wants_hub_names=False)
