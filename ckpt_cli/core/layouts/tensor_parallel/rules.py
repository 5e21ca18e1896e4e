"""The ways in which tensor-parallel slices join into one tensor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from operator import itemgetter
from typing import Any

from ckpt_cli.core.containers.rebuild import as_shape
from ckpt_cli.core.data.computed import Replicas, Sum
from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.data.tiles import Shape, Tile, reach, row_major_strides, strided, tiled
from ckpt_cli.core.table import cutting
from ckpt_cli.core.table.checkpoint import Tensor

Disagreement = Callable[[], Exception]


@dataclass(frozen=True)
class Concatenate:
    """With sub-parameters (a fused q, k and v), each is gathered over the ranks in turn."""

    dim: int
    sub_parameters: int | Sequence[int] = 1
    """How many there are, if equal; or each one's whole size along `dim`."""
    widths: Sequence[Sequence[int]] | None = None
    """Each sub-parameter's width on each rank, where they are uneven."""

    def join(self, slices: Sequence[Tensor], _: Disagreement) -> Tensor:
        dimensions = len(slices[0].shape)
        if not -dimensions <= self.dim < dimensions:
            raise ValueError(f"it has no dimension {self.dim}")
        dim = self.dim % dimensions
        lengths = [cutting.size_along(each, dim) for each in slices]
        widths = self._widths(lengths)
        if [sum(column) for column in zip(*widths, strict=True)] != lengths:
            raise ValueError(f"its sub-parameters do not add up to its slices along dimension {dim}")
        bands, used = [], [0] * len(slices)
        for row in widths:
            for rank, width in enumerate(row):
                bands.append(cutting.Band(rank, used[rank], width))
                used[rank] += width
        return cutting.splice(slices, dim, bands)

    def _widths(self, lengths: list[int]) -> Sequence[Sequence[int]]:
        if self.widths is not None:
            return self.widths
        if isinstance(self.sub_parameters, int):
            if not 0 < self.sub_parameters <= max(1, *lengths):
                raise ValueError(f"it cannot have {self.sub_parameters} sub-parameters")
            return [[length // self.sub_parameters for length in lengths]] * self.sub_parameters
        return [[size // len(lengths)] * len(lengths) for size in self.sub_parameters]


@dataclass(frozen=True)
class Combine:
    """Every rank has the whole shape: `how` is "replicate", "first", "sum" or "average"."""

    how: str

    def join(self, slices: Sequence[Tensor], disagreement: Disagreement) -> Tensor:
        shape, parts = slices[0].shape, [each.data for each in slices]
        if any(each.shape != shape for each in slices):
            raise ValueError("its slices differ in shape")
        if self.how in ("sum", "average"):
            return _weights_alone(slices[0], Sum(parts, len(parts) if self.how == "average" else 1))
        first = cutting.rearranged(slices, shape, itemgetter(0))
        return replace(first, data=Replicas(parts, disagreement)) if self.how == "replicate" else first


@dataclass(frozen=True)
class Affine:
    """DeepSpeed's `affine_map`: the blocks of the whole ("source") that each rank's slice ("dest") holds."""

    spec: Mapping[str, Any]

    @property
    def is_scaled(self) -> bool:
        return any(piece.get("scale", 1) != 1 for held in self.spec["ranks"].values() for piece in held["pieces"])

    @property
    def is_replicated(self) -> bool:
        return all(held["shard_shape"] == self.spec["logical_shape"] for held in self.spec["ranks"].values())

    def join(self, slices: Sequence[Tensor], disagreement: Disagreement) -> Tensor:
        whole = as_shape(self.spec["logical_shape"])
        # The map may describe a view, in which the first dimension is unfolded into several.
        folded = len(whole) - len(slices[0].shape) + 1
        shape = (prod(whole[:folded]), *whole[folded:]) if folded > 1 else whole
        for rank, held in self.spec["ranks"].items():
            if prod(as_shape(held["shard_shape"])) != slices[int(rank)].numel:
                raise ValueError(f"rank {rank} has the shape {list(slices[int(rank)].shape)}, not the recorded one")
        if self.is_scaled:
            slices = [_weights_alone(each, each.data) for each in slices]
        return cutting.rearranged(slices, shape, lambda parts: self._assembled(whole, parts, disagreement))

    def _assembled(self, whole: Shape, parts: Sequence[Data], disagreement: Disagreement) -> Data:
        steps = row_major_strides(whole)
        blocks: defaultdict[tuple[Shape, Shape], list[Data]] = defaultdict(list)
        for rank, held in self.spec["ranks"].items():
            data = parts[int(rank)]
            for piece in held["pieces"]:
                size, (start, source_strides), (offset, strides) = (
                    as_shape(piece["shape"]),
                    piece["source"],
                    piece["dest"],
                )
                if 0 in size:
                    continue
                if len(size) != len(whole) or any(
                    n > 1 and a != b for n, a, b in zip(size, source_strides, steps, strict=True)
                ):
                    raise ValueError("its recorded pieces are not blocks of the whole")
                if offset < 0 or offset + reach(size, as_shape(strides)) > data.numel:
                    raise ValueError(f"a recorded piece lies outside the slice of rank {rank}")
                corner = tuple(start // step % length for step, length in zip(steps, whole, strict=True))
                block, scale = strided(data, offset, size, tuple(strides)), piece.get("scale", 1)
                blocks[corner, size].append(block if scale == 1 else Sum([block], scale))
        tiles = [
            Tile.whole(corner, size, copies[0] if len(copies) == 1 else Replicas(copies, disagreement))
            for (corner, size), copies in blocks.items()
        ]
        return tiled(whole, tiles) if tiles else parts[0].slice(0, 0)


def _weights_alone(tensor: Tensor, data: Data) -> Tensor:
    """A sum or a scale holds for the weights only: moments and rounded copies do not add up that way."""
    return replace(tensor, data=data, copy=None, states={})


@dataclass(frozen=True)
class MergeRule:
    how: Concatenate | Combine | Affine
    rows: int | None = None
    """Keep only this many, as for a vocabulary that was padded to divide evenly."""

    def join(self, slices: Sequence[Tensor], disagreement: Disagreement) -> Tensor:
        whole = self.how.join(slices, disagreement)
        if self.rows is None:
            return whole
        if not whole.shape or not 0 < self.rows <= whole.shape[0]:
            raise ValueError(f"it does not have {self.rows:,} rows")
        return cutting.narrow(whole, 0, 0, self.rows)


REPLICATE = MergeRule(Combine("replicate"))
COLUMN_PARALLEL = MergeRule(Concatenate(0))
ROW_PARALLEL = MergeRule(Concatenate(1))
GATED = MergeRule(Concatenate(0, 2))


@dataclass(frozen=True)
class Undecided:
    """What stands in place of a rule where the files leave a choice. Only the user can make it."""

    reason: str
    choices: Mapping[str, MergeRule] = field(default_factory=dict)
    """The likely rules, each under the case in which it is right."""
