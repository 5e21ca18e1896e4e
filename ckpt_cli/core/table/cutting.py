"""Cutting, joining and permuting tensors. Nothing is read: a result only describes where its elements lie.

The model's own copy and the optimizer's states follow the weights. Shapes that do not allow a step raise ValueError.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from itertools import accumulate
from math import prod
from operator import attrgetter
from typing import NamedTuple

from ckpt_cli.core.data.computed import widened
from ckpt_cli.core.data.pieces import Data, chain
from ckpt_cli.core.data.tiles import Shape, Tile, row_major_strides, strided, tiled
from ckpt_cli.core.table.checkpoint import NO_STATES, Tensor

# Up to this many runs of whole rows are read straight into place. More, and columns, are gathered with numpy.
_MOST_RUNS = 2048
# `dataclasses.replace` takes twice as long, and a checkpoint may be cut into a million tensors.
_FIELDS = [field.name for field in fields(Tensor)]
_fields_after_states = attrgetter(*_FIELDS[_FIELDS.index("states") + 1 :])


class Band(NamedTuple):
    """`size` positions from `first`, along one dimension of the tensor whose index is `source`."""

    source: int
    first: int
    size: int


def rearranged(sources: Sequence[Tensor], shape: Shape, arrange: Callable[[Sequence[Data]], Data]) -> Tensor:
    """The tensor that `arrange` makes of the sources' data, with its copy and states made in the same way.

    A copy or a state that some source lacks is left out. All other fields are those of the first source.
    """
    first, *others = sources
    data, copies = [first.data], [] if first.copy is None else [first.copy]
    states = {key: [state] for key, state in first.states.items()}
    for source in others:
        data.append(source.data)
        if source.copy is not None:
            copies.append(source.copy)
        for key, state in source.states.items():
            if key in states:
                states[key].append(state)
    copy = arrange(copies) if len(copies) == len(sources) else None
    arranged = {key: arrange(parts) for key, parts in states.items() if len(parts) == len(sources)}
    return Tensor(shape, arrange(data), first.role, None, copy, arranged or NO_STATES, *_fields_after_states(first))


def size_along(tensor: Tensor, dim: int) -> int:
    if dim >= len(tensor.shape):
        raise ValueError(f"a tensor has {len(tensor.shape)} dimensions, where at least {dim + 1} are expected")
    return tensor.shape[dim]


def reshape(tensor: Tensor, shape: Shape) -> Tensor:
    if prod(shape) != tensor.numel:
        raise ValueError(f"{tensor.numel:,} elements do not have the shape {list(shape)}")
    return replace(tensor, shape=shape, tied_to=None)


def span(tensor: Tensor, start: int, stop: int, shape: Shape) -> Tensor:
    """The elements from `start` to `stop` in row-major order, such as one parameter of a flat group."""
    return rearranged([tensor], shape, lambda parts: parts[0].slice(start, stop))


def view(tensor: Tensor, offset: int, shape: Shape, strides: Shape) -> Tensor:
    """As `torch.as_strided`."""
    return rearranged([tensor], shape, lambda parts: strided(parts[0], offset, shape, strides))


def transpose(tensor: Tensor, one: int, other: int) -> Tensor:
    size_along(tensor, max(one, other))
    shape, strides = list(tensor.shape), list(row_major_strides(tensor.shape))
    shape[one], shape[other] = shape[other], shape[one]
    strides[one], strides[other] = strides[other], strides[one]
    return view(tensor, 0, tuple(shape), tuple(strides))


def splice(sources: Sequence[Tensor], dim: int, bands: Sequence[Band], widen: bool = False) -> Tensor:
    """The bands, end to end along `dim`. With `widen`, 16-bit parts are widened where others have another dtype."""
    lengths = [size_along(source, dim) for source in sources]
    if len({_resized(source.shape, dim) for source in sources}) > 1:
        raise ValueError(f"its parts differ in a dimension other than {dim}")
    if any(not 0 <= first <= first + size <= lengths[source] for source, first, size in bands):
        raise ValueError(f"a part lies outside its tensor along dimension {dim}")
    shape = _resized(sources[0].shape, dim, sum(band.size for band in bands))
    runs, inner = prod(shape[:dim]), prod(shape[dim + 1 :])

    def arrange(parts: Sequence[Data]) -> Data:
        if widen and len({part.dtype for part in parts}) > 1:
            parts = [widened(part) for part in parts]
        if runs == 1 or (0 < runs <= _MOST_RUNS and inner > 1):
            pieces = []
            for run in range(runs):
                for source, first, size in bands:
                    start = (run * lengths[source] + first) * inner
                    pieces.append(parts[source].slice(start, start + size * inner))
            return chain(pieces)
        tiles, position = [], 0
        for source, first, size in bands:
            corner, strides = _resized((0,) * len(shape), dim, position), row_major_strides(sources[source].shape)
            tiles.append(Tile(corner, _resized(shape, dim, size), parts[source], first * inner, strides))
            position += size
        return tiled(shape, tiles)

    return rearranged(sources, shape, arrange)


def narrow(tensor: Tensor, dim: int, first: int, size: int) -> Tensor:
    return splice([tensor], dim, [Band(0, first, size)])


def split(tensor: Tensor, dim: int, sizes: Sequence[int], groups: int = 1) -> list[Tensor]:
    """Parts of these sizes. With `groups`, each group holds its share of every part in turn, as a fused QKV does."""
    whole = size_along(tensor, dim)
    if sum(sizes) != whole:
        raise ValueError(f"a size of {whole:,} is not {' + '.join(f'{size:,}' for size in sizes)}")
    shares, period = [_share(size, groups) for size in sizes], whole // groups
    return [
        splice([tensor], dim, [Band(0, group * period + first, share) for group in range(groups)])
        for first, share in zip(accumulate(shares, initial=0), shares, strict=False)
    ]


def join(parts: Sequence[Tensor], dim: int, groups: int = 1, widen: bool = False) -> Tensor:
    """The inverse of `split`."""
    shares = [_share(size_along(part, dim), groups) for part in parts]
    bands = [Band(source, group * share, share) for group in range(groups) for source, share in enumerate(shares)]
    return splice(parts, dim, bands, widen)


def chunk(tensor: Tensor, dim: int, count: int) -> list[Tensor]:
    """As `torch.chunk`, whose last chunk may be shorter, but there must be `count` chunks."""
    whole = size_along(tensor, dim)
    size = -(-whole // count)
    if size * (count - 1) >= whole:
        raise ValueError(f"a size of {whole:,} does not divide into {count:,} parts")
    return split(tensor, dim, [*[size] * (count - 1), whole - size * (count - 1)])


def stack(parts: Sequence[Tensor], dim: int, widen: bool = False) -> Tensor:
    shape = parts[0].shape
    if any(part.shape != shape for part in parts):
        raise ValueError("its parts differ in shape")
    if dim < len(shape):  # a stack has the same order of elements as a join, and needs no reshaped parts
        return reshape(join(parts, dim, widen=widen), (*shape[:dim], len(parts), *shape[dim:]))
    return join([reshape(part, (*shape, 1)) for part in parts], dim, widen=widen)


def unstack(tensor: Tensor, dim: int) -> list[Tensor]:
    count, shape = size_along(tensor, dim), _resized(tensor.shape, dim)
    if dim == 0:  # the usual case, and a large model has tens of thousands of these
        numel = prod(shape)
        return [span(tensor, index * numel, (index + 1) * numel, shape) for index in range(count)]
    return [reshape(narrow(tensor, dim, index, 1), shape) for index in range(count)]


def overlay(top: Tensor, under: Tensor) -> Tensor:
    """`under`, with the values of `top` in the corner that both have."""
    if len(top.shape) != len(under.shape):
        raise ValueError("the two differ in their number of dimensions")
    overlap = tuple(map(min, top.shape, under.shape))
    strides, origin = row_major_strides(under.shape), (0,) * len(overlap)

    def arrange(parts: Sequence[Data]) -> Data:
        tiles = [Tile(origin, overlap, parts[0], 0, row_major_strides(top.shape))]
        for dim, (size, whole) in enumerate(zip(overlap, under.shape, strict=True)):
            shape = (*overlap[:dim], whole - size, *under.shape[dim + 1 :])
            tiles.append(Tile(_resized(origin, dim, size), shape, parts[1], size * strides[dim], strides))
        return tiled(under.shape, tiles)

    return rearranged([top, under], under.shape, arrange)


def interleave(tensor: Tensor, dim: int, groups: int = 1, inverse: bool = False) -> Tensor:
    """In each group along `dim`, entries i and i + half become neighbours; `inverse` parts the neighbours again.

    With a group for each head, this is the RoPE permutation. transformers rotates a head's two halves together,
    while Meta's Llama and torchtitan rotate neighbouring rows.
    """
    half = _share(size_along(tensor, dim), 2 * groups)
    unfolded = _resized(tensor.shape, dim, groups, *((half, 2) if inverse else (2, half)))
    return reshape(transpose(reshape(tensor, unfolded), dim + 1, dim + 2), tensor.shape)


def _share(size: int, count: int) -> int:
    if size % count:
        raise ValueError(f"a size of {size:,} does not divide into {count:,} parts")
    return size // count


def _resized(shape: Shape, dim: int, *sizes: int) -> Shape:
    """`shape`, with `sizes` in place of its dimension `dim`."""
    return (*shape[:dim], *sizes, *shape[dim + 1 :])
