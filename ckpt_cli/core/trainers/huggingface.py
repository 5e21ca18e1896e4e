"""The folders of Trainer and accelerate, and the files that `from_pretrained` needs beside the weights."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ckpt_cli.core.errors import if_readable
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.models.config import CONFIG, ModelConfig, read_config
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.trainers.verl import config_folders

_NUMBERED_FOLDER = re.compile(r"checkpoint[-_](\d{1,18})")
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


def config_of(checkpoint: Checkpoint) -> ModelConfig | None:
    """The transformers config that lies with a checkpoint, if one does and can be read."""
    for folder in folders_around(checkpoint):
        with if_readable():
            if (config := read_config(folder / CONFIG)).model_type:
                return config
    return None


def checkpoint_number(name: str) -> int | None:
    match = _NUMBERED_FOLDER.fullmatch(name)
    return int(match[1]) if match else None


def numbered_folders(names: Iterable[str]) -> list[str]:
    """The `checkpoint-N` among `names`, oldest first."""
    numbers = {name: number for name in names if (number := checkpoint_number(name)) is not None}
    return sorted(numbers, key=numbers.__getitem__)


def recognise(checkpoint: Checkpoint) -> Checkpoint:
    folder = checkpoint.location if checkpoint.run.is_torch else checkpoint.save_folder
    if folder is not None and checkpoint.framework is None and checkpoint.run.engine:
        for name, framework in (("trainer_state.json", "trainer"), ("random_states_0.pkl", "accelerate")):
            if (folder / name).is_file():
                return replace(checkpoint, framework=framework)
    return checkpoint


def folders_around(checkpoint: Checkpoint) -> list[Location]:
    """Where a framework may have left the config: beside the tag, then in Trainer's output folder."""
    folder = checkpoint.save_folder
    if folder is None:
        return []
    own = [*config_folders(checkpoint), checkpoint.location] if checkpoint.run.is_torch else []
    return [*own, folder] if checkpoint_number(folder.name) is None else [*own, folder, folder.parent]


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
