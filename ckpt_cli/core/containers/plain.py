"""Nodes as JSON-like data, for showing and comparing."""

from __future__ import annotations

import re
import struct
from typing import Any

from ckpt_cli.core.containers.nodes import Global, Instance, Storage, TorchTensor
from ckpt_cli.core.dtypes import BFLOAT16
from ckpt_cli.core.io.secrets import masked, masked_text, text_in
from ckpt_cli.core.stream.engine import read_checked

_SMALL_TENSOR_NUMEL = 8
_STRUCT_CODES = {"f8": "d", "f4": "f", "f2": "e", "i8": "q", "i4": "i", "i2": "h", "i1": "b", "b1": "?"}
_STRUCT_CODES |= {"u8": "Q", "u4": "I", "u2": "H", "u1": "B"}
CUT_SHORT = "<cut short>"


def plain(value: Any, budget: int = 200_000) -> Any:
    """Dicts with text keys, lists, text, numbers and None, secrets included. At most `budget` nodes are followed."""
    ancestors: set[int] = set()

    def convert(value: Any) -> Any:
        nonlocal budget
        if value is None or isinstance(value, bool | int | float | str):
            budget -= 1
            return value
        if id(value) in ancestors:
            return "<cycle>"
        budget -= 1
        if budget < 0 or len(ancestors) > 100:
            return CUT_SHORT
        ancestors.add(id(value))
        try:
            inner = _unwrapped(value)
            if isinstance(inner, dict):
                return {_key_text(convert(key)): convert(member) for key, member in inner.items()}
            if isinstance(inner, list | tuple):
                return [convert(member) for member in inner]
            return convert(inner)
        finally:
            ancestors.remove(id(value))

    return convert(value)


def shown(value: Any) -> Any:
    """As `plain`, for a result that is printed or reported: its secrets are masked."""
    return masked(plain(value))


def _key_text(key: Any) -> str:
    return key if isinstance(key, str) else repr(key)


def _unwrapped(value: Any) -> Any:
    if isinstance(value, dict | list | tuple):
        return value
    if isinstance(value, Instance):
        return _meaning(value)
    if isinstance(value, TorchTensor):
        values = small_values(value)
        return repr(value) if values is None else values if value.shape else values[0]
    if isinstance(value, bytes):
        if (text := text_in(value)) and masked_text(text) != text:
            return text  # as digits, the secret in it would escape the mask
        return value.hex() if len(value) <= 32 else f"<{len(value)} bytes>"
    return "<storage>" if isinstance(value, Storage) else str(value)


def _meaning(node: Instance) -> Any:
    """Common library objects as the value that they stand for; others as their attributes."""
    name, args = node.class_name, node.args
    short = name.rpartition(".")[2]
    if short in ("set", "frozenset") and args and isinstance(args[0], list):
        is_sortable = len({type(member) for member in args[0]}) == 1 and isinstance(args[0][0], str | int)
        return sorted(args[0]) if is_sortable else args[0]
    if name == "_codecs.encode" and args and isinstance(args[0], str):
        return args[0].encode("latin1", "replace")
    if short == "bytearray" and len(args) == 1:
        return args[0]
    if name.startswith("pathlib") and all(isinstance(part, str) for part in args):
        return "/".join(args).replace("//", "/", 1)
    if name.startswith("numpy") and short == "scalar" and (number := _numpy_scalar(args)) is not None:
        return number
    if name.startswith("omegaconf") and (held := node.attributes.keys() & {"_content", "_val"}):
        return node.attributes[held.pop()]
    if node.assigned is not None:
        return {key if isinstance(key, str | int) else repr(key): member for key, member in node.assigned}
    if node.appended is not None:
        return node.appended
    if attributes := node.attributes:
        return attributes
    if not node.by_new and node.state is None and not name.startswith(("numpy", "torch._utils")):
        if len(args) == 1:  # an enum member, or a wrapper around one value
            return args[0] if isinstance(args[0], dict | list | tuple | str | int | float) else repr(node)
        if short == "getattr" and len(args) == 2 and isinstance(args[0], Global):
            return f"{args[0]}.{args[1] if isinstance(args[1], str) else '?'}"
    if not args or node.state is not None:
        return repr(node)
    is_simple = all(arg is None or isinstance(arg, str | int | float | Global) for arg in args)
    return f"{name}({', '.join(map(str, args))})" if is_simple else list(args)


def _numpy_scalar(args: tuple[Any, ...]) -> Any:
    if len(args) != 2 or not isinstance(args[0], Instance) or not args[0].args:
        return None
    kind, raw = args[0].args[0], args[1]
    if isinstance(raw, Instance) and raw.class_name == "_codecs.encode":
        raw = _meaning(raw)
    code = _STRUCT_CODES.get(kind) if isinstance(kind, str) else None
    if code is None or not isinstance(raw, bytes) or len(raw) != struct.calcsize(f"<{code}"):
        return None
    return struct.unpack(f"<{code}", raw)[0]


def small_values(tensor: TorchTensor) -> list[Any] | None:
    """The elements of a tensor that is small enough to show, such as a step count."""
    dtype = tensor.dtype
    if tensor.numel > _SMALL_TENSOR_NUMEL:
        return None
    if dtype is BFLOAT16:
        halves = struct.iter_unpack("2s", read_checked(tensor.data))
        return [struct.unpack("<f", b"\0\0" + half)[0] for (half,) in halves]
    code = _STRUCT_CODES.get(f"{dtype.name[0]}{dtype.itemsize}")
    return None if code is None else list(struct.unpack(f"<{tensor.numel}{code}", read_checked(tensor.data)))


def integer(value: Any) -> int | None:
    """A count, however it was saved: an int, an enum member, a numpy scalar or a tensor."""
    if isinstance(value, Instance | TorchTensor):
        value = plain(value, budget=20)
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return int(value) if isinstance(value, int) else None


def version_tuple(version: Any) -> tuple[int, ...]:
    """(0, 9, 2) for "0.9.2+abc"; empty, and so older than any, if it was not recorded."""
    match = re.match(r"(\d{1,9})\.(\d{1,9})(?:\.(\d{1,9}))?", version) if isinstance(version, str) else None
    return tuple(int(part or 0) for part in match.groups()) if match else ()
