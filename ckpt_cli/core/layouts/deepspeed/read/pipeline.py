"""Pipeline parallelism: the module is in one file a layer, and each stage has its own optimizer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ckpt_cli.core.containers.nodes import TorchTensor
from ckpt_cli.core.errors import DamagedError
from ckpt_cli.core.formatting import ranges_text
from ckpt_cli.core.io.location import File, Location
from ckpt_cli.core.layouts.deepspeed.read.module import Module
from ckpt_cli.core.layouts.deepspeed.read.ranks import MISSING_HINT
from ckpt_cli.core.layouts.deepspeed.read.records import read_dict
from ckpt_cli.core.layouts.reading import read_each
from ckpt_cli.core.layouts.unnamed_masters import copies_of
from ckpt_cli.core.table.checkpoint import Tensor

_TIED = "tied_modules."


def read_layers(locations: Mapping[int, Location]) -> tuple[dict[str, Any], list[File]]:
    """The layers' entries under the names that a one-stage PipelineModule gives them."""
    layers, problems = read_each(dict(sorted(locations.items())), lambda _, each: read_dict(each, "a layer's weights"))
    if problems:
        raise DamagedError.of(problems)
    saved = {f"{index}.{key}": value for index, (_, layer) in layers.items() for key, value in layer.items()}
    return saved, [file for file, _ in layers.values()]


def name_tied_layers(module: Module) -> None:
    """Layer files know a tied layer by each of its indexes, the optimizer by its key; use the key."""
    tied: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, master in module.masters.items():
        if name.startswith(_TIED):
            key, _, inner = name.removeprefix(_TIED).partition(".")
            tied[key][inner] = master
    layers: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for name, value in module.saved.items():
        index, _, inner = name.partition(".")
        layers[index][inner] = value
    trained = {name.partition(".")[0] for name in module.masters}

    renamed: dict[str, Any] = {}
    for key, masters in tied.items():
        inner, largest = max(masters.items(), key=lambda item: item[1].numel)
        alike = {
            index: layer[inner]
            for index, layer in layers.items()
            if index not in trained and masters.keys() <= layer.keys() and isinstance(layer[inner], TorchTensor)
        }
        for index in copies_of({key: largest.data}, alike)[key]:
            for name, value in layers.pop(index).items():
                renamed.setdefault(f"{_TIED}{key}.{name}", value)
    module.saved = renamed | {
        f"{index}.{name}": value for index, layer in layers.items() for name, value in layer.items()
    }


def require_every_layer(module: Module) -> None:
    """A layer file also holds buffers and frozen weights, so masters cannot stand in for a lost one."""
    present = {name.partition(".")[0] for name in module.saved}
    needed = {name.partition(".")[0] for name in (*module.masters, *module.buffers)}
    if lost := [int(index) for index in needed - present if index.isdecimal()]:
        raise DamagedError(
            "missing-layer", f"the file of layer {ranges_text(lost)} is missing", module.path, MISSING_HINT
        )
    tied = [name for name in module.masters if name.startswith(_TIED) and name not in module.saved]
    if tied and not any(
        isinstance(v, TorchTensor) and v.numel == module.masters[tied[0]].numel and n not in module.masters
        for n, v in module.saved.items()
    ):
        raise DamagedError(
            "missing-layer", f"the file of the tied layer that has {tied[0]} is missing", module.path, MISSING_HINT
        )
    if not module.saved:
        raise DamagedError("missing-layer", "is of a pipeline, but has no layer files", module.path, MISSING_HINT)
