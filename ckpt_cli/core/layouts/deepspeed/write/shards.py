"""Each rank's optimizer file: the source's own keys, with those that describe the partitioning made again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ckpt_cli.core.containers.nodes import Global, Instance, Ordered, TorchTensor
from ckpt_cli.core.containers.torch_writer import torch_file
from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.errors import some_of
from ckpt_cli.core.layouts.deepspeed import partition
from ckpt_cli.core.layouts.deepspeed.read.module import saved_parameters
from ckpt_cli.core.layouts.deepspeed.read.ranks import RankSet
from ckpt_cli.core.layouts.deepspeed.read.records import MASTERS_KEY, STAGE_3_MASTERS_KEY
from ckpt_cli.core.layouts.deepspeed.tag_files import shard_name
from ckpt_cli.core.layouts.deepspeed.write.flats import MASTERS, Flat, SubGroup, cut_sub_groups, param_shapes
from ckpt_cli.core.layouts.deepspeed.write.groups import PLACEMENT_KEY, SourceGroup, experts_come_last, placement
from ckpt_cli.core.layouts.deepspeed.write.options import ResizeRemarks
from ckpt_cli.core.layouts.deepspeed.write.states import PER_ELEMENT, holds_arrays, own_copy
from ckpt_cli.core.layouts.deepspeed.write.target import Target
from ckpt_cli.core.stream.output import OutputFile
from ckpt_cli.core.table.optimizer_state import state_tensors

_FRAGMENT_ADDRESS = Global("deepspeed.utils.tensor_fragment", "fragment_address")
_STAGE_3_KEYS = frozenset({STAGE_3_MASTERS_KEY, "optimizer_state_dict"})
_FLAT_KEYS = frozenset(
    {
        *(MASTERS_KEY, "base_optimizer_state", "base_optimizer_state_step", "group_paddings", "groups_padding"),
        *("param_alignment_paddings", "param_slice_mappings", "clip_grad", "ds_version", "universal_checkpoint_info"),
    }
)
_RECORDS_GAPS_FROM = (0, 20, 3)


class Shards:
    """The shards of one model-parallel rank."""

    def __init__(self, ranks: RankSet, groups: Sequence[SourceGroup], target: Target, remarks: ResizeRemarks) -> None:
        self._ranks, self._groups, self._target = ranks, groups, target
        self._source = source = ranks.shards[0]
        self.flats = [Flat(group, target) for group in groups] if target.stage < 3 else []
        self._sub_groups = cut_sub_groups(groups, saved_parameters(ranks), target) if target.stage == 3 else []
        self.param_shapes = param_shapes(self.flats or self._sub_groups)
        known = {*_STAGE_3_KEYS, *_FLAT_KEYS, "ds_config"}
        strays = [
            key for key, value in (source.outer | source.inner).items() if key not in known and holds_arrays(value)
        ]
        if strays:
            message = f"its shards hold tensors that DeepSpeed's do not, in {some_of(strays)}"
            raise remarks.refusal("optimizer-state", message)

    def file(self, folder: str, rank: int) -> OutputFile:
        outer = {**self._source.outer, "optimizer_state_dict": (inner := self.optimizer(rank))}
        if "ds_config" in outer:
            outer["ds_config"] = self._target.config(outer["ds_config"])
        if isinstance(outer.get("param_shapes"), dict):  # before 0.5.4
            outer["param_shapes"] = Ordered(item for shapes in self.param_shapes for item in shapes.items())
        elif "param_shapes" in outer:  # before 0.6.0
            outer["param_shapes"] = self.param_shapes
        name = shard_name(self._ranks.mp_rank, rank, self._source.file.location.name.startswith("bf16_"))
        masters = inner[STAGE_3_MASTERS_KEY if self._target.stage == 3 else MASTERS_KEY]
        watched = {each.storage: "moments" for each in state_tensors(inner)}
        watched |= {master.storage: "masters" for master in masters}
        return torch_file(f"{folder}/{name}", outer, watched, records_name=True)

    def optimizer(self, rank: int) -> dict[Any, Any]:
        """What that rank's ZeRO optimizer would give as its `state_dict()`."""
        stage = self._target.stage
        foreign = _FLAT_KEYS if stage == 3 else _STAGE_3_KEYS
        inner = {key: value for key, value in self._source.inner.items() if key not in foreign}
        if isinstance(inner.get("zero_stage"), Instance):
            inner["zero_stage"] = replace(inner["zero_stage"], args=(stage,))
        elif "zero_stage" in inner:
            inner["zero_stage"] = max(stage, 2) if self._ranks.model.version < (0, 7) else stage
        return inner | (self._stage_3(rank) if stage == 3 else self._below_stage_3(rank))

    def _place(self, group: SourceGroup, rank: int) -> tuple[int, int]:
        return partition.expert_place(self._target.world_size, len(group.copies), rank, experts_come_last(self._ranks))

    def _stage_3(self, rank: int) -> dict[str, Any]:
        masters, states = [], []
        for each in self._sub_groups:
            copy, index = self._place(each.group, rank)
            masters.append(TorchTensor.of(each.share(MASTERS, copy, index)))
            states.append(_state(each.group, partial(each.share, copy=copy, index=index)))
        new = {
            "partition_count": self._target.world_size,
            "optimizer_state_dict": self._torch_state(self._sub_groups, states),
            STAGE_3_MASTERS_KEY: masters,
        }
        return new | ({PLACEMENT_KEY: self._placements(rank)} if PLACEMENT_KEY in self._source.inner else {})

    def _placements(self, rank: int) -> list[dict[str, Any]]:
        """AutoEP's record of each sub-group, which its loader compares with the live run's."""
        flats = (flat for group in self._groups for flat in group.saved_flats)
        saved = {
            name: each for flat, each in zip(flats, self._source.inner[PLACEMENT_KEY], strict=True) for name in flat
        }
        return [
            {**saved[each.names[0]], "sub_group": number}
            | placement(self._ranks, self._target.world_size, len(each.group.copies), rank)
            for number, each in enumerate(self._sub_groups)
        ]

    def _below_stage_3(self, rank: int) -> dict[str, Any]:
        source, world_size = self._source, self._target.world_size
        is_elastic, is_bf16_optimizer = not source.param_groups, source.stage is None
        masters, states, paddings, mappings = [], [], [], []
        for flat in self.flats:
            copy, index = self._place(flat.group, rank)

            def share(key: str | None, flat: Flat = flat, copy: int = copy, index: int = index) -> Data:
                is_stripped = not is_bf16_optimizer if key is MASTERS else is_elastic
                return flat.share(key, copy, index).slice(0, flat.width - is_stripped * flat.padding(index))

            masters.append(TorchTensor.of(share(MASTERS)))
            states.append(_state(flat.group, share))
            if is_bf16_optimizer:
                is_last = index == flat.partition_count - 1
                paddings.append(is_last * (flat.width * flat.partition_count - flat.offsets[-1]))
            else:
                paddings.append(flat.padding(index))
            mappings.append(Ordered((name, self._address(*span)) for name, span in flat.fragments(index).items()))
        counts = [flat.partition_count for flat in self.flats]
        has_one_count = not self._ranks.is_stage_3 and not isinstance(source.inner["partition_count"], list)
        new: dict[str, Any] = {
            "base_optimizer_state": states if is_elastic else self._torch_state(self.flats, states),
            MASTERS_KEY: masters,
            "partition_count": world_size if has_one_count else counts,
            "ds_version": source.inner.get("ds_version", source.version),
        }
        if is_elastic and "base_optimizer_state_step" not in source.inner:
            new["base_optimizer_state_step"] = source.step  # DeepSpeed requires it, but saves it only for FusedAdam
        optional = {
            "group_paddings": paddings,
            "groups_padding": paddings,
            "param_slice_mappings": mappings,
            "param_alignment_paddings": [flat.gaps for flat in self.flats],
        }
        return new | {key: value for key, value in optional.items() if self._records(key)}

    def _records(self, key: str) -> bool:
        """Whether the source's release writes `key` below stage 3."""
        if not self._ranks.is_stage_3:
            return key in self._source.inner
        if key == "param_alignment_paddings":
            return self._ranks.model.version >= _RECORDS_GAPS_FROM or self._target.alignment > 1
        return key != "groups_padding"

    def _address(self, start: int, numel: int) -> Instance:
        saved = (each for group in self._source.inner.get("param_slice_mappings") or () for each in group.values())
        like = next(saved, None) or Instance(_FRAGMENT_ADDRESS, by_new=True)
        return replace(like, state={"numel": numel, "start": start})

    def _torch_state(self, flats: Sequence[Flat | SubGroup], states: Sequence[dict[Any, Any]]) -> dict[str, Any]:
        saved = self._source.inner["optimizer_state_dict" if self._ranks.is_stage_3 else "base_optimizer_state"]
        groups = [
            {**(group.hyperparameters or {}), "params": [i for i, flat in enumerate(flats) if flat.group is group]}
            for group in self._groups
        ]
        return {**saved, "state": {i: state for i, state in enumerate(states) if state}, "param_groups": groups}


def _state(group: SourceGroup, share: Callable[[str], Data]) -> dict[Any, Any]:
    return {
        key: TorchTensor.of(share(key)) if value is PER_ELEMENT else own_copy(value)
        for key, value in group.state.items()
    }
