"""torch's quantized tensors as plain ones and back. A file that holds them as they are cannot be checked."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from ckpt_cli.core.errors import UnsupportedError
from ckpt_cli.live.tensors import import_torch

_PER_TENSOR, _PER_CHANNEL = "ckpt: quantized per tensor", "ckpt: quantized per channel"


def holds_quantized(value: Any) -> bool:
    if isinstance(value, dict | tuple | list):
        return any(map(holds_quantized, value.values() if isinstance(value, dict) else value))
    return getattr(value, "is_quantized", None) is True


def as_plain(weights: Any) -> Any:
    """Each quantized tensor becomes a tuple: a mark, its integers, and its scales and zero points."""
    return _mapped(weights, _plain)


def as_quantized(weights: Any) -> Any:
    return _mapped(weights, _quantized)


def _plain(value: Any) -> Any:
    if getattr(value, "is_quantized", None) is not True:
        return value
    if not str(value.dtype).endswith(("int8", "int32")):
        raise UnsupportedError("dtype", f"tensors of the dtype {value.dtype} cannot be saved so that they resume")
    if "per_tensor" in str(value.qscheme()):
        return _PER_TENSOR, value.int_repr(), value.q_scale(), value.q_zero_point()
    scales, zero_points = value.q_per_channel_scales(), value.q_per_channel_zero_points()
    return _PER_CHANNEL, value.int_repr(), scales, zero_points, value.q_per_channel_axis()


def _quantized(value: Any) -> Any:
    mark = value[0] if type(value) is tuple and value and isinstance(value[0], str) else None
    torch = import_torch("Restorer")
    if mark == _PER_TENSOR:
        return torch._make_per_tensor_quantized_tensor(*value[1:])
    return torch._make_per_channel_quantized_tensor(*value[1:]) if mark == _PER_CHANNEL else value


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if (changed := change(value)) is not value:
        return changed
    if isinstance(value, dict):
        mapped = copy.copy(value)  # which keeps a state dict's `_metadata`
        for key, member in value.items():
            mapped[key] = _mapped(member, change)
        return mapped
    return type(value)(_mapped(member, change) for member in value) if type(value) in (tuple, list) else value
