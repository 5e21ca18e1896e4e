"""Compares entries that are not tensors, node by node."""

from __future__ import annotations

from typing import Any

from ckpt_cli.core.containers.nodes import Instance, Storage, TorchTensor, children
from ckpt_cli.core.containers.plain import plain
from ckpt_cli.core.data.pieces import Data

_SETS = ("set", "frozenset")


def data_to_compare(a: Any, b: Any) -> list[tuple[Data, Data]] | None:
    """None if the two differ in anything but the elements of their tensors; else those tensors, in pairs."""
    pairs = []
    pending, seen = [(a, b)], {}
    while pending:
        one, other = pending.pop()
        if (id(one), id(other)) in seen:
            continue
        seen[id(one), id(other)] = (one, other)  # kept alive, so that no id is used twice
        if isinstance(one, dict) and isinstance(other, dict):
            keyed = [{repr(plain(key)): value for key, value in side.items()} for side in (one, other)]
            if keyed[0].keys() != keyed[1].keys() or len(one) != len(other):
                return None
            is_distinct = len(keyed[0]) == len(one)
            pending += (
                [(value, keyed[1][key]) for key, value in keyed[0].items()]
                if is_distinct
                else zip(one.items(), other.items(), strict=True)
            )
        elif type(one) is not type(other):
            return None
        elif isinstance(one, TorchTensor | Storage):
            if _outline(one) != _outline(other):
                return None
            pairs.append((one.data, other.data))
        elif _is_set(one) and _is_set(other):  # the order of its members changes from run to run
            pending.append((_members(one), _members(other)))
        elif isinstance(one, list | tuple | Instance):
            if len(children(one)) != len(children(other)):
                return None
            pending += zip(children(one), children(other), strict=True)
        elif one != other and not (one != one and other != other):
            return None
    return pairs


def _outline(node: TorchTensor | Storage) -> tuple[object, ...]:
    return node.data.dtype, node.data.numel, getattr(node, "shape", None)


def _is_set(node: Any) -> bool:
    is_named_so = isinstance(node, Instance) and node.class_name.rpartition(".")[2] in _SETS
    return is_named_so and len(node.args) == 1 and isinstance(node.args[0], list | tuple)


def _members(node: Instance) -> list[Any]:
    return sorted(node.args[0], key=lambda member: repr(plain(member)))
