"""Stage 3: each parameter is cut into one slice a rank, and a rank's slices lie end to end."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from math import prod
from typing import Any

from ckpt_cli.core.containers.nodes import TorchTensor
from ckpt_cli.core.data.pieces import Data, FlatStripes
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.errors import DamagedError, UnsupportedError
from ckpt_cli.core.layouts.deepspeed import partition
from ckpt_cli.core.layouts.deepspeed.read.ranks import MIXED_HINT
from ckpt_cli.core.layouts.deepspeed.read.records import ModelFile, Shard, shapes_in
from ckpt_cli.core.layouts.deepspeed.read.swap_files import SwapFiles
from ckpt_cli.core.table.checkpoint import Role, Tensor


def sub_group_shapes(model: ModelFile, shards: Sequence[Shard]) -> list[dict[str, Shape]]:
    first, folder = shards[0], model.file.location.parent
    recorded: Any = model.param_shapes if model.param_shapes is not None else first.outer.get("param_shapes")
    if recorded is None or (model.version < (0, 4, 3) and isinstance(recorded, dict) and len(first.param_groups) > 1):
        message = "does not record the order of its parameters, as DeepSpeed before 0.4.3 did not"
        raise UnsupportedError("no-parameter-order", message, folder, "Load it with that release, and save it again.")
    if isinstance(recorded, dict):  # before 0.5.4: one dict, so the borders follow from the lengths
        shapes = shapes_in(recorded)
        widths = [partition.stripe_numel(prod(shape), len(shards)) for shape in shapes.values()]
        try:
            counts = partition.cut_by_lengths(widths, [flat.numel for flat in first.masters])
        except ValueError as error:
            raise DamagedError("size-mismatch", str(error), folder, MIXED_HINT) from None
        remaining = iter(shapes.items())
        return [dict(islice(remaining, count)) for count in counts]
    if len(recorded) != len(first.masters):
        message = f"the model file has {len(recorded)} sub-groups, the shards {len(first.masters)}"
        raise DamagedError("size-mismatch", message, folder, MIXED_HINT)
    return model.param_shapes or [shapes_in(each) for each in recorded]


def read_sub_group(
    shapes: dict[str, Shape], shards: Sequence[Shard], index: int, swap_files: SwapFiles
) -> dict[str, Tensor]:
    """The masters of one sub-group. `shards` hold its slices, in order."""
    widths = [partition.stripe_numel(prod(shape), len(shards)) for shape in shapes.values()]
    offsets = partition.flat_offsets(widths)
    length = offsets[-1]

    def flat(shard: Shard, tensor: Any, is_needed: bool) -> Data | None:
        if not isinstance(tensor, TorchTensor) or len(tensor.shape) != 1 or not tensor.dtype.is_floating:
            return None
        if length and not tensor.numel:
            return swap_files.find(shard, tensor, length, is_needed)
        return tensor.data if tensor.numel == length else None

    masters = []
    for shard in shards:
        master = flat(shard, shard.masters[index], is_needed=True)
        if master is None:
            message = f"expected {length:,} elements in sub-group {index}, found {shard.masters[index].numel:,}"
            raise DamagedError("size-mismatch", message, shard.file, MIXED_HINT)
        masters.append(master)
    states = {}
    for key in shards[0].states[index]:
        parts = [part for shard in shards if (part := flat(shard, shard.states[index].get(key), is_needed=False))]
        if key != "step" and len(parts) == len(shards):
            states[key] = parts

    group = next((g for g, each in enumerate(shards[0].param_groups) if index in each.get("params", ())), None)
    tensors = {}
    for (name, shape), offset, width in zip(shapes.items(), offsets, widths, strict=False):
        data = FlatStripes(masters, offset, width, prod(shape))
        tensors[name] = Tensor(shape, data, Role.TRAINABLE, states=_States(states, data), group=group)
    return tensors


class _States(Mapping[str, Data]):
    """A parameter's optimizer states, which lie in their flats as its master does. Made when asked for."""

    __slots__ = ("_flats", "_master")

    def __init__(self, flats: Mapping[str, Sequence[Data]], master: FlatStripes) -> None:
        self._flats, self._master = flats, master

    def __getitem__(self, key: str) -> Data:
        return FlatStripes(self._flats[key], self._master.offset, self._master.width, self._master.numel)

    def __iter__(self) -> Iterator[str]:
        return iter(self._flats)

    def __len__(self) -> int:
        return len(self._flats)
