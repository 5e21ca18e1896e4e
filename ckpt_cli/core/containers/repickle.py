"""Writes nodes back as a pickle, in the spellings that `torch.load(weights_only=True)` accepts."""

from __future__ import annotations

import pickle
import struct
from collections.abc import Callable
from typing import Any

from ckpt_cli.core.containers.nodes import Global, Instance, Ordered, Size, Storage, TorchTensor
from ckpt_cli.core.errors import UnsupportedError

_ORDERED_DICT = Global("collections", "OrderedDict")
_PROTOCOL_2 = pickle.PROTO + b"\x02"
_BATCH = 1000
_MOST_SPELLINGS = 4096
_REBUILD_TENSOR = Global("torch._utils", "_rebuild_tensor_v2")
_NO_HOOKS = object()  # an empty OrderedDict for each tensor, which nothing refers to again


def repickle(value: Any) -> tuple[bytearray, list[Storage]]:
    """The pickle, and the storages that it refers to; each one's key is its index."""
    writer = _PickleEncoder()
    try:
        writer.write(value)
    except RecursionError:
        raise UnsupportedError("limit", "an object is nested too deeply to be written back") from None
    writer.out += pickle.STOP
    return writer.out, list(writer.storages)


class _PickleEncoder:
    def __init__(self) -> None:
        self.out = bytearray(_PROTOCOL_2)
        self.storages: dict[Storage, int] = {}
        self._memo: dict[object, int] = {}
        self._remembered: list[Any] = []  # so that no id is used twice
        self._spellings: dict[object, bytes] = {}

    def write(self, value: Any) -> None:
        kind = type(value)
        if value is None or kind is bool:
            self.out += {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}[value]
        elif kind is int:
            self._integer(value)
        elif kind is float:
            self.out += pickle.BINFLOAT + struct.pack(">d", value)
        elif kind is Storage:
            self._storage(value)
        elif value is _NO_HOOKS:
            self._call(_ORDERED_DICT, ())
        elif not self._recall(value):
            self._object(value)

    def _object(self, value: Any) -> None:
        kind = type(value)
        if kind is str:
            self._text(value)
            self._remember(value)
        elif kind is tuple:
            self._tuple(value)
        elif kind is list:
            self.out += pickle.EMPTY_LIST
            self._remember(value)
            self._batches(value, 1, pickle.APPENDS)
        elif kind is dict or kind is Ordered:
            self._mapping(value)
        elif kind is Global:
            self._global(value)
        elif kind is Instance:
            self._instance(value)
        else:
            if kind is Size:
                self._again(value, lambda: self._call(*_as_call(value)))
            elif kind is TorchTensor and not (value.is_parameter or value.storage.untyped) and value.subclass is None:
                self._plain_tensor(value)
            else:
                self._call(*_as_call(value))
            self._remember(value)

    def _again(self, key: object, write: Callable[[], None]) -> None:
        """`write` gives the same bytes for equal keys, once all that it names is in the memo."""
        if (spelled := self._spellings.get(key)) is not None:
            self.out += spelled
            return
        start, count = len(self.out), len(self._remembered)
        write()
        if len(self._remembered) == count and len(self._spellings) < _MOST_SPELLINGS:
            self._spellings[key] = bytes(self.out[start:])

    def _plain_tensor(self, tensor: TorchTensor) -> None:
        """The call that `_as_call` gives, in parts that many tensors have in common."""

        def begin() -> None:
            self.write(_REBUILD_TENSOR)
            self.out += pickle.MARK

        def end() -> None:
            for member in (tensor.shape, tensor.strides, tensor.requires_grad, _NO_HOOKS):
                self.write(member)
            self.out += pickle.TUPLE + pickle.REDUCE

        self._again("tensor", begin)
        self._storage(tensor.storage)
        self.write(tensor.offset)
        self._again((tensor.shape, tensor.strides, tensor.requires_grad, type(tensor.shape)), end)

    def _text(self, value: str) -> None:
        encoded = value.encode("utf-8", "surrogatepass")
        self.out += pickle.BINUNICODE + struct.pack("<I", len(encoded)) + encoded

    def _recall(self, value: Any) -> bool:
        index = self._memo.get(_identity(value))
        if index is not None:
            self.out += pickle.BINGET + bytes([index]) if index < 256 else pickle.LONG_BINGET + struct.pack("<I", index)
        return index is not None

    def _remember(self, value: Any) -> None:
        index = self._memo[_identity(value)] = len(self._remembered)
        self._remembered.append(value)
        self.out += pickle.BINPUT + bytes([index]) if index < 256 else pickle.LONG_BINPUT + struct.pack("<I", index)

    def _integer(self, value: int) -> None:
        if 0 <= value < 256:
            self.out += pickle.BININT1 + bytes([value])
        elif -(2**31) <= value < 2**31:
            self.out += pickle.BININT + struct.pack("<i", value)
        else:
            raw = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
            is_short = len(raw) < 256
            self.out += pickle.LONG1 + bytes([len(raw)]) if is_short else pickle.LONG4 + struct.pack("<I", len(raw))
            self.out += raw

    def _tuple(self, value: tuple[Any, ...]) -> None:
        """Tuples are not memoised: nothing can tell a shared one from its copy."""
        if not value:
            self.out += pickle.EMPTY_TUPLE
            return
        self.out += pickle.MARK
        for member in value:
            self.write(member)
        self.out += pickle.TUPLE

    def _batches(self, flat: list[Any], width: int, opcode: bytes) -> None:
        for start in range(0, len(flat), _BATCH * width):
            self.out += pickle.MARK
            for member in flat[start : start + _BATCH * width]:
                self.write(member)
            self.out += opcode

    def _mapping(self, value: dict[Any, Any]) -> None:
        if type(value) is Ordered:
            self._call(_ORDERED_DICT, ())
        else:
            self.out += pickle.EMPTY_DICT
        self._remember(value)
        self._batches([part for pair in value.items() for part in pair], 2, pickle.SETITEMS)
        self._state(getattr(value, "state", None))

    def _state(self, state: Any) -> None:
        if state is not None:
            self.write(state)
            self.out += pickle.BUILD

    def _global(self, value: Global) -> None:
        outer, _, attribute = value.name.rpartition(".")
        if outer:  # a nested class, spelled as protocol 2 spells it
            self._call(Global("builtins", "getattr"), (Global(value.module, outer), attribute))
        elif "\n" in value.module + value.name:
            self.write(value.module)
            self.write(value.name)
            self.out += pickle.STACK_GLOBAL
        else:
            self.out += pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode("utf-8", "surrogatepass")
        self._remember(value)

    def _call(self, maker: Any, args: tuple[Any, ...]) -> None:
        self.write(maker)
        self._tuple(args)
        self.out += pickle.REDUCE

    def _instance(self, value: Instance) -> None:
        self.write(value.maker)
        self._tuple(value.args)
        if value.kwargs is not None:
            self.write(value.kwargs)
            self.out += pickle.NEWOBJ_EX
        else:
            self.out += pickle.NEWOBJ if value.by_new else pickle.REDUCE
        if _identity(value) in self._memo:  # its own arguments led back to it, and made it first
            self.out += pickle.POP
            self._recall(value)
            return
        self._remember(value)
        self._batches(value.appended or [], 1, pickle.APPENDS)
        self._batches([part for pair in value.assigned or [] for part in pair], 2, pickle.SETITEMS)
        self._state(value.state)

    def _storage(self, storage: Storage) -> None:
        data = storage.data
        name = None if storage.untyped else data.dtype.storage_class

        def begin() -> None:
            self.out += pickle.MARK
            self.write("storage")
            self.write(Global("torch", name) if name else Global("torch.storage", "UntypedStorage"))

        self._again(("storage", name), begin)
        self._text(str(self.storages.setdefault(storage, len(self.storages))))
        self._again("cpu", lambda: self.write("cpu"))
        self.write(data.numel if name else data.nbytes)
        self.out += pickle.TUPLE + pickle.BINPERSID


def _identity(value: Any) -> object:
    """These hash by value, or by identity already. An id would be one more object for each."""
    return value if type(value) in (str, Global, TorchTensor, Instance) else id(value)


def _as_call(value: Any) -> tuple[Global, tuple[Any, ...]]:
    if type(value) is Size:
        return Global("torch", "Size"), (tuple(value),)
    if type(value) is bytes:
        return Global("_codecs", "encode"), (value.decode("latin1"), "latin1")
    if type(value) is not TorchTensor:
        raise TypeError(f"a {type(value).__name__} is not a node")
    if value.is_parameter:
        plain = TorchTensor(value.storage, value.offset, value.shape, value.strides, value.typed)
        if value.state is None:
            return Global("torch._utils", "_rebuild_parameter"), (plain, value.requires_grad, _NO_HOOKS)
        args = (plain, value.requires_grad, _NO_HOOKS, value.state)
        return Global("torch._utils", "_rebuild_parameter_with_state"), args
    maker = _REBUILD_TENSOR
    view: tuple[Any, ...] = (value.storage, value.offset, value.shape, value.strides, value.requires_grad)
    view += (_NO_HOOKS,)
    if value.storage.untyped:
        maker, view = Global("torch._utils", "_rebuild_tensor_v3"), (*view, Global("torch", value.dtype.name))
    if value.subclass is None:
        return maker, view
    return Global("torch._tensor", "_rebuild_from_type_v2"), (maker, value.subclass, view, value.state)
