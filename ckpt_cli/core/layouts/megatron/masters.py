"""The fp32 masters that a `torch_dist` optimizer saves by name."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import product
from math import prod

from ckpt_cli.core import limits
from ckpt_cli.core.containers.nodes import TorchTensor
from ckpt_cli.core.data.computed import Rejoined, cast
from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.data.tiles import Shape, Tile, tiled
from ckpt_cli.core.dtypes import BFLOAT16, BY_NAME, FLOAT32
from ckpt_cli.core.layouts.dcp.stored import Stored
from ckpt_cli.core.stream.samples import samples
from ckpt_cli.core.table.checkpoint import Role, Tensor

MASTER = re.compile(r"(?:chained_\d+\.)*optimizer\.state\.(?:fp32_param|param)\.(.*)")
_SAMPLED = 8
INT16 = BY_NAME["int16"]


def weights_in(stored: Stored, names: Sequence[str], optimizer: Stored | None) -> dict[str, Tensor]:
    """With the masters of all that have one, or of none."""
    own = {name: stored.tensor(name) for name in names}
    plain = {name: Tensor(each.shape, each.data) for name, each in own.items()}
    if optimizer is None:
        return plain
    matches = map(MASTER.fullmatch, filter(optimizer.is_tensor, optimizer.names))
    masters = {match[1]: match[0] for match in matches if match}
    found = {name: _shaped(optimizer.tensor(masters[name]), own[name].shape) for name in names if name in masters}
    usable = {name: data for name, data in found.items() if data is not None and own[name].dtype.itemsize < 4}
    if None in found.values():
        return plain
    if _are_remainders(usable, plain):
        return plain | {
            name: Tensor(own[name].shape, Rejoined(plain[name].data, data), Role.TRAINABLE, held_as=BFLOAT16)
            for name, data in usable.items()
        }
    if any(data.dtype is not FLOAT32 for data in usable.values()):
        return plain
    trained = {
        name: Tensor(own[name].shape, data, Role.TRAINABLE, copy=plain[name].data) for name, data in usable.items()
    }
    return plain | trained


def _shaped(master: TorchTensor, shape: Shape) -> Data | None:
    """Before megatron-core 0.14, the distributed optimizer saved a grid of flattened blocks."""
    if master.dtype not in (FLOAT32, INT16) or master.numel != prod(shape):
        return None
    data, grid = master.data, master.shape[:-1]
    if master.shape == shape:
        return data
    if len(grid) != len(shape) or any(size % count for size, count in zip(shape, grid, strict=True)):
        return None
    limits.enforce(prod(grid), limits.TENSOR_COUNT, "the number of blocks in a tensor", None)
    block, numel = tuple(size // count for size, count in zip(shape, grid, strict=True)), master.shape[-1]
    corners = product(*(range(0, size, step) for size, step in zip(shape, block, strict=True)))
    return tiled(
        shape,
        [Tile.whole(at, block, data.slice(index * numel, (index + 1) * numel)) for index, at in enumerate(corners)],
    )


def _are_remainders(masters: Mapping[str, Data], plain: Mapping[str, Tensor]) -> bool:
    """The precision-aware optimizer keeps only each master's low 16 bits, and saves those integers in its place.

    Some trainers record no flags, so the values decide: they are such integers, and the model's weights are not.
    """
    if not masters or any(plain[name].dtype is not BFLOAT16 for name in masters):
        return False
    if all(data.dtype is INT16 for data in masters.values()):
        return True
    largest = sorted(masters, key=lambda name: -masters[name].numel)[:_SAMPLED]
    if any(masters[name].dtype is not FLOAT32 for name in largest) or not _are_shorts(
        [masters[name] for name in largest]
    ):
        return False
    return not _are_shorts([cast(plain[name].data, FLOAT32) for name in largest])


def _are_shorts(data: Sequence[Data]) -> bool:
    values = memoryview(b"".join(samples(data))).cast("f")
    return all(each.is_integer() and -(1 << 15) <= each < 1 << 15 for each in values)
