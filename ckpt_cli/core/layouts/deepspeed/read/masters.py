"""Picks the reader for a rank set's masters: by stage, and by whether a group holds experts."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckpt_cli.core.errors import DamagedError, Problem
from ckpt_cli.core.formatting import ranks_text
from ckpt_cli.core.io.location import File
from ckpt_cli.core.layouts.deepspeed import partition
from ckpt_cli.core.layouts.deepspeed.read import moe, zero0, zero3, zero12
from ckpt_cli.core.layouts.deepspeed.read.naming import NamedMasters
from ckpt_cli.core.layouts.deepspeed.read.ranks import MISSING_HINT, RankSet
from ckpt_cli.core.layouts.deepspeed.read.records import Shard, read_dict
from ckpt_cli.core.layouts.deepspeed.read.swap_files import SwapFiles
from ckpt_cli.core.layouts.deepspeed.tag_files import TagFiles
from ckpt_cli.core.layouts.reading import read_each
from ckpt_cli.core.layouts.unnamed_masters import possible_parameters


@dataclass
class MasterReader:
    tag: TagFiles
    saved: Mapping[str, Any]
    cloned: bool
    experts: moe.Experts | None
    files: list[File] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    expert_parallel: int = 1

    def read(self, stages: Sequence[RankSet]) -> NamedMasters:
        """`stages` are the rank sets of one tensor-parallel rank: one for each pipeline stage."""
        first = stages[0]
        if first.shards and first.model.setting("zero_optimization", "zenflow") is not None:
            raise zero12.zenflow_refusal(first.model, first.stage)
        if first.is_stage_3:
            return self._stage_3(first)
        if first.shards:
            found = NamedMasters()
            for ranks in stages:
                for group in range(len(ranks.shards[0].masters)):
                    found.add(self._flat_group(ranks, group))
            return found
        if self.experts is not None:
            return self._experts_without_zero(first, self.experts)
        buffers = [name for ranks in stages for name in ranks.model.buffer_names]
        optimizers = [ranks.model.saved.get("optimizer") for ranks in stages]
        return zero0.read_masters(optimizers, possible_parameters(self.saved, buffers), self.tag.folder, self.cloned)

    def _flat_group(self, ranks: RankSet, group: int) -> NamedMasters:
        model, shards = ranks.model, ranks.shards
        counts = shards[0].partition_counts
        size = len(shards) // counts[min(group, len(counts) - 1)]
        if size == 1:
            return zero12.read_group(model, shards, group, self.saved, self.cloned)
        if self.experts is None:
            raise moe.refusal(model, "a parameter group that is cut over only some ranks, but no expert files")
        self.expert_parallel = max(self.expert_parallel, size)
        data_first = bool(model.setting("use_data_before_expert_parallelism"))
        experts = self.experts

        def read(rank: int, local: Mapping[str, Any]) -> NamedMasters:
            held = [shards[index] for index in partition.expert_shards(len(shards), size, rank, data_first)]
            own = {name: value for name, value in local.items() if experts.is_expert(name)}
            masters = zero12.read_group(model, held, group, own, self.cloned)
            if strangers := [name for name in masters.tensors if not experts.is_expert(name)]:
                raise moe.refusal(model, f"an expert group with a parameter of no known expert ({strangers[0]})")
            return masters

        return experts.gather(size, read)

    def _stage_3(self, ranks: RankSet) -> NamedMasters:
        shards, found = ranks.shards, NamedMasters()
        swap_files = SwapFiles(self.tag, shards, (ranks.model.count("mp_world_size") or 1) > 1)
        for index, shapes in enumerate(zero3.sub_group_shapes(ranks.model, shards)):
            teams = _teams(shards, index)

            def read(
                rank: int, _: object, index: int = index, shapes: Any = shapes, teams: Any = teams
            ) -> NamedMasters:
                return NamedMasters(zero3.read_sub_group(shapes, teams[rank], index, swap_files))

            if len(teams) == 1:
                found.add(read(0, None))
            elif self.experts is None or not all(map(self.experts.is_expert, shapes)):
                raise moe.refusal(ranks.model, "a sub-group that is cut over only some ranks, and is not of experts")
            else:
                self.expert_parallel = max(self.expert_parallel, len(teams))
                found.add(self.experts.gather(len(teams), read))
        self.files += swap_files.used
        self.problems += swap_files.problems
        return found

    def _experts_without_zero(self, ranks: RankSet, experts: moe.Experts) -> NamedMasters:
        """Each expert rank has a file with its whole optimizer."""
        read, problems = read_each(self.tag.expert_optimizers, lambda _, each: read_dict(each, "an optimizer"))
        if problems:
            raise DamagedError.of(problems)
        optimizers = {rank: saved.get("optimizer") for rank, (_, saved) in read.items()}
        groups = zero0.inner_optimizer(optimizers.get(0, ranks.model.saved.get("optimizer")))[1]
        names = (re.fullmatch(r"ep_size_(\d{1,6})", str(group.get("name"))) for group in groups)
        sizes = {int(match[1]) for match in names if match} or {max(optimizers, default=0) + 1}
        if len(sizes) > 1:
            raise moe.refusal(ranks.model, "MoE layers of different `ep_size` without ZeRO")
        self.expert_parallel = size = sizes.pop()
        if missing := [rank for rank in range(size) if rank not in optimizers]:
            message = f"the optimizer file (expp_rank) of expert {ranks_text(missing)} is missing"
            raise DamagedError("missing-rank", message, self.tag.folder, MISSING_HINT)
        self.files += [file for file, _ in read.values()]

        def read_rank(rank: int, local: Mapping[str, Any]) -> NamedMasters:
            candidates = possible_parameters(local, ranks.model.buffer_names)
            return zero0.read_masters([optimizers[rank]], candidates, self.tag.folder, self.cloned)

        found = experts.gather(size, read_rank)
        lost = [
            name for name in possible_parameters(experts.saved) if experts.is_expert(name) and name not in found.tensors
        ]
        if lost and len(lost) >= sum(map(experts.is_expert, found.tensors)) > 0:
            message = "most experts have no fp32 masters; if they were trained, an expp_rank file is missing"
            found.warnings.append(Problem("no-masters", message, str(self.tag.folder)))
        return found


def _teams(shards: Sequence[Shard], index: int) -> list[list[Shard]]:
    """The sets of shards that each hold one copy of a sub-group; under AutoEP, one set an expert rank."""
    if not shards[0].inner.get("ds_zero_partition_groups"):
        return [list(shards)]
    teams: dict[tuple[int, ...], dict[int, Shard]] = {}
    for shard in shards:
        place = next(each for each in shard.inner["ds_zero_partition_groups"] if each["sub_group"] == index)
        teams.setdefault(tuple(place["partition_ranks"]), {})[place["partition_rank"]] = shard
    return [[team[rank] for rank in range(len(members))] for members, team in sorted(teams.items())]
