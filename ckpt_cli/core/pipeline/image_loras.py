"""The steps for the LoRA files of image models."""

from __future__ import annotations

import json
from dataclasses import replace

from ckpt_cli.core.adapters.image import SETTINGS, ImageLora, image_lora_of
from ckpt_cli.core.containers.safetensors_file import parse_json
from ckpt_cli.core.errors import CkptError, Problem, some_of
from ckpt_cli.core.io.secrets import is_secret, masked_text
from ckpt_cli.core.models.side_files import PIPELINE_INDEX
from ckpt_cli.core.pipeline.draft import Draft
from ckpt_cli.core.runs.opening import open_checkpoint
from ckpt_cli.core.table.keys import KeyRules
from ckpt_cli.core.table.select import with_rules
from ckpt_cli.core.writers.safetensors import SafetensorsWriter

# Hashes of the bytes that were read, which the output no longer has.
_STALE = ("format", "sshs_model_hash", "sshs_legacy_hash", "modelspec.hash_sha256")


def read_image_lora(draft: Draft) -> Draft:
    options = draft.options
    lora = image_lora_of(draft.table)
    if lora is None:
        return draft
    if not (options.merge_lora or draft.destination.writer.is_adapter):
        return _with_its_header(draft, lora)
    lora = ImageLora(with_rules(draft.table, draft.rules), lora.header)
    component, base = _chosen(lora, options.adapter), options.base
    if base is not None and component and (base / PIPELINE_INDEX).is_file():
        base = base / component
    if base is None and not any(
        "." in name.partition(".lora")[0].removesuffix(".alpha") for name in lora.components[component]
    ):
        hint = "Give the model that it was trained on as --base MODEL."
        raise CkptError(
            "no-base", "spells its layers with underscores, which only a base can read", draft.table.path, hint
        )
    table, config = lora.as_peft(component, open_checkpoint(base).entries if base else None)
    options = options.changed(base=base, adapter=None, adapter_config=options.adapter_config or config)
    return replace(draft, table=table, options=options, rules=KeyRules())


def _chosen(lora: ImageLora, wanted: str | None) -> str:
    names, path = list(lora.components), lora.checkpoint.location
    if wanted is None and len(names) > 1:
        hint = "Give the whole pipeline as --base and a folder as OUT, or choose one part with --adapter."
        raise CkptError("ambiguous-key", f"adapts several parts of a pipeline: {some_of(names)}", path, hint)
    if wanted is not None and wanted not in names:
        raise CkptError("no-such-key", f"does not adapt '{wanted}'", path, f"It adapts: {some_of(names)}")
    return wanted or names[0]


def _with_its_header(draft: Draft, lora: ImageLora) -> Draft:
    """Loaders take the strength from there."""
    header = {
        key: masked_text(value)
        for key, value in lora.header.items()
        if key not in _STALE and not key.startswith("ckpt_") and not is_secret((key,), value)
    }
    if SETTINGS not in header:
        return replace(draft, metadata=header)
    if not isinstance(draft.destination.writer, SafetensorsWriter):
        message = f"{draft.destination.writer.title} has no place for the LoRA's settings, such as its alpha"
        hint = "Write a .safetensors file, whose header keeps them."
        return draft.saying(warnings=[Problem("extra-state-dropped", message, hint=hint)])
    settings = parse_json(header[SETTINGS].encode(), draft.table.location, SETTINGS)
    renamed = {(draft.rules.new_name(key) if "." in key else key): value for key, value in settings.items()}
    return replace(draft, metadata=header if renamed == settings else header | {SETTINGS: json.dumps(renamed)})
