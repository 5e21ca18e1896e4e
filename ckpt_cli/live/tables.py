"""The table of a module, or of a state dict in memory."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

from ckpt_cli.core.containers.nodes import TorchTensor
from ckpt_cli.core.data.computed import NoValues
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.state_dict import HOLLOW, entries_of
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.model import BuiltModule, Model
from ckpt_cli.core.table.checkpoint import Absent, Checkpoint, Entry, Role, Tensor, Value, is_extra_state
from ckpt_cli.live.tensors import data_of, dtype_of, has_known_dtype, import_torch

IN_MEMORY = "memory"


@dataclass(frozen=True)
class Live:
    """What a `Value` holds in place of nodes when the object is already in memory."""

    value: Any


def table_of_state_dict(state_dict: Any, label: str) -> Checkpoint:
    if not isinstance(state_dict, Mapping):
        raise CkptError("usage", f"expected a state dict, found {type(state_dict).__name__}", label)
    entries = _entries(state_dict, {})
    for name, entry in entries.items():
        if isinstance(entry, Tensor) and isinstance(entry.data, NoValues):
            entries[name] = Absent("it is on the meta device, or partitioned by ZeRO-3")
    entries.update(dict.fromkeys(hollow_names(entries), HOLLOW))
    return Checkpoint(Location(label), IN_MEMORY, entries)


def hollow_names(entries: Mapping[str, Entry]) -> list[str]:
    """The tensors that a reader of a file with these entries would take for placeholders of ZeRO-3."""
    nodes = {name: TorchTensor.of(each.data, each.shape) for name, each in entries.items() if isinstance(each, Tensor)}
    buffers = [name for name in nodes if getattr(entries[name], "role", None) is Role.BUFFER]
    return [name for name, entry in entries_of(nodes, IN_MEMORY, buffers).items() if entry is HOLLOW]


def with_values(state: Mapping[str, Any]) -> dict[str, Any]:
    """Without the tensors of lazy modules that have not run yet."""
    is_lazy = import_torch("Reading a model").nn.parameter.is_lazy
    return {name: value for name, value in state.items() if not is_lazy(value)}


def table_of_module(module: Any, label: str, state: Mapping[str, Any] | None = None) -> Checkpoint:
    """`state` is the module's `state_dict(keep_vars=True)`, if the caller has it already."""
    torch = import_torch("Reading a model")
    state = module.state_dict(keep_vars=True) if state is None else state
    if lazy := [name for name, value in state.items() if torch.nn.parameter.is_lazy(value)]:
        hint = "Run one batch through the model first."
        raise CkptError("usage", f"{lazy[0]} belongs to a lazy module, and has no shape yet", label, hint)
    roles = {id(each): Role.TRAINABLE if each.requires_grad else Role.FROZEN for each in module.parameters()}
    roles |= {id(each): Role.BUFFER for each in module.buffers()}
    return Checkpoint(Location(label), IN_MEMORY, _entries(state, roles), model=_model_of(module, state))


def _entries(state: Mapping[Any, Any], roles: Mapping[int, Role]) -> dict[str, Entry]:
    torch = import_torch("Reading a state dict")
    entries: dict[str, Entry] = {}
    first_names: dict[object, str] = {}
    for key, value in state.items():
        name = str(key)
        if not isinstance(value, torch.Tensor) or not has_known_dtype(value):
            entries[name] = Value(Live(value))
            continue
        is_partitioned = hasattr(value, "ds_shape")
        shape = tuple(value.ds_shape if is_partitioned else value.shape)
        data = NoValues(dtype_of(value), prod(shape)) if is_partitioned else data_of(value)
        role = Role.EXTRA_STATE if is_extra_state(name) else roles.get(id(value), Role.UNKNOWN)
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
        address = value.data_ptr() if is_plain and not is_partitioned else 0
        identity = (value.device, address, value.dtype, shape, value.stride()) if address else id(value)
        first = first_names.setdefault(identity, name)
        entries[name] = Tensor(shape, data, role, None if first == name else first)
    return entries


def _model_of(module: Any, state: Mapping[str, Any]) -> Model:
    classes = type(module).__mro__
    if not any(each.__name__ == "PreTrainedModel" for each in classes):
        return Model(built=BuiltModule())
    # FSDP2 makes a subclass of the model's class, as users do.
    own = next(each for each in classes if each.__module__.startswith("transformers."))
    name = own.__name__ if own.__module__.startswith("transformers.models.") else type(module).__name__
    config = ModelConfig(Location(f"the config of {name}"), {**module.config.to_dict(), "architectures": [name]})
    unsaved = [rf"^{re.escape(key)}$" for key, _ in module.named_buffers() if key not in state]
    built = BuiltModule(
        f"{module.base_model_prefix}." if module.base_model_prefix else "",
        list(getattr(module, "_keys_to_ignore_on_load_missing", None) or ()),
        [*(getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()), *unsaved],
    )
    return Model(config_source=config, built=built)
