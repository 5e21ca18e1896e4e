"""The folders of Trainer and accelerate, and the files that `from_pretrained` needs beside the weights."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckpt_cli.core.checkpoint import Checkpoint
from ckpt_cli.core.containers.settings import read_settings
from ckpt_cli.core.dtypes import DType
from ckpt_cli.core.errors import CkptError, if_readable
from ckpt_cli.core.frameworks.verl import config_folders
from ckpt_cli.core.io.location import Location

CONFIG = "config.json"
_NUMBERED_FOLDER = re.compile(r"checkpoint[-_](\d{1,18})")
_DTYPE_KEYS = ("dtype", "torch_dtype")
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


@dataclass(frozen=True)
class ModelConfig:
    """A `config.json`, which may be that of transformers, of diffusers or of some other program."""

    location: Location
    settings: Mapping[str, Any]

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
    folder = checkpoint.location if checkpoint.job else checkpoint.save_folder
    if folder is not None and checkpoint.framework is None and (checkpoint.training or checkpoint.job):
        for name, framework in (("trainer_state.json", "trainer"), ("random_states_0.pkl", "accelerate")):
            if (folder / name).is_file():
                return replace(checkpoint, framework=framework)
    return checkpoint


def folders_around(checkpoint: Checkpoint) -> list[Location]:
    """Where a framework may have left the config: beside the tag, then in Trainer's output folder."""
    folder = checkpoint.save_folder
    if folder is None:
        return []
    own = [*config_folders(checkpoint), checkpoint.location] if checkpoint.job else []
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


def without_dtypes(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {
        key: value if key == "quantization_config" else without_dtypes(value)
        for key, value in settings.items()
        if key not in _DTYPE_KEYS
    }


def dtypes_in(settings: Any) -> set[str]:
    if not isinstance(settings, dict):
        return set()
    inner = (dtypes_in(value) for key, value in settings.items() if key != "quantization_config")
    return {each for key in _DTYPE_KEYS if isinstance(each := settings.get(key), str)}.union(*inner)


def config_with_dtype(location: Location, dtype: DType, changes: Mapping[str, Any]) -> bytes:
    """transformers 5 loads a model in its config's dtype, so a stale one would round the weights again."""
    config = copy.deepcopy({**read_config(location).settings, **changes})
    if "model_type" not in config and not config.keys() & {*_DTYPE_KEYS, "architectures"}:
        return location.read_whole()  # some other program's config.json

    def set_dtype(section: dict[str, Any]) -> None:
        section.update({key: dtype.name for key in _DTYPE_KEYS if key in section})
        for key, value in section.items():
            if isinstance(value, dict) and key != "quantization_config":
                set_dtype(value)

    if not config.keys() & set(_DTYPE_KEYS):
        config.update(dict.fromkeys(_DTYPE_KEYS))
    set_dtype(config)
    return (json.dumps(config, indent=2) + "\n").encode()
