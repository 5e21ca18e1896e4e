"""Checkpoints that are already whole: one torch or safetensors file, or shards with an index."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ckpt_cli.core import limits
from ckpt_cli.core.checkpoint import Checkpoint
from ckpt_cli.core.containers.safetensors_file import parse_json, read_safetensors
from ckpt_cli.core.containers.sniff import Container, not_a_checkpoint, sniff
from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.errors import CkptError, DamagedError, Problem, some_of
from ckpt_cli.core.io.location import COPY_AGAIN, File, Location, corrupt
from ckpt_cli.core.layouts.nested import find_weights
from ckpt_cli.core.layouts.reading import read_each
from ckpt_cli.core.layouts.state_dict import entries_of

# In the order that transformers and peft look for them.
ENTRY_POINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
NUMBERED_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}(\.safetensors|\.bin)")


def read_file(location: Location, key: str | None) -> Checkpoint:
    file = location.open()
    container = sniff(file)
    if container is Container.JSON:
        return _read_sharded(file, key)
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
        entries_of(found.weights, location),
        files,
        client_state=found.rest,
        module_versions=getattr(found.weights, "state", None),
        key=found.key,
        notes=notes,
    )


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
