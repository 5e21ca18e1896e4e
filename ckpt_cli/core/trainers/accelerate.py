"""accelerate's `save_state`: a folder of any name, or `checkpoint_N`, with each of the run's models under a number."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence

from ckpt_cli.core.io.location import Listed, Location
from ckpt_cli.core.layouts.files import MODEL_FILES
from ckpt_cli.core.trainers.trainer import FileRole, Trainer

_FSDP_MODEL = "pytorch_model_fsdp_0"
_MODEL = re.compile(r"(?:model|pytorch_model(?:_fsdp)?)(?:_(\d\d?))?(?:\.safetensors|\.bin)?")


class Accelerate(Trainer):
    name = "accelerate"
    title = "accelerate"
    step_labels = ("checkpoint_",)
    weights_names = (_FSDP_MODEL,)
    closing_files = ("random_states_0.pkl",)
    random_states = re.compile(r"random_states_(\d{1,9})\.pkl")
    loads_tag_by_name = True
    fills_folder = True

    def is_one_save(self, folder: Location, listing: Mapping[str, Listed]) -> bool:
        return _FSDP_MODEL in listing or super().is_one_save(folder, listing)

    def model_number(self, name: str) -> int | None:
        match = _MODEL.fullmatch(name)
        return int(match[1] or 0) if match else None

    def claims(self, name: str, is_folder: bool, names: Collection[str], role: str | None) -> bool:
        return super().claims(name, is_folder, names, role) or any(map(_is_own_model, names))

    def role_of(self, path: str) -> FileRole | None:
        return FileRole.WEIGHTS if _is_own_model(path) else super().role_of(path)

    def home_for_set_aside(self, save: Location) -> Location | None:
        """It takes every entry of `checkpoints` for a save, and fails on one without a number."""
        is_its_own = save.parent.name == "checkpoints" and self.owns_name(save.name, is_folder=True)
        return save.parent.parent if is_its_own else None

    def resume_call(self, path: str, lacks_frozen: bool, before: Sequence[str]) -> list[str]:
        return [f"accelerator.load_state({path!r}{', load_module_strict=False' if lacks_frozen else ''})"]

    def random_state_name(self, process: int, process_count: int) -> str:
        return f"random_states_{process}.pkl"


def _is_own_model(name: str) -> bool:
    """Whether it is a model under a name that only accelerate gives."""
    return name != "model" and bool(_MODEL.fullmatch(name)) and not MODEL_FILES.fullmatch(name)
