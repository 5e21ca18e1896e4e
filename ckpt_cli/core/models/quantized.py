"""Quantized layers. Their codes may be packed into a floating dtype, and their scales must keep every bit."""

from __future__ import annotations

import re
from dataclasses import replace

from ckpt_cli.core.table.checkpoint import Checkpoint, Quantization, Role, Tensor

# bitsandbytes keeps a 4-bit weight's state under the weight's own name; quanto does the like.
_BELOW_WEIGHT = re.compile(r"(.*)\.(quant_state\.\w+|(nested_)?(absmax|quant_map)|_data|_scale|_shift)")
# As GPTQ, AWQ, HQQ, AQLM, torchao, compressed-tensors, MXFP4 and the int8 and float8 recipes name them.
_CODES = re.compile(r"q?_?weight(_packed|_qdata)?|W_q|codes|.*_blocks|B")
_SCALES = re.compile(r".*(scale|zero|absmax|amax|codebook).*|SCB|biases|s")


def recognise(checkpoint: Checkpoint) -> Checkpoint:
    """Marks codes and scales, and gives them the dtype that they were stored in."""
    tensors = checkpoint.tensors
    coded: dict[str, list[str]] = {}
    packed: set[str] = set()
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        if tensor.dtype.name.startswith("float8") or (not tensor.dtype.is_floating and _CODES.fullmatch(leaf)):
            coded.setdefault(module, []).append(name)
        elif not tensor.dtype.is_floating and (leaf == "_data" or module.endswith(".quant_state")):
            packed.add(module.removesuffix(".quant_state"))
    if not coded and not packed:
        return checkpoint
    scales: dict[str, dict[str, str]] = {name: {} for name in packed}
    for name in tensors:
        module, _, leaf = name.rpartition(".")
        if (below := _BELOW_WEIGHT.fullmatch(name)) and below[1] in packed:
            scales[below[1]][below[2]] = name
        elif module in coded and _SCALES.fullmatch(leaf):
            for codes in coded[module]:
                scales.setdefault(codes, {})[leaf] = name
    marks = {name: Quantization(is_codes=False) for names in scales.values() for name in names.values()}
    for weight, names in scales.items():
        codes = names.pop("_data", weight)  # quanto keeps the codes below the weight's name too
        marks[codes] = Quantization(True, {leaf: tensors[name].data.uncast for leaf, name in names.items()})
    changed = {name: _marked(tensors[name], mark) for name, mark in marks.items() if name in tensors}
    return replace(checkpoint, entries={**checkpoint.entries, **changed})


def _marked(tensor: Tensor, quantization: Quantization) -> Tensor:
    if tensor.role is Role.TRAINABLE:  # a scale that was trained is a weight like any other
        return tensor
    return replace(tensor, data=tensor.data.uncast, quantization=quantization)
