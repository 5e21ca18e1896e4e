"""The names that frameworks give the files of a save, and that a save goes by while it is replaced and backed up."""

from __future__ import annotations

import re
from enum import IntEnum

RESTORE_FILE = "restore.pt"
RESTORE_FOLDER = "deepspeed_restore"
STEP_FILE = "restore_ckpt.pt"
TRAINER_STATE = "trainer_state.json"
LIGHTNING_LAST = "last.ckpt"
SET_ASIDE = ".ckpt-set-aside"
SETTINGS_KEYS = ("hyper_parameters", "args", "hparams", "config")
"""Where a save keeps its run's arguments."""

LATEST_FILES = ("latest", "latest_universal")
TRACKERS = {
    **dict.fromkeys(("megatron", "verl"), "latest_checkpointed_iteration.txt"),
    "skyrl": "latest_ckpt_global_step.txt",
}
"""These frameworks' `latest`. It holds the number of a step's folder, or "release"."""
BRIDGE_STATE = "latest_train_state.pt"
"""Megatron Bridge loads the step that is in this file, and reads the tracker only without it."""
TRACKED_FOLDER = re.compile(r"global_step_(\d{1,18})|iter_(\d{1,18})|release")
POINTER_FILES = (*LATEST_FILES, *dict.fromkeys(TRACKERS.values()))
MAIN_ROLES = ("actor", "policy")
OTHER_ROLES = ("critic",)
"""The folders of the models that reinforcement learning trains together."""
DATA_POSITION = "data.pt"
CLOSING_FILES = (TRAINER_STATE, "random_states_0.pkl", STEP_FILE)
"""What a framework writes last, or nearly, beside the weights."""
FSDP_MODEL = "pytorch_model_fsdp_0"
ONE_OF_SEVERAL_MODELS = re.compile(r"(?:model|pytorch_model(?:_fsdp)?)(?:_(\d\d?))?(?:\.safetensors|\.bin)?")
"""As accelerate numbers the models of one save."""
MODEL_FILES = re.compile(
    r"(model|(?:diffusion_)?pytorch_model)(-\d{5,}-of-\d{5,}(\.bridge\d+)?)?\.(safetensors|bin)(\.index\.json)?"
)
ADAPTER_FILES = re.compile(r"adapter_model\.(safetensors|bin)")
OPTIMIZER = re.compile(r"optimizer(_\d+)?(\.pt|\.bin)?")
SCHEDULER = re.compile(r"scheduler(_\d+)?\.(pt|bin)")
RANDOM_STATE = re.compile(r"rng_state(?:_(\d{1,9}))?\.pth|random_states_(\d{1,9})\.pkl")
RESUME_STATE = re.compile(r"(rng_state|random_states|scaler|sampler|custom_checkpoint)(_\d+)?\.(pth|pkl|pt|bin)")
_SAVE_FILES = (MODEL_FILES, ADAPTER_FILES, ONE_OF_SEVERAL_MODELS, OPTIMIZER, SCHEDULER, RESUME_STATE)
_EXTENSIONS = r"(?:\.[A-Za-z]\w*)*"


class Generation(IntEnum):
    """At the same step, the first wins."""

    PRIMARY = 0
    TMP = 1
    OLD = 2
    BACKUP = 3


def is_save_file(name: str) -> bool:
    """Whether a framework's folder holds it for one step only, unlike a config or a tokenizer."""
    return name in CLOSING_FILES or (name != "model" and any(pattern.fullmatch(name) for pattern in _SAVE_FILES))


def pointer_name(layout: str) -> str:
    return LATEST_FILES[layout == "universal"]


def tracked_as(name: str) -> str | None:
    """What a tracker holds to name this folder."""
    match = TRACKED_FOLDER.fullmatch(name)
    return None if match is None else str(int(number)) if (number := match[1] or match[2]) else name


def backup_name(name: str) -> str:
    """restore.pt becomes restore_backup.pt."""
    return re.sub(rf"(?<=.)({_EXTENSIONS})\Z", r"_backup\1", name, count=1)


def primary_of(name: str) -> tuple[str, Generation]:
    """The name under which a resume looks for this file or folder, and which generation of it this is."""
    if match := re.fullmatch(r"(.+)\.(tmp|old)", name):
        primary, generation = primary_of(match[1])
        return primary, max(generation, Generation[match[2].upper()])
    if match := re.fullmatch(r"tmp-(checkpoint-\d+)", name):  # Trainer 4.36 to 4.38
        return match[1], Generation.TMP
    if match := re.fullmatch(rf"(.+)_backup({_EXTENSIONS})", name):
        return match[1] + match[2], Generation.BACKUP
    return name, Generation.PRIMARY


def step_in_name(name: str) -> int | None:
    match = re.search(r"(?:step|iter|checkpoint|ckpt)[-_=]?(\d{1,18})", name)
    return int(match[1]) if match else None
