"""Finds what goes with an adapter: which one is meant, its config, and its base."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ckpt_cli.core.adapters.config import ADAPTER_CONFIG, AdapterConfig, config_in, find_config, folder_of
from ckpt_cli.core.adapters.keys import adapter_names, choose_adapter, is_adapter_key
from ckpt_cli.core.dtypes import DType
from ckpt_cli.core.errors import CkptError, Problem, if_readable
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.io.hub import input_location
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.models.config import CONFIG, read_config
from ckpt_cli.core.names import is_vocabulary
from ckpt_cli.core.runs.opening import PathLike, open_checkpoint
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.table.likeness import likeness
from ckpt_cli.core.trainers import verl
from ckpt_cli.core.trainers.names import ADAPTER_FILES


@dataclass(frozen=True)
class MergeRequest:
    base: Location | None
    adapter: str | None
    adapter_config: Location | None
    dtype: DType | None
    new_keys: Sequence[str]
    allow_missing: bool
    has_config: bool
    """Whether the output is a folder, which can say that weights are untied."""


@dataclass(frozen=True)
class MergeSummary:
    adapter: str | None
    """Its name inside the keys, which an adapter's own file has none of."""
    layers: int
    base: str
    base_source: str
    """`--base`, `checkpoint` or `base_model_name_or_path`."""
    untied: bool
    rounding_loss: float | None
    """The rounding error as a share of the update, estimated from samples. None if nothing was rounded."""


def open_with_adapter(source: PathLike, read: ReadOptions, wanted: str | None) -> Checkpoint:
    """A running model has all its adapters in one table. `save_pretrained` gives each a folder of its name."""
    if wanted in (None, "default") or not (folder_of(wanted, input_location(source)) / ADAPTER_CONFIG).is_file():
        return open_checkpoint(source, read)
    try:
        checkpoint = open_checkpoint(source, read)
        if wanted in adapter_names(checkpoint.entries):
            return checkpoint
    except CkptError as error:
        if error.kind not in ("no-checkpoint", "ambiguous-path"):
            raise
    return open_checkpoint(folder_of(wanted, input_location(source)), read)


def chosen_adapter(
    checkpoint: Checkpoint, wanted: str | None, config: Location | None
) -> tuple[str | None, AdapterConfig]:
    """Its name inside the keys, which an adapter's own file has none of, and its config."""
    is_file = ADAPTER_FILES.fullmatch(checkpoint.location.name) and not adapter_names(checkpoint.entries)
    is_named = is_file and wanted in ("default", checkpoint.location.parent.name)
    name = choose_adapter(checkpoint.entries, None if is_named else wanted)
    found = config_around(checkpoint, name) if config is None else verl.lora_config(checkpoint, config) or config
    if found is None and checkpoint.framework in ("verl", "skyrl"):
        message = "did not save lora_alpha, and the weights do not record it"
        raise CkptError("no-adapter-config", message, checkpoint.location, verl.ASK_FOR_ALPHA)
    return name, find_config(checkpoint.model.folders, name, found)


def config_around(checkpoint: Checkpoint, adapter: str | None) -> Location | None:
    """PEFT's own file, or one made from what the trainer recorded."""
    found = config_in(checkpoint.model.folders, adapter)
    return found or (verl.lora_config(checkpoint) if checkpoint.run.is_torch else None)


def named_base(config: AdapterConfig) -> Location | None:
    """The base that the config names, if it is on this machine. A name in a file never causes a download."""
    name, revision = config["base_model_name_or_path"], config["revision"]
    if not name or "://" in name or "::" in name:
        return None
    found = Location(name) if Location(name).is_folder() else input_location(f"{name}@{revision}" if revision else name)
    return found if (found / CONFIG).is_file() else None


def unlike_named_base(checkpoint: Checkpoint, base: Checkpoint, config: AdapterConfig | None = None) -> list[Problem]:
    """If `checkpoint` is an adapter's, and the model that its config names is at hand, `base` must be that model."""
    with if_readable():
        if config is None and any(map(is_adapter_key, checkpoint.entries)):
            config = chosen_adapter(checkpoint, None, None)[1]
        folder = named_base(config) if config else None
        if folder is None or (named := open_checkpoint(folder)).location == base.location:
            return []
        # People resize the embeddings, or set the rows of special tokens, before they train.
        tensors = {name: each for name, each in base.tensors.items() if not is_vocabulary(name)}
        if names := likeness(tensors, named.tensors).differing:
            message = f"has other weights than {folder}, which the adapter names as its base: {folded_text(names, 4)}"
            hint = f"If the adapter was trained on that model, give it as --base: {folder}"
            return [Problem("base-differs", message, str(base.location), hint, tuple(names))]
    return []


def base_vocabulary(base: Location | None, config: AdapterConfig) -> int | None:
    folder = base or named_base(config)
    return read_config(folder / CONFIG).vocabulary if folder and (folder / CONFIG).is_file() else None
