"""The model's rank files for another world size."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckpt_cli.core.containers.nodes import Ordered, Storage, TorchTensor
from ckpt_cli.core.containers.torch_writer import torch_file
from ckpt_cli.core.errors import UnsupportedError
from ckpt_cli.core.io.location import File, Location
from ckpt_cli.core.layouts.fsdp.rank_files import Series
from ckpt_cli.core.layouts.fsdp.sharded import Held
from ckpt_cli.core.layouts.fsdp.write.dtensors import START_ANEW, RankWriter
from ckpt_cli.core.layouts.fsdp.write.gathering import Whole, gather
from ckpt_cli.core.stream.output import OutputFile

WRAPPER = "_fsdp_wrapped_module"


class ModelRanks:
    """Parameters are DTensors under both versions of FSDP. Buffers are plain, and the same on every rank."""

    def __init__(self, series: Series, locations: Mapping[int, Location]) -> None:
        self.gathered = gathered = gather(series, locations, _state_dict)
        self.parameters: dict[str, Whole] = {}
        by_memory: dict[tuple[object, ...], Whole] = {}
        for name, value in gathered.values[0].items():
            if isinstance(value, Held) and value.mesh is not None:
                views = (piece.tensor.identity for each in gathered.held(name) for piece in each.slices)
                memory = (value.shape, *views)
                self.parameters[name] = by_memory.setdefault(memory, gathered.whole(name))
                self.mesh = value.mesh
        if not self.parameters:
            message = "holds whole tensors, as FSDP1 saves on one rank, so no file shows the mesh that more ranks need"
            raise UnsupportedError("placement", message, gathered.files[0], START_ANEW)

    @property
    def modules(self) -> list[str]:
        """Every module in order, wrappers included. A state dict that was filtered has lost them."""
        state = getattr(self.gathered.first, "state", None)
        return list(map(str, state.get("_metadata") or ())) if isinstance(state, dict) else []

    def file(self, target: Series, rank: int, is_unsharded: bool) -> OutputFile:
        assert target.world_size is not None
        first, writer = self.gathered.first, RankWriter(rank, target.world_size)
        saved = Ordered(first, state=first.state) if isinstance(first, Ordered) else dict(first)
        made: dict[int, TorchTensor] = {}  # tied weights stay one
        watched: dict[Storage, str] = {}
        for name, value in first.items():
            if name in self.parameters:
                whole = self.parameters[name]
                local = made.setdefault(id(whole), whole.rows(rank, target.world_size))
                saved[name] = local if is_unsharded else writer.dtensor(value, local)
            else:
                local = value
            if isinstance(local, TorchTensor) and local.dtype.is_floating:
                watched[local.storage] = name
        return torch_file(target.name(rank), saved, watched, records_name=True)


def _state_dict(saved: Any, file: File) -> Mapping[Any, Any]:
    if not isinstance(saved, dict):
        raise UnsupportedError("unexpected-structure", "holds no state dict", file, START_ANEW)
    return saved
