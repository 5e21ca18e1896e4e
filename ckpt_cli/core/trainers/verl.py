"""verl: `global_step_N` folders, the place in the data, and Megatron's tracker.

The PPO trainer gives each model a folder in the step. The SFT trainer saves its one model into the step itself. Either
is that model's home, and what lies in a home depends on the back end.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import ClassVar

from ckpt_cli.core.containers.settings import read_settings
from ckpt_cli.core.errors import if_readable
from ckpt_cli.core.io.location import Listed, Location
from ckpt_cli.core.layouts import registry as layouts
from ckpt_cli.core.layouts.files import ENTRY_POINTS
from ckpt_cli.core.layouts.layout import Resized
from ckpt_cli.core.layouts.megatron.records import WeightSource
from ckpt_cli.core.numbering import number_after
from ckpt_cli.core.table.checkpoint import Checkpoint, amended
from ckpt_cli.core.trainers.megatron import TRACKER
from ckpt_cli.core.trainers.plain import PlainLoop
from ckpt_cli.core.trainers.trainer import FileRole, Trainer
from ckpt_cli.core.trainers.verl_resize import resize_loop

_ADAPTER_FOLDER = "lora_adapter"
_STEP_LABEL = "global_step_"
_LORA_RECORD = "lora_train_meta.json"
_CONFIG_FOLDERS = ("huggingface", _ADAPTER_FOLDER)
_DATA = "data.pt"
_EXTRA_STATE = "extra_state_*"
"""Stands for FSDP's files of all ranks, whose names change with the world size."""
_RANK_OPTIMIZERS = "optim_*"
"""The same for a critic's optimizer. The main model's table shows whether that model has one."""
_RANK_DATA = re.compile(r"data_[1-9]\d*\.pt")
_MEGATRON_CONFIG = "transformer_config.json"
_MODEL_PARALLEL_SIZES = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")

# The Megatron back end from 0.9 on, and then up to 0.8.
_MANIFEST = "ckpt_contents.json"
_EXPORT, _WEIGHTS = "model/huggingface", "model/dist_ckpt"
_OPTIMIZER, _RANDOM_STATE = "optimizer/dist_ckpt", "extra/dist_ckpt"
_PARTS = (_WEIGHTS, _OPTIMIZER, _RANDOM_STATE)
_OLD_EXPORT, _OLD_STATE = "huggingface", "dist_ckpt"

_IN_HOME = {
    _MANIFEST: FileRole.CLOSING,
    _OPTIMIZER: FileRole.OPTIMIZER,
    _OLD_STATE: FileRole.OPTIMIZER,
    _RANDOM_STATE: FileRole.NEEDED,
    _EXTRA_STATE: FileRole.NEEDED,
    _RANK_OPTIMIZERS: FileRole.NEEDED,
    _WEIGHTS: FileRole.STATE,
    **dict.fromkeys(("fsdp_config.json", _MEGATRON_CONFIG, _LORA_RECORD), FileRole.COPIED),
}


class Verl(Trainer):
    name = "verl"
    title = "verl"
    main_models = ("actor",)
    other_models = ("critic",)
    weights_folders = (_OLD_EXPORT, _EXPORT, _WEIGHTS, _OLD_STATE)
    own_folders = ("model", "optimizer", "extra", _OLD_EXPORT, _OLD_STATE)
    closing_files = (_MANIFEST,)
    counters_file = _MANIFEST
    # SFT has a file for each data-parallel rank, and their number may change.
    files: ClassVar = {r"data(_0)?\.pt": FileRole.NEEDED, r"data_\d+\.pt": FileRole.STATE}
    pointer_file = TRACKER
    adapter_folders = (_ADAPTER_FOLDER,)
    lora_record = _LORA_RECORD

    @property
    def _models(self) -> tuple[str, ...]:
        return (*self.main_models, *self.other_models)

    def resumes_from(self, name: str, is_folder: bool) -> bool:
        return is_folder and self.pointer_text(name) is not None

    def claims(self, name: str, is_folder: bool, names: Collection[str], role: str | None) -> bool:
        is_titans = is_folder and self.inner_save(names) is not None
        return is_titans or self.resumes_from(name, is_folder) or super().claims(name, is_folder, names, role)

    def inner_save(self, names: Collection[str]) -> str | None:
        """The torchtitan back end saves beside `data.pt`, and has no folder for the actor."""
        steps = [name for name in names if number_after(name, "step-") is not None]
        return steps[0] if len(steps) == 1 and _DATA in names else None

    def is_rotated_away(self, names: Collection[str]) -> bool:
        """`max_actor_ckpt_to_keep` removes only the actor's folder. `data.pt` is written after the models."""
        return _DATA in names and all(name.partition("/")[0] in (_DATA, *self.other_models) for name in names)

    def inner_names(self, folder: Location, listing: Mapping[str, Listed]) -> Iterator[str]:
        yield from _parts_in(folder, listing)
        for model in self._models:
            if model in listing and listing[model].is_folder:
                inner = (folder / model).listing()
                yield from (f"{model}/{name}" for name in _parts_in(folder / model, inner))
                if model in self.other_models and any(name.startswith("optim_world_size_") for name in inner):
                    yield f"{model}/{_RANK_OPTIMIZERS}"

    def role_of(self, path: str) -> FileRole | None:
        model, _, inner = path.partition("/")
        if not inner or model not in self._models:
            return super().role_of(path) or _role_in_home(path)
        return _role_in_home(inner)

    def missing_from(self, folder: Location, names: Collection[str], usual: set[str]) -> set[str]:
        """The manifest lists what was saved, and so outweighs what the run's other steps hold."""
        missing = set(usual)
        if "data_0.pt" in names:
            missing.update(filter(_RANK_DATA.fullmatch, _names_on_same_ranks(folder)))
        for home in ("", *(f"{model}/" for model in self._models)):
            if home + _MANIFEST in names:
                missing -= {home + part for part in (*_PARTS, _OLD_STATE)}
                missing |= {home + part for part in _listed_parts(folder / (home + _MANIFEST))}
            elif home + _OPTIMIZER in names or home + _RANDOM_STATE in names:
                missing.add(home + _MANIFEST)
            elif home and home[:-1] not in names:  # one problem names the whole folder
                missing = {name for name in missing if not name.startswith(home)}
        return missing

    def optimizer_folder(self, weights: Location) -> Location | None:
        for inner, optimizer in ((_WEIGHTS, _OPTIMIZER), (_EXPORT, _OPTIMIZER), (_OLD_EXPORT, _OLD_STATE)):
            folder = weights.parent if weights.name in ENTRY_POINTS else weights
            if str(folder).endswith(f"/{inner}"):
                home = folder.parent.parent if "/" in inner else folder.parent
                place = home / optimizer
                return place if _is_filled(place) and layouts.may_hold_optimizer(place) else None
        return None

    def pointer_text(self, name: str) -> str | None:
        step = number_after(name, _STEP_LABEL)
        return None if step is None else str(step)

    def recognise(self, table: Checkpoint) -> Checkpoint:
        if table.run.is_torch and table.framework is None and self.has_saved(table):
            return replace(table, framework=self.name)
        if table.run.engine is not None or table.is_slimmed or self.optimizer_folder(table.location) is None:
            return table
        if any(each.dtype.is_floating and each.dtype.itemsize < 4 for each in table.tensors.values()):
            table = replace(table, run=replace(table.run, has_unread_masters=True))
            return amended(table, notes=[WeightSource.MASTERS_APART.value])
        return table

    def has_saved(self, table: Checkpoint) -> bool:
        if any("_world_size_" in file.location.name for file in table.files[:1]):
            return True
        folder = table.location
        return self.pointer_text(folder.parent.name) is not None and folder.name in self._models

    def resize_ranks(self, plan: Resized, old_size: int) -> None:
        resize_loop(plan, old_size)

    def config_folders(self, table: Checkpoint) -> list[Location]:
        """An adapter's config lies there too. The files of the Megatron back end are a folder further in."""
        folder = table.location
        homes = [folder, folder.parent] if folder.name == _OLD_STATE else [folder]
        return [home / name for home in homes for name in _CONFIG_FOLDERS if (home / name).is_folder()]


def _parts_in(home: Location, listing: Mapping[str, Listed]) -> Iterator[str]:
    """Up to 0.8, `dist_ckpt` is only the optimizer's if the weights are elsewhere."""
    yield from (part for part in _PARTS if part.partition("/")[0] in listing and _is_filled(home / part))
    if _MANIFEST in listing:
        yield _MANIFEST
    has_both = _OLD_STATE in listing and _OLD_EXPORT in listing and _is_filled(home / _OLD_STATE)
    if has_both and any(name in ENTRY_POINTS for name in (home / _OLD_EXPORT).listing()):
        yield _OLD_STATE
    if any(name.startswith("extra_state_world_size_") for name in listing):
        yield _EXTRA_STATE


def _names_on_same_ranks(step: Location) -> Collection[str]:
    """What the step before this one holds, if the two were saved by the same ranks."""
    with if_readable():
        number = number_after(step.name, _STEP_LABEL) or 0
        numbers = (number_after(name, _STEP_LABEL) for name in step.parent.listing())
        if earlier := [each for each in numbers if each is not None and each < number]:
            before = step.parent / f"{_STEP_LABEL}{max(earlier)}"
            if (ranks := _ranks_of(step)) and ranks == _ranks_of(before):
                return before.listing()
    return ()


def _ranks_of(step: Location) -> list[object]:
    """What decides the number of an SFT step's data ranks, as far as its files record that."""
    names = step.listing()
    if _MANIFEST in names and _MEGATRON_CONFIG in names:
        manifest, config = read_settings(step / _MANIFEST), read_settings(step / _MEGATRON_CONFIG)
        if isinstance(manifest, dict) and isinstance(config, dict):
            return [manifest.get("world_size"), *map(config.get, _MODEL_PARALLEL_SIZES)]
    return [*sorted(name for name in names if name.startswith("extra_state_world_size_"))]


def _is_filled(folder: Location) -> bool:
    """verl makes the folder of a part whenever it asks for that part's path."""
    return folder.is_folder() and bool(folder.listing())


def _role_in_home(path: str) -> FileRole | None:
    if path in _IN_HOME:
        return _IN_HOME[path]
    folder, _, name = path.rpartition("/")
    if folder in (_WEIGHTS, _RANDOM_STATE) and layouts.MEGATRON_FOLDERS.owns_below(name):
        return FileRole.STATE
    # A home also gets the config, the tokenizer and perhaps the weights, as transformers saves them.
    is_export = folder in (*_CONFIG_FOLDERS, _EXPORT, f"{_EXPORT}/adapter") and PlainLoop().role_of(name) is not None
    return FileRole.COPIED if is_export else None


def _listed_parts(manifest: Location) -> list[str]:
    """Megatron-FSDP lists the same parts, but saves all of them with the weights, in a plain distributed checkpoint."""
    weights = manifest.parent / _WEIGHTS
    if _is_filled(weights) and not (weights / "metadata.json").is_file():
        return []
    with if_readable():
        saved = read_settings(manifest)
        contents = saved.get("contents") if isinstance(saved, dict) else None
        if isinstance(contents, dict):
            paths = [each.get("path") for each in contents.values() if isinstance(each, dict)]
            return [part for part in _PARTS if part in paths]
    return []
