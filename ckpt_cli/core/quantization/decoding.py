"""From one weight's codes and scales to a tensor of its numbers. What does not fit together raises ValueError."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from ckpt_cli.core.data.decoded import BlockGrid, FourBitCodes, Mxfp4Experts, NestedScales, ScaledCodes
from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.dtypes import BY_NAME, BY_PRECISION, UINT8
from ckpt_cli.core.formatting import shape_text
from ckpt_cli.core.table.checkpoint import Tensor
from ckpt_cli.core.table.schemes import Scheme

_INT8_FACTOR = 1 / 127
_FOUR_BIT_BLOCKS = (32, 64, 128, 256, 512, 1024, 2048, 4096)
_MOST_STATE_NBYTES = 4096


class BrokenScalesError(ValueError):
    """Scales are lost or cut short, so no loader gets the weight."""


class OtherBlocksError(ValueError):
    """The scales are of other blocks than the config gives."""


def state_of(codes: Tensor) -> Data | None:
    """The JSON in which bitsandbytes keeps a 4-bit weight's shape and block size."""
    assert codes.quantization is not None
    state = codes.quantization.scales.get(f"quant_state.bitsandbytes__{codes.quantization.scheme.value}")
    return state.data if state is not None and state.data.nbytes <= _MOST_STATE_NBYTES else None


def decoded(codes: Tensor, blocks: Sequence[tuple[int, int]], state: bytes) -> tuple[Shape, Data]:
    """`blocks` are the block shapes that the config gives, and `state` is what `state_of` holds."""
    assert codes.quantization is not None
    scheme, scales = codes.quantization.scheme, codes.quantization.scales
    if not codes.numel:
        raise ValueError("it has no codes")
    if scheme in (Scheme.NF4, Scheme.FP4):
        return _four_bit(codes, scales, state)
    (scale,) = scales.values()
    if scheme is Scheme.MXFP4:
        _require_one_for_each_row(scale, codes)
        experts, outputs, inputs = *codes.shape[:2], 2 * prod(codes.shape[2:])
        return (experts, inputs, outputs), Mxfp4Experts(codes.data, scale.data, inputs, outputs)
    if not (scale.dtype.is_floating or scale.dtype is UINT8):
        raise ValueError(f"its scales are {scale.dtype}")
    rows, columns = codes.shape[-2:]
    if scheme is Scheme.INT8:
        _require_one_for_each_row(scale, codes)
        return codes.shape, ScaledCodes(codes.data, scale.data, BlockGrid(rows, columns, 1, columns), _INT8_FACTOR)
    if scheme is Scheme.FP8_CHANNEL:
        grid = BlockGrid(rows, columns, 1, columns)
    elif scheme is Scheme.FP8_TENSOR:
        _require_shape(scale, (), (1,), codes.shape[:-2])
        rows = codes.numel // (columns * scale.numel)
        grid = BlockGrid(rows, columns, rows, columns)
    else:
        grid = _block_grid(codes.shape, scale, blocks)
    return codes.shape, ScaledCodes(codes.data, scale.data, grid)


def _require_one_for_each_row(scale: Tensor, codes: Tensor) -> None:
    if scale.shape != codes.shape[:-1]:
        raise BrokenScalesError(f"its scales are {shape_text(scale.shape)}, not {shape_text(codes.shape[:-1])}")


def _require_shape(scale: Tensor, *shapes: Shape) -> None:
    if scale.shape not in shapes:
        raise ValueError(f"its scales are {shape_text(scale.shape)}, not {shape_text(shapes[-1])}")


def _block_grid(shape: Shape, scale: Tensor, blocks: Sequence[tuple[int, int]]) -> BlockGrid:
    """Shapes alone do not give the size of a block: 192 rows with two scales are 128 and 64, not twice 96."""
    _require_shape(scale, (*shape[:-2], *scale.shape[-2:]))
    (rows, columns), counts = shape[-2:], scale.shape[-2:]
    if counts == (1, 1):
        return BlockGrid(rows, columns, rows, columns)
    grids = [BlockGrid(rows, columns, *block) for block in blocks]
    if not blocks:
        sizes = [_even_block(size, count) for size, count in zip((rows, columns), counts, strict=True)]
        grids = [BlockGrid(rows, columns, *sizes)]
    for grid in grids:
        if (grid.bands, grid.blocks_in_band) == counts:
            if len(shape) > 2 and grid.bands > 1 and rows % grid.block_rows:
                raise ValueError("its stacked experts end within a block, so the blocks of fused parts are not known")
            return grid
    wanted = shape_text((grids[0].bands, grids[0].blocks_in_band))
    raise OtherBlocksError(f"its scales are {shape_text(scale.shape)}, where the config's block size gives {wanted}")


def _even_block(size: int, count: int) -> int:
    if count != 1 and (not count or size % count or (size // count).bit_count() != 1):
        raise ValueError(f"no config.json gives the size of its blocks, and {size:,} in {count:,} does not settle it")
    return size // count


def _four_bit(codes: Tensor, scales: Mapping[str, Tensor], raw_state: bytes) -> tuple[Shape, Data]:
    def part(leaf: str, numel: int, is_bytes: bool = False) -> Data:
        found = scales.get(leaf)
        if found is None or found.numel != numel or not (found.dtype is UINT8 if is_bytes else found.dtype.is_floating):
            raise BrokenScalesError(f"its {leaf} is missing, or is not the {numel:,} values that it needs")
        return found.data

    state = _parsed(raw_state)
    shape, block = tuple(state["shape"]), int(state["blocksize"])
    numel = prod(shape)
    if codes.data.nbytes != -(-numel // 2) or codes.shape[1:] != (1,):
        raise ValueError(f"its codes are not the one column that a weight of {shape_text(shape)} is packed into")
    count, nested = -(-numel // block), None
    if "nested_blocksize" in state:
        size = int(state["nested_blocksize"])
        table, absmax = part("nested_quant_map", 256), part("nested_absmax", -(-count // size))
        nested = NestedScales(table, absmax, size, state["nested_offset"], BY_NAME[state["nested_dtype"]])
    absmax, source = part("absmax", count, is_bytes=nested is not None), state_of(codes)
    assert source is not None
    dtype = BY_NAME[state["dtype"]]
    return shape, FourBitCodes(codes.data, part("quant_map", 16), absmax, nested, block, source, numel, dtype)


def _parsed(raw_state: bytes) -> dict[str, Any]:
    try:
        state: dict[str, Any] = json.loads(raw_state)
        is_sound = state["blocksize"] in _FOUR_BIT_BLOCKS and BY_NAME[state["dtype"]] in BY_PRECISION.values()
        is_sound &= all(type(size) is int and size > 0 for size in state["shape"])
        if "nested_blocksize" in state:
            is_sound &= state["nested_blocksize"] in _FOUR_BIT_BLOCKS and state["nested_dtype"] in (
                "float32",
                "bfloat16",
            )
            is_sound &= type(state["nested_offset"]) is float
    except (ValueError, KeyError, TypeError, RecursionError):
        is_sound = False
    if not is_sound:
        raise ValueError("its quant_state is not as bitsandbytes writes it")
    return state
