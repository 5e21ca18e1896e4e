"""Tensors put together from rectangular tiles: strided views, and shards on any dimension."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any

from ckpt_cli.core.data.pieces import Batch, Data, Zeros, chain

Shape = tuple[int, ...]
_Places = tuple[tuple[Shape, Shape, int, Shape], ...]

# A strided box is read in one piece unless that would fetch this many times its own elements.
_MOST_OVERREAD = 4
_ALWAYS_WHOLE_NUMEL = 256


def row_major_strides(shape: Sequence[int]) -> Shape:
    return _row_major_strides(tuple(shape))


# A model has few shapes, and may have millions of chunks.
@lru_cache(1024)
def _row_major_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(int(size), 1)  # an equal number of another type must not get into the cache
    return tuple(reversed(strides))


@lru_cache(1024)
def is_row_major(shape: Shape, strides: Shape) -> bool:
    step = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != step:
            return 0 in shape
        step *= size
    return True


@lru_cache(1024)
def reach(shape: Shape, strides: Shape) -> int:
    """How many elements lie from the first of a strided view to its last."""
    return 0 if 0 in shape else 1 + int(sum((size - 1) * step for size, step in zip(shape, strides, strict=True)))


@dataclass(slots=True)
class Tile:
    """A box of `shape` at `corner` of the whole, taken from `source` at `offset` with `strides`."""

    corner: Shape
    shape: Shape
    source: Data
    offset: int
    strides: Shape

    @classmethod
    def whole(cls, corner: Shape, shape: Shape, source: Data) -> Tile:
        return cls(corner, shape, source, 0, _row_major_strides(shape))


def strided(source: Data, offset: int, shape: Shape, strides: Shape) -> Data:
    if 0 in shape:
        return source.slice(0, 0)
    if is_row_major(shape, strides):
        return source.slice(offset, offset + prod(shape))
    return _Tiled(shape, [Tile((0,) * len(shape), shape, source, offset, strides)])


def tiled(shape: Shape, tiles: Sequence[Tile]) -> Data:
    """The tensor that `tiles` make up. Raises ValueError unless they cover each element exactly once."""
    if 0 in shape:
        return Zeros(tiles[0].source.dtype, 0)
    tiles = sorted((tile for tile in tiles if 0 not in tile.shape), key=lambda tile: tile.corner)
    _require_exact_cover(shape, tiles)
    return _in_bands(shape, tiles)


def _in_bands(shape: Shape, tiles: Sequence[Tile]) -> Data:
    """Bands of rows follow each other, so a read of one expert need not look at the tiles of a thousand others."""
    dim = next((dim for dim, size in enumerate(shape) if size > 1), 0)
    if all(tile.shape[dim + 1 :] == shape[dim + 1 :] for tile in tiles):
        return chain([strided(tile.source, tile.offset, tile.shape, tile.strides) for tile in tiles])
    bands: dict[tuple[int, int], list[Tile]] = {}
    for tile in tiles:
        corner = (*tile.corner[:dim], 0, *tile.corner[dim + 1 :])
        moved = Tile(corner, tile.shape, tile.source, tile.offset, tile.strides)
        bands.setdefault((tile.corner[dim], tile.shape[dim]), []).append(moved)
    if len(bands) == 1 or sum(rows for _, rows in bands) > shape[dim]:
        return _Tiled(shape, tiles)
    return chain([_in_bands((*shape[:dim], rows, *shape[dim + 1 :]), band) for (_, rows), band in bands.items()])


def _require_exact_cover(shape: Shape, tiles: Sequence[Tile]) -> None:
    places = tuple((tile.corner, tile.shape, tile.offset, tile.strides) for tile in tiles)
    _require_inside(shape, places)
    for tile in tiles:
        if tile.offset + reach(tile.shape, tile.strides) > tile.source.numel:
            raise ValueError("a shard has fewer elements than its place needs")
        if tile.source.dtype is not tiles[0].source.dtype:
            raise ValueError("its shards have different dtypes")
    _require_no_gap(shape, places)


# These two are remembered, since each layer is cut as the one before it was.
@lru_cache(32)
def _require_inside(shape: Shape, places: _Places) -> None:
    for corner, sizes, offset, strides in places:
        if not len(corner) == len(sizes) == len(strides) == len(shape):
            raise ValueError("a shard has another number of dimensions than the whole")
        if min((offset, *corner, *sizes, *strides)) < 0 or any(
            first + size > whole for first, size, whole in zip(corner, sizes, shape, strict=True)
        ):
            raise ValueError("a shard lies outside the whole")


@lru_cache(32)
def _require_no_gap(shape: Shape, places: _Places) -> None:
    # Boxes tile a box exactly when their corners, counted with alternating signs, cancel against its own.
    cut = [dim for dim, size in enumerate(shape) if any(place[1][dim] != size for place in places)]
    if len(cut) > 8:
        raise ValueError("it is sharded along more than 8 dimensions")
    corners: Counter[Shape] = Counter()
    for corner, sizes, sign in [((0,) * len(shape), shape, -1), *((*place[:2], 1) for place in places)]:
        for far in product((0, 1), repeat=len(cut)):
            point = tuple(corner[dim] + side * sizes[dim] for dim, side in zip(cut, far, strict=True))
            corners[point] += sign * (-1) ** sum(far)
    if any(corners.values()):
        raise ValueError("its shards overlap or leave a gap")


def boxes(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """The (corner, shape) boxes that make up a range of row-major positions, in order."""
    strides = row_major_strides(shape)
    while start < stop:
        corner = tuple(start // step % size for step, size in zip(strides, shape, strict=True))
        dim = next(dim for dim, step in enumerate(strides) if start % step == 0 and step <= stop - start)
        count = min((stop - start) // strides[dim], shape[dim] - corner[dim])
        yield corner, (1,) * dim + (count, *shape[dim + 1 :])
        start += count * strides[dim]


class _Tiled(Data):
    __slots__ = ("shape", "tiles")

    def __init__(self, shape: Shape, tiles: Sequence[Tile]) -> None:
        self.shape, self.tiles = shape, tiles
        self.dtype, self.numel = tiles[0].source.dtype, prod(shape)

    @property
    def spread(self) -> int:
        first = self.tiles[0]
        scattered = 1 if first.strides[-1] <= 1 else first.shape[-1]
        return max(len(self.tiles) * first.source.spread, scattered)

    @property
    def sources(self) -> Sequence[Data]:
        return [tile.source.slice(tile.offset, tile.offset + reach(tile.shape, tile.strides)) for tile in self.tiles]

    def request(self, start: int, stop: int, out: memoryview, batch: Batch) -> None:
        import numpy as np

        size = self.dtype.itemsize
        elements = np.frombuffer(out, f"u{size}" if size <= 8 else f"V{size}")
        for corner, shape in boxes(self.shape, start, stop):
            box, elements = elements[: prod(shape)].reshape(shape), elements[prod(shape) :]
            for tile in self.tiles:
                within, offset = [], tile.offset
                for first, count, tile_first, tile_count, step in zip(
                    corner, shape, tile.corner, tile.shape, tile.strides, strict=True
                ):
                    low, high = max(first, tile_first), min(first + count, tile_first + tile_count)
                    if low >= high:
                        break
                    within.append(slice(low - first, high - first))
                    offset += (low - tile_first) * step
                else:
                    source, target = tile.source, box[tuple(within)]
                    # Each part of a transposed tensor has elements all over its storage.
                    if tile.strides[-1] > 1 < tile.shape[-1] and target.shape != tile.shape:
                        source = batch.for_rereading(source, offset, offset + reach(target.shape, tile.strides))
                    _gather(source, offset, tile.strides, target, batch)


def _gather(source: Data, offset: int, strides: Shape, target: Any, batch: Batch) -> None:
    import numpy as np

    span, size = reach(target.shape, strides), source.dtype.itemsize
    if span <= max(_MOST_OVERREAD * target.size, _ALWAYS_WHOLE_NUMEL):
        raw = batch.scratch(span * size)
        source.request(offset, offset + span, raw, batch)
        view = np.ndarray(target.shape, target.dtype, raw, strides=[step * size for step in strides])
        batch.then(lambda: np.copyto(target, view))
        return
    # Too sparse: take it one slab at a time along the dimension that jumps furthest.
    dim = max((dim for dim, count in enumerate(target.shape) if count > 1), key=strides.__getitem__)
    rest = strides[:dim] + strides[dim + 1 :]
    slabs = np.moveaxis(target, dim, 0)
    slab_span = reach(slabs.shape[1:], rest)
    if slab_span > _MOST_OVERREAD * (target.size // len(slabs)):
        for index in range(len(slabs)):
            _gather(source, offset + index * strides[dim], rest, slabs[index], batch)
        return
    slab_nbytes = slab_span * size
    raw = batch.scratch(len(slabs) * slab_nbytes)
    for index in range(len(slabs)):
        first = offset + index * strides[dim]
        source.request(first, first + slab_span, raw[index * slab_nbytes : (index + 1) * slab_nbytes], batch)
    packed = np.ndarray(slabs.shape, target.dtype, raw, strides=[slab_nbytes, *(step * size for step in rest)])
    batch.then(lambda: np.copyto(slabs, packed))
