"""NaN and Inf in what is about to be saved. A loss or a metric may be NaN in a sound save; a weight may not."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

from ckpt_cli.core.checkpoint import Role, is_extra_state
from ckpt_cli.core.frameworks import quantized
from ckpt_cli.core.health.finite import damaged_among
from ckpt_cli.live.tables import table_of_state_dict, with_values
from ckpt_cli.live.tensors import import_torch, non_finite_in


def diverged_in(state: Any) -> list[str]:
    """The dotted paths of the damaged tensors of every model and optimizer in `state`."""
    return _Search().below([state] if import_torch("save").is_tensor(state) else state, "")[0]


def diverged_moments(states: Mapping[Any, Any]) -> Iterator[str]:
    """Of an optimizer's `state`. Only NaN counts, which reaches the weights at the next step."""
    torch = import_torch("save")
    for index, state in enumerate(states.values()):
        for key, value in state.items() if isinstance(state, Mapping) else ():
            if torch.is_tensor(value) and non_finite_in(value).nan:
                yield f"state.{index}.{key}"


class _Search:
    def __init__(self) -> None:
        self._torch = import_torch("save")
        self._seen: dict[int, Any] = {}

    def below(self, value: Any, prefix: str) -> tuple[list[str], bool]:
        """What is damaged, and whether `value` holds a state dict at all."""
        if id(value) in self._seen or not (members := self._members(value)):
            return [], False
        self._seen[id(value)] = value
        if "param_groups" in members and isinstance(members.get("state"), Mapping):
            return [prefix + name for name in diverged_moments(members["state"])], False
        inner = [self.below(each, f"{prefix}{key}.") for key, each in members.items() if not is_extra_state(key)]
        holds_model = any(holds for _, holds in inner)
        tensors = {key: each for key, each in with_values(members).items() if self._torch.is_tensor(each)}
        # Loose tensors beside a state dict, and scalars by themselves, are the run's records.
        is_state_dict = not holds_model and any(each.ndim and each.is_floating_point() for each in tensors.values())
        if not is_state_dict:
            tensors = {key: each for key, each in tensors.items() if self._is_weight(key, each)}
        own = [prefix + name for name in self._damaged(tensors, value)]
        is_model = is_state_dict and isinstance(value, Mapping | self._torch.nn.Module)
        return [*own, *(name for names, _ in inner for name in names)], holds_model or is_model

    def _is_weight(self, key: str, tensor: Any) -> bool:
        return isinstance(tensor, self._torch.nn.Parameter) or key.endswith(("weight", "bias"))

    def _members(self, value: Any) -> dict[str, Any]:
        if isinstance(value, self._torch.nn.Module | self._torch.optim.Optimizer):
            value = value.state_dict()
        elif is_dataclass(value) and not isinstance(value, type):
            value = {each.name: getattr(value, each.name, None) for each in fields(value)}
        elif isinstance(value, list | tuple):
            value = {index: each for index, each in enumerate(value) if not isinstance(each, int | float | str)}
        return {str(key): each for key, each in value.items()} if isinstance(value, Mapping) else {}

    def _damaged(self, tensors: dict[str, Any], holder: Any) -> list[str]:
        if not tensors:
            return []
        entries = quantized.recognise(table_of_state_dict(tensors, "the state")).tensors
        if isinstance(holder, self._torch.nn.Module):
            buffers = dict(holder.named_buffers()).keys() & entries.keys()
            entries |= {name: replace(entries[name], role=Role.BUFFER) for name in buffers}
        numbers = (name for name, each in entries.items() if each.holds_numbers and not each.tied_to)
        return damaged_among({name: non_finite_in(tensors[name]) for name in numbers}, entries)
