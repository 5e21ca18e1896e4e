"""Pickled DTensors for one rank of another world size.

Their fields are private, and differ between releases of torch. So the source's own objects are rewritten, and a field
that is not known is refused. The fields are those of torch 2.5 to 2.13.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpt_cli.core.containers.nodes import Global, Instance, TorchTensor
from ckpt_cli.core.data.pieces import InMemory
from ckpt_cli.core.dtypes import BY_NAME
from ckpt_cli.core.errors import UnsupportedError, some_of
from ckpt_cli.core.io.location import File
from ckpt_cli.core.layouts.fsdp.sharded import Mesh

START_ANEW = "Resume on as many ranks as saved it, or export its weights and start a new run from those."

_HYBRID_AXES = ("ddp", "fsdp")
_DEFAULT_GROUP = "0"
_CPU = Instance(Global("torch", "device"), ("cpu",))
_TENSOR_FIELDS = {"_local_tensor", "_spec"}
_SPEC_FIELDS = {"mesh", "placements", "tensor_meta", "shard_order", "use_strided_shard_as_shard_order", "_hash"}
_MESH_FIELDS = {
    *("device_type", "mesh", "mesh_dim_names", "_flatten_mesh_list", "_dim_group_infos"),  # up to torch 2.9
    *("_device_type", "_layout", "_rank_map", "_mesh_dim_names", "_flatten_rank_map", "_root_mesh", "_flatten_mapping"),
    *("_dim_group_names", "_rank", "_coordinate_on_dim", "_thread_id", "_hash"),
}
_LAYOUT_FIELDS = {"axes", "shape", "stride"}


def require_resizable(name: str, tensor: Instance, mesh: Mesh, world_size: int, file: File) -> None:
    """FSDP cuts the rows over the last axis of a mesh of all ranks. Its hybrid form has an axis of copies before."""
    fields = _fields(tensor)
    spec = fields["_spec"].attributes
    saved_mesh = spec["mesh"].attributes
    layout = saved_mesh["_layout"].attributes if "_layout" in saved_mesh else {}
    unknown = [
        *(fields.keys() - _TENSOR_FIELDS),
        *(spec.keys() - _SPEC_FIELDS),
        *(saved_mesh.keys() - _MESH_FIELDS),
        *(layout.keys() - _LAYOUT_FIELDS),
        *(key for axis in layout.get("axes", ()) for key in axis.attributes.keys() - _LAYOUT_FIELDS),
    ]
    if unknown:
        message = f"{name} has unknown fields, which may depend on the world size: {some_of(map(str, unknown))}"
        raise UnsupportedError("newer-format", message, file, START_ANEW)
    is_part = saved_mesh.get("_root_mesh") is not None or bool(saved_mesh.get("_flatten_mapping"))
    if is_part or (mesh.sizes != (world_size,) and mesh.names != _HYBRID_AXES):
        axes = " x ".join(f"{axis} {size}" for axis, size in zip(mesh.names, mesh.sizes, strict=False))
        message = f"{name} lies on a mesh ({axes}) that is not FSDP's alone, and only FSDP's size can change"
        raise UnsupportedError("placement", message, file, START_ANEW)
    *copies, last = spec["placements"]
    is_by_rows = last.class_name.endswith(".Shard") and last.attributes["dim"] == 0
    if not is_by_rows or not all(each.class_name.endswith(".Replicate") for each in copies):
        message = f"{name} is not cut by its rows alone, and no file says how another world size would cut it"
        raise UnsupportedError("placement", message, file, START_ANEW)


class RankWriter:
    """Makes the DTensors of one file. They lie on a mesh of one axis, and share it."""

    def __init__(self, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        self._meshes: dict[Instance, Instance] = {}

    def dtensor(self, like: Instance, local: TorchTensor) -> Instance:
        """It is on the CPU, as with FSDP's offloading: no file says which GPU a new rank will have."""
        maker, subclass, (*described, _device, requires_grad), _ = like.args
        fields = {"_local_tensor": local, "_spec": self._spec(_fields(like)["_spec"])}
        state = (None, fields) if type(like.args[3]) is tuple else fields
        return replace(like, args=(maker, subclass, (*described, _CPU, requires_grad), state))

    def _spec(self, like: Instance) -> Instance:
        old = like.attributes
        if old["mesh"] not in self._meshes:
            self._meshes[old["mesh"]] = self._mesh(old["mesh"])
        new = {
            "mesh": self._meshes[old["mesh"]],
            "placements": old["placements"][-1:],
            "shard_order": tuple(replace(entry, args=(0, (0,))) for entry in old.get("shard_order") or ()),
            "_hash": None,
        }
        return _changed(like, new)

    def _mesh(self, like: Instance) -> Instance:
        old, ranks = like.attributes, tuple(range(self._world_size))
        rank_map = TorchTensor.of(InMemory(struct.pack(f"<{len(ranks)}i", *ranks), BY_NAME["int32"]))
        names = old.get("_mesh_dim_names") or old.get("mesh_dim_names")
        # Groups are named in the order of their making. An axis of all ranks takes the default group.
        new = {
            **dict.fromkeys(("mesh", "_rank_map"), rank_map),
            **dict.fromkeys(("_flatten_mesh_list", "_flatten_rank_map"), ranks),
            **dict.fromkeys(("mesh_dim_names", "_mesh_dim_names"), names and names[-1:]),
            "_dim_group_names": [_DEFAULT_GROUP],
            "_dim_group_infos": [(f"ptd:{_DEFAULT_GROUP}", list(ranks), _DEFAULT_GROUP)],
            "_coordinate_on_dim": type(old["_coordinate_on_dim"])([self._rank]),
            "_rank": self._rank,
            "_hash": None,
        }
        if "_layout" in old:
            new["_layout"] = self._layout(old["_layout"])
        return _changed(like, new)

    def _layout(self, like: Instance) -> Instance:
        axis: dict[str, Any] = {"shape": (self._world_size,), "stride": (1,)}
        if "axes" not in like.attributes:
            return _changed(like, axis)
        if self._world_size == 1:  # this form drops a dimension of one, and layouts are compared field by field
            axis = {"shape": (), "stride": ()}
        return _changed(like, {"axes": (_changed(like.attributes["axes"][-1], axis),)})


def _fields(tensor: Instance) -> dict[Any, Any]:
    return Instance(None, state=tensor.args[3]).attributes


def _changed(like: Instance, new: Mapping[str, Any]) -> Instance:
    """It gets no field that it lacks."""
    return replace(like, state={key: new.get(key, value) for key, value in like.attributes.items()})
