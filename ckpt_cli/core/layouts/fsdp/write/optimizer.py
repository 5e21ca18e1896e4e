"""The optimizer's rank files for another world size. Each is a plain `optimizer.state_dict()`, without names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ckpt_cli.core.containers.nodes import Storage
from ckpt_cli.core.containers.torch_writer import torch_file
from ckpt_cli.core.data.pieces import Zeros, chain
from ckpt_cli.core.errors import UnsupportedError
from ckpt_cli.core.io.location import File, Location
from ckpt_cli.core.layouts.fsdp.rank_files import Series
from ckpt_cli.core.layouts.fsdp.sharded import Held
from ckpt_cli.core.layouts.fsdp.write.dtensors import START_ANEW, RankWriter
from ckpt_cli.core.layouts.fsdp.write.gathering import Whole, gather
from ckpt_cli.core.layouts.fsdp.write.model import ModelRanks
from ckpt_cli.core.layouts.fsdp.write.units import flat_sizes
from ckpt_cli.core.stream.output import OutputFile


class _Slot(NamedTuple):
    parameter: int
    name: str

    def __str__(self) -> str:
        return f"`{self.name}` of the optimizer's parameter {self.parameter}"


class OptimizerRanks:
    """FSDP2 has a DTensor for each moment. FSDP1 has a plain slice of each flat parameter's."""

    def __init__(
        self, series: Series, locations: Mapping[int, Location], model: ModelRanks, is_flat: bool, world_size: int
    ) -> None:
        self.gathered = gathered = gather(series, locations, _slots)
        self._is_flat = is_flat
        self._moments: dict[_Slot, Whole] = {}
        if is_flat and len({tuple(_shapes(values)) for values in gathered.values}) > 1:
            message = "its ranks hold fragments of different parameters, as FSDP1 saves them with `use_orig_params`"
            raise UnsupportedError("flat-parameters", message, locations[0].parent, START_ANEW)
        slices: dict[_Slot, Held] = {}
        for slot in dict.fromkeys(slot for values in gathered.values for slot in values):
            value = gathered.values[0].get(slot)
            if not isinstance(value, Held):
                self._require_constant(slot)
            elif value.mesh is not None and not is_flat:
                self._moments[slot] = gathered.whole(slot)
            elif value.mesh is None and (not value.shape or slot.name == "step"):
                gathered.whole(slot)  # the ranks' copies must agree
            elif is_flat and value.mesh is None and len(value.shape) == 1 and value.slices[0].tensor.dtype.is_floating:
                slices[slot] = value
            else:
                raise self._not_per_element(slot)
        if slices:
            self._moments |= self._flat_moments(slices, model, world_size)

    def _require_constant(self, slot: _Slot) -> None:
        values = [each.get(slot) for each in self.gathered.values]
        if not all(isinstance(each, int | float | str | None) for each in values) or len(set(values)) > 1:
            raise self._not_per_element(slot)

    def _not_per_element(self, slot: _Slot) -> UnsupportedError:
        message = (
            f"{slot} is neither a value for each element nor one for all ranks, so it describes the old slices, "
            "as the state of an 8-bit or a factored optimizer does"
        )
        return UnsupportedError("optimizer-state", message, self.gathered.files[0], START_ANEW)

    def _flat_moments(self, slices: Mapping[_Slot, Held], model: ModelRanks, world_size: int) -> dict[_Slot, Whole]:
        """Each is padded with zeros, so that the new ranks get equal slices."""
        gathered, shard_count = self.gathered, model.mesh.sizes[-1]
        slice_sizes: dict[int, int] = {}
        for slot, held in slices.items():
            if slice_sizes.setdefault(slot.parameter, held.shape[0]) != held.shape[0]:
                raise self._not_per_element(slot)
        groups = gathered.first["param_groups"]
        if len(groups) != 1:
            message = f"has {len(groups)} groups of flat parameters, and no file says which modules are in which"
            raise UnsupportedError("flat-parameters", message, gathered.files[0], START_ANEW)
        sizes, moments = flat_sizes(model, groups[0]["params"], slice_sizes, world_size), {}
        for slot in slices:
            size, width = sizes[slot.parameter], slice_sizes[slot.parameter]
            placed = [
                replace(held.slices[0], corner=(rank % shard_count * width,))
                for rank, held in enumerate(gathered.held(slot))
            ]
            data = gathered.joined(str(slot), (shard_count * width,), placed).data
            padded = chain([data.slice(0, size), Zeros(data.dtype, -size % world_size)])
            moments[slot] = Whole((padded.numel,), padded)
        return moments

    def file(self, target: Series, rank: int) -> OutputFile:
        assert target.world_size is not None
        first, writer = self.gathered.first, RankWriter(rank, target.world_size)
        state = {index: dict(values) for index, values in first["state"].items()}
        watched: dict[Storage, str] = {}
        for (index, name), whole in self._moments.items():
            local = whole.rows(rank, target.world_size)
            if local.dtype.is_floating:
                watched[local.storage] = name
            state[index][name] = local if self._is_flat else writer.dtensor(state[index][name], local)
        return torch_file(target.name(rank), first | {"state": state}, watched, records_name=True)


def _shapes(values: Mapping[_Slot, Any]) -> list[tuple[_Slot, object]]:
    return [(slot, value.shape) for slot, value in values.items() if isinstance(value, Held)]


def _slots(saved: Any, file: File) -> dict[_Slot, Any]:
    if not _is_torchs(saved):
        message = "is not the state dict of one of torch's optimizers; VeOmni, for one, flattens it by name"
        raise UnsupportedError("optimizer-state", message, file, START_ANEW)
    return {_Slot(index, name): value for index, state in saved["state"].items() for name, value in state.items()}


def _is_torchs(saved: Any) -> bool:
    if not isinstance(saved, dict) or saved.keys() != {"state", "param_groups"}:
        return False
    state, groups = saved["state"], saved["param_groups"]
    if not isinstance(state, dict) or not isinstance(groups, list):
        return False
    if not all(isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups):
        return False
    listed = {index for group in groups for index in group["params"] if isinstance(index, int)}
    return all(index in listed and isinstance(values, dict) for index, values in state.items())
