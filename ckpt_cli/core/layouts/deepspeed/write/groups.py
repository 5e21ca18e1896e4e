"""The optimizer's parameter groups as the training code made them, with the old partitioning undone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckpt_cli.core.containers.nodes import TorchTensor
from ckpt_cli.core.dtypes import DType
from ckpt_cli.core.layouts.deepspeed import partition
from ckpt_cli.core.layouts.deepspeed.read import zero3, zero12
from ckpt_cli.core.layouts.deepspeed.read.module import flattened
from ckpt_cli.core.layouts.deepspeed.read.ranks import RankSet
from ckpt_cli.core.layouts.deepspeed.read.records import Shard
from ckpt_cli.core.layouts.deepspeed.read.swap_files import SwapFiles
from ckpt_cli.core.layouts.deepspeed.tag_files import TagFiles
from ckpt_cli.core.layouts.deepspeed.write.options import ResizeRemarks
from ckpt_cli.core.layouts.deepspeed.write.states import shared_state
from ckpt_cli.core.table.checkpoint import Tensor

PLACEMENT_KEY = "ds_zero_partition_groups"


@dataclass(frozen=True)
class SourceGroup:
    copies: Sequence[Mapping[str, Tensor]]
    """Its parameters in the optimizer's order. A group of experts has other values on each expert rank."""
    state: Mapping[Any, Any]
    """Scalars such as `step`, and PER_ELEMENT for what the parameters hold in their `states`."""
    hyperparameters: Mapping[Any, Any] | None
    """None in an elastic checkpoint."""
    saved_flats: Sequence[Sequence[str]]
    """The names in each flat tensor of the source."""
    was_shuffled: bool | None = None
    """Whether round robin reordered it, where the files themselves show that."""

    @property
    def parameters(self) -> Mapping[str, Tensor]:
        return self.copies[0]


def read_groups(tag: TagFiles, ranks: RankSet, remarks: ResizeRemarks) -> list[SourceGroup]:
    if ranks.is_stage_3:
        return _stage_3_groups(tag, ranks, remarks)
    module = module_of(ranks)
    return [_flat_group(ranks, index, module, remarks) for index in range(len(ranks.shards[0].masters))]


def module_of(ranks: RankSet) -> dict[str, Any]:
    return flattened(ranks.model.saved["module"] or {})


def model_dtype(name: str, parameters: Mapping[str, TorchTensor]) -> DType | None:
    """The dtype in which the model holds a parameter; stage 3's placeholders have it too."""
    return parameters[name].dtype if name in parameters else None


def experts_come_last(ranks: RankSet) -> bool:
    """Whether neighbouring ranks hold the same experts."""
    return bool(ranks.model.setting("use_data_before_expert_parallelism"))


def _flat_group(ranks: RankSet, index: int, module: Mapping[str, Any], remarks: ResizeRemarks) -> SourceGroup:
    shards, first = ranks.shards, ranks.shards[0]
    teams = _teams(ranks, len(shards) // first.partition_counts[min(index, len(first.partition_counts) - 1)])
    copies = [zero12.read_group(ranks.model, team, index, module, cloned=False).tensors for team in teams]
    saved = list(copies[0])
    was_shuffled = _shuffle_shown(teams[0], index, copies[0], remarks)
    is_shuffled = zero12.is_shuffled(ranks.model, first) if was_shuffled is None else was_shuffled
    names = partition.undo_round_robin(saved, len(teams[0])) if is_shuffled else saved
    state = _state(shards, [index], copies, index, remarks)
    hyperparameters = first.param_groups[index] if first.param_groups else None
    return SourceGroup(
        [{name: each[name] for name in names} for each in copies], state, hyperparameters, [saved], was_shuffled
    )


def _shuffle_shown(
    team: Sequence[Shard], index: int, flat: Mapping[str, Tensor], remarks: ResizeRemarks
) -> bool | None:
    """Unless parameters are aligned, the slice mappings keep the order that round robin started from."""
    gaps = team[0].inner.get("param_alignment_paddings")
    if not all(shard.inner.get("param_slice_mappings") for shard in team) or (gaps and any(gaps[index])):
        return None
    mapped = list(dict.fromkeys(name for shard in team for name in shard.inner["param_slice_mappings"][index]))
    orders = (list(flat), partition.undo_round_robin(list(flat), len(team)))
    as_is, shuffled = (
        [name for name in order if flat[name].numel]
        == [name for name in mapped if name not in flat or flat[name].numel]
        for order in orders
    )
    if not as_is and not shuffled:
        message = f"its shards and its model file disagree on the order of the parameters in group {index}"
        raise remarks.refusal("no-parameter-order", message, "Check that no two shards have swapped names.")
    return None if as_is and shuffled else shuffled


def _stage_3_groups(tag: TagFiles, ranks: RankSet, remarks: ResizeRemarks) -> list[SourceGroup]:
    shards = ranks.shards
    swap_files = SwapFiles(tag, shards, (ranks.model.count("mp_world_size") or 1) > 1)
    flats = [
        [zero3.read_sub_group(shapes, team, index, swap_files) for team in _stage_3_teams(ranks, index, remarks)]
        for index, shapes in enumerate(zero3.sub_group_shapes(ranks.model, shards))
    ]
    members = [list(group.get("params", ())) for group in shards[0].param_groups]
    if [index for each in members for index in each] != list(range(len(flats))):
        raise remarks.refusal("no-parameter-order", "does not record which parameter group each sub-group is of")
    groups = []
    for number, (hyperparameters, indexes) in enumerate(zip(shards[0].param_groups, members, strict=True)):
        if len(sizes := {len(flats[index]) for index in indexes} or {1}) > 1:
            raise remarks.refusal("expert-parallel", f"has experts and other parameters together in group {number}")
        copies = [
            {name: tensor for index in indexes for name, tensor in flats[index][copy].items()}
            for copy in range(sizes.pop())
        ]
        state = _state(shards, indexes, copies, number, remarks)
        groups.append(SourceGroup(copies, state, hyperparameters, [list(flats[index][0]) for index in indexes]))
    return groups


def _stage_3_teams(ranks: RankSet, index: int, remarks: ResizeRemarks) -> list[list[Shard]]:
    """Under AutoEP, each shard records the ranks with which it shares a sub-group."""
    if PLACEMENT_KEY not in ranks.shards[0].inner:
        return [ranks.shards]
    size = ranks.world_size // ranks.shards[0].inner[PLACEMENT_KEY][index]["partition_count"]
    for rank, shard in enumerate(ranks.shards):
        if not placement(ranks, ranks.world_size, size, rank).items() <= shard.inner[PLACEMENT_KEY][index].items():
            raise remarks.refusal("expert-parallel", "has its experts on other ranks than its config implies")
    return _teams(ranks, size)


def placement(ranks: RankSet, world_size: int, expert_parallel: int, rank: int) -> dict[str, Any]:
    copy, index = partition.expert_place(world_size, expert_parallel, rank, experts_come_last(ranks))
    team = list(partition.expert_shards(world_size, expert_parallel, copy, experts_come_last(ranks)))
    return {"partition_count": len(team), "partition_rank": index, "partition_ranks": team}


def _teams(ranks: RankSet, expert_parallel: int) -> list[list[Shard]]:
    """For each expert rank, the shards that hold its partitions, in order."""
    size, data_first = ranks.world_size, experts_come_last(ranks)
    return [
        [ranks.shards[rank] for rank in partition.expert_shards(size, expert_parallel, copy, data_first)]
        for copy in range(expert_parallel)
    ]


def _state(
    shards: Sequence[Shard],
    flats: Sequence[int],
    copies: Sequence[Mapping[str, Tensor]],
    group: int,
    remarks: ResizeRemarks,
) -> dict[Any, Any]:
    held = [set(tensor.states) for each in copies for tensor in each.values()]
    per_element = set.intersection(*held) if held else set()
    return shared_state([shard.states[index] for shard in shards for index in flats], per_element, group, remarks)
