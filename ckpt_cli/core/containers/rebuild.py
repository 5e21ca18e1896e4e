"""The few pickled calls whose meaning we know, turned into nodes by our own code."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any

from ckpt_cli.core import dtypes, limits
from ckpt_cli.core.containers.nodes import Global, Instance, Ordered, Size, Storage, TorchTensor
from ckpt_cli.core.data.pieces import Data, Piece
from ckpt_cli.core.data.tiles import Shape, reach


class PastLimitError(Exception):
    """Raised with (what, limit) by code that does not know which file it is reading."""


def call(maker: Any, args: tuple[Any, ...]) -> Any:
    """What `maker(*args)` stands for. Raises ValueError or TypeError if the arguments are impossible."""
    if type(maker) is Global:
        rebuild = _KNOWN.get((maker.module, maker.name))
        if rebuild is not None and (node := rebuild(*args)) is not None:
            return node
    return Instance(maker, args)


def dtype_named(value: Any) -> dtypes.DType | None:
    return dtypes.BY_NAME.get(value.name) if type(value) is Global and value.module == "torch" else None


def as_shape(value: Any) -> Shape:
    if not isinstance(value, tuple | list):
        raise ValueError("a shape is not a sequence")
    if len(value) > limits.DIMENSIONS:
        raise PastLimitError("a tensor's number of dimensions", limits.DIMENSIONS)
    for size in value:
        if type(size) is not int or not 0 <= size < 2**63:
            raise ValueError("a shape holds something other than sizes")
    return _shared(tuple(value))


@lru_cache(1024)
def _shared(shape: Shape) -> Shape:
    """A model has few shapes, and may have 100,000 tensors."""
    return shape


def _view(storage: Storage, typed: Data, offset: Any, size: Any, stride: Any, grad: Any) -> TorchTensor:
    return checked_view(storage, typed, offset, as_shape(size), as_shape(stride), bool(grad))


def checked_view(storage: Storage, typed: Data, offset: Any, shape: Shape, strides: Shape, grad: bool) -> TorchTensor:
    if type(offset) is not int or offset < 0 or len(shape) != len(strides):
        raise ValueError("a tensor's offset, shape and strides do not fit together")
    needed = reach(shape, strides)
    if needed and offset + needed > typed.numel:
        raise ValueError(f"a tensor needs {offset + needed:,} elements of a storage that has {typed.numel:,}")
    if prod(shape) > max(needed, limits.BROADCAST_NUMEL):
        raise PastLimitError("the size of a broadcast tensor", limits.BROADCAST_NUMEL)
    return TorchTensor(storage, offset, shape, strides, typed, grad)


def _is_lazily_negated(metadata: Any) -> bool:
    """torch's `neg` and `conj` bits: the stored bytes are then not the values."""
    return isinstance(metadata, dict) and any(metadata.values())


def _tensor(
    storage: Any, offset: Any, size: Any, stride: Any, grad: Any = False, _: Any = None, metadata: Any = None
) -> TorchTensor | None:
    if type(storage) is not Storage or _is_lazily_negated(metadata):
        return None
    return _view(storage, storage.data, offset, size, stride, grad)


def _untyped_tensor(
    storage: Any, offset: Any, size: Any, stride: Any, grad: Any, _: Any, named: Any, metadata: Any = None
) -> TorchTensor | None:
    dtype = dtype_named(named)
    if type(storage) is not Storage or dtype is None or _is_lazily_negated(metadata):
        return None
    raw = storage.data
    if not isinstance(raw, Piece):
        return None
    typed = Piece(raw.blob, raw.offset, dtype, raw.nbytes // dtype.itemsize)
    return _view(storage, typed, offset, size, stride, grad)


def _parameter(tensor: Any, grad: Any, _: Any, state: Any = None) -> TorchTensor | None:
    if type(tensor) is not TorchTensor:
        return None
    return replace(tensor, requires_grad=bool(grad), is_parameter=True, state=state)


def _with_attributes(maker: Any, subclass: Any, args: Any, state: Any) -> TorchTensor | None:
    if type(maker) is not Global or not maker.name.startswith("_rebuild_tensor") or type(args) is not tuple:
        return None
    tensor = call(maker, args)
    return replace(tensor, subclass=subclass, state=state) if type(tensor) is TorchTensor else None


def _ordered(*args: Any) -> Ordered | None:
    if not args:
        return Ordered()
    # Python 2 passed the items as an argument.
    pairs = args[0]
    is_plain = type(pairs) is list and all(type(pair) is list and type(pair[0]) is str for pair in pairs)
    return Ordered(pairs) if is_plain else None


def _size(sizes: Any = ()) -> Size | None:
    is_plain = type(sizes) is tuple and len(sizes) <= limits.DIMENSIONS
    return Size(sizes) if is_plain and all(type(size) is int for size in sizes) else None


_KNOWN: dict[tuple[str, str], Callable[..., Any]] = {
    ("collections", "OrderedDict"): _ordered,
    ("torch", "Size"): _size,
    ("torch._tensor", "_rebuild_from_type_v2"): _with_attributes,
    ("torch._tensor", "_rebuild_from_type"): _with_attributes,
    ("torch._utils", "_rebuild_parameter"): _parameter,
    ("torch._utils", "_rebuild_parameter_with_state"): _parameter,
    ("torch._utils", "_rebuild_tensor"): _tensor,
    ("torch._utils", "_rebuild_tensor_v2"): _tensor,
    ("torch._utils", "_rebuild_tensor_v3"): _untyped_tensor,
}
