"""What must change in a config whose weights have new tokens, new labels or an untied head."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.models.assignments import labels_named
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.names import EMBEDDING, is_vocabulary
from ckpt_cli.core.table.checkpoint import Checkpoint, Tensor

_VOCABULARY_SIZES = ("vocab_size", "decoder_vocab_size")
_LABELS = re.compile(r"(score|classifier(\.out_proj)?)\.weight")


def vocabulary_change(
    tensors: Mapping[str, Tensor], base: Checkpoint, config: ModelConfig | None, is_own_base: bool, path: object
) -> tuple[int, int] | None:
    """The size before and after, if tokens were added. Raises unless all that has a row for each token has them."""

    def sizes_in(table: Mapping[str, Tensor]) -> dict[str, int]:
        shapes = {name: each.shape for name, each in table.items() if is_vocabulary(name) and each.shape}
        return {name: shape[-1 if name.endswith("final_logits_bias") else 0] for name, shape in shapes.items()}

    before, after = sizes_in(base.tensors), sizes_in(tensors)
    for name, size in after.items():
        if before.get(name, size) != size:
            if stale := [other for other, each in after.items() if each == before[name]]:
                message = (
                    f"has {size:,} tokens in {name}, but neither it nor the base has more than {before[name]:,} in "
                    f"{folded_text(stale, 4)}"
                    if size > before[name]
                    else f"has {size:,} tokens in {name}, but the base has {before[name]:,} in {folded_text(stale, 4)}"
                )
                hint = "Give as --base the model that training began with, saved after its embeddings were resized."
                raise CkptError("base-differs", message, path, hint, tensors=stale)
            grown = [other for other, each in after.items() if before.get(other, each) != each]
            if config and config.vocabulary != size and len({before[other] - after[other] for other in grown}) > 1:
                message = f"changes the rows of {folded_text(grown, 4)} by different amounts, which no vocab_size says"
                raise CkptError("unmergeable", message, path, "Give the resized model as --base.", tensors=grown)
            if config and "src_vocab_size" in config.settings:
                message = f"changes the rows of {name}, in a model whose two languages each have a vocabulary"
                raise CkptError("unmergeable", message, path, "Give the resized model as --base.", tensors=grown)
            return before[name], size
    listed = config.vocabulary if config and is_own_base else None
    sizes = set(after.values())
    if listed is not None and len(sizes) == 1 and listed not in sizes and any(map(EMBEDDING.search, after)):
        return listed, sizes.pop()
    return None


def config_changes(
    config: ModelConfig, vocabulary: tuple[int, int] | None, is_untied: bool, copies: Mapping[str, Tensor]
) -> dict[str, Any]:
    """Top-level settings with their new values."""

    def changes_in(section: Mapping[str, Any]) -> dict[str, Any]:
        changes: dict[str, Any] = {"tie_word_embeddings": False} if is_untied else {}
        if vocabulary is not None:
            changes |= {key: vocabulary[1] for key in _VOCABULARY_SIZES if section.get(key) == vocabulary[0]}
        return changes

    changes, text = changes_in(config.settings), config.settings.get("text_config")
    if isinstance(text, dict):
        # A section leaves out what is its type's default.
        size = {"vocab_size": vocabulary[1]} if vocabulary and "vocab_size" not in text else {}
        changes |= {"text_config": text | inner} if (inner := changes_in(text) | size) else {}
    elif vocabulary is not None and "vocab_size" not in config.settings:
        changes["vocab_size"] = vocabulary[1]
    count = next((each.shape[0] for name, each in copies.items() if _LABELS.fullmatch(name) and each.shape), None)
    return changes if count is None else changes | label_changes(config, count)


def label_changes(config: ModelConfig, count: int) -> dict[str, Any]:
    labels = config.settings.get("id2label")
    if count == (len(labels) if isinstance(labels, dict) else config.settings.get("num_labels", 2)):
        return {}
    changes = labels_named([f"LABEL_{index}" for index in range(count)])
    # The kind of problem was the old head's, and a model works its own out from the labels.
    stale = {"num_labels": count, "problem_type": None}
    return changes | {key: value for key, value in stale.items() if key in config.settings}
