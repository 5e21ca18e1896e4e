"""A model's `config.json`."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckpt_cli.core.containers.settings import read_settings
from ckpt_cli.core.dtypes import DType
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.models.rope import with_both_ropes

CONFIG = "config.json"
QUANTIZATION = "quantization_config"
_DTYPE_KEYS = ("dtype", "torch_dtype")


@dataclass(frozen=True)
class ModelConfig:
    """A `config.json`, which may be that of transformers, of diffusers or of some other program."""

    location: Location
    settings: Mapping[str, Any]

    def changed(self, changes: Mapping[str, Any]) -> ModelConfig:
        return replace(self, settings={**self.settings, **changes}) if changes else self

    @property
    def model_type(self) -> str | None:
        """None unless it is a transformers config."""
        found = self.settings.get("model_type")
        return found if isinstance(found, str) and found else None

    @property
    def class_name(self) -> str | None:
        found = self.settings.get("architectures")
        return found[0] if isinstance(found, list) and found and isinstance(found[0], str) else None

    @property
    def vocabulary(self) -> int | None:
        sections = (self.settings.get("text_config"), self.settings)
        sizes = (section.get("vocab_size") for section in sections if isinstance(section, Mapping))
        return next((size for size in sizes if type(size) is int), None)

    @property
    def unties_head(self) -> bool:
        """Whether it says so. A config that is silent leaves it to the model's class."""
        return self.settings.get("tie_word_embeddings") is False

    @property
    def is_diffusers(self) -> bool:
        return self.model_type is None and bool(self.settings.keys() & {"_class_name", "_diffusers_version"})

    @property
    def is_a_models(self) -> bool:
        return self.model_type is not None or self.is_diffusers

    @property
    def remote_classes(self) -> dict[str, str]:
        """For each Auto class, the `module.Class` that it is to load, or `org/name--module.Class`."""
        found = self.settings.get("auto_map")
        return {key: each for key, each in found.items() if isinstance(each, str)} if isinstance(found, dict) else {}


def read_config(location: Location) -> ModelConfig:
    settings = read_settings(location)
    if not isinstance(settings, dict):
        raise CkptError("bad-config", "is not a JSON object", location)
    return ModelConfig(location, settings)


def without_dtypes(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {
        key: value if key == QUANTIZATION else without_dtypes(value)
        for key, value in settings.items()
        if key not in _DTYPE_KEYS
    }


def dtypes_in(settings: Any) -> set[str]:
    if not isinstance(settings, dict):
        return set()
    inner = (dtypes_in(value) for key, value in settings.items() if key != QUANTIZATION)
    return {each for key in _DTYPE_KEYS if isinstance(each := settings.get(key), str)}.union(*inner)


def config_with_dtype(location: Location, dtype: DType, changes: Mapping[str, Any]) -> bytes:
    """transformers 5 loads a model in its config's dtype, so a stale one would round the weights again."""
    saved = read_config(location).settings
    config = with_both_ropes(copy.deepcopy({**saved, **changes}))
    if QUANTIZATION in changes and changes[QUANTIZATION] is None:
        del config[QUANTIZATION]
    if "model_type" not in config and not config.keys() & {*_DTYPE_KEYS, "architectures"}:  # some other program's
        return location.read_whole() if config == saved else (json.dumps(config, indent=2) + "\n").encode()

    def set_dtype(section: dict[str, Any]) -> None:
        section.update({key: dtype.name for key in _DTYPE_KEYS if key in section})
        for key, value in section.items():
            if isinstance(value, dict) and key != QUANTIZATION:
                set_dtype(value)

    if not config.keys() & set(_DTYPE_KEYS):
        config.update(dict.fromkeys(_DTYPE_KEYS))
    set_dtype(config)
    return (json.dumps(config, indent=2) + "\n").encode()
