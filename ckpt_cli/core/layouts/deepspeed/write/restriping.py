"""From stage 3 to stage 3, for many small tensors at once: each old rank is asked for one range, not one a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy as np

from ckpt_cli.core.data.pieces import Batch, Data, FlatStripes

_MOST_OVERREAD = 4  # the old ranks' ranges are held until the window is filled


class Restriping:
    def __init__(self, tensors: Sequence[FlatStripes], offsets: Sequence[int]) -> None:
        """`offsets` says where each tensor's stripe begins in a new rank, and where the last ends."""
        self._old_ranks: list[Data] = []
        first_ranks: dict[int, int] = {}
        for tensor in tensors:
            if id(tensor.ranks) not in first_ranks:  # there is a row of them for each old sub-group
                first_ranks[id(tensor.ranks)] = len(self._old_ranks)
                self._old_ranks += tensor.ranks
        rows = ((first_ranks[id(each.ranks)], each.offset, each.width, each.numel) for each in tensors)
        self._old = np.fromiter(rows, np.dtype((np.int64, 4)), len(tensors))
        self._offsets = np.array(offsets, np.int64)
        self._itemsize = tensors[0].dtype.itemsize

    @classmethod
    def of(cls, tensors: Sequence[Data], offsets: Sequence[int]) -> Restriping | None:
        are_striped = all(type(tensor) is FlatStripes for tensor in tensors)
        return cls(cast(Sequence[FlatStripes], tensors), offsets) if are_striped else None

    def request(self, rank: int, covered: range, start: int, stop: int, out: memoryview, batch: Batch) -> bool:
        """As `Data.request` of a new rank, whose range touches the tensors `covered`. False if it would not pay."""
        old_ranks, sources, targets, counts = self._pieces(rank, covered, start, stop)
        used, places = np.unique(old_ranks, return_inverse=True)
        lows, highs = np.full(len(used), np.iinfo(np.int64).max), np.zeros(len(used), np.int64)
        np.minimum.at(lows, places, sources)
        np.maximum.at(highs, places, sources + counts)
        numel, size = int((highs - lows).sum()), self._itemsize
        if numel > _MOST_OVERREAD * (stop - start):
            return False
        held, starts = batch.scratch(numel * size), np.cumsum(highs - lows) - (highs - lows)
        for old, low, high, at in zip(*(each.tolist() for each in (used, lows, highs, starts)), strict=True):
            self._old_ranks[old].request(low, high, held[at * size : (at + high - low) * size], batch)
        sources += (starts - lows)[places]

        def copy() -> None:
            out[:] = bytes(len(out))  # the padding
            columns = (targets, targets + counts, sources, sources + counts)
            for first, end, source, source_end in zip(*((each * size).tolist() for each in columns), strict=True):
                out[first:end] = held[source:source_end]

        batch.then(copy)
        return True

    def _pieces(self, rank: int, covered: range, start: int, stop: int) -> tuple[np.ndarray, ...]:
        """For each run of elements that one old rank gives: that rank, its place there and in `out`, and its length."""
        begins, ends = self._offsets[covered.start : covered.stop], self._offsets[covered.start + 1 : covered.stop + 1]
        first_ranks, old_offsets, old_widths, numels = self._old[covered.start : covered.stop].T
        # From here on, positions count a tensor's own elements.
        shifts = rank * (ends - begins) - begins
        firsts, stops = np.maximum(begins, start) + shifts, np.minimum(np.minimum(ends, stop) + shifts, numels)
        widths = np.maximum(old_widths, 1)  # an empty tensor has none
        spreads = np.where(firsts < stops, (stops - 1) // widths - firsts // widths + 1, 0)
        tensor = np.repeat(np.arange(len(covered)), spreads)
        old_rank = np.arange(len(tensor)) + (firsts // widths - (np.cumsum(spreads) - spreads))[tensor]
        stripe = old_rank * widths[tensor]
        low, high = np.maximum(firsts[tensor], stripe), np.minimum(stops[tensor], stripe + widths[tensor])
        sources, targets = old_offsets[tensor] + low - stripe, low - shifts[tensor] - start
        return first_ranks[tensor] + old_rank, sources, targets, high - low
