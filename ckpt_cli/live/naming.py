"""Which key of a checkpoint is which key of a live module, by the mappings that the commands use."""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile
from typing import Any

from ckpt_cli.core.io.location import Location
from ckpt_cli.core.matching.match import match
from ckpt_cli.core.matching.model import BuiltModel
from ckpt_cli.core.matching.report import Match
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.families import as_transformers, has_trainers_names
from ckpt_cli.core.models.hub_names.aligning import match_across
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.table.keys import KeyRules
from ckpt_cli.core.table.select import with_rules


def config_of_module(module: Any) -> ModelConfig | None:
    """The `config.json` that `save_pretrained` would write; None unless it is a transformers model."""
    classes = type(module).__mro__
    if not any(each.__name__ == "PreTrainedModel" for each in classes):
        return None
    # FSDP2 makes a subclass of the model's class, as users do.
    own = next(each for each in classes if each.__module__.startswith("transformers."))
    name = own.__name__ if own.__module__.startswith("transformers.models.") else type(module).__name__
    return ModelConfig(Location(f"the config of {name}"), {**module.config.to_dict(), "architectures": [name]})


def without_trainers_names(checkpoint: Checkpoint, model: BuiltModel, config: ModelConfig | None) -> Checkpoint:
    """Megatron and torchtitan fuse rows and order them otherwise, which no rename would mend."""
    if config is None or not has_trainers_names(checkpoint) or match(checkpoint, model).loads:
        return checkpoint
    return as_transformers(checkpoint, config)


def match_module(checkpoint: Checkpoint, model: BuiltModel, config: ModelConfig | None, auto_rename: bool) -> Match:
    """Wrappers such as `module.` and `_orig_mod.` are known by name, so they are mended unasked."""
    config = config or checkpoint.model.config
    found = match_across(checkpoint, model, auto_rename, config)
    wrappers = list(takewhile(lambda each: each.unambiguous and each.cause == "wrapper", found.suggested_renames))
    if found.loads or not wrappers:
        return found
    unwrapped = with_rules(found.checkpoint, KeyRules(rename=[each.rule for each in wrappers]))
    again = match_across(unwrapped, model, config=config)
    return replace(again, applied_renames=wrappers, is_mapped=found.is_mapped or again.is_mapped)
