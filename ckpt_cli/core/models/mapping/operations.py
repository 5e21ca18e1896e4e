"""transformers' operations on tensors, as lazy data. Each raises ValueError if the shapes do not allow it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import Any

from ckpt_cli.core.data.computed import widened
from ckpt_cli.core.data.pieces import Data, chain
from ckpt_cli.core.data.tiles import Shape, Tile, row_major_strides, strided, tiled

# Up to this many runs of elements are read straight into place. More are gathered with numpy.
_MOST_RUNS = 2048


@dataclass(frozen=True)
class Block:
    shape: Shape
    data: Data


Blocks = list[list[Block]]
"""For each of a rule's patterns, the tensors that it stands for."""


@dataclass(frozen=True)
class Context:
    sources: Sequence[str]
    targets: Sequence[str]
    settings: Mapping[str, Any]
    shapes: Sequence[Sequence[Shape]] | None = None
    """Of the results, where another table has them."""
    hidden_axis: int | None = None
    """The axis of the result that has the model's hidden size."""


def converted(blocks: Blocks, operations: Sequence[Mapping[str, Any]], context: Context) -> Blocks:
    for operation in operations:
        blocks = OPERATIONS[operation["name"]](blocks, operation, context)
    return blocks


def setting(settings: Mapping[str, Any], key: str, section: str | None = "text_config") -> int:
    inner = settings.get(section or "")
    value = (inner if isinstance(inner, dict) else settings).get(key)
    if type(value) is not int or value < 1:
        raise ValueError(f"the config has no {key}")
    return value


def _replaced(shape: Shape, dim: int, *sizes: int) -> Shape:
    if dim >= len(shape):
        raise ValueError(f"a tensor has {len(shape)} dimensions, where at least {dim + 1} are expected")
    return (*shape[:dim], *sizes, *shape[dim + 1 :])


def _size(block: Block, dim: int) -> int:
    _replaced(block.shape, dim)
    return block.shape[dim]


def _only(blocks: Blocks) -> Block:
    if [len(each) for each in blocks] != [1]:
        raise ValueError("several tensors match where one is expected")
    return blocks[0][0]


def _cut(block: Block, dim: int, sizes: Sequence[int]) -> list[Block]:
    if sum(sizes) != _size(block, dim):
        raise ValueError(f"a size of {block.shape[dim]:,} does not divide into {len(sizes):,} such parts")
    runs, inner = prod(block.shape[:dim]), prod(block.shape[dim + 1 :])
    period, parts = block.shape[dim] * inner, []
    for first, size in zip(accumulate(sizes, initial=0), sizes, strict=False):
        shape = _replaced(block.shape, dim, size)
        if 0 < runs <= _MOST_RUNS:
            starts = (run * period + first * inner for run in range(runs))
            data = chain([block.data.slice(start, start + size * inner) for start in starts])
        else:
            data = strided(block.data, first * inner, shape, row_major_strides(block.shape))
        parts.append(Block(shape, data))
    return parts


def _joined(blocks: Sequence[Block], dim: int) -> Block:
    if len({_replaced(each.shape, dim) for each in blocks}) != 1:
        raise ValueError("its parts differ in shape")
    if len({each.data.dtype for each in blocks}) > 1:
        blocks = [Block(each.shape, widened(each.data)) for each in blocks]
    shape = _replaced(blocks[0].shape, dim, sum(each.shape[dim] for each in blocks))
    runs = prod(shape[:dim])
    if 0 < runs <= _MOST_RUNS:
        lengths = [(each.data, each.data.numel // runs) for each in blocks]
        return Block(shape, chain([data.slice(run * n, (run + 1) * n) for run in range(runs) for data, n in lengths]))
    firsts, origin = accumulate((each.shape[dim] for each in blocks), initial=0), (0,) * len(shape)
    tiles = [Tile.whole(_replaced(origin, dim, at), b.shape, b.data) for at, b in zip(firsts, blocks, strict=False)]
    return Block(shape, tiled(shape, tiles))


def _stacked(blocks: Sequence[Block], dim: int) -> Block:
    return _joined([Block((*each.shape[:dim], 1, *each.shape[dim:]), each.data) for each in blocks], dim)


def _unstacked(block: Block, dim: int) -> list[Block]:
    if dim == 0:  # the usual case, and a large model has tens of thousands of these
        shape, numel = block.shape[1:], prod(block.shape[1:])
        return [Block(shape, block.data.slice(at * numel, (at + 1) * numel)) for at in range(_size(block, 0))]
    return [Block(_replaced(each.shape, dim), each.data) for each in _cut(block, dim, [1] * _size(block, dim))]


def _chunks(block: Block, dim: int, count: int) -> list[Block]:
    """As `torch.chunk`, whose last chunk may be shorter."""
    whole = _size(block, dim)
    size = -(-whole // count)
    if size * (count - 1) >= whole:
        raise ValueError(f"a size of {whole:,} does not divide into {count:,} parts")
    return _cut(block, dim, [*[size] * (count - 1), whole - size * (count - 1)])


def _swapped(block: Block, one: int, other: int) -> Block:
    _replaced(block.shape, max(one, other))
    shape, strides = list(block.shape), list(row_major_strides(block.shape))
    for each in (shape, strides):
        each[one], each[other] = each[other], each[one]
    return Block(tuple(shape), strided(block.data, 0, tuple(shape), tuple(strides)))


def _paired(block: Block, dim: int, groups: int, inverse: bool) -> Block:
    """In each group along `dim`, the even entries and then the odd ones; or the inverse."""
    half, rest = divmod(_size(block, dim), 2 * groups)
    if rest:
        raise ValueError(f"a size of {block.shape[dim]:,} does not divide into {2 * groups:,} parts")
    shape = _replaced(block.shape, dim, groups, *((2, half) if inverse else (half, 2)))
    return Block(block.shape, _swapped(Block(shape, block.data), dim + 1, dim + 2).data)


def _chunk(blocks: Blocks, operation: Mapping[str, Any], context: Context) -> Blocks:
    block, dim = _only(blocks), operation["dim"]
    if context.shapes is not None and operation["num_shards_attribute"]:
        return [_cut(block, dim, [shape[dim] for shape in context.shapes[0]])]
    if key := operation["num_shards_attribute"]:
        return [_chunks(block, dim, setting(context.settings, key))]
    return [[each] for each in _chunks(block, dim, len(context.targets))]


def _split(blocks: Blocks, operation: Mapping[str, Any], context: Context) -> Blocks:
    if context.shapes is None:
        raise ValueError("transformers' operation Split takes its sizes from the model, which is not at hand")
    dim = operation["dim"]
    return [[each] for each in _cut(_only(blocks), dim, [shapes[0][dim] for shapes in context.shapes])]


def _transpose(blocks: Blocks, operation: Mapping[str, Any], context: Context) -> Blocks:
    block = _only(blocks)
    swapped = _swapped(block, operation["dim0"], operation["dim1"])
    if not operation["check_dims"]:
        is_due = True
    elif context.shapes is not None and context.shapes[0][0] in (block.shape, swapped.shape):
        is_due = block.shape != context.shapes[0][0]
    else:
        axis = context.hidden_axis
        is_due = axis is not None and _size(block, axis) != setting(context.settings, "hidden_size")
    return [[swapped if is_due else block]]


def _permute_for_rope(blocks: Blocks, operation: Mapping[str, Any], context: Context) -> Blocks:
    heads = setting(context.settings, "num_attention_heads", operation["subconfig_key"])
    patterns = context.sources if len(context.sources) == len(blocks) else context.targets
    layers = operation["permute_layer_names"] or [""]
    return [
        [_paired(_only([each]), 0, heads, operation["inverse"])] if any(name in pattern for name in layers) else each
        for pattern, each in zip(patterns, blocks, strict=True)
    ]


def _fuse_by_modality(blocks: Blocks, operation: Mapping[str, Any], context: Context) -> Blocks:
    """One list of experts holds those for text, and then those for vision."""
    stacks = [_chunks(_stacked(each, operation["stack_dim"]), 0, len(context.targets)) for each in blocks]
    return [[_joined(parts, operation["concat_dim"])] for parts in zip(*stacks, strict=True)]


def _split_by_modality(blocks: Blocks, operation: Mapping[str, Any], context: Context) -> Blocks:
    chunks = [_chunks(_only([each]), operation["concat_dim"], len(context.targets)) for each in blocks]
    return [
        [expert for part in parts for expert in _unstacked(part, operation["stack_dim"])]
        for parts in zip(*chunks, strict=True)
    ]


OPERATIONS: Mapping[str, Callable[[Blocks, Mapping[str, Any], Context], Blocks]] = {
    "Chunk": _chunk,
    "Concatenate": lambda blocks, op, _: [[_joined([block for each in blocks for block in each], op["dim"])]],
    "ErnieFuseAndSplitTextVisionExperts": _fuse_by_modality,
    "ErnieSplitAndDecoupleTextVisionExperts": _split_by_modality,
    "Interleave": lambda blocks, op, _: [[_paired(_only(blocks), op["dim"], 1, op["inverse"])]],
    "MergeModulelist": lambda blocks, op, _: [[_stacked(each, op["dim"])] for each in blocks],
    "PermuteForRope": _permute_for_rope,
    "Split": _split,
    "SplitModulelist": lambda blocks, op, _: [_unstacked(_only([each]), op["dim"]) for each in blocks],
    "Transpose": _transpose,
}
