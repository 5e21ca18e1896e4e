"""An optimizer's state among whatever else training code saved."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import islice
from typing import Any

from ckpt_cli.core.containers.nodes import TorchTensor, descendants
from ckpt_cli.core.containers.plain import integer, plain
from ckpt_cli.core.table.optimizer_state import is_named_as_optimizer, is_only_optimizer, is_optimizer

_SETTINGS = ("hyper_parameters", "args", "config")
_DEEPEST = 4
_MOST_COUNTERS = 16


def holds_optimizer(state: Mapping[Any, Any]) -> bool:
    """An optimizer that is not in torch's form counts if it is named as one and holds tensors, unlike its settings."""
    nodes = descendants({key: value for key, value in state.items() if key not in _SETTINGS})
    holders = [node for node in nodes if isinstance(node, dict)]
    if any(map(is_optimizer, holders)):
        return True
    named = [value for holder in holders for key, value in holder.items() if is_named_as_optimizer(key)]
    containers = [value for value in named if isinstance(value, dict | list | tuple)]
    return any(isinstance(node, TorchTensor) for node in descendants(containers))


def step_counts(root: Any) -> list[int | None]:
    """For each optimizer, the highest of a few parameters' counts, since one without a gradient is not counted."""
    counts = []
    for optimizer in filter(is_optimizer, descendants(root)):
        holders = (node for node in descendants(optimizer) if isinstance(node, dict))
        counters = (each for holder in holders for key, each in holder.items() if str(key).rpartition(".")[2] == "step")
        counts.append(max(filter(None, map(integer, islice(counters, _MOST_COUNTERS))), default=None))
    return counts


def learning_rates(optimizer: Any) -> list[Any]:
    groups = optimizer.get("param_groups") if isinstance(optimizer, dict) else None
    return [plain(each.get("lr")) for each in groups if isinstance(each, dict)] if isinstance(groups, list) else []


def without_optimizers(value: Any, depth: int = _DEEPEST) -> Any:
    """The same object if it holds none. Only torch's own form goes: a wrapper may keep averaged weights beside it."""
    if not depth or not isinstance(value, dict | list):
        return value
    members = dict(value.items() if isinstance(value, dict) else enumerate(value))
    rest = {key: without_optimizers(each, depth - 1) for key, each in members.items() if not is_only_optimizer(each)}
    # Lightning would resume from an empty list of optimizers without a word.
    rest = {key: each for key, each in rest.items() if each is members[key] or each}
    if len(rest) == len(members) and all(rest[key] is members[key] for key in rest):
        return value
    return rest if isinstance(value, dict) else list(rest.values())
