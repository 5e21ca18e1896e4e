"""Plans every file of a re-partitioned tag, and refuses before anything is written."""

from __future__ import annotations

from functools import partial

from ckpt_cli.core.containers.torch_writer import torch_file
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.layouts.deepspeed.read.ranks import RankSet, load_rank_sets
from ckpt_cli.core.layouts.deepspeed.tag_files import SWAP_FOLDER, TagFiles, is_tag_file, model_file_name
from ckpt_cli.core.layouts.deepspeed.write.advice import advise
from ckpt_cli.core.layouts.deepspeed.write.groups import read_groups
from ckpt_cli.core.layouts.deepspeed.write.model_files import ResizedModelFiles, resized
from ckpt_cli.core.layouts.deepspeed.write.options import ResizeRemarks
from ckpt_cli.core.layouts.deepspeed.write.shards import Shards
from ckpt_cli.core.layouts.deepspeed.write.states import refuse_by_name
from ckpt_cli.core.layouts.deepspeed.write.target import Target, refuse_layout, round_robin_remedy, settle_target
from ckpt_cli.core.layouts.layout import Resized
from ckpt_cli.core.layouts.options import ResizeOptions
from ckpt_cli.core.table.checkpoint import Checkpoint


def resized_tag(tag: TagFiles, name: str, checkpoint: Checkpoint, options: ResizeOptions) -> Resized:
    """`checkpoint` is the tag's table, which proves that it is one whole, consistent save."""
    run, remarks = checkpoint.run, ResizeRemarks(tag.folder)
    if checkpoint.layout == "universal":
        remedy = "DeepSpeed loads it at any world size with `checkpoint.load_universal`."
        raise remarks.refusal("universal", "is a universal checkpoint, which has no partitions", remedy)
    stage = run.zero_stage if options.stage is None else options.stage
    if not stage and (options.round_robin, options.sub_group_size) != (None, None):
        message = "stage 0 has neither round_robin_gradients nor sub_group_size"
        raise CkptError("usage", message, hint="Leave out its flag.")
    plan = Resized(options.world_size or run.world_size, stage, notes=remarks.notes, warnings=remarks.warnings)
    sets, targets = load_rank_sets(tag), []
    for ranks in sets:
        refuse_layout(tag, ranks, run, plan.world_size, stage, remarks)
        if ranks.shards:
            targets.append(_plan_ranks(tag, ranks, name, options, plan, remarks))
        else:
            targets.append(Target(plan.world_size, stage))
            file = f"{name}/{model_file_name(ranks.mp_rank)}"
            plan.files.append(partial(torch_file, file, resized(ranks.model.saved, targets[-1])))
            plan.watches_weights = False
            remarks.notes.append("Without ZeRO nothing is partitioned, so the source loads at any world size too.")
    if len({target.round_robin for target in targets}) > 1:
        message = "only some of its model-parallel ranks show the use of `round_robin_gradients`"
        raise remarks.refusal("round-robin", message, round_robin_remedy())
    # What does not depend on the partitioning, the user's own files included.
    kept = [layer for layers in tag.layers.values() for layer in layers.values()]
    kept += [*tag.experts.values(), *tag.expert_optimizers.values()]
    kept += [tag.folder / each for each in tag.folder.listing() if not is_tag_file(each) and each != SWAP_FOLDER]
    plan.kept = {f"{name}/{location.name}": location for location in kept}
    plan.micro_batch_size = advise(sets[0].model, run, checkpoint.framework, targets[0], remarks)
    return plan


def _plan_ranks(
    tag: TagFiles, ranks: RankSet, name: str, options: ResizeOptions, plan: Resized, remarks: ResizeRemarks
) -> Target:
    assert plan.stage is not None
    refuse_by_name(ranks, remarks)
    groups = read_groups(tag, ranks, remarks)
    target = settle_target(ranks, groups, plan.world_size, plan.stage, options, remarks)
    shards = Shards(ranks, groups, target, remarks)
    models = ResizedModelFiles(tag, ranks, groups, shards, target, remarks)
    plan.files += [partial(models.file, name, rank) for rank in range(models.count)]
    plan.files += [partial(shards.file, name, rank) for rank in range(target.world_size)]
    return target
