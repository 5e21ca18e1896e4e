"""What `inspect` says of an adapter, and which of its layers do nothing, since a factor or their scale is zero."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ckpt_cli.core.adapters.config import AdapterConfig
from ckpt_cli.core.adapters.finding import ASK_FOR_ALPHA, config_around
from ckpt_cli.core.adapters.image import ImageLora, image_lora_of
from ckpt_cli.core.adapters.keys import adapter_names
from ckpt_cli.core.adapters.layers import Adapter, adapter_of
from ckpt_cli.core.errors import CkptError, Problem
from ckpt_cli.core.io.secrets import masked
from ckpt_cli.core.stream.engine import Stream, StreamOptions
from ckpt_cli.core.stream.samples import samples
from ckpt_cli.core.table.checkpoint import Checkpoint


def zero_layers(adapter: Adapter) -> list[str]:
    """Their paths. A glance settles it for a trained layer, so only the others are read whole."""
    tensors = adapter.checkpoint.tensors
    factors = [(layer.path, tensors[key].data) for layer in adapter.layers for key in layer.factors if key in tensors]
    ends = samples([data for _, data in factors])
    suspects = [factor for factor, sample in zip(factors, ends, strict=True) if not any(sample)]
    moved: set[int] = set()

    def visit(row: int, _: int, buffers: Sequence[memoryview]) -> None:
        if bytes(buffers[0]).strip(b"\0"):
            moved.add(row)

    # A checksum would cover a whole ZeRO partition.
    with Stream(StreamOptions(check_crc=False), adapter.checkpoint.is_remote) as stream:
        stream.scan("Reading the adapter", [[data] for _, data in suspects], visit)
    return list(dict.fromkeys(path for row, (path, _) in enumerate(suspects) if row not in moved))


def untrained(adapter: Adapter, zero: Sequence[str]) -> list[Problem]:
    if not zero or len(zero) < sum(bool(layer.factors) for layer in adapter.layers):
        return []
    named = "" if adapter.name in (None, "default") else f" of the adapter '{adapter.name}'"
    message = f"every LoRA layer{named} is still zero (B, or an embedding's A), so none of them changes the base"
    hint = "It was saved before its first step, or no gradient reached it."
    return [Problem("adapter-zero", message, str(adapter.checkpoint.location), hint)]


def without_alpha(config: AdapterConfig | None) -> list[Problem]:
    if config is None or config["lora_alpha"] != 0 or config["alpha_pattern"]:
        return []
    message = "has a lora_alpha of 0, so the adapter changes nothing; verl writes 0 when it does not know"
    return [Problem("adapter-zero", message, str(config.location), ASK_FOR_ALPHA)]


@dataclass(frozen=True)
class AdapterSummary:
    """What only a config records is None without one."""

    name: str | None
    method: str | None
    rank: int | None
    alpha: float | None
    rank_pattern: dict[str, float]
    alpha_pattern: dict[str, float]
    variants: list[str]
    targets: list[str]
    """The last part of the name of each module that has a layer."""
    modules_to_save: list[str]
    base: str | None
    layers: int
    zero_layers: Sequence[str]


def adapters_in(checkpoint: Checkpoint) -> tuple[list[AdapterSummary], list[Problem]]:
    if lora := image_lora_of(checkpoint):
        return _parts_of(lora)
    names: Sequence[str | None] = adapter_names(checkpoint.entries) or [None]
    summaries: list[AdapterSummary] = []
    warnings: list[Problem] = []
    for name in names:
        config = None
        try:
            file = config_around(checkpoint, name)
            config = AdapterConfig.read(file) if file else None
        except CkptError as error:
            warnings += error.problems
        try:
            adapter = adapter_of(checkpoint, name, config)
        except CkptError:
            continue  # several models have adapters; --include picks one
        zero = zero_layers(adapter)
        if adapter.layers:
            summaries.append(_summary(adapter, zero))
        warnings += untrained(adapter, zero) + without_alpha(config)
    return summaries, warnings


def _parts_of(lora: ImageLora) -> tuple[list[AdapterSummary], list[Problem]]:
    """Each is named for the part of a pipeline that it adapts."""
    summaries, warnings = [], []
    for component in lora.components:
        table, recorded = lora.as_peft(component, None)
        file = recorded or config_around(table, None)
        adapter = adapter_of(table, None, AdapterConfig.read(file) if file else None)
        zero = zero_layers(adapter)
        summary = replace(_summary(adapter, zero), name=component or None)
        # kohya's names have no dots, and so no last part.
        targets = sorted({re.sub(r".*_\d+_(?=\D)", "", target) for target in summary.targets})
        summaries.append(replace(summary, targets=targets))
        warnings += untrained(adapter, zero)
    return summaries, warnings


def _summary(adapter: Adapter, zero: Sequence[str]) -> AdapterSummary:
    settings, tensors = adapter.config.settings if adapter.config else {}, adapter.checkpoint.tensors
    keys = [layer.factors[0] for layer in adapter.layers if layer.factors]
    ranks = {size for key in keys if key in tensors for size in tensors[key].shape[:1]}
    variants = {"use_rslora": "rsLoRA", "use_dora": "DoRA", "lora_bias": "lora_bias"}
    return AdapterSummary(
        adapter.name,
        settings.get("peft_type") or ("LORA" if keys else None),
        settings.get("r") or (ranks.pop() if len(ranks) == 1 else None),
        settings.get("lora_alpha"),
        settings.get("rank_pattern") or {},
        settings.get("alpha_pattern") or {},
        [label for setting, label in variants.items() if settings.get(setting)],
        sorted({layer.module.rpartition(".")[2] for layer in adapter.layers}),
        sorted({name.rpartition(".")[0] for name in adapter.copies}),
        masked(settings.get("base_model_name_or_path") or None),
        len(adapter.layers),
        zero,
    )
