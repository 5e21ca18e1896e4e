"""Checkpoints that are already whole: one torch, safetensors or GGUF file, or shards with an index."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from ckpt_cli.core import limits
from ckpt_cli.core.containers.metadata import read_metadata
from ckpt_cli.core.containers.safetensors_file import parse_json, read_safetensors
from ckpt_cli.core.containers.sniff import Container, is_gguf, not_a_checkpoint, sniff
from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.errors import CkptError, DamagedError, Problem, some_of
from ckpt_cli.core.formatting import counted
from ckpt_cli.core.io.location import COPY_AGAIN, File, Location, corrupt
from ckpt_cli.core.layouts.gguf import GGUF, gguf_table
from ckpt_cli.core.layouts.layout import Layout, Source
from ckpt_cli.core.layouts.nested import find_weights
from ckpt_cli.core.layouts.one_rank import one_rank_warnings
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.layouts.reading import read_each
from ckpt_cli.core.layouts.state_dict import entries_of, entry_of
from ckpt_cli.core.table.checkpoint import Checkpoint, Role, amended
from ckpt_cli.core.table.optimizer_state import state_tensors

# In the order that transformers, peft and diffusers look for them.
ENTRY_POINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.bin",
)
MODEL_FILES = re.compile(
    r"(model|(?:diffusion_)?pytorch_model)(-\d{5,}-of-\d{5,}(\.bridge\d+)?)?\.(safetensors|bin)(\.index\.json)?"
)
ADAPTER_FILES = re.compile(r"adapter_model\.(safetensors|bin)")
NUMBERED_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}(\.safetensors|\.bin)")
_INDEX_ENDINGS = (".safetensors.index.json", ".bin.index.json")


class Files(Layout):
    """They go by no name of their own, and are what any file is taken for."""

    titles: ClassVar = {
        "torch": "torch file",
        "safetensors": "safetensors file",
        "sharded": "sharded weights",
        GGUF: "GGUF file",
        "optimizer": "optimizer's state",
    }

    def owns(self, name: str) -> bool:
        return False

    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        if options.as_optimizer:
            return _optimizer_table(source.location.open())
        checkpoint = read_file(source.location, options.key)
        if checkpoint.layout == GGUF:
            return checkpoint
        files = checkpoint.files[checkpoint.layout == "sharded" :]
        first, *rest = [read_metadata(file) for file in (files if options.thorough else files[:1])] or [{}]
        shared = {key: value for key, value in first.items() if all(each.get(key) == value for each in rest)}
        checkpoint = replace(checkpoint, metadata=shared)
        return amended(checkpoint, warnings=_part_warnings(checkpoint))

    def counters(self, source: Source) -> Any:
        file = source.location.open()
        return None if sniff(file) in (Container.SAFETENSORS, Container.JSON) or is_gguf(file) else read_torch(file)

    def optimizer_state(self, checkpoint: Checkpoint) -> Iterator[Data]:
        return (tensor.data for tensor in state_tensors(dict(checkpoint.client_state)))

    def weights_in(self, checkpoint: Checkpoint) -> Callable[[File], Any]:
        return lambda file: None if (container := sniff(file)) is Container.JSON else _content(file, container)


def is_sharded(names: Collection[str]) -> bool:
    return any(name.endswith(_INDEX_ENDINGS) or NUMBERED_SHARD.fullmatch(name) for name in names)


def entry_point(folder: Location, names: Collection[str]) -> str | None:
    """The file of a model's folder that a loader opens."""
    indexes = [name for name in names if name.endswith(_INDEX_ENDINGS)]
    entry = next((name for name in ENTRY_POINTS if name in names), indexes[0] if len(indexes) == 1 else None)
    if entry is None and not indexes and (shard := next(filter(None, map(NUMBERED_SHARD.fullmatch, names)), None)):
        raise DamagedError("missing-index", f"has shards, but no {shard[1]}{shard[2]}.index.json", folder, COPY_AGAIN)
    return entry


def _part_warnings(checkpoint: Checkpoint) -> list[Problem]:
    path, saved = str(checkpoint.location), checkpoint.client_state
    if NUMBERED_SHARD.fullmatch(checkpoint.location.name) and "-of-00001." not in checkpoint.location.name:
        return [Problem("one-shard", "is one shard of a larger model", path, "Give its folder to read them all.")]
    warnings = one_rank_warnings(checkpoint, saved, lambda other: read_file(other, checkpoint.key))
    if {"ds_version", "dp_world_size"} <= saved.keys() and checkpoint.key == "module":
        message = "is DeepSpeed's model file, which holds the model's own copy of the weights, not the fp32 masters"
        hint = "Give the tag folder, with its shards, to get the masters."
        warnings.append(Problem("no-masters", message, path, hint))
    return warnings


def read_file(location: Location, key: str | None) -> Checkpoint:
    file = location.open()
    container = sniff(file)
    if container is Container.JSON or location.name.endswith(_INDEX_ENDINGS):
        return _read_sharded(file, key)
    if container is Container.OTHER and is_gguf(file):
        if key is not None:
            raise CkptError("no-such-key", f"is a GGUF file, which has no key `{key}`", location, "Leave out --key.")
        return gguf_table(file)
    layout = "safetensors" if container is Container.SAFETENSORS else "torch"
    return table_of(_content(file, container), location, layout, [file], key)


def _content(file: File, container: Container) -> Any:
    if container in (Container.JSON, Container.OTHER):
        raise not_a_checkpoint(file)
    return read_safetensors(file) if container is Container.SAFETENSORS else read_torch(file)


def table_of(root: Any, location: Location, layout: str, files: Sequence[File], key: str | None) -> Checkpoint:
    found = find_weights(root, key, location)
    limits.enforce(len(found.weights), limits.TENSOR_COUNT, "its number of tensors", location)
    notes = []
    if found.key is not None or found.others:
        others = f" (--key chooses another: {some_of(found.others)})" if found.others else ""
        notes.append(f"Took the weights {f'under the key `{found.key}`' if found.key else 'at the top level'}{others}.")
    return Checkpoint(
        location,
        layout,
        entries_of(found.weights, location, found.rest.get("buffer_names")),
        files,
        client_state=found.rest,
        module_versions=getattr(found.weights, "state", None),
        key=found.key,
        notes=notes,
    )


def _optimizer_table(file: File) -> Checkpoint:
    """torch numbers the parameters, and saves no names for them."""
    saved = read_torch(file)
    states = ((f"state.{index}", state) for index, state in saved["state"].items())
    named = {f"{prefix}.{key}": value for prefix, state in states for key, value in state.items()}
    entries = {name: entry_of(name, value, Role.BUFFER) for name, value in named.items()}
    groups = [group | {"params": len(group["params"])} for group in saved["param_groups"]]
    note = f"It is an optimizer's state for {counted(len(saved['state']), 'parameter')}, and holds no weights."
    return Checkpoint(file.location, "optimizer", entries, [file], client_state={"param_groups": groups}, notes=[note])


def _read_sharded(index: File, key: str | None) -> Checkpoint:
    try:
        weight_map = parse_json(index.location.read_whole(), index, "index").get("weight_map")
    except DamagedError:
        if index.location.name.endswith(".index.json"):
            raise
        weight_map = None
    if weight_map is None and not index.location.name.endswith(".index.json"):
        raise not_a_checkpoint(index)
    if (
        not isinstance(weight_map, dict)
        or not weight_map
        or not all(isinstance(name, str) for name in weight_map.values())
    ):
        raise corrupt(index, "expected a `weight_map` of tensor names to file names")
    folder = index.location.parent
    locations = {name: folder.inside(name, index) for name in dict.fromkeys(weight_map.values())}

    def read(_: str, location: Location) -> tuple[File, dict[Any, Any]]:
        if not location.is_file():
            raise DamagedError("missing-shard", f"is missing; {index.location.name} names it", location, COPY_AGAIN)
        file = location.open()
        try:
            content = _content(file, sniff(file))
        except CkptError as error:
            raise corrupt(file, error.message) if error.kind == "not-a-checkpoint" else error from None
        if not isinstance(content, dict):
            raise corrupt(file, "expected a state dict")
        return file, content

    shards, problems = read_each(locations, read)
    warnings = []
    for name, (file, content) in shards.items():
        if unlisted := [tensor for tensor in content if weight_map.get(tensor) != name]:
            message = f"holds tensors that the index does not list for it: {some_of(unlisted)}"
            warnings.append(Problem("not-in-index", message, str(file)))
    lost = [tensor for tensor, name in weight_map.items() if name in shards and tensor not in shards[name][1]]
    if lost:
        problems.append(
            Problem("missing-tensor", f"lists tensors that their files lack: {some_of(lost)}", str(index), COPY_AGAIN)
        )
    if problems:
        raise DamagedError.of(problems)
    merged = {tensor: shards[name][1][tensor] for tensor, name in weight_map.items()}
    # Loaders read whole files, so they see the unlisted tensors too.
    merged |= {
        tensor: value for _, content in shards.values() for tensor, value in content.items() if tensor not in merged
    }
    files = [index, *(file for file, _ in shards.values())]
    return replace(table_of(merged, index.location, "sharded", files, key), warnings=warnings)
