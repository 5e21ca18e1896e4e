"""Finds what goes with an adapter: which one is meant, its config, its base, and the embeddings saved beside it."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace

from ckpt_cli.core.adapters.config import (
    ADAPTER_CONFIG,
    DEFAULT_ADAPTER,
    AdapterConfig,
    config_in,
    find_config,
    folder_of,
)
from ckpt_cli.core.adapters.keys import (
    PREFIX,
    adapter_key,
    adapter_names,
    choose_adapter,
    in_adapter_file,
    is_adapter_key,
    rooted,
    without_levels,
)
from ckpt_cli.core.adapters.layers import Adapter, adapter_of
from ckpt_cli.core.containers.settings import read_settings
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.errors import CkptError, Problem, if_readable
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.io.hub import input_location
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.made import Made
from ckpt_cli.core.layouts.files import ADAPTER_FILES, read_file
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.models.config import CONFIG, read_config
from ckpt_cli.core.names import is_vocabulary
from ckpt_cli.core.runs.opening import PathLike, open_checkpoint
from ckpt_cli.core.table.checkpoint import Absent, Checkpoint, Entry, Role, Tensor, amended
from ckpt_cli.core.table.likeness import likeness
from ckpt_cli.core.trainers import registry as trainers

ASK_FOR_ALPHA = (
    'Put the run\'s lora_rank and lora_alpha into a file, as {"r": RANK, "lora_alpha": ALPHA}, '
    "and pass it as --adapter-config FILE."
)
_FACTORS = ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B")
_NEVER_GATHERED = "the vocabulary was resized, and the adapter's file beside the tag was saved without gathering them"


def open_with_adapter(source: PathLike, read: ReadOptions, wanted: str | None) -> Checkpoint:
    """A running model has all its adapters in one table. `save_pretrained` gives each a folder of its name."""
    read = replace(read, adapter=wanted)
    if wanted in (None, DEFAULT_ADAPTER) or not (folder_of(wanted, input_location(source)) / ADAPTER_CONFIG).is_file():
        return open_checkpoint(source, read)
    # The folder may be no part of the save, as an export inside a whole model's folder is not.
    try:
        checkpoint = open_checkpoint(source, read)
        if wanted in (checkpoint.adapter, *adapter_names(checkpoint.entries)):
            return checkpoint
    except CkptError as error:
        if error.kind not in ("no-checkpoint", "ambiguous-path", "no-such-key"):
            raise
    return open_checkpoint(folder_of(wanted, input_location(source)), read)


def chosen_adapter(
    checkpoint: Checkpoint, wanted: str | None, config: Location | None
) -> tuple[str | None, AdapterConfig]:
    """Its name inside the keys, which an adapter's own file has none of, and its config."""
    is_file = ADAPTER_FILES.fullmatch(checkpoint.location.name) and not adapter_names(checkpoint.entries)
    is_named = is_file and wanted in (checkpoint.adapter or DEFAULT_ADAPTER, checkpoint.location.parent.name)
    name = choose_adapter(checkpoint.entries, None if is_named else wanted)
    found = config_around(checkpoint, name) if config is None else _config_from_record(checkpoint, config) or config
    trainer = trainers.named(checkpoint.framework)
    if found is None and trainer is not None and trainer.lora_record is not None:
        message = "did not save lora_alpha, and the weights do not record it"
        raise CkptError("no-adapter-config", message, checkpoint.location, ASK_FOR_ALPHA)
    return name, find_config(checkpoint.model.folders, checkpoint.adapter or name, found)


def overriding_notes(checkpoint: Checkpoint, adapter: str | None, config: AdapterConfig) -> list[str]:
    """What `config`, which the user may have given, changes in the scale that the checkpoint's own config records."""
    with if_readable():  # a config that cannot be read is one reason to give another
        own = config_around(checkpoint, adapter)
        if own is not None and (changes := config.scale_changes_from(AdapterConfig.read(own))):
            return [f"--adapter-config overrides the scale in {own}: {', '.join(changes)}."]
    return []


def config_around(checkpoint: Checkpoint, adapter: str | None) -> Location | None:
    """PEFT's own file, or one made from what the trainer recorded."""
    found = config_in(checkpoint.model.folders, checkpoint.adapter or adapter)
    if found is None and checkpoint.run.is_torch:
        made = (_config_from_record(checkpoint, checkpoint.location / name) for name in trainers.LORA_RECORDS)
        return next(filter(None, made), None)
    return found


def _config_from_record(checkpoint: Checkpoint, record: Location) -> Location | None:
    """An adapter's config, from its keys and a trainer's record, or a user's like it. None without a real alpha."""
    saved = read_settings(record) if record.is_file() else None
    if not isinstance(saved, dict) or "peft_type" in saved or not saved.get("lora_alpha") or not saved.get("r"):
        return None
    found = [(name, match) for name in checkpoint.entries if (match := adapter_key(name))]
    # Such a trainer sets none of the options that would add other keys, so these were made by changed code.
    if not found or any(match["holder"] not in _FACTORS for _, match in found):
        return None
    layers = {rooted(name[: match.start() - 1]).removeprefix(PREFIX) for name, match in found}
    text = json.dumps({"peft_type": "LORA", **_targets(layers, checkpoint), **saved}, indent=2, default=str) + "\n"
    return Made(str(record), text.encode())


def _targets(layers: Collection[str], checkpoint: Checkpoint) -> dict[str, list[str]]:
    """Fused experts have no `weight`. Each of their adapted parameters has a layer, one inside the other."""
    counts = Counter(map(without_levels, layers))
    stacked: defaultdict[str, dict[str, Shape]] = defaultdict(dict)
    for key, tensor in checkpoint.tensors.items():
        name = without_levels(rooted(key).removeprefix(PREFIX))
        module, _, leaf = name.rpartition(".")
        if module in counts and len(tensor.shape) == 3 and leaf != "weight":
            stacked[module][name] = tensor.shape
    widths = defaultdict(set)
    for layer in adapter_of(checkpoint, next(iter(adapter_names(checkpoint.entries)), None), None).layers:
        if layer.module in stacked and layer.factors and checkpoint.tensors.keys() >= set(layer.factors):
            shape_a, shape_b = (checkpoint.tensors[key].shape for key in layer.factors)
            widths[layer.module].add(frozenset((*shape_a[1:], *shape_b[:1])))
    parameters = []
    for module, shapes in stacked.items():
        fitting = [name for name, shape in shapes.items() if frozenset(shape[1:]) in widths[module]]
        if len(fitting) != counts[module]:
            message = f"does not record which parameters of {module} were adapted"
            raise CkptError("no-adapter-config", message, checkpoint.location, "Give --adapter-config PATH.")
        parameters += fitting
    modules = {"target_modules": sorted(counts.keys() - stacked.keys())}
    return modules | {"target_parameters": parameters} if parameters else modules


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


def with_moved_as_trained(checkpoint: Checkpoint, adapter: Adapter, base: Checkpoint | None) -> Checkpoint:
    """A plain file does not say what was trained beside the adapter, such as norms. The base shows what moved."""
    tensors = checkpoint.tensors
    keys = {name: key for name, key in adapter.held.items() if key in tensors and tensors[key].role is Role.UNKNOWN}
    if not keys or adapter.name is None:
        return checkpoint
    if base is None and adapter.config and (folder := named_base(adapter.config)):
        with if_readable():
            base = open_checkpoint(folder)
    if base is None:
        return checkpoint
    moved = likeness({name: tensors[key] for name, key in keys.items()}, base.tensors).differing
    adapted = {layer.module for layer in adapter.layers}
    if any(name.endswith(".weight") and name.rpartition(".")[0] in adapted for name in moved):
        note = f"{base.location} has other frozen weights, so it cannot show what was trained beside the adapter."
        return amended(checkpoint, notes=[note])
    trained = {keys[name]: replace(tensors[keys[name]], role=Role.TRAINABLE) for name in moved}
    return amended(checkpoint, {**checkpoint.entries, **trained})


def base_vocabulary(base: Location | None, config: AdapterConfig) -> int | None:
    folder = base or named_base(config)
    return read_config(folder / CONFIG).vocabulary if folder and (folder / CONFIG).is_file() else None


def with_saved_embeddings(checkpoint: Checkpoint, adapter: str | None = None, trusts_base: bool = False) -> Checkpoint:
    """Trainer leaves frozen weights out of a tag. Embeddings that were resized are only in PEFT's file beside it.

    Those that the file lacks too are marked as absent. With `trusts_base` they are left for a base to give.
    """
    folder, names = checkpoint.save_folder, adapter_names(checkpoint.entries)
    adapter = adapter or ("default" if "default" in names else next(iter(names), None))
    if folder is None or adapter is None or ADAPTER_FILES.fullmatch(checkpoint.location.name):
        return checkpoint
    files = (folder_of(adapter, folder) / f"adapter_model.{suffix}" for suffix in ("safetensors", "bin"))
    if (file := next((each for each in files if each.is_file()), None)) is None:
        return checkpoint
    try:
        own, saved = adapter_of(checkpoint, adapter, None), adapter_of(read_file(file, None), None, None)
    except CkptError as error:
        message = f"cannot be read, so any resized embeddings in it are lost: it {error.message}"
        return amended(checkpoint, warnings=[Problem("adapter-incomplete", message, str(file))])
    adapted = {layer.module for layer in saved.layers}
    if not adapted or not adapted <= {layer.module for layer in own.layers}:
        return checkpoint  # another adapter's
    trained = {in_adapter_file(key) for key in own.copies.values()}
    taken: dict[str, Entry] = {}
    for name, key in saved.held.items():
        own_key = own.held.get(name, own.root + rooted(key).removeprefix(PREFIX))
        if not is_vocabulary(name) or own_key in checkpoint.tensors or rooted(key) in trained:
            continue
        entry = saved.checkpoint.entries[key]
        if isinstance(entry, Tensor):
            taken[own_key] = replace(entry, role=Role.FROZEN, tied_to=None)
        elif without_levels(key) == key and not key.endswith("bias"):  # no adapter is on it, so PEFT saw it resized
            taken[own_key] = Absent(_NEVER_GATHERED)
    if not taken:
        return checkpoint
    found = [key for key, entry in taken.items() if isinstance(entry, Tensor)]
    notes = [f"Took the frozen {folded_text(found, 4)} from {file}."] if found else []
    entries, warnings = {**checkpoint.entries, **taken}, []
    if trusts_base and (lost := [key for key, entry in taken.items() if isinstance(entry, Absent)]):
        message = f"has no values for {folded_text(lost)}, as {_NEVER_GATHERED}"
        hint = "The base's are right only if it was saved after it was resized."
        warnings.append(Problem("adapter-incomplete", message, str(checkpoint.location), hint, tuple(lost)))
        entries = {name: entry for name, entry in entries.items() if name not in lost}
    return amended(replace(checkpoint, files=[*checkpoint.files, *saved.checkpoint.files]), entries, notes, warnings)
