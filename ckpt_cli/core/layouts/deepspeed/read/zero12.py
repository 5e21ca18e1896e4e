"""Stages 1 and 2, and BF16_Optimizer: each group is one flat tensor, cut into equal partitions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from ckpt_cli.core import hints
from ckpt_cli.core.containers.nodes import TorchTensor
from ckpt_cli.core.data.pieces import chain
from ckpt_cli.core.data.tiles import Shape, is_row_major
from ckpt_cli.core.errors import DamagedError, UnsupportedError
from ckpt_cli.core.layouts.deepspeed import partition
from ckpt_cli.core.layouts.deepspeed.read.naming import NamedMasters, master_in, name_flat
from ckpt_cli.core.layouts.deepspeed.read.ranks import MIXED_HINT
from ckpt_cli.core.layouts.deepspeed.read.records import ModelFile, Shard, shapes_in
from ckpt_cli.core.layouts.unnamed_masters import possible_parameters
from ckpt_cli.core.table.checkpoint import Role, Tensor

UNKNOWN_SHAPE: Shape = (-1,)
"""Of a master whose name and size were recorded, but not its shape."""
STAGE_1_SHUFFLES_FROM = (0, 13)
"""Earlier releases ignore `round_robin_gradients` at stage 1."""


def is_shuffled(model: ModelFile, shard: Shard) -> bool:
    """Whether, by its config, round robin reordered the parameters of each group."""
    stage = model.configured_stage or shard.stage
    can_shuffle = shard.stage is not None and (stage == 2 or model.version >= STAGE_1_SHUFFLES_FROM)
    return can_shuffle and bool(model.setting("zero_optimization", "round_robin_gradients"))


def read_group(
    model: ModelFile, shards: Sequence[Shard], group: int, saved: Mapping[str, Any], cloned: bool
) -> NamedMasters:
    """The masters of one parameter group. `shards` hold its partitions, in order."""
    folder = shards[0].file.location.parent
    lengths = [shard.masters[group].numel for shard in shards]
    members = _members(model, shards, group)
    if members is None:
        candidates = possible_parameters(saved, model.buffer_names)
        return name_flat(_flat(shards, group, lengths), 2 * len(shards), candidates, folder, cloned)
    gaps = shards[0].inner.get("param_alignment_paddings")
    try:
        offsets = partition.flat_offsets([numel for _, numel in members.values()], gaps[group] if gaps else None)
        flat = _flat(shards, group, partition.held_numels(offsets[-1], lengths))
    except ValueError as error:
        message = f"the shards do not fit the model file's parameters in group {group}: {error}"
        raise DamagedError("size-mismatch", message, folder, MIXED_HINT) from None
    placed = dict(zip(members, offsets, strict=False))
    _check_against_views(placed, saved, model)
    return NamedMasters({name: master_in(flat, placed[name], shape, numel) for name, (shape, numel) in members.items()})


def _flat(shards: Sequence[Shard], group: int, held: Sequence[int]) -> Tensor:
    def joined(parts: Sequence[TorchTensor]) -> Any:
        return chain([part.data.slice(0, numel) for part, numel in zip(parts, held, strict=True)])

    states = {}
    for key in shards[0].states[group]:
        parts = [shard.states[group].get(key) for shard in shards]
        tensors = [part for part in parts if isinstance(part, TorchTensor) and len(part.shape) == 1]
        # Moments may keep padding that the masters lost, but are never longer than a partition.
        longest = shards[0].masters[group].numel + 2 * len(shards)
        fits = all(numel <= part.numel <= longest for part, numel in zip(tensors, held, strict=False))
        if key != "step" and len(tensors) == len(parts) and fits and tensors[0].dtype.is_floating:
            states[key] = joined(tensors)
    data = joined([shard.masters[group] for shard in shards])
    return Tensor((data.numel,), data, Role.TRAINABLE, states=states, group=group)


def _members(model: ModelFile, shards: Sequence[Shard], group: int) -> dict[str, tuple[Shape, int]] | None:
    """Each parameter's shape and size, in flat order, if anything trustworthy records them."""
    recorded = model.param_shapes
    in_shard = shards[0].outer.get("param_shapes")
    if recorded is None and isinstance(in_shard, list):  # 0.5.4 to 0.5.10; earlier ones lack the borders
        recorded = [shapes_in(each) for each in in_shard]
    if recorded is not None:
        if len(recorded) != len(shards[0].masters):
            message = f"the model file has {len(recorded)} parameter groups, the shards {len(shards[0].masters)}"
            raise DamagedError("size-mismatch", message, model.file.location.parent, MIXED_HINT)
        return {name: (shape, prod(shape)) for name, shape in recorded[group].items()}
    if not all(shard.inner.get("param_slice_mappings") for shard in shards):
        return None
    numels: dict[str, int] = {}
    for shard in shards:
        fragments = {name: each.attributes for name, each in shard.inner["param_slice_mappings"][group].items()}
        for name in sorted(fragments, key=lambda name: fragments[name]["start"]):
            numels[name] = numels.get(name, 0) + fragments[name]["numel"]
    names = list(numels)
    # The mappings describe the order before the shuffle.
    if is_shuffled(model, shards[0]):
        names = partition.round_robin(names, len(shards))
    return {name: (UNKNOWN_SHAPE, numels[name]) for name in names}


def _check_against_views(placed: Mapping[str, int], saved: Mapping[str, Any], model: ModelFile) -> None:
    """The module's tensors are views of a flat 16-bit group, which is a second record of the layout."""
    views = {name: view for name in placed if isinstance(view := saved.get(name), TorchTensor) and view.numel}
    if len(views) < 2 or len({id(view.storage) for view in views.values()}) > 1:
        return
    if not all(is_row_major(view.shape, view.strides) for view in views.values()):
        raise zenflow_refusal(model, stage=2)
    for name, view in views.items():
        if view.offset != placed[name]:
            message = f"the shards place {name} at element {placed[name]:,}, the model file at {view.offset:,}"
            raise DamagedError("layout-mismatch", message, model.file.location.parent, MIXED_HINT)


def zenflow_refusal(model: ModelFile, stage: int) -> UnsupportedError:
    return UnsupportedError(
        "zenflow",
        "was saved with ZenFlow, which stores master weights transposed; that layout is not read",
        model.file.location.parent,
        f"{hints.arguments('--without-masters')} takes the 16-bit weights from the model file."
        if stage < 3
        else "Load it with DeepSpeed, and save the weights from the running engine.",
    )
