"""The LoRA files of image models, read as the PEFT adapters that they are: one for each part of a pipeline.

diffusers keeps the settings in the file's header. kohya gives each layer an `alpha`, and spells dots as underscores.
"""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from ckpt_cli.core.adapters.keys import PREFIX, is_adapter_key
from ckpt_cli.core.containers.safetensors_file import parse_json, read_with_metadata
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.io.made import Made
from ckpt_cli.core.table.checkpoint import Checkpoint

SETTINGS = "lora_adapter_metadata"
_KOHYA = re.compile(r"lora_(unet|transformer|te[123]?)_")
_KOHYA_PARTS = {"te": "text_encoder", "te1": "text_encoder", "te2": "text_encoder_2", "te3": "text_encoder_3"}
_COMPONENT = re.compile(r"(unet|transformer(?:_2)?|text_encoder(?:_[23])?)\.")
_PARTS = {
    **dict.fromkeys(("lora_A", "lora_down", "lora.down", "lora_linear_layer.down"), "lora_A"),
    **dict.fromkeys(("lora_B", "lora_up", "lora.up", "lora_linear_layer.up"), "lora_B"),
}
_KEY = re.compile(
    rf"(?P<module>.+?)\.(?:(?P<factor>{'|'.join(map(re.escape, _PARTS))})\.(?P<leaf>weight|bias)"
    r"|(?P<other>alpha|lora_magnitude_vector)(?:\.weight)?)"
)
_OWN_SPELLING = re.compile(r"[._](down|up)\.weight$")
_TEXT_PREFIX = "text_model_"


class ImageLora:
    def __init__(self, checkpoint: Checkpoint, header: Mapping[str, str]) -> None:
        self.checkpoint, self.header = checkpoint, header

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return parse_json(self.header.get(SETTINGS, "{}").encode(), self.checkpoint.location, SETTINGS)

    @cached_property
    def components(self) -> dict[str, dict[str, str]]:
        """For each part of a pipeline, its keys by their names without its prefix. A model's own file names none."""
        found: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for key in self.checkpoint.entries:
            if match := _KOHYA.match(key):
                found[_KOHYA_PARTS.get(match[1], match[1])][key[match.end() :]] = key
            elif (match := _COMPONENT.match(key)) and "r" not in self._settings:
                found[match[1]][key[match.end() :]] = key
            else:
                found[""][key] = key
        return dict(found)

    def as_peft(self, component: str, weights: Collection[str] | None) -> tuple[Checkpoint, Made | None]:
        """An adapter's own file, and its config if that is recorded. `weights` are the names in the base."""
        keys, entries = self.components[component], {}
        modules = _modules_by_spelling(weights or ())
        alphas: dict[str, float] = {}
        ranks: dict[str, int] = {}
        homeless = []
        for name, key in keys.items():
            match = _KEY.fullmatch(name)
            if match is None or key not in self.checkpoint.tensors:
                entries[PREFIX + name] = self.checkpoint.entries[key]  # a merge refuses what it cannot use
                continue
            module, tensor = match["module"], self.checkpoint.tensors[key]
            if _KOHYA.match(key) and weights is not None:
                found = modules.get(module.replace(".", "_").removeprefix(_TEXT_PREFIX), [])
                if len(found) != 1:
                    homeless.append(key)
                    continue
                module = found[0]
            if match["other"] == "alpha" and tensor.numel == 1:
                alphas[module] = float(self.checkpoint.read(key).item())
                continue
            part = f"{_PARTS[match['factor']]}.{match['leaf']}" if match["factor"] else match["other"]
            entries[f"{PREFIX}{module}.{part}"] = tensor
            if part == "lora_A.weight" and tensor.shape:
                ranks[module] = tensor.shape[0]
        if homeless:
            message = f"has layers that are no one module of the base: {folded_text(homeless, 3)}"
            hint = "Give the model that it was trained on, under the names that it had then, as --base."
            raise CkptError("base-differs", message, self.checkpoint.location, hint, tensors=homeless)
        is_kohya = bool(alphas) or any(map(_KOHYA.match, keys.values()))
        settings = _from_layers(ranks, alphas) if is_kohya and ranks else self._recorded(component)
        text = json.dumps({"peft_type": "LORA", **settings}, indent=2) + "\n"
        config = Made(self.checkpoint.path, text.encode()) if settings else None
        return replace(self.checkpoint, entries=entries), config

    def _recorded(self, component: str) -> dict[str, Any]:
        prefix = f"{component}." if component else ""
        return {key.removeprefix(prefix): each for key, each in self._settings.items() if key.startswith(prefix)}


def image_lora_of(checkpoint: Checkpoint) -> ImageLora | None:
    """PEFT's names under `transformer.` may be GPT-2's, so those need diffusers' header or its file's name."""
    names = checkpoint.entries
    if not any(map(is_adapter_key, names)) or 2 * sum(_KEY.fullmatch(name) is not None for name in names) < len(names):
        return None
    header = (
        read_with_metadata(checkpoint.files[0])[1] if checkpoint.layout == "safetensors" and checkpoint.files else {}
    )
    lora = ImageLora(checkpoint, header or {})
    is_spelled_so = checkpoint.location.name.startswith("pytorch_lora_weights") or any(map(_OWN_SPELLING.search, names))
    is_of_pipeline = all(_KOHYA.match(name) or _COMPONENT.match(name) for name in names)
    return lora if SETTINGS in lora.header or (is_spelled_so and is_of_pipeline) else None


def _modules_by_spelling(weights: Collection[str]) -> dict[str, list[str]]:
    """CLIP's text encoder is saved with its prefix or without."""
    modules = defaultdict(list)
    for module in (name.removesuffix(".weight") for name in weights if name.endswith(".weight")):
        modules[module.replace(".", "_").removeprefix(_TEXT_PREFIX)].append(module)
    return modules


def _from_layers(ranks: Mapping[str, int], alphas: Mapping[str, float]) -> dict[str, Any]:
    """A layer without an alpha has its rank as one."""
    settings: dict[str, Any] = {"target_modules": sorted(ranks)}
    every_alpha = {module: alphas.get(module, rank) for module, rank in ranks.items()}
    for usual_key, pattern_key, values in (("r", "rank_pattern", ranks), ("lora_alpha", "alpha_pattern", every_alpha)):
        usual = settings[usual_key] = Counter(values.values()).most_common(1)[0][0]
        settings[pattern_key] = {f"^{re.escape(module)}": each for module, each in values.items() if each != usual}
    return settings
