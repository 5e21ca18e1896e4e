"""The operations that a rule may name. Each raises ValueError if the shapes do not allow it."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from math import prod
from typing import Any

from ckpt_cli.core.data.computed import Sum
from ckpt_cli.core.data.pieces import Data, InMemory
from ckpt_cli.core.data.tiles import Shape, strided
from ckpt_cli.core.dtypes import FLOAT32
from ckpt_cli.core.table import cutting
from ckpt_cli.core.table.checkpoint import Tensor

Operation = Mapping[str, Any]
"""Its `name` in `OPERATIONS`, and its arguments."""
Operands = list[list[Tensor]]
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


def converted(operands: Operands, operations: Sequence[Operation], context: Context) -> Operands:
    for operation in operations:
        operands = OPERATIONS[operation["name"]](operands, operation, context)
    return operands


def size_of(formula: str, settings: Mapping[str, Any]) -> int:
    """A size that is written as a sum of products of numbers and settings, such as `2 * intermediate_size`."""
    return sum(
        prod(int(factor) if factor.isdigit() else _setting(settings, factor, None) for factor in factors(term))
        for term in formula.split("+")
    )


def factors(formula: str) -> list[str]:
    return re.findall(r"\w+", formula)


def _setting(settings: Mapping[str, Any], key: str, section: str | None = "text_config") -> int:
    inner = settings.get(section or "")
    value = (inner if isinstance(inner, dict) else settings).get(key)
    if type(value) is not int or value < 1:
        raise ValueError(f"the config has no {key}")
    return value


def _only(operands: Operands) -> Tensor:
    if [len(each) for each in operands] != [1]:
        raise ValueError("several tensors match where one is expected")
    return operands[0][0]


def _flat(operands: Operands) -> list[Tensor]:
    return [tensor for each in operands for tensor in each]


def _apart(tensors: Sequence[Tensor]) -> Operands:
    return [[tensor] for tensor in tensors]


def _chunk(operands: Operands, operation: Operation, context: Context) -> Operands:
    tensor, dim, key = _only(operands), operation["dim"], operation.get("num_shards_attribute")
    if not key:
        return _apart(cutting.chunk(tensor, dim, len(context.targets)))
    if context.shapes is not None:
        return [cutting.split(tensor, dim, [shape[dim] for shape in context.shapes[0]])]
    return [cutting.chunk(tensor, dim, _setting(context.settings, key))]


def _concatenate(operands: Operands, operation: Operation, _: Context) -> Operands:
    return [[cutting.join(_flat(operands), operation["dim"], widen=True)]]


def _split(operands: Operands, operation: Operation, context: Context) -> Operands:
    if context.shapes is None:
        raise ValueError("transformers' operation Split takes its sizes from the model, which is not at hand")
    dim = operation["dim"]
    return _apart(cutting.split(_only(operands), dim, [shapes[0][dim] for shapes in context.shapes]))


def _split_groups(operands: Operands, operation: Operation, context: Context) -> Operands:
    sizes = [size_of(size, context.settings) for size in operation["sizes"]]
    groups = size_of(operation["groups"], context.settings)
    return _apart(cutting.split(_only(operands), operation["dim"], sizes, groups))


def _join_groups(operands: Operands, operation: Operation, context: Context) -> Operands:
    parts, dim = _flat(operands), operation["dim"]
    sizes = [size_of(size, context.settings) for size in operation["sizes"]]
    if (found := [cutting.size_along(part, dim) for part in parts]) != sizes:
        raise ValueError(f"the parts have the sizes {found}, and not {sizes}")
    return [[cutting.join(parts, dim, size_of(operation["groups"], context.settings), widen=True)]]


def _regroup(operands: Operands, operation: Operation, context: Context) -> Operands:
    parts = iter(_flat(_split_groups(operands, {**operation, "dim": 0}, context)))
    return [
        [cutting.join(list(islice(parts, count)), 0, size_of(groups, context.settings))]
        for count, groups in operation["into"]
    ]


def _ungroup(operands: Operands, operation: Operation, context: Context) -> Operands:
    sizes, parts = iter(operation["sizes"]), []
    for each, (count, groups) in zip(operands, operation["into"], strict=True):
        parts += _split_groups([each], {"dim": 0, "sizes": list(islice(sizes, count)), "groups": groups}, context)
    return _join_groups(parts, {**operation, "dim": 0}, context)


def _unbind(operands: Operands, operation: Operation, context: Context) -> Operands:
    tensor, dim = _only(operands), operation["dim"]
    if cutting.size_along(tensor, dim) != len(context.targets):
        raise ValueError(f"a stack of {tensor.shape[dim]:,} is not one of {len(context.targets):,}")
    return _apart(cutting.unstack(tensor, dim))


def _bind(operands: Operands, operation: Operation, _: Context) -> Operands:
    return [[cutting.stack(_flat(operands), operation["dim"], widen=True)]]


def _merge_module_list(operands: Operands, operation: Operation, _: Context) -> Operands:
    return [[cutting.stack(each, operation["dim"], widen=True)] for each in operands]


def _split_module_list(operands: Operands, operation: Operation, _: Context) -> Operands:
    return [cutting.unstack(_only([each]), operation["dim"]) for each in operands]


def _transpose(operands: Operands, operation: Operation, context: Context) -> Operands:
    tensor = _only(operands)
    swapped = cutting.transpose(tensor, operation["dim0"], operation["dim1"])
    if not operation.get("check_dims"):
        is_due = True
    elif context.shapes is not None and context.shapes[0][0] in (tensor.shape, swapped.shape):
        is_due = tensor.shape != context.shapes[0][0]
    else:
        axis = context.hidden_axis
        is_due = axis is not None and cutting.size_along(tensor, axis) != _setting(context.settings, "hidden_size")
    return [[swapped if is_due else tensor]]


def _interleave(operands: Operands, operation: Operation, _: Context) -> Operands:
    """transformers' Interleave parts the neighbours, and its inverse makes them."""
    return [[cutting.interleave(_only(operands), operation["dim"], inverse=not operation["inverse"])]]


def _permute_for_rope(operands: Operands, operation: Operation, context: Context) -> Operands:
    """From neighbouring rows to halves. A family lists each tensor's `heads`, since keys may have fewer."""
    patterns = context.sources if len(context.sources) == len(operands) else context.targets
    if "heads" in operation:
        counts = [heads and size_of(heads, context.settings) for heads in operation["heads"]]
    else:
        count = _setting(context.settings, "num_attention_heads", operation["subconfig_key"])
        layers = operation["permute_layer_names"] or [""]
        counts = [count if any(name in pattern for name in layers) else None for pattern in patterns]
    return [
        [cutting.interleave(_only([each]), 0, heads, inverse=not operation["inverse"])] if heads else each
        for heads, each in zip(counts, operands, strict=True)
    ]


def _add(operands: Operands, operation: Operation, _: Context) -> Operands:
    return [[plus(_only(operands), operation["amount"])]]


def plus(tensor: Tensor, amount: float) -> Tensor:
    """In fp32. The result still knows in which dtype the model held it."""
    data = Sum([tensor.data, constant(amount, tensor.numel)])
    return replace(tensor, data=data, copy=None, tied_to=None, held_as=tensor.model_dtype or tensor.stored_dtype)


def constant(value: float, numel: int) -> Data:
    return strided(InMemory(struct.pack("<f", value), FLOAT32), 0, (numel,), (0,))


def _fuse_by_modality(operands: Operands, operation: Operation, context: Context) -> Operands:
    """One list of experts holds those for text, and then those for vision."""
    stacks = [cutting.stack(each, operation["stack_dim"], widen=True) for each in operands]
    chunks = [cutting.chunk(stack, 0, len(context.targets)) for stack in stacks]
    return [[cutting.join(parts, operation["concat_dim"], widen=True)] for parts in zip(*chunks, strict=True)]


def _split_by_modality(operands: Operands, operation: Operation, context: Context) -> Operands:
    chunks = [cutting.chunk(_only([each]), operation["concat_dim"], len(context.targets)) for each in operands]
    return [
        [expert for part in parts for expert in cutting.unstack(part, operation["stack_dim"])]
        for parts in zip(*chunks, strict=True)
    ]


OPERATIONS: Mapping[str, Callable[[Operands, Operation, Context], Operands]] = {
    # Under transformers' names for them.
    "Chunk": _chunk,
    "Concatenate": _concatenate,
    "ErnieFuseAndSplitTextVisionExperts": _fuse_by_modality,
    "ErnieSplitAndDecoupleTextVisionExperts": _split_by_modality,
    "Interleave": _interleave,
    "MergeModulelist": _merge_module_list,
    "PermuteForRope": _permute_for_rope,
    "Split": _split,
    "SplitModulelist": _split_module_list,
    "Transpose": _transpose,
    # Only families use these.
    "Add": _add,
    "Bind": _bind,
    "JoinGroups": _join_groups,
    "Regroup": _regroup,
    "SplitGroups": _split_groups,
    "Unbind": _unbind,
    "Ungroup": _ungroup,
}
