"""Stage 3 parameters with narrow stripes: each rank's range is read once, and dealt out with array copies."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from ckpt_cli.core.data.pieces import Data, Stripes

Wanted = tuple[Stripes, memoryview]


def deal(wanted: list[Wanted], read: Callable[[Sequence[Data], int, int], memoryview], rows_nbytes: int) -> None:
    """Fill each buffer with all of its parameter. All are cut from the same `ranks`.

    `read` gives one range of each of some ranks, end to end. It is asked for about `rows_nbytes` at a time.
    """
    import numpy as np

    ranks, size = wanted[0][0].ranks, wanted[0][0].dtype.itemsize
    for neighbours in _side_by_side(wanted):
        low, high = neighbours[0][0].offset, neighbours[-1][0].offset + neighbours[-1][0].width
        count = max(1, rows_nbytes // ((high - low) * size))
        for first in range(0, len(ranks), count):
            rows = np.frombuffer(read(ranks[first : first + count], low, high), np.uint8)
            rows = rows.reshape(-1, (high - low) * size)
            for data, out in neighbours:
                column, width = (data.offset - low) * size, data.width * size
                target = out[first * width : (first + count) * width]
                whole, rest = divmod(len(target), width)  # the last ranks hold padding
                np.ndarray((whole, width), np.uint8, target)[:] = rows[:whole, column : column + width]
                if rest:
                    target[-rest:] = rows[whole, column : column + rest].data


def _side_by_side(wanted: list[Wanted]) -> Iterator[list[Wanted]]:
    """Tied parameters share a place."""
    wanted.sort(key=lambda each: (each[0].offset, each[0].width))
    first, end = 0, wanted[0][0].offset
    for index, (data, _) in enumerate(wanted):
        if data.offset > end or data.offset + data.width < end:
            yield wanted[first:index]
            first = index
        end = data.offset + data.width
    yield wanted[first:]
