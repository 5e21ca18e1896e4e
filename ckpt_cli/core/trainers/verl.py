"""verl: `global_step_N` folders with one folder for each model, the place in the data, and Megatron's tracker."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar

from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.layout import Resized
from ckpt_cli.core.numbering import number_after
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.trainers.megatron import TRACKER
from ckpt_cli.core.trainers.plain import PlainLoop
from ckpt_cli.core.trainers.trainer import FileRole, Trainer
from ckpt_cli.core.trainers.verl_resize import resize_loop

_ADAPTER_FOLDER = "lora_adapter"
_STEP_LABEL = "global_step_"
_LORA_RECORD = "lora_train_meta.json"
_RECORDS = ("fsdp_config.json", _LORA_RECORD)
_CONFIG_FOLDERS = ("huggingface", _ADAPTER_FOLDER)


class Verl(Trainer):
    name = "verl"
    title = "verl"
    main_models = ("actor",)
    other_models = ("critic",)
    weights_folders = ("huggingface", "model/huggingface", "model/dist_ckpt", "dist_ckpt")
    files: ClassVar = {r"data\.pt": FileRole.NEEDED}
    pointer_file = TRACKER
    adapter_folders = (_ADAPTER_FOLDER,)
    lora_record = _LORA_RECORD

    def resumes_from(self, name: str, is_folder: bool) -> bool:
        return is_folder and self.pointer_text(name) is not None

    def role_of(self, path: str) -> FileRole | None:
        model, _, inner = path.partition("/")
        if not inner or model not in (*self.main_models, *self.other_models):
            return super().role_of(path)
        folder, _, name = inner.rpartition("/")
        # A model's folder also gets the config, the tokenizer and perhaps the weights, as transformers saves them.
        is_export = folder in _CONFIG_FOLDERS and PlainLoop().role_of(name) is not None
        return FileRole.COPIED if is_export or inner in _RECORDS else None

    def pointer_text(self, name: str) -> str | None:
        step = number_after(name, _STEP_LABEL)
        return None if step is None else str(step)

    def recognise(self, table: Checkpoint) -> Checkpoint:
        if table.run.is_torch and table.framework is None and self.has_saved(table):
            return replace(table, framework=self.name)
        return table

    def has_saved(self, table: Checkpoint) -> bool:
        if any("_world_size_" in file.location.name for file in table.files[:1]):
            return True
        folder = table.location
        is_in_step = self.pointer_text(folder.parent.name) is not None
        return is_in_step and folder.name in (*self.main_models, *self.other_models)

    def resize_ranks(self, plan: Resized, old_size: int) -> None:
        resize_loop(plan, old_size)

    def config_folders(self, table: Checkpoint) -> list[Location]:
        """An adapter's config lies there too. The files of the Megatron back end are a folder further in."""
        folder = table.location
        homes = [folder, folder.parent] if folder.name == "dist_ckpt" else [folder]
        return [home / name for home in homes for name in _CONFIG_FOLDERS if (home / name).is_folder()]
