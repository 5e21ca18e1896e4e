"""Turns the values of a saved state dict into table entries."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpt_cli.core.containers.nodes import Instance, TorchTensor
from ckpt_cli.core.errors import UnsupportedError
from ckpt_cli.core.table.checkpoint import Absent, Entry, Role, Tensor, Value, is_extra_state

HOLLOW = Absent("it was saved with shape [0], as ZeRO-3 leaves a parameter that was not gathered", is_hollow=True)
_PARAMETER_ENDINGS = ("weight", "bias", "embedding", "lora_A", "lora_B", "_embedding_A", "_embedding_B")
_UNREAD_KINDS = {
    "_rebuild_meta_tensor_no_storage": "it is on the meta device, and has no values",
    "_rebuild_sparse_tensor": "it is a sparse tensor, which is not read",
    "_rebuild_wrapper_subclass": "it is a tensor subclass, such as a DTensor or a quantized weight, which is not read",
}


def unread_tensor(value: Any) -> str | None:
    """If `value` is a tensor of a kind that we cannot give exactly, why."""
    if not isinstance(value, Instance) or not value.class_name.startswith("torch."):
        return None
    name = value.class_name.rpartition(".")[2]
    if not name.startswith(("_rebuild_", "ShardedTensor")):
        return None
    inner = value.args[0] if value.args else None
    if name.startswith("_rebuild_from_type"):
        name = str(inner).rpartition(".")[2]
    return unread_tensor(inner) or _UNREAD_KINDS.get(name, f"it is a tensor of a kind that is not read ({name})")


def entry_of(name: str, value: Any, role: Role) -> Entry:
    if isinstance(value, TorchTensor):
        return Tensor(value.shape, value.data, Role.EXTRA_STATE if is_extra_state(name) else role)
    reason = None if is_extra_state(name) else unread_tensor(value)
    return Absent(reason) if reason else Value(value)


def entries_of(state_dict: Mapping[Any, Any], path: object, buffer_names: Any = None) -> dict[str, Entry]:
    """A plain file's entries, with ties found by their shared storage and hollow tensors marked.

    `buffer_names` is what the file holds under that key beside its weights, as DeepSpeed's model files do.
    """
    buffers = set(map(str, buffer_names)) if isinstance(buffer_names, list) else set()
    entries: dict[str, Entry] = {}
    first_names: dict[tuple[object, ...], str] = {}
    for key, value in state_dict.items():
        name = str(key)
        if name in entries:
            raise UnsupportedError("key-collision", f"has two keys that are both spelled {name}", path)
        entries[name] = entry = entry_of(name, value, Role.BUFFER if name in buffers else Role.UNKNOWN)
        if isinstance(entry, Tensor) and entry.numel and entry.role is not Role.EXTRA_STATE:
            first = first_names.setdefault(value.identity, name)
            if first != name:
                entries[name] = replace(entry, tied_to=first)
    weights = {
        name: e
        for name, e in entries.items()
        if isinstance(e, Tensor) and e.role is Role.UNKNOWN and e.dtype.is_floating
    }
    empty = [name for name, tensor in weights.items() if tensor.shape == (0,)]
    # A model may own an empty tensor. It does not have mostly empty ones, nor weights of shape [0].
    named_as_weights = sum(name.endswith(_PARAMETER_ENDINGS) for name in empty)
    if named_as_weights or (len(empty) > 1 and 2 * len(empty) > len(weights)):
        entries.update(dict.fromkeys(empty, HOLLOW))
    return entries
