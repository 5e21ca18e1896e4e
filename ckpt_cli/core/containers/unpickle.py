"""An inert reader of pickles. It imports nothing that a pickle names, and calls nothing.

The standard unpickler is not used, even with `find_class` replaced: it allocates whatever a length or a
memo index asks for, and hashes a dictionary's keys before any hook sees them, which overflows the stack or never ends.
The speed comes from `phrases.py` instead.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator
from itertools import islice, repeat
from typing import Any

from ckpt_cli.core import limits
from ckpt_cli.core.containers.nodes import Global, Instance, Ordered, Size, TorchTensor, children
from ckpt_cli.core.containers.phrases import UNBUILT, Phrases
from ckpt_cli.core.containers.rebuild import PastLimitError, call
from ckpt_cli.core.io.location import corrupt

_U16, _I32, _U32 = (struct.Struct(code).unpack_from for code in ("<H", "<i", "<I"))
_DOUBLE = struct.Struct(">d").unpack_from
_CONTAINERS = frozenset((dict, list, tuple, Ordered, Instance))
_UNBOUNDED_KEYS = frozenset((tuple, Size, int))
_LONGEST_INTEGER_NBYTES = 1024
_LARGEST_KEY_NODES = 64
_LEAST_SIFTED_NBYTES = 1 << 18
_SIFTED_AT_ONCE_NBYTES = 1 << 20
_DEEPEST_PHRASE = limits.NESTING - 4  # its own marks are not counted
_LONG_BINGET = re.compile(rb"j(?=(...[\x00-\x0f]))", re.DOTALL)  # of an index below 2**28
_MOST_SETS = limits.PICKLE_OPERATIONS // 10  # one byte makes a set, and its node is large


def _text(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogatepass")


def _python_2_string(raw: bytes) -> str:
    """It may hold text or an array's bytes. Either way no byte is lost, so different values stay different."""
    return raw.decode("utf-8", "surrogateescape")


def _integer(raw: bytes) -> int:
    if len(raw) > _LONGEST_INTEGER_NBYTES:
        raise PastLimitError("an integer's size in bytes", _LONGEST_INTEGER_NBYTES)
    return int.from_bytes(raw, "little", signed=True)


def _byte_array(raw: bytes) -> Instance:
    return Instance(Global("builtins", "bytearray"), (raw,))


# Opcodes that are followed by a length and that many bytes: (size of the length, meaning).
_COUNTED: dict[int, tuple[int, Callable[[bytes], Any]]] = {
    0x8C: (1, _text),  # SHORT_BINUNICODE
    0x8D: (8, _text),  # BINUNICODE8
    0x55: (1, _python_2_string),  # SHORT_BINSTRING
    0x54: (4, _python_2_string),  # BINSTRING
    0x43: (1, bytes),  # SHORT_BINBYTES
    0x42: (4, bytes),  # BINBYTES
    0x8E: (8, bytes),  # BINBYTES8
    0x96: (8, _byte_array),  # BYTEARRAY8
    0x8A: (1, _integer),  # LONG1
    0x8B: (4, _integer),  # LONG4
}
# Opcodes of protocol 1 that are followed by a line of text.
_SPELLED: dict[int, Callable[[bytes], Any]] = {
    0x49: lambda line: line == b"01" if line in (b"00", b"01") else int(line),  # INT
    0x4C: lambda line: int(line.removesuffix(b"L")),  # LONG
}


class CutShortError(Exception):
    """The pickle goes on past the bytes that were given."""


def unpickle(
    data: bytes,
    path: object,
    persistent: Callable[[Any], Any] | None = None,
    start: int = 0,
    scale: int = 1,
    phrases: Phrases | None = None,
) -> tuple[Any, int]:
    """The object that the pickle at `start` describes, and the offset of its end. `scale` raises the limits."""
    machine = _Machine(data, persistent, scale * limits.PICKLE_OPERATIONS)
    try:
        value, end = machine.run(start, phrases)
        _check_shape_of_graph(value, machine.shared, scale * limits.PICKLE_EXPANSION)
    except PastLimitError as error:
        raise limits.exceeded(error.args[0], error.args[1], path) from None
    except (ValueError, TypeError, IndexError, KeyError, OverflowError, RecursionError) as error:
        if phrases is None:
            reason = str(error) if type(error) is ValueError else "its instructions do not fit together"
            raise corrupt(path, f"its pickle cannot be read: {reason}") from error
    else:
        return value, end
    # It may need something that a phrase did not build.
    return unpickle(data, path, persistent, start, scale)


def unpickle_whole(
    data: bytes,
    path: object,
    persistent: Callable[[Any], Any] | None = None,
    scale: int = 1,
    phrases: Phrases | None = None,
) -> Any:
    try:
        return unpickle(data, path, persistent, scale=scale, phrases=phrases)[0]
    except CutShortError:
        raise corrupt(path, "its pickle ends too early") from None


class _Machine:
    def __init__(self, data: bytes, persistent: Callable[[Any], Any] | None, most_operations: int) -> None:
        self.data, self.persistent, self.most_operations = data, persistent, most_operations
        self.shared: set[int] = set()
        self.sets = 0

    def run(self, position: int, phrases: Phrases | None) -> tuple[Any, int]:
        """One long loop, commonest opcodes first: a large model's pickle has millions of them."""
        data, share, end = self.data, self.shared.add, len(self.data)
        stack: list[Any] = []
        outer: list[list[Any]] = []
        memo: list[Any] = []
        fetched = _ever_fetched(data, self.most_operations)
        phrase_of = {(key.module, key.name): each for key, each in phrases(data, memo).items()} if phrases else {}
        allowed = repeat(None, self.most_operations)
        try:
            for _ in allowed:
                op = data[position]
                position += 1
                if op == 0x72 or op == 0x71 or op == 0x94:  # LONG_BINPUT, BINPUT, MEMOIZE
                    if op == 0x94:
                        index = len(memo)
                    elif op == 0x72:
                        index, position = _U32(data, position)[0], position + 4
                    else:
                        index, position = data[position], position + 1
                    if index == len(memo):
                        memo.append(stack[-1] if index < 256 or fetched is None or index in fetched else None)
                    elif index == 1 and not memo:  # Python 2 counted from 1
                        memo += (None, stack[-1])
                    else:
                        memo[index] = stack[-1]
                        phrase_of.clear()  # they remember what they fetched
                elif op == 0x68 or op == 0x6A:  # BINGET, LONG_BINGET
                    value = memo[data[position] if op == 0x68 else _U32(data, position)[0]]
                    if type(value) is Global:
                        phrase = phrase_of.get((value.module, value.name))
                        if phrase and len(outer) < _DEEPEST_PHRASE and (taken := phrase(position - 1, stack)):
                            position, further = taken[0], taken[1] - 1
                            next(islice(allowed, further, further), None)
                            continue
                    elif value is UNBUILT:
                        raise ValueError("it fetches what a phrase passed over")
                    position += 1 if op == 0x68 else 4
                    share(id(value))
                    stack.append(value)
                elif op == 0x4B:  # BININT1
                    stack.append(data[position])
                    position += 1
                elif op == 0x58:  # BINUNICODE
                    first = position + 4
                    position = first + _U32(data, position)[0]
                    if position > end:
                        raise CutShortError
                    stack.append(data[first:position].decode("utf-8", "surrogatepass"))
                elif op == 0x28:  # MARK
                    if len(outer) > limits.NESTING:
                        raise PastLimitError("the nesting of its pickle", limits.NESTING)
                    outer.append(stack)
                    stack = []
                elif op == 0x74:  # TUPLE
                    value, stack = tuple(stack), outer.pop()
                    stack.append(value)
                elif op == 0x52:  # REDUCE
                    args = _arguments(stack.pop())
                    stack[-1] = call(stack[-1], args)
                elif op == 0x4D:  # BININT2
                    stack.append(_U16(data, position)[0])
                    position += 2
                elif op == 0x86:  # TUPLE2
                    value = stack.pop()
                    stack[-1] = (stack[-1], value)
                elif op == 0x85:  # TUPLE1
                    stack[-1] = (stack[-1],)
                elif op == 0x29:  # EMPTY_TUPLE
                    stack.append(())
                elif op == 0x89 or op == 0x88:  # NEWFALSE, NEWTRUE
                    stack.append(op == 0x88)
                elif op == 0x51 and self.persistent is not None:  # BINPERSID
                    stack[-1] = self.persistent(stack[-1])
                elif op == 0x4A:  # BININT
                    stack.append(_I32(data, position)[0])
                    position += 4
                elif op == 0x7D:  # EMPTY_DICT
                    stack.append({})
                elif op == 0x5D:  # EMPTY_LIST
                    stack.append([])
                elif op == 0x4E:  # NONE
                    stack.append(None)
                elif op in (0x75, 0x65, 0x90, 0x91, 0x31):
                    marked, stack = stack, outer.pop()
                    self._use_marked(op, marked, stack)
                elif op == 0x2E:  # STOP
                    return stack.pop(), position
                else:
                    position = self._run_rare(op, position, stack)
        except (IndexError, struct.error):
            if position + 8 > end:  # no operand is longer
                raise CutShortError from None
            raise ValueError("its instructions do not fit together") from None
        raise PastLimitError("the number of instructions in its pickle", self.most_operations)

    def _use_marked(self, op: int, marked: list[Any], stack: list[Any]) -> None:
        if op == 0x75:  # SETITEMS
            _assign(stack[-1], marked)
        elif op == 0x65:  # APPENDS
            _append(stack[-1], marked)
        elif op == 0x90:  # ADDITEMS
            target = stack[-1]
            if not (type(target) is Instance and target.args and type(target.args[0]) is list):
                raise ValueError("items are added to something that is not a set")
            target.args[0].extend(marked)
        elif op == 0x91:  # FROZENSET
            stack.append(self._set("frozenset", marked))

    def _set(self, kind: str, members: list[Any]) -> Instance:
        """Sets stay nodes: their members need not be hashed, and keep their order when written back."""
        self.sets += 1
        if self.sets > _MOST_SETS:
            raise PastLimitError("the number of sets in its pickle", _MOST_SETS)
        return Instance(Global("builtins", kind), (members,))

    def _run_rare(self, op: int, position: int, stack: list[Any]) -> int:
        data = self.data
        if op in _COUNTED:
            width, meaning = _COUNTED[op]
            first = position + width
            position = first + int.from_bytes(data[position:first], "little")
            if position > len(data):
                raise CutShortError
            stack.append(meaning(data[first:position]))
        elif op == 0x47:  # BINFLOAT
            stack.append(_DOUBLE(data, position)[0])
            position += 8
        elif op == 0x73:  # SETITEM
            _assign(stack[-3], stack[-2:])
            del stack[-2:]
        elif op == 0x61:  # APPEND
            _append(stack[-2], [stack.pop()])
        elif op == 0x87:  # TUPLE3
            stack[-3:] = [(stack[-3], stack[-2], stack[-1])]
        elif op == 0x62:  # BUILD
            if type(stack[-2]) not in (Instance, Ordered, TorchTensor):
                raise ValueError("state is given to something that takes none")
            state = stack.pop()
            stack[-1].state = state
        elif op == 0x81:  # NEWOBJ
            stack[-2:] = [Instance(stack[-2], _arguments(stack[-1]), by_new=True)]
        elif op == 0x92 and type(stack[-1]) is dict:  # NEWOBJ_EX
            stack[-3:] = [Instance(stack[-3], _arguments(stack[-2]), by_new=True, kwargs=stack[-1])]
        elif op == 0x63:  # GLOBAL
            module, position = self._line(position)
            name, position = self._line(position)
            stack.append(Global(_text(module), _text(name)))
        elif op == 0x93 and type(stack[-2]) is str and type(stack[-1]) is str:  # STACK_GLOBAL
            stack[-2:] = [Global(stack[-2], stack[-1])]
        elif op in _SPELLED:
            line, position = self._line(position)
            stack.append(_SPELLED[op](line))
        elif op == 0x8F:  # EMPTY_SET
            stack.append(self._set("set", []))
        elif op == 0x30:  # POP
            stack.pop()
        elif op == 0x80:  # PROTO
            position += 1
        elif op == 0x95:  # FRAME
            position += 8
        else:
            raise ValueError(f"byte {position - 1:,} is not an instruction that can stand there")
        return position

    def _line(self, position: int) -> tuple[bytes, int]:
        end = self.data.find(b"\n", position)
        if end < 0:
            raise CutShortError
        return self.data[position:end], end + 1


def _ever_fetched(data: bytes, most: int) -> set[int] | None:
    """Every index that a LONG_BINGET could name, and some more. None if it is not worth finding out.

    A pickler memoizes everything, and most of that, such as each call's arguments, is never needed again.
    """
    if not _LEAST_SIFTED_NBYTES < len(data) <= 1 << 28 or data.count(b"j") > most:
        return None
    found: set[bytes] = set()
    for start in range(0, len(data), _SIFTED_AT_ONCE_NBYTES):
        found.update(_LONG_BINGET.findall(data, start, start + _SIFTED_AT_ONCE_NBYTES + 4))
    return {_U32(index)[0] for index in found}


def _arguments(value: Any) -> tuple[Any, ...]:
    if type(value) is not tuple:
        raise ValueError("the arguments of a call are not a tuple")
    return value


def _assign(target: Any, flat: list[Any]) -> None:
    keys, values = flat[::2], flat[1::2]
    if isinstance(target, dict):
        for key in keys:
            if type(key) in _UNBOUNDED_KEYS:
                _check_key(key)
        target.update(zip(keys, values, strict=True))
    elif type(target) is Instance:
        target.assigned = target.assigned or []
        target.assigned.extend(zip(keys, values, strict=True))
    else:
        raise ValueError("items are set on something that is not a mapping")


def _append(target: Any, values: list[Any]) -> None:
    if type(target) is Instance:
        target.appended = target.appended or []
        target = target.appended
    if type(target) is not list:
        raise ValueError("items are appended to something that is not a list")
    target.extend(values)


def _check_key(key: Any) -> None:
    """Hashing follows every shared reference again and recurses without a guard, so keys must be small."""
    pending, seen = [key], 0
    while pending:
        part, seen = pending.pop(), seen + 1
        if type(part) in (tuple, Size):
            if seen + len(pending) + len(part) > _LARGEST_KEY_NODES:
                raise PastLimitError("the size of a dictionary key", _LARGEST_KEY_NODES)
            pending.extend(part)
        elif type(part) is int and part.bit_length() > 64:  # larger ones can be made to collide
            raise PastLimitError("the number of bits in a dictionary key", 64)


def _check_shape_of_graph(root: Any, shared: set[int], most_nodes: int) -> None:
    """Bound the depth, and the size with shared references written out, so that walking it is safe."""
    measured: dict[int, tuple[int, int]] = {}

    def measure(value: Any, depth: int) -> tuple[int, int]:
        identity = id(value)
        if identity in measured:
            return measured[identity]
        if depth > limits.NESTING:
            raise PastLimitError("the nesting of its pickle", limits.NESTING)
        if identity in shared:
            measured[identity] = (1, 0)  # what a cycle back to it counts as
        members = children(value)
        size, height = 1 + len(members), 0
        for child in _nested(members):
            child_size, child_height = measure(child, depth + 1)
            size, height = size + child_size, max(height, child_height + 1)
        if size > most_nodes:
            raise PastLimitError("its pickle's size with shared references expanded", most_nodes)
        if depth + height > limits.NESTING:
            raise PastLimitError("the nesting of its pickle", limits.NESTING)
        if identity in shared:
            measured[identity] = (size, height)
        return size, height

    measure(root, 0)


def _nested(members: list[Any]) -> Iterator[Any]:
    for member in members:
        kind = type(member)
        if (kind in _CONTAINERS and (member or kind is Ordered)) or (
            kind is TorchTensor and (member.state or member.subclass)
        ):
            yield member
