"""Counts that are worked out from a table."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

from ckpt_cli.core.checkpoint import Checkpoint
from ckpt_cli.core.containers.plain import plain

TIED = "tied"


@dataclass(frozen=True)
class Count:
    tensors: int
    elements: int


@dataclass(frozen=True)
class Group:
    count: Count
    settings: dict[str, Any]


def counts_by_role(checkpoint: Checkpoint) -> dict[str, Count]:
    """A tied tensor counts under its role once, and under "tied" for each further name."""
    tensors: Counter[str] = Counter()
    elements: Counter[str] = Counter()
    for tensor in checkpoint.tensors.values():
        role = TIED if tensor.tied_to else tensor.role.value
        tensors[role] += 1
        elements[role] += tensor.numel
    roles = ("trainable", "frozen", "unknown", "buffer", "extra_state", TIED)
    return {role: Count(tensors[role], elements[role]) for role in roles}


def parameter_groups(checkpoint: Checkpoint) -> list[Group]:
    tensors: Counter[int] = Counter()
    elements: Counter[int] = Counter()
    for tensor in checkpoint.tensors.values():
        if tensor.group is not None and not tensor.tied_to:
            tensors[tensor.group] += 1
            elements[tensor.group] += tensor.numel
    saved = checkpoint.training.groups if checkpoint.training else ()
    return [
        Group(Count(tensors[index], elements[index]), plain(saved[index]) if index < len(saved) else {})
        for index in range(max(len(saved), max(tensors, default=-1) + 1))
    ]


def state_names(checkpoint: Checkpoint) -> list[str]:
    return list(dict.fromkeys(str(key) for tensor in checkpoint.tensors.values() for key in tensor.states))
