"""What a pickle holds, as inert data. No node imports or calls anything; all can be written back."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.data.tiles import Shape, row_major_strides, strided
from ckpt_cli.core.dtypes import DType


@dataclass(frozen=True, slots=True)
class Global:
    """A class or function that a pickle names."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False, repr=False, slots=True)
class Instance:
    """An object that unpickling would have made by calling `maker`."""

    maker: Any
    args: tuple[Any, ...] = ()
    by_new: bool = False  # through `maker.__new__`, as for ordinary classes
    kwargs: dict[Any, Any] | None = None
    state: Any = None
    appended: list[Any] | None = None
    assigned: list[tuple[Any, Any]] | None = None

    @property
    def class_name(self) -> str:
        maker = self.maker
        if isinstance(maker, Global) and maker.name == "_reconstructor" and self.args:
            maker = self.args[0]
        return str(maker) if isinstance(maker, Global) else "object"

    @property
    def attributes(self) -> dict[Any, Any]:
        """Its `__dict__` and slots, where its state has the usual form."""
        parts = self.state if type(self.state) is tuple and len(self.state) == 2 else (self.state,)
        return {key: value for part in parts if isinstance(part, dict) for key, value in part.items()}

    def __repr__(self) -> str:
        return f"<{self.class_name}>"


class Ordered(dict[Any, Any]):
    """A `collections.OrderedDict`. A state dict's `_metadata` is in `state`."""

    __slots__ = ("state",)

    def __init__(self, *args: Any, state: Any = None) -> None:
        super().__init__(*args)
        self.state = state


class Size(tuple[int, ...]):
    """A `torch.Size`."""

    __slots__ = ()


@dataclass(eq=False, repr=False, slots=True)
class Storage:
    """A torch storage. Tensors that hold the same object share their memory."""

    data: Data
    key: str = ""
    untyped: bool = False


@dataclass(eq=False, repr=False, slots=True)
class TorchTensor:
    """A view of a storage. `offset` and `strides` count elements."""

    storage: Storage
    offset: int
    shape: Shape
    strides: Shape
    typed: Data  # the storage as this tensor's dtype, which differs only for untyped storages
    requires_grad: bool = False
    is_parameter: bool = False
    subclass: Any = None
    state: Any = None  # its Python attributes

    @classmethod
    def of(cls, data: Data, shape: Shape | None = None) -> TorchTensor:
        """A contiguous tensor with a storage of its own."""
        shape = (data.numel,) if shape is None else tuple(shape)
        assert prod(shape) == data.numel, (shape, data.numel)
        storage = Storage(data, untyped=data.dtype.storage_class is None)
        return cls(storage, 0, shape, row_major_strides(shape), data)

    @property
    def dtype(self) -> DType:
        return self.typed.dtype

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def data(self) -> Data:
        return strided(self.typed, self.offset, self.shape, self.strides)

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for two tensors that are the same view of the same memory."""
        return id(self.storage), self.dtype, self.offset, self.shape, self.strides

    def __repr__(self) -> str:
        return f"<tensor {self.dtype} {list(self.shape)}>"


def children(value: Any) -> list[Any]:
    """Everything that `value` refers to directly."""
    if isinstance(value, dict):
        return [*value, *value.values(), getattr(value, "state", None)]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Instance):
        return [value.maker, value.args, value.kwargs, value.appended, value.assigned, value.state]
    if isinstance(value, TorchTensor):
        return [value.subclass, value.state]
    return []


def descendants(root: Any) -> Iterator[Any]:
    """`root` and all that it leads to, each once, even through a cycle."""
    pending, seen = [root], set()
    while pending:
        node = pending.pop()
        if id(node) not in seen:
            seen.add(id(node))
            yield node
            pending += children(node)
