"""Pickled DTensors and ShardedTensors: which boxes of the whole one rank's file holds.

Their fields are private. These are those of torch 2.5 and 2.13.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from ckpt_cli.core.containers.nodes import Instance, TorchTensor
from ckpt_cli.core.containers.plain import integer
from ckpt_cli.core.containers.rebuild import as_shape, dtype_named
from ckpt_cli.core.data.pieces import Zeros
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.errors import UnsupportedError
from ckpt_cli.core.io.location import File, corrupt
from ckpt_cli.core.layouts.slices import Slice

GATHER_IT = "Load it in its trainer, and save the full state dict, or a distributed checkpoint."


@dataclass(frozen=True, slots=True)
class Mesh:
    sizes: Shape
    names: tuple[str, ...]
    coordinate: Shape | None
    """None on a rank that is not part of it."""
    rank: int | None
    """That of the process that saved it."""
    least_world_size: int


@dataclass(frozen=True, slots=True)
class Held:
    """What one rank's file has of one tensor."""

    shape: Shape
    slices: Sequence[Slice]
    mesh: Mesh | None = None
    """None for a plain tensor, of which every rank has all."""


class RankReader:
    """Reads the values of one file, whose tensors share a few meshes."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._meshes: dict[int, Mesh] = {}

    def held(self, name: str, value: Any) -> Held | None:
        """None if it is neither a plain nor a sharded tensor."""
        if isinstance(value, TorchTensor):
            return Held(value.shape, [Slice.whole(self._file, value)])
        kind = sharded_kind(value)
        if kind is None:
            return None
        _, _, (_, dtype_node, size, *_), state = value.args
        shape, dtype = as_shape(size), dtype_named(dtype_node)
        if dtype is None:
            raise UnsupportedError("dtype", f"{name} has a dtype that is not read", self._file)
        mesh, slices = self._dtensor(name, shape, state) if kind == "DTensor" else self._sharded_tensor(name, state)
        if not prod(shape):
            slices = [Slice.whole(self._file, TorchTensor.of(Zeros(dtype, 0), shape))]
        return Held(shape, slices, mesh)

    def _dtensor(self, name: str, shape: Shape, state: Any) -> tuple[Mesh, list[Slice]]:
        fields = Instance(None, state=state).attributes
        spec, local = fields["_spec"].attributes, self._plain(name, fields["_local_tensor"])
        if id(spec["mesh"]) not in self._meshes:
            self._meshes[id(spec["mesh"])] = _mesh(spec["mesh"].attributes)
        mesh = self._meshes[id(spec["mesh"])]
        if mesh.coordinate is None:
            return mesh, []
        corner, sizes = [0] * len(shape), list(shape)
        for dim, axes in self._cuts(name, spec, mesh, len(shape)).items():
            for axis in axes:
                step = -(-sizes[dim] // mesh.sizes[axis])  # as torch.chunk: late ranks get less, or nothing
                first = min(step * mesh.coordinate[axis], sizes[dim])
                corner[dim], sizes[dim] = corner[dim] + first, min(step, sizes[dim] - first)
        if not prod(sizes) and not local.numel:
            return mesh, []
        if local.shape != tuple(sizes):
            message = f"its slice of {name} is {list(local.shape)}, where its placements give it {sizes}"
            raise UnsupportedError("placement", message, self._file, GATHER_IT)
        return mesh, [Slice(self._file, tuple(corner), local)]

    def _cuts(self, name: str, spec: dict[Any, Any], mesh: Mesh, ndim: int) -> dict[int, list[int]]:
        """For each dimension of the tensor, the axes of the mesh that cut it, the coarsest first."""

        def unread(what: str) -> UnsupportedError:
            return UnsupportedError("placement", f"{name} is {what}, which is not read", self._file, GATHER_IT)

        if len(spec["placements"]) != len(mesh.sizes):
            raise corrupt(self._file, f"{name} does not have one placement for each axis of its mesh")
        cuts: dict[int, list[int]] = {}
        is_strided = False
        for axis, placement in reversed(list(enumerate(spec["placements"]))):
            kind, fields = placement.class_name.rpartition(".")[2], placement.attributes
            if kind == "Replicate":
                continue
            if kind not in ("Shard", "_StridedShard"):
                raise unread(f"placed as {kind}" + (", a sum that was never taken" if "Partial" in kind else ""))
            # A strided shard cuts each of the `split_factor` pieces that later axes, as of tensor parallelism, made.
            axes, pieces = cuts.setdefault(range(ndim)[fields["dim"]], []), fields.get("split_factor", 1)
            counts = [prod(mesh.sizes[each] for each in axes[:at]) for at in range(len(axes) + 1)]
            is_strided |= pieces != 1
            if pieces not in counts or (pieces != 1 and spec.get("use_strided_shard_as_shard_order") is False):
                raise unread("in strided shards that are not those of FSDP over tensor parallelism")
            axes.insert(counts.index(pieces), axis)
        for entry in () if is_strided else spec.get("shard_order") or ():
            if list(entry.args[1]) != sorted(entry.args[1]):
                raise unread("cut in another order than that of its mesh")
        return cuts

    def _sharded_tensor(self, name: str, state: Any) -> tuple[Mesh, list[Slice]]:
        shards, group = state[0], state[2].attributes
        slices = []
        for shard in shards:
            place, local = shard.attributes["metadata"].attributes, self._plain(name, shard.attributes["tensor"])
            if local.numel and local.shape != as_shape(place["shard_sizes"]):
                raise corrupt(self._file, f"its slice of {name} does not have the size that it records")
            slices += [Slice(self._file, as_shape(place["shard_offsets"]), local)] if local.numel else []
        size, world_size, own, rank = as_shape(
            [group[key] for key in ("local_world_size", "global_world_size", "local_rank", "global_rank")]
        )
        return Mesh((size,), (), (own,), rank, world_size), slices

    def _plain(self, name: str, local: Any) -> TorchTensor:
        if not isinstance(local, TorchTensor):
            message = f"its slice of {name} is itself a tensor subclass, such as a quantized weight, which is not read"
            raise UnsupportedError("placement", message, self._file, GATHER_IT)
        return local


def sharded_kind(value: Any) -> str | None:
    if not isinstance(value, Instance) or "._rebuild_from_type" not in value.class_name or len(value.args) != 4:
        return None
    kind = str(value.args[1]).rpartition(".")[2]
    return kind if kind in ("DTensor", "ShardedTensor") else None


def _mesh(fields: dict[Any, Any]) -> Mesh:
    coordinate = None if fields.get("_coordinate_on_dim") is None else as_shape(fields["_coordinate_on_dim"])
    names = tuple(map(str, fields.get("_mesh_dim_names") or fields.get("mesh_dim_names") or ()))
    rank, ranks = integer(fields.get("_rank")), fields.get("_flatten_mesh_list") or ()
    if isinstance(fields.get("mesh"), TorchTensor):
        sizes = fields["mesh"].shape
        if coordinate is not None and len(ranks) == prod(sizes):
            rank = ranks[sum(at * prod(sizes[axis + 1 :]) for axis, at in enumerate(coordinate))]
        least = 1 + max(ranks, default=prod(sizes) - 1)
    else:
        layout = fields["_layout"].attributes
        axes = [axis.attributes["shape"] for axis in layout["axes"]] if "axes" in layout else layout["shape"]
        sizes, least = as_shape([_size(axis) for axis in axes]), fields["_rank_map"].numel
    if coordinate is not None and not all(at < size for at, size in zip(coordinate, sizes, strict=True)):
        raise ValueError("a rank lies outside its mesh")
    return Mesh(sizes, names, coordinate, rank, least)


def _size(axis: Any) -> Any:
    """An axis that was flattened from several has a size for each."""
    return prod(as_shape([_size(each) for each in axis])) if isinstance(axis, tuple | list) else axis
