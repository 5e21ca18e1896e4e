"""NaN and Inf in what is about to be saved. A loss or a metric may be NaN in a sound save; a weight may not."""

from __future__ import annotations

from argparse import Namespace
from collections import UserDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from types import SimpleNamespace
from typing import Any

from ckpt_cli.core.health.finite import damaged_among
from ckpt_cli.core.models import quantized
from ckpt_cli.core.table.checkpoint import Role, is_extra_state
from ckpt_cli.core.table.optimizer_state import is_optimizer
from ckpt_cli.live.tables import table_of_state_dict, with_values
from ckpt_cli.live.tensors import import_torch, non_finite_in


@dataclass(frozen=True)
class _Siblings:
    """The tensors that lie side by side in one dict, list, dataclass or module."""

    prefix: str
    holder: Any
    tensors: dict[str, Any]

    @property
    def is_module(self) -> bool:
        is_state_dict = not {"_metadata", "_parameters"}.isdisjoint(getattr(self.holder, "__dict__", ()))
        return is_state_dict or any(name.rpartition(".")[2] in ("weight", "bias") for name in self.tensors)

    @property
    def matrices(self) -> set[Any]:
        return {each.shape for each in self.tensors.values() if each.ndim > 1}

    @property
    def size(self) -> int:
        return sum(each.numel() for each in self.tensors.values() if each.ndim and each.is_floating_point())


def diverged_in(state: Any) -> list[str]:
    """The dotted paths of the damaged tensors of every model and optimizer in `state`."""
    torch = import_torch("save")
    found, groups, parameter = [], [], torch.nn.Parameter
    for prefix, holder, members in _holders([state] if torch.is_tensor(state) else state):
        if _has_moments(members):
            found += [prefix + name for name in diverged_moments(members["state"])]
        elif tensors := {name: each for name, each in with_values(members).items() if _has_shape(each)}:
            groups.append(_Siblings(prefix, holder, tensors))
    # Where nothing looks like a module's, the largest group is the model. An average has the model's shapes.
    largest = sorted((each for each in groups if each.size), key=lambda each: each.size)[-1:]
    models = {each.prefix: each for each in [each for each in groups if each.is_module] or largest}
    shapes = {shape for each in models.values() for shape in each.matrices}
    for group in groups:
        is_model = group.prefix in models or not shapes.isdisjoint(group.matrices)
        weights = {name: each for name, each in group.tensors.items() if is_model or isinstance(each, parameter)}
        found += [group.prefix + name for name in _damaged(weights, group.holder)] if weights else []
    return found


def diverged_moments(states: Mapping[Any, Any]) -> Iterator[str]:
    """Of an optimizer's `state`. Only NaN counts, which reaches the weights at the next step."""
    torch = import_torch("save")
    for index, state in enumerate(states.values()):
        for key, value in state.items() if isinstance(state, Mapping) else ():
            if torch.is_tensor(value) and non_finite_in(value).nan:
                yield f"state.{index}.{key}"


def _has_shape(value: Any) -> bool:
    return import_torch("save").is_tensor(value) and not value.is_nested


def _has_moments(members: Mapping[str, Any]) -> bool:
    return is_optimizer(members) and isinstance(members.get("state"), Mapping)


def _holders(state: Any) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Every container once, with its path and its members."""
    pending, seen = [("", state)], set()
    for prefix, holder in pending:
        if id(holder) not in seen and (members := _members(holder)):
            seen.add(id(holder))
            yield prefix, holder, members
            inner = members.keys() - ({"state", "param_groups"} if _has_moments(members) else set())
            pending += [
                (f"{prefix}{key}.", members[key]) for key in members if key in inner and not is_extra_state(key)
            ]


def _members(value: Any) -> dict[str, Any]:
    torch = import_torch("save")
    if isinstance(value, torch.nn.Module | torch.optim.Optimizer):
        value = value.state_dict()
    elif is_dataclass(value) and not isinstance(value, type):
        value = {each.name: getattr(value, each.name, None) for each in fields(value)}
    elif isinstance(value, Namespace | SimpleNamespace):
        value = vars(value)
    elif isinstance(value, list | tuple):
        value = {index: each for index, each in enumerate(value) if not isinstance(each, int | float | str)}
    # Other mappings are configs, such as OmegaConf's, which compute their values and may raise.
    return {str(key): each for key, each in value.items()} if isinstance(value, dict | UserDict) else {}


def _damaged(tensors: dict[str, Any], holder: Any) -> list[str]:
    entries = quantized.recognise(table_of_state_dict(tensors, "the state")).tensors
    if isinstance(holder, import_torch("save").nn.Module):
        buffers = dict(holder.named_buffers()).keys() & entries.keys()
        entries |= {name: replace(entries[name], role=Role.BUFFER) for name in buffers}
    numbers = (name for name, each in entries.items() if each.holds_numbers and not each.tied_to)
    return damaged_among({name: non_finite_in(tensors[name]) for name in numbers}, entries)
