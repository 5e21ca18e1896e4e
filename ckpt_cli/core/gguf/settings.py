"""A config as llama.cpp's metadata, and the settings in it that llama.cpp would not follow."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from ckpt_cli.core.gguf.text_model import SIZES, TextModel
from ckpt_cli.core.models.families.decoders import HEADS, HIDDEN

_SLIDING = "sliding_attention"


def metadata_of(model: TextModel) -> dict[str, Any]:
    """The keys below the architecture's name, but for RoPE's."""
    keys: dict[str, Any] = {key: model.count(setting) for key, setting in SIZES.items()}
    keys["context_length"] = lost_window(model) or model.count("max_position_embeddings")
    keys["attention.layer_norm_rms_epsilon"] = model.number("rms_norm_eps")
    for key, setting in model.family.keys.items():
        if model.settings.get(setting) is not None:
            keys[key] = model.number(setting) if key.endswith("softcapping") else model.count(setting)
    if model.family.window_period:
        keys["attention.sliding_window"] = model.count("sliding_window")
    return keys


def ignored_settings(model: TextModel) -> Iterator[str]:
    """A description of each, with what llama.cpp does instead."""
    family, settings = model.family, model.settings
    for key, allowed in family.fixed.items():
        if settings.get(key) not in allowed:
            yield f"{key} is {json.dumps(settings.get(key)):.40}, where llama.cpp has {json.dumps(allowed[0])}"
    for key in family.keys.values():
        if settings.get(key) is None and model.defaults.get(key) is not None:
            yield f"{key} is null, where llama.cpp has {model.defaults[key]}"
    if window := lost_window(model):
        yield f"sliding_window is {window:,}, where llama.cpp attends to all tokens, so the two agree only that far"
    layers = model.count("num_hidden_layers")
    if family.window_period and _sliding_layers(model) != _periodic(family.window_period, layers):
        yield f"layer_types is not llama.cpp's, where the last of every {family.window_period} layers sees all tokens"
    if family.wide_query_layers:
        is_wide = layers == family.wide_query_layers
        due = model.count(HIDDEN) // model.count(HEADS) if is_wide else model.count("head_dim")
        if (scalar := model.number("query_pre_attn_scalar")) != due:
            yield f"query_pre_attn_scalar is {scalar:g}, where llama.cpp has {due}"


def lost_window(model: TextModel) -> int | None:
    """The sliding window of a family in which llama.cpp has none, if a text can be longer than it."""
    settings, defaults = model.settings, model.defaults
    if model.family.window_period or "sliding_window" not in defaults or settings["sliding_window"] is None:
        return None
    if "use_sliding_window" in defaults and not settings["use_sliding_window"]:
        return None
    window = model.count("sliding_window")
    return window if any(_sliding_layers(model)) and window < model.count("max_position_embeddings") else None


def _sliding_layers(model: TextModel) -> list[bool]:
    settings, family, layers = model.settings, model.family, model.count("num_hidden_layers")
    has_types = family.window_period or "max_window_layers" in family.defaults
    if has_types and isinstance(types := settings.get("layer_types"), list):
        return [each == _SLIDING for each in types]
    if family.window_period:
        is_given = settings.get("sliding_window_pattern") is not None
        return _periodic(model.count("sliding_window_pattern") if is_given else family.window_period, layers)
    first = model.count("max_window_layers") if has_types and settings["max_window_layers"] else 0
    return [index >= first for index in range(layers)]


def _periodic(period: int, layers: int) -> list[bool]:
    return [bool((index + 1) % period) for index in range(layers)]
