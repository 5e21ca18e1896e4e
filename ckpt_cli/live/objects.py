"""Between inert nodes and Python objects. Code that a pickle names is run only if the caller trusts it."""

from __future__ import annotations

import io
import pickle
from collections import OrderedDict
from collections.abc import Callable
from math import prod
from typing import Any

from ckpt_cli.core import dtypes
from ckpt_cli.core.containers.nodes import Global, Instance, Ordered, Size, TorchTensor
from ckpt_cli.core.containers.plain import plain
from ckpt_cli.core.containers.rebuild import as_shape, dtype_named
from ckpt_cli.core.containers.repickle import repickle
from ckpt_cli.core.containers.unpickle import unpickle_whole
from ckpt_cli.core.data.pieces import InMemory
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.stream.engine import Stream
from ckpt_cli.live.tensors import bytes_of, dtype_of, import_torch, read_tensor
from ckpt_cli.live.usage import require_flags

_BUILTINS: dict[str, Callable[..., Any]] = {"set": set, "frozenset": frozenset, "complex": complex, "slice": slice}


def object_to_tensor(value: Any) -> Any:
    """`value`, pickled into a uint8 tensor: extra state that safetensors can hold."""
    torch = import_torch("object_to_tensor")
    return torch.frombuffer(bytearray(_pickled(value)), dtype=torch.uint8)


def tensor_to_object(tensor: Any, *, trusted: bool = False) -> Any:
    """What `object_to_tensor` was given. Without `trusted`, instances of classes come back as inert records."""
    require_flags(trusted=trusted)
    if dtype_of(tensor) is not dtypes.UINT8:
        hint = "Give a tensor from `object_to_tensor`, and do not cast it."
        raise CkptError("usage", f"expected a uint8 tensor, found {dtype_of(tensor)}", hint=hint)
    with Stream() as stream:
        return revive(_unpickled(bytes(bytes_of(tensor))), stream, trusted)


def to_nodes(value: Any) -> Any:
    if holds_inert(value):
        hint = "Leave that extra state out with --exclude, or write the output without --post-process."
        raise CkptError("inert", "extra state with objects in it cannot be written after a post-process", hint=hint)
    return _unpickled(_pickled(value))


def _pickled(value: Any) -> bytes:
    """An ordinary pickle, except that tensors are kept as bytes: torch would nest a second pickle for each."""
    torch = import_torch("Pickling an object")

    class Pickler(pickle.Pickler):
        def persistent_id(self, each: Any) -> Any:
            if isinstance(each, torch.Tensor):
                return dtype_of(each).name, tuple(each.shape), bytes(bytes_of(each))
            return None

    out = io.BytesIO()
    Pickler(out, protocol=4).dump(value)
    return out.getvalue()


def _unpickled(pickled: bytes) -> Any:
    def tensor_of(reference: Any) -> TorchTensor:
        name, sizes, raw = reference
        dtype, shape = dtypes.BY_NAME[name], as_shape(sizes)
        if type(raw) is not bytes or len(raw) != prod(shape) * dtype.itemsize:
            raise ValueError("a tensor's shape does not match its bytes")
        return TorchTensor.of(InMemory(raw, dtype), shape)

    return unpickle_whole(pickled, "the tensor", tensor_of)


def revive(node: Any, stream: Stream, trusted: bool) -> Any:
    """Containers, numbers, text and tensors become real. With `trusted`, so does everything else."""
    return _unpickle_for_real(node, stream) if trusted else _Reviver(stream).revive(node)


def _unpickle_for_real(node: Any, stream: Stream) -> Any:
    torch = import_torch("Loading objects")
    pickled, storages = repickle(node)
    made: dict[str, Any] = {}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Any:
            key = reference[2]
            if key not in made:
                data = storages[int(key)].data
                flat = read_tensor(stream, data, (data.numel,))
                made[key] = torch.TypedStorage(wrap_storage=flat.untyped_storage(), dtype=flat.dtype, _internal=True)
            return made[key]

    return Unpickler(io.BytesIO(pickled)).load()


class _Reviver:
    def __init__(self, stream: Stream) -> None:
        self._stream, self._torch = stream, import_torch("Loading objects")
        self._made: dict[int, Any] = {}

    def revive(self, node: Any) -> Any:
        if id(node) in self._made:
            return self._made[id(node)]
        if isinstance(node, dict):
            mapping = self._made[id(node)] = OrderedDict() if isinstance(node, Ordered) else {}
            mapping.update((self.revive(key), self.revive(value)) for key, value in node.items())
            state = getattr(node, "state", None)
            if isinstance(state, dict) and "_metadata" in state:
                vars(mapping)["_metadata"] = self.revive(state["_metadata"])
            return mapping
        if isinstance(node, list):
            members = self._made[id(node)] = []
            members.extend(map(self.revive, node))
            return members
        if isinstance(node, tuple):
            return self._torch.Size(node) if isinstance(node, Size) else tuple(map(self.revive, node))
        if isinstance(node, TorchTensor):
            self._made[id(node)] = read_tensor(self._stream, node.data, node.shape)
        elif isinstance(node, Instance):
            self._made[id(node)] = node  # what a cycle through it finds
            self._made[id(node)] = self._harmless(node)
        elif dtype_named(node) is not None:
            return getattr(self._torch, node.name, node)
        return self._made.get(id(node), node)

    def _harmless(self, node: Instance) -> Any:
        """The few library values that we can make without running anything that the pickle chose."""
        maker, args = node.maker, node.args
        if not isinstance(maker, Global) or node.state is not None:
            return node
        try:
            if maker.module in ("builtins", "__builtin__"):
                made = self.revive(args)
                if maker.name in _BUILTINS:
                    return _BUILTINS[maker.name](*made)
                if maker.name in ("bytes", "bytearray") and all(type(arg) is bytes for arg in made):
                    return (bytes if maker.name == "bytes" else bytearray)(*made)
            if str(maker) == "_codecs.encode" and args[1:] == ("latin1",) and isinstance(args[0], str):
                return args[0].encode("latin1")
            if str(maker) == "torch.device":
                return self._torch.device(*args)
        except (TypeError, ValueError, RuntimeError):
            return node
        is_scalar = maker.module.startswith("numpy") and maker.name == "scalar"
        return number if is_scalar and isinstance(number := plain(node), int | float) else node


def holds_inert(value: Any) -> bool:
    """Whether something in a revived value was left as a node."""
    pending, seen = [value], set()
    while pending:
        each = pending.pop()
        if isinstance(each, Instance | Global):
            return True
        if isinstance(each, dict | list | tuple | set | frozenset) and id(each) not in seen:
            seen.add(id(each))
            pending += [*each, *each.values()] if isinstance(each, dict) else each
    return False
