"""The order of the steps that every output takes. A step that does not apply gives its draft back as it is."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import reduce

from ckpt_cli.core.dtypes import DType
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.models.side_files import SideFiles
from ckpt_cli.core.options.exporting import ConvertOptions
from ckpt_cli.core.pipeline import (
    adapter_folder,
    codes,
    fp8,
    image_loras,
    loader,
    packaging,
    release,
    sentence_modules,
    settings,
    trainer_names,
    weights,
)
from ckpt_cli.core.pipeline.draft import Draft
from ckpt_cli.core.pipeline.export import Export
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.table.schemes import WRITTEN
from ckpt_cli.core.writers.registry import WRITERS
from ckpt_cli.core.writers.writer import Destination

STEPS: tuple[Callable[[Draft], Draft], ...] = (
    packaging.refuse_packaged,
    adapter_folder.choose_adapter_folder,
    adapter_folder.refuse_idle_adapter_flags,
    image_loras.read_image_lora,
    weights.find_base,
    codes.dequantize,
    trainer_names.map_trainer_names,
    weights.merge_adapter,
    weights.check_base,
    weights.extract_adapter,
    weights.fill,
    weights.select_keys,
    weights.require_whole,
    codes.require_scales,
    codes.refuse_broken,
    loader.choose_side_files,
    sentence_modules.place_modules,
    loader.find_config,
    codes.match_config,
    settings.mend_config,
    settings.follow_tokenizer,
    loader.find_code,
    loader.find_architecture,
    adapter_folder.refuse_adapter_as_model,
    settings.note_missing_tokenizer,
    loader.cast,
    loader.check_fit,
    packaging.package,
    release.name_as_released,
    release.carry_from_release,
    fp8.quantize,
)


def plan_export(
    table: Checkpoint,
    destination: Destination,
    options: ConvertOptions,
    dtype: DType | None,
    side: SideFiles | None = None,
    metadata: Mapping[str, str] | None = None,
) -> Export:
    """A `dtype` of None leaves each tensor as it is. `side` names a model that the output is to be like."""
    side = replace(side or SideFiles(), config_file=options.config, assignments=options.set)
    draft = Draft(table, destination, options, dtype, table, side, options.keys, list(table.entries))
    return Export(reduce(lambda each, step: step(each), STEPS, draft), metadata)


def refuse_idle_flags(destination: Destination, options: ConvertOptions, is_merge_settled: bool = False) -> None:
    """Whether `export` merges is settled only once the checkpoint is open."""
    merges = options.merge_lora or (options.is_for_shipping and not is_merge_settled)
    writer, is_adapter, is_folder = destination.writer, destination.writer.is_adapter, destination.is_folder
    _require_quantization(destination, options.quantize)
    needs = (
        ("--new-keys", options.new_keys, (options.base and not is_adapter) or merges, "a model's --base"),
        ("--quantize", options.quantize in WRITTEN, is_folder and not is_adapter, "a model's folder"),
        ("--names state-dict", options.names == "state-dict", not options.quantize, "weights that are not quantized"),
        ("--dequantize", options.dequantize, not options.quantize, "a plain output, and --quantize decodes by itself"),
        ("--dequantize", options.dequantize, not is_adapter, "a whole model"),
        ("--names", options.names, not is_adapter, "a whole model"),
        ("--names", options.names, not writer.embeds_config, f"other formats, as {writer.title} has its own names"),
        ("--tied", options.tied, not writer.embeds_config, f"other formats, as {writer.title} follows its config"),
        ("--set", options.set, destination.has_config and not is_adapter, "a model's folder"),
        ("--config", options.config, destination.has_config and not is_adapter, "a model's folder"),
        ("--side-file", options.side_file, is_folder, "a folder, and this output is one file"),
        (
            "--max-shard-size",
            options.max_shard_size,
            is_folder and not is_adapter,
            "a model's folder, and this output is one file",
        ),
    )
    for flag, is_given, takes_effect, purpose in needs:
        if is_given and not takes_effect:
            raise CkptError("usage", f"{flag} is for {purpose}", hint="Leave it out, or change the other flags.")


def _require_quantization(destination: Destination, quantize: str | None) -> None:
    writer = destination.writer
    if quantize is None or quantize in writer.quantizations:
        return
    offers = (f"{' or '.join(each.quantizations)} for {each.title}" for each in WRITERS if each.quantizations)
    hint = writer.other_way_to(quantize, destination.location) or f"Choose from: {'; '.join(offers)}."
    raise CkptError("usage", f"--quantize {quantize} is not written for {writer.title}", hint=hint)
