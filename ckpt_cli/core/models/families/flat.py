"""Dialects whose decoder has `tok_embeddings` and `layers` at its top, as Meta's first Llama had."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from ckpt_cli.core.errors import UnsupportedError
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.families.family import Dialect
from ckpt_cli.core.names import without_torch_wrappers
from ckpt_cli.core.table.checkpoint import Checkpoint, amended
from ckpt_cli.core.table.keys import rekeyed

EMBEDDING = "tok_embeddings.weight"
_FACTOR = re.compile(r".*\.lora_[ab]\.weight")
_NOT_WEIGHTS = re.compile(r"freqs_cis|rope_cache|rope\.freqs")


@dataclass(frozen=True)
class FlatDialect(Dialect):
    marks: Collection[str]
    """Names of which each of its models has one. Others, such as InternLM2, have most of the rest too."""

    def recognises(self, checkpoint: Checkpoint) -> bool:
        return self.prefix_in(checkpoint.entries) is not None and not self.is_for_remote_code(checkpoint.model.config)

    def prefix_in(self, names: Collection[str]) -> str | None:
        """That of the first decoder with this dialect's names."""
        prefixes = _prefixes(names)
        plain = set(map(without_torch_wrappers, names)) if prefixes else set()
        return next((each for each in prefixes if any(each + mark in plain for mark in self.marks)), None)

    def is_for_remote_code(self, config: ModelConfig | None) -> bool:
        """A model that is saved beside its own code has the names which that code loads."""
        known = [family.decoder_type.model_type for family in self.families]
        return config is not None and bool(config.remote_classes) and config.model_type not in known

    def own(self, checkpoint: Checkpoint) -> Checkpoint:
        if factors := list(filter(_FACTOR.fullmatch, checkpoint.entries)):
            message = f"has LoRA factors under {self.title}'s names, which are not merged: {folded_text(factors, 2)}"
            hint = f"Have {self.title} save the merged model, or the adapter in PEFT's form, and give that."
            raise UnsupportedError("unmapped", message, checkpoint.location, hint, tensors=factors)
        prefix = self.prefix_in(checkpoint.entries) or ""
        entries = rekeyed(checkpoint.entries, lambda name: _own_name(name, prefix))
        return replace(amended(checkpoint, entries), module_versions=None)


def _prefixes(names: Collection[str]) -> list[str]:
    """What stands before each decoder's names, shortest first. A file may also hold an EMA or a critic."""
    found = (without_torch_wrappers(name).removesuffix(EMBEDDING) for name in names if name.endswith(EMBEDDING))
    return sorted(found, key=len)


def _own_name(name: str, prefix: str) -> str | None:
    """None for the tables that a model makes for itself."""
    bare = without_torch_wrappers(name).removeprefix(prefix)
    return None if _NOT_WEIGHTS.fullmatch(bare) else bare
