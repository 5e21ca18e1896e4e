"""What a model's config says of quantization."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpt_cli.core.models.config import QUANTIZATION, ModelConfig

READ_METHODS = ("fp8", "compressed-tensors", "bitsandbytes", "mxfp4")
METHODS_WITH_CODES = (
    *READ_METHODS,
    *("aqlm", "auto-round", "awq", "eetq", "fbgemm_fp8", "gptq", "hqq", "modelopt", "quanto"),
)
"""A model of these has codes in its files. Other methods may quantize plain weights while they load them."""


def quantization_in(config: ModelConfig | None) -> Mapping[str, Any]:
    """Empty for a plain model. A composite model may have it in its text section."""
    settings = config.settings if config else {}
    for section in (settings, settings.get("text_config")):
        if isinstance(section, dict) and isinstance(found := section.get(QUANTIZATION), dict) and found:
            return found
    return {}


def method_in(config: ModelConfig | None) -> str | None:
    """None for a plain model."""
    found = quantization_in(config)
    if found.get("load_in_4bit") or found.get("load_in_8bit"):  # early configs name no method
        return "bitsandbytes"
    return f"{found.get('quant_method', 'an unnamed method')!s:.60}".lower() if found else None


def has_rotations(config: ModelConfig | None) -> bool:
    """compressed-tensors may store weights rotated, and rotate their inputs to match while the model runs."""
    return bool(quantization_in(config).get("transform_config"))


def weight_groups_in(config: ModelConfig | None) -> list[Mapping[str, Any]]:
    """How compressed-tensors stores the weights of each group of layers."""
    groups = quantization_in(config).get("config_groups")
    if not isinstance(groups, dict):
        return []
    found = (group.get("weights") for group in groups.values() if isinstance(group, dict))
    return [weights for weights in found if isinstance(weights, dict)]


def block_shapes_in(config: ModelConfig | None) -> list[tuple[int, int]]:
    shapes = [quantization_in(config).get("weight_block_size")]
    for weights in weight_groups_in(config):
        shapes += [weights.get("block_structure"), [1, weights.get("group_size")]]
    return [
        (shape[0], shape[1])
        for shape in shapes
        if isinstance(shape, list) and len(shape) == 2 and all(type(size) is int and size > 0 for size in shape)
    ]


def changes_for(config: ModelConfig, quantization: Mapping[str, Any] | None) -> dict[str, Any]:
    """The settings that make `config` say this, or with None that its model is plain."""
    changes: dict[str, Any] = {QUANTIZATION: quantization}
    if isinstance(text := config.settings.get("text_config"), dict) and QUANTIZATION in text:
        changes["text_config"] = {key: value for key, value in text.items() if key != QUANTIZATION}
    return changes


def plain_config(config: ModelConfig | None) -> ModelConfig | None:
    if config is None or not quantization_in(config):
        return config
    return replace(config, settings={**config.settings, **changes_for(config, None)})
