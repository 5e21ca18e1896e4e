"""A saved PEFT adapter against the adapters of a live module: its keys there, and its scale."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from ckpt_cli.core.adapters.config import AdapterConfig
from ckpt_cli.core.adapters.finding import config_around
from ckpt_cli.core.adapters.keys import (
    PREFIX,
    PROMPT_PREFIX,
    adapter_key,
    adapter_names,
    in_adapter_file,
    is_adapter_key,
    rooted,
    without_levels,
)
from ckpt_cli.core.adapters.saving import PROMPT
from ckpt_cli.core.errors import CkptError, Problem, if_readable, some_of
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.names import without_torch_wrappers
from ckpt_cli.core.table.checkpoint import Checkpoint, amended
from ckpt_cli.core.table.keys import rekeyed


@dataclass(frozen=True)
class LiveKeys:
    """PEFT leaves the adapter's name out of the keys that it saves."""

    by_saved: dict[str, str] = field(default_factory=dict)
    """The module's key for each key of an adapter's file."""
    of_others: Collection[str] = ()
    """The keys of the module's other adapters, which that file cannot hold."""

    def key_for(self, saved: str) -> str:
        spellings = (saved, rooted(saved.replace(".modules_to_save.", ".")))
        return next((self.by_saved[each] for each in spellings if each in self.by_saved), saved)

    def applied_to(self, table: Checkpoint) -> Checkpoint:
        if not self.by_saved:
            return table

        def new_name(key: str) -> str | None:
            # PEFT saves its copy of a resized embedding under both names.
            is_repeat = ".modules_to_save." in key and key.replace(".modules_to_save.", ".") in table.entries
            return None if is_repeat else self.key_for(key)

        return amended(table, rekeyed(table.entries, new_name))


def live_keys(module: Any, keys: Collection[str], saved: Checkpoint) -> LiveKeys:
    """Empty unless `saved` has the keys of an adapter's file, and the module, whose `keys` these are, an adapter."""
    names = adapter_names(keys)
    is_file = PROMPT in saved.entries or any(map(is_adapter_key, saved.entries))
    if not names or not is_file or adapter_names(saved.entries):
        return LiveKeys()
    target, prefix = _target(module, names, saved), PROMPT_PREFIX if PROMPT in saved.entries else PREFIX
    owners = {key: match["adapter"] if (match := adapter_key(key)) else None for key in keys}
    own = [key for wanted in (None, target) for key, owner in owners.items() if owner == wanted]
    by_saved = {name: key for key in own if (name := in_adapter_file(key, prefix))}
    return LiveKeys(by_saved, owners.keys() - set(own))


def _target(module: Any, names: list[str], saved: Checkpoint) -> str:
    """The adapter that has the saved one's name, or else the only one, or else the active one."""
    if saved.adapter is not None and saved.adapter in names:
        return saved.adapter
    if len(names) == 1:
        return names[0]
    # On a transformers model, `active_adapters` is a method.
    lists = (getattr(each, "active_adapters", None) for each in module.modules())
    active = next((each for each in lists if isinstance(each, list)), [])
    if len(active) != 1:
        message = f"holds one adapter, and the model has several, of which not just one is active: {some_of(names)}"
        raise CkptError("ambiguous-key", message, saved.location, "Choose one with the model's `set_adapter`.")
    return str(active[0])


def scale_findings(module: Any, loaded: Collection[str], saved: Checkpoint) -> Iterator[Problem]:
    """No weight records alpha, so a layer of another scale loads without a word and computes something else."""
    factors = [match for key in loaded if (match := adapter_key(key))]
    factors = [match for match in factors if match["holder"] in ("lora_A", "lora_embedding_A")]
    layers = {without_torch_wrappers(f"{name}."): each for name, each in module.named_modules()} if factors else {}
    for adapter in dict.fromkeys(match["adapter"] for match in factors):
        config = _saved_config(saved, adapter)
        if config is None:
            continue
        scales: dict[str, tuple[float, float]] = {}
        for path in (match.string[: match.start()] for match in factors if match["adapter"] == adapter):
            layer = layers.get(without_torch_wrappers(path))
            scaling = getattr(layer, "scaling", None)
            if not isinstance(scaling, dict) or adapter not in scaling:
                continue
            name = without_levels(rooted(path).removeprefix(PREFIX).rstrip("."))
            if parameter := getattr(layer, "parameter_name", None):  # one of `target_parameters`
                name = f"{name}.{parameter}"
            if not math.isclose(trained := config.scale_for(name), scaling[adapter], rel_tol=1e-6):
                scales[name] = trained, scaling[adapter]
        if scales:
            trained, live = next(iter(scales.values()))
            message = f"gives the scale {trained:g} where the model has {live:g}, in {folded_text(scales, 3)}"
            hint = "Build the model from this config: `get_peft_model(base, LoraConfig.from_pretrained(folder))`."
            yield Problem("config-misfit", message, str(config.location), hint, tuple(scales))


def _saved_config(saved: Checkpoint, adapter: str) -> AdapterConfig | None:
    """Of what goes into this adapter of the module. None unless it records a scale."""
    names = adapter_names(saved.entries)
    with if_readable():
        if file := config_around(saved, adapter if adapter in names else next(iter(names), None)):
            config = AdapterConfig.read(file)
            return config if config.method == "LORA" and config["r"] and config["lora_alpha"] else None
    return None
