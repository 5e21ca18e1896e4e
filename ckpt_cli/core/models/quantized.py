"""Finds the codes and scales of quantized layers, and their scheme, from names and shapes. Nothing is read.

Codes may be packed into a floating dtype, and scales must keep every bit.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ckpt_cli.core.dtypes import UINT8
from ckpt_cli.core.table.checkpoint import Checkpoint, Quantization, Role, Tensor
from ckpt_cli.core.table.schemes import Scheme

# bitsandbytes keeps a 4-bit weight's state under the weight's own name; quanto does the like.
_BELOW_WEIGHT = re.compile(r"(.*)\.(quant_state\.\w+|(nested_)?(absmax|quant_map)|_data|_scale|_shift)")
# As GPTQ, AWQ, HQQ, AQLM, torchao, compressed-tensors, MXFP4 and the int8 and float8 recipes name them.
_CODES = re.compile(r"q?_?weight(_packed|_qdata)?|W_q|codes|(.*_)?blocks|B")
_SCALES = re.compile(r".*(scale|zero|absmax|amax|codebook).*|SCB|biases|s|g_idx|weight_(format|shape|g_idx)")
# These go with a quantized layer, but its weight is decoded without them.
_ACCESSORY = re.compile(r"(.*_)?(input|activation|output|[qkv])_scale(_ub)?|weight_format")
_FOUR_BIT = {"quant_state.bitsandbytes__nf4": Scheme.NF4, "quant_state.bitsandbytes__fp4": Scheme.FP4}
_MXFP4_BLOCK_NBYTES = 16

_Found = tuple[str, Scheme, Mapping[str, str]]
"""The name of the codes, their scheme, and the name of each tensor that goes with them, by the end of that name."""


def recognise(checkpoint: Checkpoint) -> Checkpoint:
    """Marks codes and scales, and gives them the dtype that they were stored in."""
    tensors = checkpoint.tensors
    coded: dict[str, list[str]] = {}
    packed: set[str] = set()
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        if tensor.dtype.is_float8:
            if not _SCALES.fullmatch(leaf):
                coded.setdefault(module, []).append(name)
        elif tensor.dtype.is_floating:
            continue
        elif _CODES.fullmatch(leaf):
            coded.setdefault(module, []).append(name)
        elif leaf == "_data" or module.endswith(".quant_state"):
            packed.add(module.removesuffix(".quant_state"))
    if not coded and not packed:
        return checkpoint
    changed: dict[str, Tensor] = {}
    for codes, scheme, names in (*_beside_codes(tensors, coded), *_below_weights(tensors, packed)):
        companion = Quantization(scheme, is_codes=False)
        changed |= {name: _marked(tensors[name], companion) for name in names.values()}
        if codes in tensors:
            scales = {leaf: changed[name] for leaf, name in names.items() if not _ACCESSORY.fullmatch(leaf)}
            changed[codes] = _marked(tensors[codes], Quantization(scheme, True, scales))
    return replace(checkpoint, entries={**checkpoint.entries, **changed})


def _beside_codes(tensors: Mapping[str, Tensor], coded: Mapping[str, list[str]]) -> Iterator[_Found]:
    beside: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name in tensors:
        module, _, leaf = name.rpartition(".")
        if module in coded and _SCALES.fullmatch(leaf):
            beside[module][leaf] = name
    for module, names in beside.items():
        # A module of experts has several weights, and each scale's name begins with its own weight's.
        stems = {codes: codes.rpartition(".")[2].removesuffix("_blocks") for codes in coded[module]}
        for codes, stem in stems.items():
            others = tuple(f"{other}_" for other in stems.values() if not stem.startswith(other))
            own = {leaf: name for leaf, name in names.items() if not leaf.startswith(others)}
            scales = {leaf: tensors[name] for leaf, name in own.items() if not _ACCESSORY.fullmatch(leaf)}
            if own:
                yield codes, _scheme(codes.rpartition(".")[2], tensors[codes], scales), own


def _below_weights(tensors: Mapping[str, Tensor], packed: set[str]) -> Iterator[_Found]:
    below: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name in tensors if packed else ():
        if (match := _BELOW_WEIGHT.fullmatch(name)) and match[1] in packed:
            below[match[1]][match[2]] = name
    for weight, names in below.items():
        scheme = next((_FOUR_BIT[leaf] for leaf in names if leaf in _FOUR_BIT), Scheme.OTHER)
        yield names.pop("_data", weight), scheme, names  # quanto keeps the codes below the weight's name too


def _scheme(leaf: str, codes: Tensor, scales: Mapping[str, Tensor]) -> Scheme:
    if leaf == "qweight" and "qzeros" in scales:
        return Scheme.GPTQ_OR_AWQ
    if len(scales) != 1 or len(codes.shape) < 2:
        return Scheme.OTHER
    ((scale_leaf, scale),) = scales.items()
    if codes.dtype.is_float8 and scale_leaf in (f"{leaf}_scale_inv", f"{leaf}_scale"):
        if scale.shape in (codes.shape[:-1], (*codes.shape[:-1], 1)):
            return Scheme.FP8_CHANNEL
        return Scheme.FP8_BLOCK if len(scale.shape) > 1 else Scheme.FP8_TENSOR
    if codes.dtype.name == "int8" and scale_leaf == "SCB":
        return Scheme.INT8
    is_bytes = codes.dtype is scale.dtype is UINT8
    is_blocks = leaf.endswith("_blocks") and codes.shape[3:] == (_MXFP4_BLOCK_NBYTES,)
    return Scheme.MXFP4 if is_bytes and is_blocks and scale_leaf.endswith("_scales") else Scheme.OTHER


def _marked(tensor: Tensor, quantization: Quantization) -> Tensor:
    if tensor.role is Role.TRAINABLE:  # a scale that was trained is a weight like any other
        return tensor
    return replace(tensor, data=tensor.data.uncast, quantization=quantization)
