"""The flat tensors of the new run. Each rank's share is worked out when it is read, so plans stay small."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ckpt_cli.core.containers.nodes import Ordered, Size
from ckpt_cli.core.data.pieces import Batch, Data, Zeros, chain
from ckpt_cli.core.layouts.deepspeed import partition
from ckpt_cli.core.layouts.deepspeed.write.groups import SourceGroup
from ckpt_cli.core.layouts.deepspeed.write.target import Target, sub_groups
from ckpt_cli.core.table.checkpoint import Tensor

if TYPE_CHECKING:
    from ckpt_cli.core.layouts.deepspeed.write.restriping import Restriping

_LEAST_RESTRIPED_TENSORS = 64  # fewer in a window are quicker one by one
MASTERS = None
"""Stands for the weights themselves among the keys of an optimizer's state."""


def _part(tensor: Tensor, key: str | None) -> Data:
    return tensor.data if key is MASTERS else tensor.states[key]


class Flat:
    """Stages 1 and 2: a group's parameters end to end, cut into equal partitions."""

    def __init__(self, group: SourceGroup, target: Target) -> None:
        self.group = group
        self.partition_count = target.world_size // len(group.copies)
        names = list(group.parameters)
        self.names = partition.round_robin(names, self.partition_count) if target.round_robin else names
        numels = [group.parameters[name].numel for name in self.names]
        self.gaps = partition.alignment_gaps(numels, target.alignment)
        self.offsets = partition.flat_offsets(numels, self.gaps)
        self.width = partition.partition_numel(self.offsets[-1], self.partition_count)
        self._joined: dict[tuple[int, str | None], Data] = {}

    def join(self, parts: Sequence[Data]) -> Data:
        """`parts`, one for each of `names`, with zeros wherever the run has padding."""
        dtype = parts[0].dtype
        spaced = [each for part, gap in zip(parts, self.gaps, strict=True) for each in (part, Zeros(dtype, gap))]
        return chain([*spaced, Zeros(dtype, self.width * self.partition_count - self.offsets[-1])])

    def share(self, key: str | None, copy: int, index: int) -> Data:
        if (copy, key) not in self._joined:
            self._joined[copy, key] = self.join([_part(self.group.copies[copy][name], key) for name in self.names])
        return self._joined[copy, key].slice(index * self.width, (index + 1) * self.width)

    def padding(self, index: int) -> int:
        return min(self.width, max(0, (index + 1) * self.width - self.offsets[-1]))

    def fragments(self, index: int) -> dict[str, tuple[int, int]]:
        """What DeepSpeed records as `param_slice_mappings`. Unless there are gaps, it overlooks round robin."""
        names = list(self.group.parameters)
        numels = [self.group.parameters[name].numel for name in names]
        placed = dict(zip(self.names, self.offsets, strict=False))
        offsets = [placed[name] for name in names] if any(self.gaps) else partition.flat_offsets(numels)
        found = partition.fragments(offsets, numels, index * self.width, (index + 1) * self.width)
        return {names[position]: span for position, span in found.items()}


class SubGroup:
    """Stage 3: each rank has one slice of every parameter."""

    def __init__(self, group: SourceGroup, names: Sequence[str], world_size: int) -> None:
        self.group, self.names = group, names
        self._partition_count = world_size // len(group.copies)
        self._sliced: dict[tuple[int, str | None], Sliced] = {}

    def share(self, key: str | None, copy: int, index: int) -> Data:
        if (copy, key) not in self._sliced:
            parts = [_part(self.group.copies[copy][name], key) for name in self.names]
            self._sliced[copy, key] = Sliced(parts, self._partition_count)
        return self._sliced[copy, key].of_rank(index)


def cut_sub_groups(groups: Sequence[SourceGroup], module: Mapping[str, Any], target: Target) -> list[SubGroup]:
    return [
        SubGroup(group, names, target.world_size)
        for group in groups
        for names in sub_groups(group, module, target.world_size, target.sub_group_size)
    ]


def param_shapes(flats: Sequence[Flat | SubGroup]) -> list[Ordered]:
    return [Ordered((name, Size(flat.group.parameters[name].shape)) for name in flat.names) for flat in flats]


class Sliced:
    """Whole tensors of one dtype, as stage 3 deals them out."""

    def __init__(self, tensors: Sequence[Data], world_size: int) -> None:
        if len({tensor.dtype for tensor in tensors}) > 1:
            raise ValueError("the tensors of one sub-group have different dtypes")
        self.tensors = tensors
        self.offsets = partition.flat_offsets([partition.stripe_numel(each.numel, world_size) for each in tensors])
        self.spread = max(-(-tensor.spread // world_size) for tensor in tensors)

    def of_rank(self, rank: int) -> Data:
        return _RankSlices(self, rank)

    @cached_property
    def restriping(self) -> Restriping | None:
        from ckpt_cli.core.layouts.deepspeed.write.restriping import Restriping  # it needs numpy

        return Restriping.of(self.tensors, self.offsets)


class _RankSlices(Data):
    __slots__ = ("_rank", "_sliced")

    def __init__(self, sliced: Sliced, rank: int) -> None:
        self._sliced, self._rank = sliced, rank
        self.dtype, self.numel = sliced.tensors[0].dtype, sliced.offsets[-1]

    @property
    def spread(self) -> int:
        return self._sliced.spread

    def request(self, start: int, stop: int, out: memoryview, batch: Batch) -> None:
        size, offsets = self.dtype.itemsize, self._sliced.offsets
        covered = range(bisect_right(offsets, start) - 1, bisect_left(offsets, stop))
        restriping = self._sliced.restriping if len(covered) >= _LEAST_RESTRIPED_TENSORS else None
        if restriping is not None and restriping.request(self._rank, covered, start, stop, out, batch):
            return
        position = start
        while position < stop:
            index = bisect_right(offsets, position) - 1
            tensor, end = self._sliced.tensors[index], min(stop, offsets[index + 1])
            first = self._rank * (offsets[index + 1] - offsets[index]) + position - offsets[index]
            held = max(0, min(end - position, tensor.numel - first))
            part = out[(position - start) * size : (end - start) * size]
            if held:
                tensor.request(first, first + held, part[: held * size], batch)
            part[held * size :] = bytes(len(part) - held * size)
            position = end
