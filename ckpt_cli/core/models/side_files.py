"""Where the side files of a model's folder come from: the folders around the checkpoint, and then the base."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ckpt_cli.core.adapters.config import ADAPTER_CONFIG
from ckpt_cli.core.adapters.keys import without_levels
from ckpt_cli.core.containers.metadata import AVERAGE_OF
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.errors import CkptError, Problem, if_readable, some_of
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts import registry
from ckpt_cli.core.layouts.files import MODEL_FILES, entry_point
from ckpt_cli.core.models.assignments import assigned
from ckpt_cli.core.models.config import CONFIG, ModelConfig, read_config
from ckpt_cli.core.models.extra_files import files_matching
from ckpt_cli.core.models.folders import TOKENIZER
from ckpt_cli.core.models.model_files import ModelFiles, config_in, is_known, is_trainers_own, model_files_in
from ckpt_cli.core.names import find_prefixes
from ckpt_cli.core.runs.opening import open_checkpoint
from ckpt_cli.core.table.checkpoint import Checkpoint, amended
from ckpt_cli.core.trainers.registry import POINTER_FILES, is_resume_point, is_save_file, save_number
from ckpt_cli.core.trainers.transformers import TRAINER_STATE

PIPELINE_INDEX = "model_index.json"
_OF_TOOLS = re.compile(r"\.git.*|\.cache|__pycache__|\.DS_Store|.*\.ckpt-partial")
_MOST_NAMED = 12


@dataclass(frozen=True)
class SideFiles:
    folders: Sequence[Location] = ()
    """Where side files are looked for; the first wins."""
    base: Checkpoint | None = None
    settings: Mapping[str, object] = field(default_factory=dict)
    """Changes to the config, such as a new `vocab_size`."""
    globs: Sequence[str] = ()
    """Of more files to copy."""
    config_file: Location | None = None
    """The user's, which takes the place of any other."""
    made_config: Location | None = None
    """Worked out from the run's settings, where no folder has a model's config."""
    assignments: Mapping[str, object] = field(default_factory=dict)
    """The user's changes to the config, by dotted keys. They come last."""

    def chosen(self, table: Checkpoint, out: Location, for_adapter: bool = False) -> tuple[ModelFiles, Checkpoint]:
        """The files of a folder output, and the table with what there is to say of them."""
        files, problems = model_files_in(self.folders, for_adapter), []

        def may_take(name: str, location: Location, is_folder: bool) -> bool:
            """Other weights under a loader's names, or a save's state, would make the output another thing."""
            if is_folder:
                return not (_is_save(location, table) or _is_output(location, out))
            is_taboo = (is_save_file(name) and name != TRAINER_STATE) or name in POINTER_FILES
            return not is_taboo and name != (CONFIG if for_adapter else ADAPTER_CONFIG)

        for glob in self.globs:
            matches = files_matching(glob, self.folders, may_take)
            files.added |= matches.keys() - files.by_name.keys()
            files.by_name = matches | files.by_name
            if not matches:
                hint = f"It is matched in {some_of(self.folders)}. A save's weights and its state never match."
                problems.append(Problem("unused-rule", f"--side-file {glob} matches no file", hint=hint))
        if config := self.config_file or self.made_config:
            files.by_name[CONFIG] = config
        notes = self._left_behind(files, table, out)
        return files, amended(table, notes=notes, warnings=[*problems, *self._not_averaged(files, table)])

    def with_config_in(self, out: Location) -> SideFiles:
        """Weights without a config are loaded by the one that their output folder holds, so they must fit it."""
        is_due = self._config_location() is None and out.is_folder() and (out / CONFIG).is_file()
        return replace(self, folders=[*self.folders, out]) if is_due else self

    def _not_averaged(self, files: ModelFiles, table: Checkpoint) -> list[Problem]:
        parts = [name for name in files.by_name if MODEL_FILES.fullmatch(name.rpartition("/")[2])]
        if not parts or AVERAGE_OF not in table.metadata:
            return []
        saves = {file.location.parent for file in table.files if not self.base or file not in self.base.files}
        message = f"has more weights in {some_of(parts)}, which would be this save's and not the mean"
        hint = "Average that part's files by themselves, and put the result in its place."
        return [Problem("missing-weights", message, table.path, hint)] if len(saves) > 1 else []

    def _left_behind(self, files: ModelFiles, table: Checkpoint, out: Location) -> list[str]:
        folders = [each for each in self.folders if not _is_output(each, out)]
        left = dict.fromkeys(name for folder in folders for name in self._left_in(folder, files, table, out))
        if not left:
            return []
        note = f"Left behind, as no loader reads them: {some_of(left, _MOST_NAMED)}. --side-file GLOB adds files."
        # An earlier export may have put them there.
        there = out.listing() if len(folders) == len(self.folders) and out.is_folder() else {}
        held = [name for name in left if name.rstrip("/") in there]
        return [f"{note} The output already holds its own {some_of(held, _MOST_NAMED)}." if held else note]

    def _left_in(self, folder: Location, files: ModelFiles, table: Checkpoint, out: Location) -> Iterator[str]:
        """What the user might miss: so not the saves, nor all of a folder that has no part of the model."""
        if not any(location.parent == folder for location in files.by_name.values()) and not any(
            each.parent == folder and save_number(each.name) is not None for each in self.folders
        ):
            return
        read = {file.location for each in (table, self.base) if each for file in each.files}
        taken_from = {name[: match.end()] for name in files.by_name for match in re.finditer("/", name)}
        pending = [("", folder)]
        for prefix, inner in pending:
            with if_readable():
                for name, listed in inner.listing().items():
                    path, location = prefix + name + "/" * listed.is_folder, inner / name
                    if path in taken_from:
                        pending.append((path, location))
                    elif path in files.by_name or _OF_TOOLS.fullmatch(name) or is_known(path.rstrip("/")):
                        continue
                    elif listed.is_folder:
                        is_used = location in self.folders or any(each.parent == location for each in read)
                        yield from [] if is_used or _is_save(location, table) or _is_output(location, out) else [path]
                    elif not (location in read or is_trainers_own(name) or registry.TAGS.owns(name)):
                        yield path

    def config(self) -> ModelConfig | None:
        """The one that a folder output gets. Raises if it cannot be read."""
        found = self._config_location()
        if found is None:
            return None
        config = read_config(found).changed(self.settings)
        return replace(config, settings=assigned(config.settings, self.assignments))

    def _config_location(self) -> Location | None:
        return self.config_file or self.made_config or config_in(self.folders)

    def with_wishes_of(self, other: SideFiles) -> SideFiles:
        """With what the user said of the config."""
        return replace(self, config_file=other.config_file, assignments=other.assignments)

    def release(self) -> Checkpoint | None:
        """The base, if it is a saved transformers model, whose names are then the ones to write."""
        base = self.base
        return base if base and base.files and not base.run.is_deepspeed and base.model.config else None


def _is_save(folder: Location, table: Checkpoint) -> bool:
    return folder == table.location or is_resume_point(folder.name, is_folder=True)


def _is_output(folder: Location, out: Location) -> bool:
    return folder == out or (not (folder.is_remote or out.is_remote) and folder.real_path() == out.real_path())


def missing_code(modules: Mapping[str, Location]) -> list[Problem]:
    """`modules` are those that no folder has, each with the file that names it."""
    if not modules:
        return []
    message = f"names remote code that needs {some_of(sorted(modules))}, which the output would lack"
    hint = "Give a folder that has it, such as the model that training began with, as --base FOLDER."
    return [Problem("missing-code", message, str(next(iter(modules.values()))), hint)]


def saved_beside(table: Checkpoint) -> Checkpoint | None:
    """What `save_pretrained` wrote into the folder of a training checkpoint, if it is whole."""
    folder = table.save_folder
    with if_readable():
        entry = entry_point(folder, folder.listing()) if folder else None
        if folder and entry and entry.startswith("model.") and folder / entry != table.location:
            saved = open_checkpoint(folder / entry)
            return None if saved.absent or any(not each.numel for each in saved.tensors.values()) else saved
    return None


def side_files_of(checkpoint: Checkpoint, base: Location | None = None) -> SideFiles:
    folders = checkpoint.model.folders
    if base is None:
        return SideFiles(folders)
    if base.is_folder() and (base / PIPELINE_INDEX).is_file():
        base = _component(base, checkpoint)
    return SideFiles([*folders, base] if base.is_folder() else folders, _open_base(base))


def _open_base(base: Location) -> Checkpoint | None:
    try:
        return open_checkpoint(base)
    except CkptError as error:
        # A folder with only a config or a tokenizer is a fine base for a checkpoint that lacks nothing.
        names = base.listing() if error.kind == "no-checkpoint" and base.is_folder() else {}
        if CONFIG not in names and not any(map(TOKENIZER.fullmatch, names)):
            raise
        return None


def _component(pipeline: Location, checkpoint: Checkpoint) -> Location:
    """The part of a diffusers pipeline that the checkpoint is a copy of, perhaps behind a wrapper."""
    names = [
        name for name, each in pipeline.listing().items() if each.is_folder and (pipeline / name / CONFIG).is_file()
    ]
    shapes = {without_levels(name): tensor.shape for name, tensor in checkpoint.tensors.items()}
    shared = {name: _count_shared(shapes, _open_base(pipeline / name)) for name in names}
    best = [name for name in names if shared[name] and 2 * shared[name] > max(shared.values())]
    if len(best) != 1:
        message = f"is a pipeline, and the checkpoint fits {some_of(best) if best else 'none'} of its parts"
        hint = f"Give the folder of the part that was trained as --base: {some_of(best or names)}."
        raise CkptError("base-differs", message, pipeline, hint)
    return pipeline / best[0]


def _count_shared(shapes: Mapping[str, Shape], part: Checkpoint | None) -> int:
    """The most tensors of `part` that lie, with their shapes, under one prefix of `shapes`."""
    tensors = part.tensors if part else {}
    return max(
        (
            sum(shapes.get(prefix + name) == tensor.shape for name, tensor in tensors.items())
            for prefix in find_prefixes(shapes, tensors.__contains__, deepest=3)
        ),
        default=0,
    )
