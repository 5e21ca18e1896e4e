"""A hand-written loop, and any trainer that is not known. It has the last say about every save."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import ClassVar

from ckpt_cli.core.layouts.files import ADAPTER_FILES, MODEL_FILES
from ckpt_cli.core.numbering import numbered
from ckpt_cli.core.trainers.trainer import FileRole, Trainer

_COUNTER_WORDS = ("checkpoint", "ckpt", "step", "iter", "epoch")
_NO_WEIGHTS = (".", "training_args", "optimizer", "scheduler", "scaler", "rng_state")
_CONFIG_AND_TOKENIZER = re.compile(
    r"(adapter_|generation_|tokenizer_|(video_)?preprocessor_|processor_)?config\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab)\.json|(vocab|merges)\.txt"
    r"|(tokenizer|spiece|sentencepiece\.bpe)\.model|chat_template\.(jinja|json)"
)


class PlainLoop(Trainer):
    name = "plain"
    title = "a hand-written loop"
    # The names that the Hugging Face libraries use, and that loops borrow from them.
    files: ClassVar = {
        MODEL_FILES.pattern: FileRole.WEIGHTS,
        ADAPTER_FILES.pattern: FileRole.WEIGHTS,
        r"optimizer(_\d+)?(\.pt|\.bin)?|optim|optim(izer)?_states?": FileRole.OPTIMIZER,
        r"scheduler(_\d+)?\.(pt|bin)": FileRole.SCHEDULER,
        r"(rng_state|random_states|scaler|sampler|custom_checkpoint)(_\d+)?\.(pth|pkl|pt|bin)": FileRole.STATE,
        _CONFIG_AND_TOKENIZER.pattern: FileRole.COPIED,
    }
    settings_keys = ("args", "hparams", "config")
    logged_arguments = ("args.json",)

    def resumes_from(self, name: str, is_folder: bool) -> bool:
        """A counted folder may also be a run of its own, so the name counts only among a run's entries."""
        field = numbered(name) if is_folder else None
        return field is not None and field.word in _COUNTER_WORDS

    def is_passage(self, name: str) -> bool:
        return name == "checkpoints"

    def claims(self, name: str, is_folder: bool, names: Collection[str], role: str | None) -> bool:
        return True

    def rules_out_weights(self, name: str) -> bool:
        """A `sampler_100.pt` may well be a model."""
        return name.startswith(_NO_WEIGHTS)
