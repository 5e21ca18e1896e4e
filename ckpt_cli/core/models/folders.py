"""The config and the tokenizer that lie around a checkpoint."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cached_property

from ckpt_cli.core.errors import if_readable
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.models.config import CONFIG, ModelConfig, read_config

TOKENIZER = re.compile(
    r"tokenizer(_config)?\.json|(special_tokens_map|added_tokens|vocab|normalizer|tekken)\.json|(vocab|merges)\.txt"
    r"|(tokenizer|spiece|sentencepiece(\.bpe)?|spm(_char)?|tiktoken)\.model(\.v\d+)?|(source|target)\.spm|bpe\.codes"
    r"|[\w.-]+\.tiktoken|prophetnet\.tokenizer"
)
TEMPLATES = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates")
SETTINGS_FAMILIES = (
    re.compile(r"config\.json"),
    re.compile(r"generation_config\.json"),
    TOKENIZER,
    TEMPLATES,
    re.compile(r"(video_)?preprocessor_config\.json|processor_config\.json"),
)
"""Files of one family must come from one folder: half of one tokenizer and half of another is neither."""
_FAMILIES = (
    *SETTINGS_FAMILIES,
    re.compile(r"(configuration|modeling)_\w+\.py"),
    re.compile(r"tokenization_\w+\.py"),
    re.compile(r"(image_|video_)?processing_\w+\.py"),
)


class Surroundings:
    """The folders around one checkpoint. Nothing is listed or read until it is asked for, and then only once."""

    def __init__(self, find_folders: Callable[[], Sequence[Location]] = tuple) -> None:
        self._find_folders = find_folders

    @cached_property
    def folders(self) -> Sequence[Location]:
        return self._find_folders()

    @cached_property
    def config(self) -> ModelConfig | None:
        """The first transformers config that can be read."""
        for folder in self.folders:
            with if_readable():
                if (config := read_config(folder / CONFIG)).model_type:
                    return config
        return None


def side_files_in(folders: Sequence[Location]) -> dict[str, Location]:
    """The config, tokenizer and template files, each family from the first folder that has it."""
    listings = []
    for folder in folders:
        with if_readable():  # a file can be readable in a folder that is not
            listings.append((folder, folder.listing()))
    found: dict[str, Location] = {}
    for family in _FAMILIES:
        for folder, listing in listings:
            names = [name for name in listing if family.fullmatch(name)]
            for name in names:
                inner = (folder / name).listing() if listing[name].is_folder else None
                if inner is None:
                    found[name] = folder / name
                else:
                    found |= {f"{name}/{each}": folder / name / each for each in inner if not inner[each].is_folder}
            if names:
                break
    return found
