"""The steps for a PEFT adapter without its base, which nothing loads from a model's folder."""

from __future__ import annotations

from dataclasses import replace

from ckpt_cli.core.adapters.finding import config_around
from ckpt_cli.core.adapters.keys import PREFIX, adapter_names, is_adapter_key
from ckpt_cli.core.adapters.layers import adapters_of
from ckpt_cli.core.errors import CkptError, Problem, if_readable
from ckpt_cli.core.layouts.files import ADAPTER_FILES
from ckpt_cli.core.pipeline.draft import Draft
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.writers.registry import destination_of


def choose_adapter_folder(draft: Draft) -> Draft:
    """Where the files settle the adapter and its config, and no flag asks for a model, the folder is the adapter's."""
    options, table = draft.options, draft.table
    model_flags = (options.merge_lora, options.base, options.names, options.max_shard_size, options.dequantize)
    asks_for_model = any(model_flags) or draft.side.base is not None
    if not draft.destination.is_folder or options.format or asks_for_model or options.keys or not _lacks_base(table):
        return draft
    names = [options.adapter] if options.adapter else adapter_names(table.entries)
    if len(names) > 1 or not (options.adapter_config or config_around(table, next(iter(names), None))):
        return draft
    note = "It is an adapter without its base, so the folder is as --format peft writes it. --merge-lora gives a model."
    return replace(draft, destination=destination_of(draft.destination.location, "peft")).saying([note])


def refuse_idle_adapter_flags(draft: Draft) -> Draft:
    options = draft.options
    if draft.destination.writer.is_adapter or options.merge_lora:
        return draft
    if options.adapter_config or options.adapter not in (None, draft.table.adapter):
        flag = "--adapter-config" if options.adapter_config else "--adapter"
        hint = "Leave it out, or change the other flags."
        raise CkptError("usage", f"{flag} is for --format peft or --merge-lora", hint=hint)
    return draft


def refuse_adapter_as_model(draft: Draft) -> Draft:
    """With a model's config, `find_architecture` has refused it already."""
    destination, table = draft.destination, draft.table
    if not destination.is_folder or destination.writer.is_adapter or draft.is_unmerged_adapter:
        return draft
    if not any(PREFIX in name and is_adapter_key(name) for name in table.entries) or not _lacks_base(table):
        return draft
    message = "is an adapter without its base, which nothing loads from a model's folder"
    hint = "--format peft writes the adapter's folder, --merge-lora a whole model, and OUT.safetensors one file."
    return draft.saying(warnings=[Problem("config-misfit", message, str(table.location), hint)])


def _lacks_base(table: Checkpoint) -> bool:
    if ADAPTER_FILES.fullmatch(table.location.name) and not adapter_names(table.entries):
        return True
    with if_readable():  # several models may have adapters
        return any(map(is_adapter_key, table.entries)) and not any(each.has_whole_base for each in adapters_of(table))
    return False
