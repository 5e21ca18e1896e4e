"""Accounts for every key of the saved module: as a master, a frozen weight, a tie, a buffer, or absent."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ckpt_cli.core.checkpoint import Absent, Entry, Role, Tensor, is_extra_state
from ckpt_cli.core.containers.nodes import TorchTensor
from ckpt_cli.core.data.computed import widened
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.errors import DamagedError, Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.formatting import shape_text
from ckpt_cli.core.keys import rekeyed
from ckpt_cli.core.layouts.deepspeed.read.matching import copies_of, digest, possible_parameters
from ckpt_cli.core.layouts.deepspeed.read.ranks import MIXED_HINT
from ckpt_cli.core.layouts.deepspeed.read.zero12 import UNKNOWN_SHAPE
from ckpt_cli.core.layouts.state_dict import entry_of
from ckpt_cli.core.stream.samples import is_constant, samples

# Wrappers whose names `state_dict()` hides, although `named_parameters()` shows them.
_HIDDEN_WRAPPERS = re.compile(r"(?<![^.])(_checkpoint_wrapped_module|_orig_mod)\.")
_NOT_SAVED = "stage 3 saved only a placeholder, as it does for parameters that are frozen or not in the optimizer"


@dataclass
class Module:
    """One whole model, or one tensor-parallel rank's slice of it, as the files give it."""

    path: object
    saved: dict[str, Any]
    masters: dict[str, Tensor] = field(default_factory=dict)
    frozen: dict[str, Tensor | Absent] = field(default_factory=dict)
    buffers: Sequence[str] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)
    placeholder: Shape | None = None
    """The shape that stage 3 saves in place of a parameter."""
    cloned: bool = False
    """The files hold copies, so shared storage shows no ties."""
    masters_are_merged: bool = False
    """The masters are whole, although `saved` holds one tensor-parallel rank's slices."""
    is_own_master: bool = False
    """The optimizer keeps no weights of its own, so nothing shows for certain which are frozen."""
    warnings: list[Problem] = field(default_factory=list)


def visible_name(name: str) -> str:
    """A parameter's name as the state dict has it."""
    return _HIDDEN_WRAPPERS.sub("", name)


def flattened(module: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Megatron nests its state dict. An ordinary one, which has tensors at its top, stays as it is."""
    if not prefix and any(isinstance(value, TorchTensor) for value in module.values()):
        return {str(key): value for key, value in module.items()}
    flat = {}
    for key, value in module.items():
        if isinstance(value, dict) and not is_extra_state(str(key)):
            flat.update(flattened(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def assemble(module: Module) -> dict[str, Entry]:
    _adopt_module_names(module)
    buffers = set(module.buffers)
    unowned_role = Role.UNKNOWN if module.is_own_master else Role.FROZEN
    entries: dict[str, Entry] = {}
    for name, value in module.saved.items():
        if name in module.masters:
            master = module.masters[name]
            entries[name] = master if module.is_own_master else _with_copy(name, master, value, module)
        elif name in module.frozen:
            entries[name] = module.frozen[name]
        elif name not in buffers and not is_extra_state(name) and _is_placeholder(value, module):
            entries[name] = Absent(_NOT_SAVED, tied_to=module.aliases.get(name))
        else:
            entries[name] = entry_of(name, value, Role.BUFFER if name in buffers else unowned_role)
    for alias, first in _ties(module, buffers).items():
        source = entries[first]
        entries[alias] = replace(source, tied_to=first) if isinstance(source, Tensor) else source

    # A model may leave parameters out of its state dict; they were still trained, so they are kept.
    unlisted = {name: each for name, each in (module.frozen | module.masters).items() if name not in entries}
    for name, entry in unlisted.items():
        is_shapeless = isinstance(entry, Tensor) and entry.shape == UNKNOWN_SHAPE
        entries[name] = Absent("its values were saved, but its shape is in no file") if is_shapeless else entry
    if unlisted and module.saved and not module.masters_are_merged:
        message = f"the saved module lacks these parameters, which keep the optimizer's names: {folded_text(unlisted)}"
        module.warnings.append(Problem("not-in-module", message, str(module.path)))
    return rekeyed({name: _consolidated(entry) for name, entry in entries.items()}, lambda name: name)


def _consolidated(entry: Entry) -> Entry:
    if isinstance(entry, Tensor) and entry.role is not Role.EXTRA_STATE:
        data = widened(entry.data)
        return entry if data is entry.data else replace(entry, data=data)
    return entry


def _is_placeholder(value: Any, module: Module) -> bool:
    return (
        module.placeholder is not None and isinstance(value, TorchTensor) and value.shape in ((0,), module.placeholder)
    )


def _with_copy(name: str, master: Tensor, value: Any, module: Module) -> Tensor:
    if not isinstance(value, TorchTensor) or _is_placeholder(value, module):
        return master
    if master.shape == UNKNOWN_SHAPE and master.numel == value.numel:
        master = replace(master, shape=value.shape)
    if master.shape == value.shape:
        return replace(master, copy=value.data) if value.dtype.is_floating else master
    if module.masters_are_merged:
        return master
    message = f"{name} has the shape {shape_text(value.shape)}, but the optimizer's has {shape_text(master.shape)}"
    raise DamagedError("size-mismatch", message, module.path, MIXED_HINT)


def _adopt_module_names(module: Module) -> None:
    """Rename parameters that the optimizer and the state dict call by different names."""
    owners: tuple[dict[str, Any], ...] = (module.masters, module.frozen)
    for owned in owners:
        for name in [name for name in owned if name not in module.saved]:
            visible = visible_name(name)
            if visible in module.saved and visible not in owned:
                owned[visible] = owned.pop(name)
    strays = {name: master.data for name, master in module.masters.items() if name not in module.saved}
    if strays and module.placeholder is None:
        for name, copies in copies_of(strays, _unowned(module)).items():
            if len(copies) == 1 and copies[0] not in module.masters:
                module.masters[copies[0]] = module.masters.pop(name)


def _unowned(module: Module) -> dict[str, TorchTensor]:
    return possible_parameters(module.saved, [*module.buffers, *module.masters, *module.frozen])


def _ties(module: Module, buffers: set[str]) -> dict[str, str]:
    """Each name that has no data of its own, and the name whose tensor it is."""
    saved = module.saved

    def is_owned(name: str) -> bool:
        return name in module.masters or name in module.frozen

    families: defaultdict[tuple[object, ...], list[str]] = defaultdict(list)
    for name, value in saved.items():
        if isinstance(value, TorchTensor) and not is_extra_state(name):
            families[value.identity].append(name)
    ties = {}
    for names in families.values():
        if len(names) > 1:
            owners = [name for name in names if is_owned(name)] or [name for name in names if name in buffers][:1]
            if len(owners) <= 1:  # else the storage is shared by chance, and says nothing
                first = (owners or names)[0]
                ties.update({name: first for name in names if name != first})
    for alias, first in module.aliases.items():
        alias, first = (name if name in saved else visible_name(name) for name in (alias, first))
        one, other = saved.get(alias), saved.get(first)
        # DeepSpeed also lists any two empty parameters here, because their addresses are equal.
        if isinstance(one, TorchTensor) and isinstance(other, TorchTensor) and one.shape == other.shape:
            is_real = one.numel or module.placeholder is not None
            if is_real and not is_owned(alias) and ties.get(first) != alias:
                ties[alias] = ties.get(first, first)
    if module.cloned:
        ties.update(_cloned_ties(module, ties))
    return ties


def _cloned_ties(module: Module, known: Mapping[str, str]) -> dict[str, str]:
    """An entry without a master that equals a trained parameter in every element is that parameter."""
    unowned = {name: tensor for name, tensor in _unowned(module).items() if name not in known}
    trained = {name: module.saved[name] for name in module.masters if isinstance(module.saved.get(name), TorchTensor)}
    ties = {}
    for name, equals in copies_of({name: tensor.data for name, tensor in unowned.items()}, trained).items():
        tensor = unowned[name]
        if len(equals) == 1 and (trained[equals[0]].shape, trained[equals[0]].dtype) == (tensor.shape, tensor.dtype):
            is_telling = not is_constant(samples([tensor.data])[0], tensor.dtype)
            if is_telling and digest(tensor.data) == digest(trained[equals[0]].data):
                ties[name] = equals[0]
    return ties
