"""The files that a model needs beside its weights, chosen by leaving out weights and training state."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from ckpt_cli.core.containers.settings import read_settings
from ckpt_cli.core.errors import if_readable
from ckpt_cli.core.frameworks.huggingface import (
    CONFIG,
    FAMILIES,
    TEMPLATES,
    TOKENIZER,
    ModelConfig,
    checkpoint_number,
    read_config,
)
from ckpt_cli.core.io.location import Listed, Location

_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|pkl|distcp|h5|msgpack|ot|onnx(_data)?|gguf|tflite|pb|mlmodel|nemo)(\..*)?", re.I
)
_NOT_THE_MODELS = re.compile(
    # Hidden files, and what a trainer writes for itself.
    r"\..*|__pycache__|latest(_.*)?|zero_to_fp32\.py|trainer_state\.json|adapter_config\.json|(\w+_)?results\.json"
    r"|(.*[_-])?(args|arguments|hparams|secrets?|credentials?)\.\w+|(ds|deepspeed|fsdp)_config.*|metadata\.json"
    r"|lora_train_meta\.json|.*\.index\.json|events\.out\..*|runs|wandb|logs?|token"
    # The model card is that of another model; the rest is data, logs and media.
    r"|readme.*|.*\.(log|out|err|lock|tmp|jsonl|csv|tsv|parquet|arrow|zip|tar|gz|sh|ipynb|pem|key|pdf|png|jpe?g|gif|mp4)",
    re.I,
)
_QUANTIZATION = re.compile(r"\w*quant\w*_config\.json")
_MARKS_A_PART = re.compile(r"\w*config\.json|.*\.(py|jinja)")
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.([\w.]+)\s+import\b", re.MULTILINE)
_MOST_NBYTES = 64 << 20
_DEEPEST = 3


def model_files_in(folders: Sequence[Location]) -> dict[str, Location]:
    """Each name from the first folder that has it. Files that only work together come from one folder."""
    offers: list[dict[str, Location]] = []
    for folder in folders:
        with if_readable():  # a file can be readable in a folder that is not
            offers.append(_offered(folder, is_config_due=not any(CONFIG in each for each in offers), among=folders))
    found: dict[str, Location] = {}
    for offer in offers:
        # A template belongs to its tokenizer, which may hold it inside. Only a processor's is apart from that.
        taken = [family for family in FAMILIES if any(family.fullmatch(name.partition("/")[0]) for name in found)]
        taken += [_QUANTIZATION] if CONFIG in found else []
        is_own_template = TOKENIZER in taken and TEMPLATES not in taken and not _holds_template(found)
        taken += [TEMPLATES] if TOKENIZER in taken else []
        for name, location in offer.items():
            is_free = not any(family.fullmatch(name.partition("/")[0]) for family in taken)
            if is_free or (is_own_template and name == "chat_template.json"):
                found.setdefault(name, location)
    return found


def _holds_template(files: Mapping[str, Location]) -> bool:
    return any("chat_template" in _settings(files.get(f"{kind}_config.json")) for kind in ("tokenizer", "processor"))


def _settings(location: Location | None) -> Mapping[str, object]:
    with if_readable():
        if location is not None and isinstance(settings := read_settings(location), dict):
            return settings
    return {}


def _offered(folder: Location, is_config_due: bool, among: Sequence[Location]) -> dict[str, Location]:
    """A folder that is not one model's own, such as a home folder, gives only the files that are known by name."""
    listing = folder.listing()
    holds_runs = any(checkpoint_number(each.name) is not None and each.parent == folder for each in among)
    is_models = checkpoint_number(folder.name) is not None and not holds_runs
    if CONFIG in listing and (is_config_due or not holds_runs):
        with if_readable():
            is_models |= read_config(folder / CONFIG).is_a_models
    found = {}
    for name, listed in listing.items():
        is_known = any(family.fullmatch(name) for family in FAMILIES)
        if is_known and not listed.is_folder:
            found[name] = folder / name
        elif is_known or is_models:
            found |= dict(_files(folder / name, name, listed))
    return found


def _files(location: Location, name: str, listed: Listed) -> Iterator[tuple[str, Location]]:
    """A folder comes along if it holds code or settings and no weights, as that of a second tokenizer does."""
    if _NOT_THE_MODELS.fullmatch(location.name) or _WEIGHTS.fullmatch(location.name):
        return
    if not listed.is_folder:
        yield from [(name, location)] if listed.nbytes <= _MOST_NBYTES else []
    elif name.count("/") < _DEEPEST and checkpoint_number(location.name) is None:
        with if_readable():
            listing = location.listing()
            if any(map(_MARKS_A_PART.fullmatch, listing)) and not any(map(_WEIGHTS.fullmatch, listing)):
                for inner, each in listing.items():
                    yield from _files(location / inner, f"{name}/{inner}", each)


def missing_modules(config: ModelConfig, files: Mapping[str, Location]) -> list[str]:
    """The files of remote code that the config's classes are in, or import, and that `files` lacks."""
    due = [f"{each.rpartition('.')[0]}.py" for each in config.remote_classes.values() if "--" not in each]
    for name in due:
        if name in files:
            package = name[: name.rfind("/") + 1]
            imports = _RELATIVE_IMPORT.findall(files[name].read_whole().decode(errors="replace"))
            paths = [package + each.replace(".", "/") for each in imports if not each.startswith(".")]
            due += {f"{path}.py" for path in paths if f"{path}/__init__.py" not in files} - set(due)
    return sorted({name for name in due if name not in files})
