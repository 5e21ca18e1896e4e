"""LoRA layers that do nothing: one factor starts at zero and training never moved it, or their scale is zero."""

from __future__ import annotations

from collections.abc import Sequence

from ckpt_cli.core.adapters.config import AdapterConfig
from ckpt_cli.core.adapters.layers import Adapter
from ckpt_cli.core.errors import Problem
from ckpt_cli.core.stream.engine import Stream, StreamOptions
from ckpt_cli.core.stream.samples import samples
from ckpt_cli.core.trainers.verl import ASK_FOR_ALPHA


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
