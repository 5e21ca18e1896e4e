"""`adapter_config.json`, read as PEFT 0.22 reads it."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckpt_cli.core.containers.safetensors_file import parse_json
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.location import Location

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
DEFAULT_ADAPTER = "default"

_NAMES = (str, list)
_TYPES: Mapping[str, tuple[type, ...]] = {
    **dict.fromkeys(("peft_type", "peft_version", "task_type", "bias", "base_model_name_or_path", "revision"), (str,)),
    **dict.fromkeys(("target_modules", "exclude_modules", "layers_pattern"), _NAMES),
    **dict.fromkeys(("modules_to_save", "target_parameters"), (list,)),
    **dict.fromkeys(("rank_pattern", "alpha_pattern"), (dict,)),
    **dict.fromkeys(("use_rslora", "use_dora", "lora_bias", "fan_in_fan_out", "ensure_weight_tying"), (bool, int)),
    "layers_to_transform": (int, list),
    "trainable_token_indices": (list, dict),
    "lora_alpha": (int, float),
    "r": (int,),
}
_PATTERNS = {"r": "rank_pattern", "lora_alpha": "alpha_pattern"}
_SCALE_SETTINGS = ("r", "lora_alpha", "use_rslora", *_PATTERNS.values())


@dataclass(frozen=True)
class AdapterConfig:
    location: Location
    settings: Mapping[str, Any]

    @classmethod
    def read(cls, location: Location) -> AdapterConfig:
        config = cls(location, parse_json(location.read_whole(), location, "content"))
        for key, types in _TYPES.items():
            value = config[key]
            is_sound = value is None or type(value) in types
            if is_sound and isinstance(value, list) and key not in ("layers_to_transform", "trainable_token_indices"):
                is_sound = all(isinstance(each, str) for each in value)
            elif is_sound and key in _PATTERNS.values():
                is_sound = all(type(each) in (int, float) for each in (value or {}).values())
            if not is_sound:
                raise config.bad(f"its {key} is {value!r:.80}, which PEFT would not write")
        return config

    def __getitem__(self, key: str) -> Any:
        """None for a setting that is left out."""
        return self.settings.get(key)

    def bad(self, message: str) -> CkptError:
        return CkptError("bad-config", message, self.location, "Give the config of the run with --adapter-config.")

    @property
    def method(self) -> str | None:
        return self.settings.get("peft_type")

    @property
    def release(self) -> tuple[int, ...] | None:
        """Of the PEFT that wrote it, which is recorded since 0.18."""
        match = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", self["peft_version"] or "")
        return tuple(map(int, match.groups())) if match else None

    def patterns_for(self, setting: str, module: str) -> list[Any]:
        """The values of `r` or `lora_alpha` that the patterns give a module. PEFT takes the first."""
        patterns = self[_PATTERNS[setting]] or {}
        return [value for pattern, value in patterns.items() if self._compiled(rf"(.*\.)?({pattern})$").match(module)]

    def value_for(self, setting: str, module: str) -> Any:
        return next(iter(self.patterns_for(setting, module)), self[setting])

    def scale_for(self, module: str) -> float:
        rank = self.value_for("r", module)
        return float(self.value_for("lora_alpha", module) / (math.sqrt(rank) if self["use_rslora"] else rank))

    def scale_changes_from(self, other: AdapterConfig) -> list[str]:
        """In words, each setting of the scale that the two differ in."""
        differing = (key for key in _SCALE_SETTINGS if (self[key] or None) != (other[key] or None))
        return [f"{key} {self[key]} in place of {other[key]}" for key in differing]

    def saves_copy_of(self, name: str) -> bool:
        """Whether a parameter lies in one of `modules_to_save`."""
        return any(f".{module}." in f".{name}" for module in self["modules_to_save"] or ())

    def targets_parameter(self, name: str) -> bool:
        return _ends_with_any(name, self["target_parameters"] or ())

    def targets_module(self, module: str) -> bool | None:
        """None where PEFT would ask the model: for its default targets, and for "all-linear"."""
        targets, excluded = self["target_modules"], self["exclude_modules"]
        if (excluded and self._is_among(module, excluded)) or self.saves_copy_of(f"{module}."):
            return False
        if not targets or targets == "all-linear":
            return False if not targets and self["target_parameters"] else None
        is_named = self._is_among(module, targets)
        return is_named and (isinstance(targets, str) or module in targets or self._is_in_chosen_layer(module))

    def token_indices_for(self, module: str) -> Any:
        indices = self["trainable_token_indices"]
        if not isinstance(indices, dict):
            return indices
        return next((each for name, each in indices.items() if _ends_with_any(module, [name])), None)

    def _is_among(self, module: str, names: str | Sequence[str]) -> bool:
        if isinstance(names, str):
            return self._compiled(names).fullmatch(module) is not None
        return _ends_with_any(module, names)

    def _is_in_chosen_layer(self, module: str) -> bool:
        chosen, stacks = self["layers_to_transform"], self["layers_pattern"]
        if chosen is None or chosen == []:
            return True
        stacks = [stacks] if isinstance(stacks, str) else stacks
        starts = [rf"(?:^|.*?\.){stack}" for stack in stacks] if stacks else [r".*?\.[^.]*"]
        matches = (self._compiled(rf"{start}\.(?P<index>\d+)\.").match(module) for start in starts)
        match = next(filter(None, matches), None)
        return match is not None and int(match["index"]) in (chosen if isinstance(chosen, list) else [chosen])

    def _compiled(self, pattern: str) -> re.Pattern[str]:
        try:
            return re.compile(pattern)
        except re.error as error:
            raise self.bad(f"has a pattern that is not a regular expression ({error}): {pattern:.120}") from None


def _ends_with_any(name: str, endings: Sequence[str]) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings)


def folder_of(adapter: str | None, folder: Location) -> Location:
    """PEFT saves any adapter but "default" in a folder of its name."""
    return folder if adapter in (None, DEFAULT_ADAPTER) else folder.inside(adapter or "", folder)


def config_in(folders: Sequence[Location], adapter: str | None) -> Location | None:
    files = (folder_of(adapter, folder) / ADAPTER_CONFIG for folder in folders)
    return next((file for file in files if file.is_file()), None)


def find_config(folders: Sequence[Location], adapter: str | None, given: Location | None = None) -> AdapterConfig:
    """`given` is the file, or a folder that has it."""
    if given is None:
        found = config_in(folders, adapter)
    else:
        found = given if given.is_file() else config_in([given], adapter) or config_in([given], None)
    if found is None:
        raise CkptError(
            "no-adapter-config",
            f"found no {ADAPTER_CONFIG}, and the weights do not record settings such as lora_alpha",
            given or (folders[0] if folders else None),
            "Save the config that you trained with (`config.save_pretrained(DIR)`), and pass --adapter-config DIR.",
        )
    return AdapterConfig.read(found)
