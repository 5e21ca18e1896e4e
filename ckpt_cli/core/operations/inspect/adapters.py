"""What `inspect` says of PEFT adapters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ckpt_cli.core.adapters.config import AdapterConfig
from ckpt_cli.core.adapters.finding import config_around
from ckpt_cli.core.adapters.health import untrained, without_alpha, zero_layers
from ckpt_cli.core.adapters.keys import adapter_names
from ckpt_cli.core.adapters.layers import Adapter, adapter_of
from ckpt_cli.core.errors import CkptError, Problem
from ckpt_cli.core.io.secrets import masked
from ckpt_cli.core.table.checkpoint import Checkpoint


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
        summaries += [_summary(adapter, zero)] if adapter.layers else []
        warnings += untrained(adapter, zero) + without_alpha(config)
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
