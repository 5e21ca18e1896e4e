"""Settles how the run that resumes will partition its state, and refuses what could not be exact."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from math import gcd
from typing import Any

from ckpt_cli.core import hints
from ckpt_cli.core.containers.plain import integer
from ckpt_cli.core.dtypes import BY_PRECISION, FLOAT32
from ckpt_cli.core.errors import CkptError, some_of
from ckpt_cli.core.layouts.deepspeed import partition
from ckpt_cli.core.layouts.deepspeed.read import moe
from ckpt_cli.core.layouts.deepspeed.read.module import saved_parameters
from ckpt_cli.core.layouts.deepspeed.read.ranks import RankSet
from ckpt_cli.core.layouts.deepspeed.read.zero12 import STAGE_1_SHUFFLES_FROM
from ckpt_cli.core.layouts.deepspeed.tag_files import TagFiles
from ckpt_cli.core.layouts.deepspeed.write.groups import SourceGroup, model_dtype
from ckpt_cli.core.layouts.deepspeed.write.options import ResizeRemarks
from ckpt_cli.core.layouts.options import ResizeOptions
from ckpt_cli.core.table.run import RunState

_DEFAULT_SUB_GROUP_SIZE = 10**9
_ALIGNMENT_NBYTES = 16


@dataclass(frozen=True)
class Target:
    world_size: int
    stage: int
    sub_group_size: int = _DEFAULT_SUB_GROUP_SIZE
    round_robin: bool = False
    alignment: int = 1
    """Below stage 3, each parameter starts at a multiple of this many elements."""

    def config(self, saved: Any) -> Any:
        """The saved DeepSpeed config with these settings, so that it describes the new files."""
        if not isinstance(saved, dict) or "zero_optimization" not in saved or not self.stage:
            return saved
        zero = dict(saved["zero_optimization"]) if isinstance(saved["zero_optimization"], dict) else {}
        zero["stage"] = self.stage
        if self.stage < 3 and bool(zero.get("round_robin_gradients")) != self.round_robin:
            zero["round_robin_gradients"] = self.round_robin
        if self.stage == 3 and _sub_group_size_in(zero.get("sub_group_size")) != self.sub_group_size:
            zero["sub_group_size"] = self.sub_group_size
        return {**saved, "zero_optimization": zero}


def refuse_layout(
    tag: TagFiles, ranks: RankSet, run: RunState, world_size: int, stage: int, remarks: ResizeRemarks
) -> None:
    """Everything that is decided by the kind of run alone."""
    model = ranks.model
    if world_size % run.expert_parallel:
        size = run.expert_parallel
        message = f"has its experts on {size} ranks, and a world size of {world_size} would change that expert size"
        raise remarks.refusal("expert-parallel", message, f"Choose a multiple of {size}.")
    if tag.sequence_parallel > 1:
        message = "has Ulysses' ranks in its file names, and the new run's names depend on its release and its groups"
        raise remarks.refusal("sequence-parallel", message)
    if ranks.is_stage_3 and (
        (integer(model.setting("zero_optimization", "mics_shard_size")) or 0) > 0
        or model.count("dp_world_size") not in (None, len(ranks.shards))
    ):
        raise remarks.refusal("mics", "was saved with MiCS, whose shards do not follow the world size")
    if ranks.shards and model.version < (0, 4, 4):
        raise remarks.refusal("no-parameter-order", "is from before DeepSpeed 0.4.4, and lacks its parameters' order")
    if stage != ranks.stage and (reason := _why_stage_is_fixed(tag, ranks, stage)):
        message = f"cannot move from stage {ranks.stage} to stage {stage}: {reason}"
        raise remarks.refusal("stage-change", message, "The world size alone can be changed.")


def _why_stage_is_fixed(tag: TagFiles, ranks: RankSet, stage: int) -> str | None:
    if ranks.shards and ranks.shards[0].stage is None:
        return "it is of BF16_Optimizer, which only that optimizer can resume"
    if not ranks.shards or not stage:
        return "without ZeRO the optimizer's state has another form, and no names"
    if ranks.model.saved["module"] is None:
        return "DeepSpeed's pipeline engine runs at stages 0 and 1 only"
    if 3 in (stage, ranks.stage) and moe.has_experts(tag, ranks.model):
        return "stage 3 saves experts in another form than the other stages"
    if stage == 3 and not ranks.shards[0].param_groups:
        return "an elastic checkpoint has no hyperparameters, and stage 3 must load them"
    if 3 in (stage, ranks.stage) and ranks.model.version < (0, 8):
        return "before DeepSpeed 0.8.0, stage 3 kept frozen parameters among the trained ones"
    return None


def settle_target(
    ranks: RankSet,
    groups: Sequence[SourceGroup],
    world_size: int,
    stage: int,
    options: ResizeOptions,
    remarks: ResizeRemarks,
) -> Target:
    if (options.round_robin if stage == 3 else options.sub_group_size) is not None:
        other = "round_robin_gradients" if stage == 3 else "sub_group_size"
        raise CkptError("usage", f"stage {stage} has no {other}", hint="Leave out its flag.")
    if not isinstance(ranks.model.saved.get("ds_config"), dict):
        setting, flag = (
            ("sub_group_size", options.sub_group_size) if stage == 3 else ("round_robin_gradients", options.round_robin)
        )
        if flag is None:
            message = f"saved only the path of its config, so the new run's `{setting}` is not known"
            flags = "--sub-group-size N, which is 1000000000" if stage == 3 else "--round-robin, or --no-round-robin"
            hint = f"Say what the new run's config has: {flags} if it does not set it."
            remarks.warn("config-unknown", message, hint)
    if stage == 3:
        return Target(world_size, 3, _sub_group_size(ranks, groups, options, remarks))
    if ranks.is_stage_3:
        _refuse_unflattenable(ranks, groups, remarks)
    if ranks.shards[0].stage is None or _runs_bf16_optimizer(ranks, stage):
        if options.round_robin or groups[0].hyperparameters is None:
            message = "the new run will use BF16_Optimizer, which has neither round robin nor elastic checkpoints"
            raise remarks.refusal("stage-change", message)
        return Target(world_size, stage)
    round_robin = _round_robin(ranks, groups, stage, options, remarks)
    return Target(world_size, stage, round_robin=round_robin, alignment=_alignment(ranks, groups))


def sub_groups(group: SourceGroup, module: Mapping[str, Any], world_size: int, sub_group_size: int) -> list[list[str]]:
    """Stage 3 cuts each dtype of a group by itself. The source has them in order already."""
    cut, world_size = [], world_size // len(group.copies)
    for _, flats in groupby(group.saved_flats, key=lambda names: model_dtype(names[0], module)):
        members = {name for flat in flats for name in flat}
        names = [name for name in group.parameters if name in members]
        counts = partition.sub_group_counts([group.parameters[n].numel for n in names], world_size, sub_group_size)
        remaining = iter(names)
        cut += [list(islice(remaining, count)) for count in counts]
    return cut


def _sub_group_size_in(setting: Any) -> int:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return int(float(setting))  # JSON spells 1e9 as a float
    return _DEFAULT_SUB_GROUP_SIZE


def _sub_group_size(
    ranks: RankSet, groups: Sequence[SourceGroup], options: ResizeOptions, remarks: ResizeRemarks
) -> int:
    if options.sub_group_size is not None:
        return options.sub_group_size
    size, module = (
        _sub_group_size_in(ranks.model.setting("zero_optimization", "sub_group_size")),
        saved_parameters(ranks),
    )
    if ranks.is_stage_3 and any(sub_groups(g, module, ranks.world_size, size) != g.saved_flats for g in groups):
        message = f"its sub-groups were not cut with the `sub_group_size` that its saved config implies, {size:,}"
        remedy = f"Give the new run's value with {hints.arguments('--sub-group-size', 'N')}."
        raise remarks.refusal("sub-group-size", message, remedy)
    return size


def _refuse_unflattenable(ranks: RankSet, groups: Sequence[SourceGroup], remarks: ResizeRemarks) -> None:
    module, stay = saved_parameters(ranks), "It can stay at stage 3."
    for number, group in enumerate(groups):
        if not group.parameters:
            message = f"parameter group {number} is wholly frozen, and stages 1 and 2 cannot start with such a group"
            raise remarks.refusal("stage-change", message, stay)
        dtypes = {dtype.name for name in group.parameters if (dtype := model_dtype(name, module))}
        if len(dtypes) > 1:
            message = (
                f"parameter group {number} mixes {some_of(sorted(dtypes))}; stage 3 sorted it by dtype, "
                "and the order that stages 1 and 2 need is in no file"
            )
            raise remarks.refusal("no-parameter-order", message, stay)


def _runs_bf16_optimizer(ranks: RankSet, stage: int) -> bool:
    """DeepSpeed picks that class for these settings. It loads stage 1's shards, if nothing is shuffled or aligned."""
    model = ranks.model
    is_offloaded = model.setting("zero_optimization", "offload_optimizer", "device") == "cpu"
    is_offloaded |= model.setting("zero_optimization", "cpu_offload") is True
    accumulates_in_fp32 = model.setting("data_types", "grad_accum_dtype") == "fp32"
    return stage == 1 != ranks.stage and model.precision == "bf16" and accumulates_in_fp32 and not is_offloaded


def _round_robin(
    ranks: RankSet, groups: Sequence[SourceGroup], stage: int, options: ResizeOptions, remarks: ResizeRemarks
) -> bool:
    if options.round_robin is not None:
        return options.round_robin
    shown = {group.was_shuffled for group in groups} - {None}
    if shown and (stage == ranks.stage or (stage == 2 and True in shown)):
        return True in shown
    is_set = True in shown or bool(ranks.model.setting("zero_optimization", "round_robin_gradients"))
    if is_set and stage == 1 and ranks.model.version < STAGE_1_SHUFFLES_FROM:
        message = "sets `round_robin_gradients`, which its release of DeepSpeed ignores at stage 1 but later ones use"
        raise remarks.refusal("round-robin", message, round_robin_remedy())
    return is_set


def round_robin_remedy() -> str:
    return f"Say what the new run does: {hints.arguments('--round-robin')} or {hints.arguments('--no-round-robin')}."


def _alignment(ranks: RankSet, groups: Sequence[SourceGroup]) -> int:
    model, gaps = ranks.model, ranks.shards[0].inner.get("param_alignment_paddings")
    is_known = gaps is not None or ranks.is_stage_3  # an older release ignored the setting
    if not any(map(any, gaps or ())) and not (is_known and model.setting("zero_optimization", "parameter_alignment")):
        return 1
    own = None if ranks.is_stage_3 else model_dtype(next(iter(groups[0].parameters)), saved_parameters(ranks))
    dtype = own or BY_PRECISION.get(model.precision or "", FLOAT32)
    return _ALIGNMENT_NBYTES // gcd(_ALIGNMENT_NBYTES, dtype.itemsize)
