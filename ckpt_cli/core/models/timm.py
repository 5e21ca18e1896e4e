"""timm's `config.json`, which names the model's classifier and counts its classes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.table.checkpoint import Checkpoint

_FOR_EACH_CLASS = ("label_names", "label_descriptions", "label_offset")


def classifiers_of(config: ModelConfig) -> list[str]:
    """The modules that have a row for each class. Empty unless it is timm's config."""
    pretrained = config.settings.get("pretrained_cfg")
    names = pretrained.get("classifier") if isinstance(pretrained, dict) and "architecture" in config.settings else []
    return [name for name in (names if isinstance(names, list) else [names]) if isinstance(name, str)]


def class_changes(table: Checkpoint, config: ModelConfig) -> dict[str, Any]:
    """timm starts the classifier at random, silently or not at all, if the config has another number of classes."""
    heads = (table.tensors.get(f"{name}.weight") for name in classifiers_of(config))
    count = next((head.shape[0] for head in heads if head and head.shape), None)
    settings = config.settings
    if count is None or count == settings.get("num_classes", settings["pretrained_cfg"].get("num_classes")):
        return {}

    def counted(section: Mapping[str, Any]) -> dict[str, Any]:
        return {key: None for key in _FOR_EACH_CLASS if key in section} | {"num_classes": count}

    inner = {key: settings.get(key) for key in ("pretrained_cfg", "model_args")}
    sections = {key: each for key, each in inner.items() if isinstance(each, dict) and "num_classes" in each}
    kept = {
        key: {name: value for name, value in each.items() if name not in _FOR_EACH_CLASS}
        for key, each in sections.items()
    }
    return counted(settings) | {key: each | counted(each) for key, each in kept.items()}
