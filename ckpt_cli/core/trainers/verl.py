"""What verl and SkyRL put around a model's files: the step's folder, the config, and a record of LoRA's settings."""

from __future__ import annotations

import json
from dataclasses import replace

from ckpt_cli.core.adapters.keys import PREFIX, adapter_key, rooted
from ckpt_cli.core.containers.settings import read_settings
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.made import Made
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.trainers.names import MAIN_ROLES, OTHER_ROLES, TRACKED_FOLDER

ADAPTER_FOLDER = "lora_adapter"
ASK_FOR_ALPHA = (
    'Put the run\'s lora_rank and lora_alpha into a file, as {"r": RANK, "lora_alpha": ALPHA}, '
    "and pass it as --adapter-config FILE."
)
_LORA_RECORD = "lora_train_meta.json"
_FACTORS = ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B")
RECORDS = ("fsdp_config.json", _LORA_RECORD)
CONFIG_FOLDERS = ("huggingface", ADAPTER_FOLDER)


def recognise(checkpoint: Checkpoint) -> Checkpoint:
    if not checkpoint.run.is_torch or checkpoint.framework is not None:
        return checkpoint
    folder = checkpoint.location
    steps = [each for each in (folder, folder.parent) if (match := TRACKED_FOLDER.fullmatch(each.name)) and match[1]]
    is_verls = any("_world_size_" in file.location.name for file in checkpoint.files[:1])
    if not is_verls and not (steps and folder.name in (*MAIN_ROLES, *OTHER_ROLES)):
        return checkpoint
    is_skyrls = folder.name == "policy" or (folder.parent / "policy").is_folder()
    return replace(checkpoint, framework="skyrl" if is_skyrls else "verl")


def config_folders(checkpoint: Checkpoint) -> list[Location]:
    """Where the config, the tokenizer and an adapter's config lie. Megatron's files are a folder further in."""
    folder = checkpoint.location
    homes = [folder, folder.parent] if folder.name == "dist_ckpt" else [folder]
    return [home / name for home in homes for name in CONFIG_FOLDERS if (home / name).is_folder()]


def lora_config(checkpoint: Checkpoint, record: Location | None = None) -> Location | None:
    """An adapter's config, from its keys and verl's record, or a user's like it. None unless that has a real alpha."""
    record = record or checkpoint.location / _LORA_RECORD
    saved = read_settings(record) if record.is_file() else None
    if not isinstance(saved, dict) or "peft_type" in saved or not saved.get("lora_alpha") or not saved.get("r"):
        return None
    found = [(name, match) for name in checkpoint.entries if (match := adapter_key(name))]
    # verl itself sets none of the options that would add other keys, so these were made by changed code.
    if not found or any(match["holder"] not in _FACTORS for _, match in found):
        return None
    modules = sorted({rooted(name[: match.start() - 1]).removeprefix(PREFIX) for name, match in found})
    text = json.dumps({"peft_type": "LORA", "target_modules": modules, **saved}, indent=2, default=str) + "\n"
    return Made(str(record), text.encode())
