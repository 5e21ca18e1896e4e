"""ZeRO's partition arithmetic, as pure functions. Sizes and offsets count elements."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import TypeVar

T = TypeVar("T")


def flat_offsets(numels: Sequence[int], gaps: Sequence[int] | None = None) -> list[int]:
    """Where each parameter starts when they lie end to end, each followed by its gap; then the total."""
    return [0, *accumulate(numel + gap for numel, gap in zip(numels, gaps or [0] * len(numels), strict=True))]


def held_numels(total: int, lengths: Sequence[int]) -> list[int]:
    """Stages 1 and 2: how many of the `total` elements each rank holds, given the lengths that they saved.

    Releases differ in how much padding they strip, but always leave less than two elements a rank.
    Raises ValueError if the lengths cannot be a partition of `total`.
    """
    width, surplus = lengths[0], sum(lengths) - total
    held = [min(width, max(0, total - rank * width)) for rank in range(len(lengths))]
    if not 0 <= surplus < 2 * len(lengths):
        raise ValueError(f"expected {total:,} elements over all ranks, found {sum(lengths):,}")
    for rank, (needed, length) in enumerate(zip(held, lengths, strict=True)):
        if not needed <= length <= width:
            raise ValueError(f"expected {needed:,} elements on rank {rank}, found {length:,}")
    return held


def round_robin(items: Sequence[T], world_size: int) -> list[T]:
    """The order that `round_robin_gradients` gives a group's parameters."""
    return [item for first in range(min(world_size, len(items))) for item in items[first::world_size]]


def undo_round_robin(items: Sequence[T], world_size: int) -> list[T]:
    """The order that `items` had before `round_robin`."""
    origins = round_robin(range(len(items)), world_size)
    return [items[place] for place in sorted(range(len(items)), key=origins.__getitem__)]


def alignment_gaps(numels: Sequence[int], alignment: int) -> list[int]:
    """The padding after each parameter that starts the next at a multiple of `alignment`."""
    return [-numel % alignment for numel in numels[:-1]] + [0] * bool(numels)


def partition_numel(total: int, world_size: int) -> int:
    """Stages 1 and 2: the length of each rank's partition, padding included. It is always even."""
    return 2 * -(-total // (2 * world_size))


def fragments(offsets: Sequence[int], numels: Sequence[int], start: int, stop: int) -> dict[int, tuple[int, int]]:
    """For each parameter that reaches into `start` to `stop`: where it begins in that range, and its length there."""
    spans = ((max(offset, start), min(offset + numel, stop)) for offset, numel in zip(offsets, numels, strict=False))
    return {index: (first - start, last - first) for index, (first, last) in enumerate(spans) if first < last}


def sub_group_counts(numels: Sequence[int], world_size: int, sub_group_size: int) -> list[int]:
    """Stage 3: how many of a group's parameters, all of one dtype, go into each sub-group."""
    widths = [stripe_numel(numel, world_size) for numel in numels]
    if sum(widths) <= sub_group_size:
        return [len(widths)] if widths else []
    counts, first, filled = [], 0, 0
    for end, width in enumerate(widths, 1):
        filled += width
        if filled >= sub_group_size or end == len(widths):
            counts.append(end - first)
            first, filled = end, 0
    return counts


def stripe_numel(numel: int, world_size: int) -> int:
    """Stage 3: the length of each rank's slice of one parameter, padding included."""
    return -(-numel // world_size)


def cut_by_lengths(numels: Sequence[int], lengths: Sequence[int]) -> list[int]:
    """How many of `numels`, taken in order, make up each of `lengths`. Raises ValueError if none do."""
    counts, index = [], 0
    for length in lengths:
        first, total = index, 0
        while index < len(numels) and (total < length or not numels[index]):
            total, index = total + numels[index], index + 1
        if total != length:
            raise ValueError(f"no run of parameters adds up to a flat tensor of {length:,} elements")
        counts.append(index - first)
    if index < len(numels):
        raise ValueError(f"{len(numels) - index:,} parameters are in no flat tensor")
    return counts


def expert_shards(world_size: int, expert_parallel: int, expert_rank: int, data_first: bool) -> range:
    """The data-parallel ranks that hold one expert rank's partitions, in order."""
    replicas = world_size // expert_parallel
    if data_first:
        return range(expert_rank * replicas, (expert_rank + 1) * replicas)
    return range(expert_rank, world_size, expert_parallel)


def expert_place(world_size: int, expert_parallel: int, rank: int, data_first: bool) -> tuple[int, int]:
    """The expert rank that a data-parallel rank is of, and which of its partitions it holds."""
    if data_first:
        return divmod(rank, world_size // expert_parallel)
    return rank % expert_parallel, rank // expert_parallel
