"""The names that megatron-core saves, and from them those of a model on one rank."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ckpt_cli.core import limits
from ckpt_cli.core.containers.plain import integer
from ckpt_cli.core.errors import DamagedError
from ckpt_cli.core.io.location import COPY_AGAIN, Location
from ckpt_cli.core.layouts.megatron.records import EMBEDDING, FINAL_NORM
from ckpt_cli.core.table import cutting
from ckpt_cli.core.table.checkpoint import Tensor

OPTIMIZER = re.compile(r"(chained_\d+\.)*optimizer\.")
STACKED = re.compile(r"((?:.*\.)?(?:de|en)coder\.layers\.)(?!\d+\.)(.*)")
_LAYER = re.compile(r"decoder\.layers\.(\d{1,9})\.(.*)")
_EXPERT = re.compile(r"(.*\.experts\.)experts\.(?:(\d+)\.)?(.*)")
_HYBRID_NORM = "decoder.final_norm.weight"
_QKV = (".query", ".key", ".value")
_PARTS = (
    (re.compile(r"(.*linear_fc1\.(?:weight|bias)\d*)_[wv]"), ("_w", "_v")),
    (re.compile(r"(.*\.self_attention\.conv1d\.weight)\.(?:query|key|value)"), _QKV),
    (
        re.compile(r"(.*\.self_attention\.in_proj\.weight)\.(?:query|key|value|z|beta|alpha)"),
        (*_QKV, ".z", ".beta", ".alpha"),
    ),
)


def is_weight(name: str) -> bool:
    return not OPTIMIZER.match(name) and "_extra_state" not in name


def wrapper_of(names: Collection[str]) -> str | None:
    """What stands before the model's names, such as NeMo's `module.`. None unless they are those of a decoder."""
    wrappers = (name.removesuffix(EMBEDDING) for name in names if name.endswith(EMBEDDING) and is_weight(name))
    return next((each for each in wrappers if each + FINAL_NORM in names or each + _HYBRID_NORM in names), None)


def on_one_rank(weights: Mapping[str, Tensor], args: Mapping[Any, Any], folder: Location) -> dict[str, Tensor]:
    """Under the names of a model on one rank, layer by layer."""
    layers: dict[str, list[dict[str, Tensor]]] = {}
    order: list[Mapping[str, Tensor] | str] = []
    for name, tensor in weights.items():
        if (match := STACKED.fullmatch(name)) is None:
            order.append({name: tensor})
            continue
        rows = _rows(tensor, folder)
        order += [] if match[1] in layers else [match[1]]
        stack = layers.setdefault(match[1], [{} for _ in rows])
        counts = {len(stack), integer(args.get("num_layers")) if list(layers) == ["decoder.layers."] else None}
        if counts - {None, len(rows)} and not args.get("encoder_num_layers", 0) == len(rows) == len(stack):
            message = f"{name} is a stack of {len(rows):,} layers, which is not the number that the model has"
            raise DamagedError("mixed-saves", message, folder, COPY_AGAIN)
        for index, row in enumerate(rows):
            stack[index][f"{match[1]}{index}.{match[2]}"] = row
    tables = (table for each in order for table in (layers[each] if isinstance(each, str) else [each]))
    by_layer = _with_parts_joined({name: tensor for table in tables for name, tensor in table.items()}, folder)
    found = dict(each for item in by_layer.items() for each in _experts(*item, args, folder))
    limits.enforce(len(found), limits.TENSOR_COUNT, "its number of tensors", folder)
    return found


def _rows(tensor: Tensor, folder: Location) -> list[Tensor]:
    limits.enforce(tensor.shape[0], limits.TENSOR_COUNT, "its number of tensors", folder)
    return cutting.unstack(tensor, 0)


def _with_parts_joined(tensors: Mapping[str, Tensor], folder: Location) -> dict[str, Tensor]:
    """Some formats save the parts of a fused layer apart, so that each can be cut anew."""
    joined: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        found = next(((match[1], ends) for pattern, ends in _PARTS if (match := pattern.fullmatch(name))), None)
        if found is None:
            joined[name] = tensor
        elif found[0] not in joined:
            whole, ends = found
            try:
                joined[whole] = cutting.join([tensors[whole + end] for end in ends], 0)
            except (KeyError, ValueError):
                raise DamagedError("missing-tensor", f"has only some parts of {whole}", folder, COPY_AGAIN) from None
    return joined


def is_known_part(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern, _ in _PARTS)


def _experts(name: str, tensor: Tensor, args: Mapping[Any, Any], folder: Location) -> Iterator[tuple[str, Tensor]]:
    match = _EXPERT.fullmatch(name)
    if match is None:
        yield name, tensor
        return
    for number, each in [(int(match[2]), tensor)] if match[2] else enumerate(_rows(tensor, folder)):
        is_grouped = args.get("moe_grouped_gemm") is True
        yield f"{match[1]}{match[3]}{number}" if is_grouped else f"{match[1]}local_experts.{number}.{match[3]}", each


def as_gpt_model(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """A HybridModel counts attention and MLP as a layer each. If they take turns, it is a GPTModel by other names."""
    layers = {name: match for name in tensors if (match := _LAYER.fullmatch(name))}
    take_turns = all(int(each[1]) % 2 == each[2].startswith(("mlp.", "pre_mlp_")) for each in layers.values())
    if _HYBRID_NORM not in tensors or not take_turns:
        return tensors
    names = {name: f"decoder.layers.{int(each[1]) // 2}.{each[2]}" for name, each in layers.items()}
    names[_HYBRID_NORM] = FINAL_NORM
    return {names.get(name, name): each for name, each in tensors.items()}
