"""Plans every file of the re-partitioned folder, refuses before anything is written, then publishes it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, overload

from ckpt_cli.core import limits
from ckpt_cli.core.checkpoint import Role, Training
from ckpt_cli.core.containers.copies import checked_copy
from ckpt_cli.core.containers.torch_writer import torch_file
from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.errors import CkptError, DamagedError, Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.health.spot_check import spot_check
from ckpt_cli.core.io.location import File, Location
from ckpt_cli.core.layouts.deepspeed.read.ranks import RankSet, load_rank_sets
from ckpt_cli.core.layouts.deepspeed.tag_files import TagFiles, model_file_name, scan_tag
from ckpt_cli.core.layouts.deepspeed.write.advice import advise
from ckpt_cli.core.layouts.deepspeed.write.groups import read_groups
from ckpt_cli.core.layouts.deepspeed.write.model_files import ModelFiles, resized
from ckpt_cli.core.layouts.deepspeed.write.options import Remarks, RepartitionOptions
from ckpt_cli.core.layouts.deepspeed.write.shards import Shards
from ckpt_cli.core.layouts.deepspeed.write.states import refuse_by_name
from ckpt_cli.core.layouts.deepspeed.write.target import Target, refuse_layout, settle_target
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.publish.tree import publish_tree
from ckpt_cli.core.publish.write import Published, WriteOptions
from ckpt_cli.core.runs import resize_side_files
from ckpt_cli.core.runs.locate import Kind, Source
from ckpt_cli.core.runs.opening import open_source, same_tag_in
from ckpt_cli.core.stream.engine import Stream
from ckpt_cli.core.stream.output import OutputFile

__all__ = ["RepartitionOptions", "Repartitioned", "repartition"]


@dataclass(frozen=True)
class Repartitioned:
    path: Location
    """The folder to give `load_checkpoint`."""
    world_size: int
    stage: int
    notes: Sequence[str]
    warnings: Sequence[Problem]


class _Planned(Sequence[OutputFile]):
    """Files that are laid out when asked for: the plans for thousands of ranks would not fit in memory together."""

    def __init__(self, makers: Sequence[Callable[[], OutputFile]]) -> None:
        self._makers = makers

    def __len__(self) -> int:
        return len(self._makers)

    @overload
    def __getitem__(self, index: int) -> OutputFile: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[OutputFile]: ...
    def __getitem__(self, index: Any) -> Any:
        return _Planned(self._makers[index]) if isinstance(index, slice) else self._makers[index]()

    def __iter__(self) -> Iterator[OutputFile]:
        # Sequence's own would take an IndexError from a maker for the end, and leave files out.
        return (make() for make in self._makers)


@dataclass
class _Plan:
    makers: list[Callable[[], OutputFile]] = field(default_factory=list)
    inputs: list[File] = field(default_factory=list)
    weights: list[tuple[str, Data]] = field(default_factory=list)
    """What must be finite."""
    is_watched: bool = True
    """Whether writing looks at the masters. Without ZeRO it only copies files."""

    def copy(self, locations: Mapping[str, Location], prefix: str = "") -> None:
        for name, location in locations.items():
            self.inputs.append(location.open())
            self.makers.append(partial(checked_copy, prefix + name, self.inputs[-1]))


def repartition(source: Source, to: Location, options: RepartitionOptions, write: WriteOptions) -> Repartitioned:
    """Write `source` as a folder that stock `load_checkpoint` resumes from under `options`.

    Raises UnsupportedError before writing, and DamagedError before publishing.
    """
    _check_options(options)
    plan, remarks = _Plan(), Remarks(source.location)
    training, framework, target = _plan_tag(source, options, plan, remarks)
    for sibling in resize_side_files.sibling_tags(source, framework):
        own = Remarks(sibling.location, remarks.notes, remarks.warnings)
        _plan_tag(sibling, options, plan, own)
    processes = target.world_size * training.tensor_parallel * training.pipeline_parallel
    plan.copy(resize_side_files.beside_tag(source, framework, processes, to, remarks))
    plan.makers.append(partial(OutputFile.of, "latest", source.name.encode("utf-8", "surrogateescape")))

    def approve(published: Published) -> None:
        if published.non_finite or not plan.is_watched:
            # A flat tensor has many parameters, so it takes a second look to name them.
            names = _non_finite(plan, write) or list(published.non_finite)
            if names:
                message = f"has weights that are not finite: {folded_text(names)}"
                hint = "If training diverged, use an earlier checkpoint."
                raise DamagedError("non-finite", message, source.location, hint, tensors=names)

    publish_tree(_Planned(plan.makers), to, plan.inputs, write, approve)
    notes, warnings = tuple(dict.fromkeys(remarks.notes)), tuple(dict.fromkeys(remarks.warnings))
    return Repartitioned(to, target.world_size, target.stage, notes, warnings)


def _check_options(options: RepartitionOptions) -> None:
    if options.world_size is not None and not 1 <= options.world_size <= limits.RANK_COUNT:
        raise CkptError("usage", f"the world size must be from 1 to {limits.RANK_COUNT:,}, not {options.world_size}")
    if options.stage not in (None, 0, 1, 2, 3):
        raise CkptError("usage", f"the stage must be 1, 2 or 3, not {options.stage}")
    if options.sub_group_size is not None and options.sub_group_size < 1:
        raise CkptError("usage", f"the sub-group size must be at least 1, not {options.sub_group_size}")


def _plan_tag(
    source: Source, options: RepartitionOptions, plan: _Plan, remarks: Remarks
) -> tuple[Training, str | None, Target]:
    training, framework = _examine(source, options, plan, remarks)
    world_size = options.world_size or training.world_size
    stage = training.zero_stage if options.stage is None else options.stage
    tag = scan_tag(source.location, [same_tag_in(folder, source) for folder in options.also])
    sets = load_rank_sets(tag)
    targets = []
    for ranks in sets:
        refuse_layout(tag, ranks, training, world_size, stage, remarks)
        if ranks.shards:
            targets.append(_plan_ranks(tag, ranks, source.name, Target(world_size, stage), options, plan, remarks))
        else:
            targets.append(Target(world_size, stage))
            name = f"{source.name}/{model_file_name(ranks.mp_rank)}"
            plan.makers.append(partial(torch_file, name, resized(ranks.model.saved, targets[-1])))
            remarks.notes.append("Without ZeRO nothing is partitioned, so the source loads at any world size too.")
    if len({target.round_robin for target in targets}) > 1:
        message = "only some of its model-parallel ranks show the use of `round_robin_gradients`"
        raise remarks.refusal("round-robin", message, "Say what the new run does: --round-robin or --no-round-robin.")
    plan.copy(resize_side_files.inside_tag(tag), f"{source.name}/")
    advise(sets[0].model, training, framework, targets[0], remarks)
    return training, framework, targets[0]


def _examine(source: Source, options: RepartitionOptions, plan: _Plan, remarks: Remarks) -> tuple[Training, str | None]:
    """Open the tag as every command does, which proves that it is one whole, consistent save."""
    if source.kind is not Kind.TAG:
        message = "is not a DeepSpeed checkpoint, so it has no ZeRO partitions to cut again"
        raise remarks.refusal("not-deepspeed", message, "It loads at any world size as it is.")
    checkpoint = open_source(source, ReadOptions(also=options.also, merge_tensor_parallel=False, thorough=True))
    if checkpoint.problems:
        raise DamagedError.of(checkpoint.problems)
    if checkpoint.layout == "universal":
        remedy = "DeepSpeed loads it at any world size with `checkpoint.load_universal`."
        raise remarks.refusal("universal", "is a universal checkpoint, which has no partitions", remedy)
    assert checkpoint.training is not None
    remarks.warnings += [*checkpoint.warnings, *spot_check(checkpoint)]
    plan.inputs += checkpoint.files
    plan.is_watched &= checkpoint.layout != "zero0"
    plan.weights += [
        (name, tensor.data)
        for name, tensor in checkpoint.tensors.items()
        if tensor.role not in (Role.BUFFER, Role.EXTRA_STATE) and not tensor.tied_to
    ]
    return checkpoint.training, checkpoint.framework


def _plan_ranks(
    tag: TagFiles, ranks: RankSet, name: str, asked: Target, options: RepartitionOptions, plan: _Plan, remarks: Remarks
) -> Target:
    refuse_by_name(ranks, remarks)
    groups = read_groups(tag, ranks, remarks)
    target = settle_target(ranks, groups, asked.world_size, asked.stage, options, remarks)
    shards = Shards(ranks, groups, target, remarks)
    models = ModelFiles(tag, ranks, groups, shards, target, remarks)
    plan.makers += [partial(models.file, name, rank) for rank in range(models.count)]
    plan.makers += [partial(shards.file, name, rank) for rank in range(target.world_size)]
    return target


def _non_finite(plan: _Plan, write: WriteOptions) -> list[str]:
    from ckpt_cli.core.data.casts import all_finite

    found: set[int] = set()

    def visit(row: int, _: int, buffers: Sequence[memoryview]) -> None:
        if not all_finite(buffers[0], plan.weights[row][1].dtype):
            found.add(row)

    with Stream(write.stream, any(file.location.is_remote for file in plan.inputs)) as stream:
        stream.scan("Reading weights", [[data] for _, data in plan.weights], visit)
    return [plan.weights[row][0] for row in sorted(found)]
