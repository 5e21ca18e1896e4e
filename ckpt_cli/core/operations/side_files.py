"""Where the side files of a model's folder come from: the folders around the checkpoint, and then the base."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ckpt_cli.core.checkpoint import Checkpoint
from ckpt_cli.core.errors import CkptError, if_readable, some_of
from ckpt_cli.core.frameworks.huggingface import CONFIG, ModelConfig, config_of, folders_around, read_config
from ckpt_cli.core.frameworks.model_files import model_files_in
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.files import entry_point
from ckpt_cli.core.runs.opening import open_checkpoint

_PIPELINE = "model_index.json"


@dataclass(frozen=True)
class SideFiles:
    folders: Sequence[Location] = ()
    """Where side files are looked for; the first wins."""
    base: Checkpoint | None = None
    settings: Mapping[str, object] = field(default_factory=dict)
    """Changes to the config, such as a new `vocab_size`."""

    def by_name(self) -> dict[str, Location]:
        return model_files_in(self.folders)

    def config(self) -> ModelConfig | None:
        """The one that a folder output gets. Raises if it cannot be read."""
        found = next((each / CONFIG for each in self.folders if (each / CONFIG).is_file()), None)
        config = None if found is None else read_config(found)
        return config and replace(config, settings={**config.settings, **self.settings})

    def release(self) -> Checkpoint | None:
        """The base, if it is a saved transformers model, whose names are then the ones to write."""
        base = self.base
        return base if base and base.files and base.training is None and config_of(base) else None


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
    folders = folders_around(checkpoint)
    if base is None:
        return SideFiles(folders)
    if base.is_folder() and (base / _PIPELINE).is_file():
        base = _component(base, checkpoint)
    return SideFiles([*folders, base] if base.is_folder() else folders, _open_base(base))


def _open_base(base: Location) -> Checkpoint | None:
    try:
        return open_checkpoint(base)
    except CkptError as error:
        # A folder with only a config and a tokenizer is a fine base for a checkpoint that lacks nothing.
        if error.kind != "no-checkpoint" or not (base / CONFIG).is_file():
            raise
        return None


def _component(pipeline: Location, checkpoint: Checkpoint) -> Location:
    """The part of a diffusers pipeline that the checkpoint is a copy of, perhaps behind a wrapper."""
    names = [
        name for name, each in pipeline.listing().items() if each.is_folder and (pipeline / name / CONFIG).is_file()
    ]
    own = {
        (".".join(parts[depth:]), tensor.shape)
        for name, tensor in checkpoint.tensors.items()
        for parts in [name.replace(".base_layer.", ".").split(".")]
        for depth in range(max(1, min(4, len(parts) - 1)))
    }
    shared = {}
    for name in names:
        base = _open_base(pipeline / name)
        shared[name] = sum((key, each.shape) in own for key, each in base.tensors.items()) if base else 0
    best = [name for name in names if shared[name] and 2 * shared[name] > max(shared.values())]
    if len(best) != 1:
        message = f"is a pipeline, and the checkpoint fits {some_of(best) if best else 'none'} of its parts"
        hint = f"Give the folder of the part that was trained as --base: {some_of(best or names)}."
        raise CkptError("base-differs", message, pipeline, hint)
    return pipeline / best[0]
