"""Accounts for every key of the saved module: as a master, a frozen weight, a tie, a buffer, or absent."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from ckpt_cli.core import hints
from ckpt_cli.core.containers.nodes import TorchTensor
from ckpt_cli.core.data.computed import cast, widened
from ckpt_cli.core.data.tiles import Shape
from ckpt_cli.core.errors import DamagedError, Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.formatting import shape_text
from ckpt_cli.core.layouts.deepspeed.read.ranks import MIXED_HINT, RankSet
from ckpt_cli.core.layouts.deepspeed.read.records import shapes_in
from ckpt_cli.core.layouts.deepspeed.read.renames import find_keys
from ckpt_cli.core.layouts.deepspeed.read.views import is_reused_module, is_same_tensor, views_of_masters
from ckpt_cli.core.layouts.deepspeed.read.zero12 import UNKNOWN_SHAPE
from ckpt_cli.core.layouts.state_dict import entry_of
from ckpt_cli.core.layouts.unnamed_masters import copies_of, digest, possible_parameters
from ckpt_cli.core.stream.samples import is_constant, samples
from ckpt_cli.core.table.checkpoint import Absent, Entry, Role, Tensor, is_extra_state
from ckpt_cli.core.table.keys import rekeyed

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


def saved_parameters(ranks: RankSet) -> Mapping[str, TorchTensor]:
    """The module's entry for each parameter, by the name that DeepSpeed has for it."""
    if ranks.parameters is None:
        ranks.parameters = _by_deepspeeds_names(ranks)
    return ranks.parameters


def _by_deepspeeds_names(ranks: RankSet) -> dict[str, TorchTensor]:
    model, saved = ranks.model, flattened(ranks.model.saved["module"] or {})
    shapes = shapes_in(model.saved.get("frozen_param_shapes"))
    for group in model.param_shapes or ():
        shapes |= group
    module = Module(model.file, saved, buffers=model.buffer_names, aliases=model.saved.get("shared_params") or {})
    module.placeholder = ranks.placeholder
    entries = saved | {name: saved[key] for name, key in _keys_by_name(module, shapes).items()}
    return {name: value for name, value in entries.items() if isinstance(value, TorchTensor)}


def assemble(module: Module) -> dict[str, Entry]:
    _adopt_module_names(module)
    buffers = set(module.buffers)
    unowned_role = Role.UNKNOWN if module.is_own_master else Role.FROZEN
    # A model may leave parameters out of its state dict; they were still trained, so they are kept.
    unlisted = {name: each for name, each in (module.frozen | module.masters).items() if name not in module.saved}
    entries: dict[str, Entry] = {}
    for name, value in module.saved.items():
        if name in module.masters:
            master = module.masters[name]
            entries[name] = master if module.is_own_master else _with_copy(name, master, value, module)
        elif name in module.frozen:
            entries[name] = module.frozen[name]
        elif name not in buffers and not is_extra_state(name) and _is_placeholder(value, module):
            entries[name] = Absent(
                _not_settled() if unlisted else _NOT_SAVED, tied_to=module.aliases.get(name), is_untrained=not unlisted
            )
        else:
            entries[name] = entry_of(name, value, Role.BUFFER if name in buffers else unowned_role)
    ties = _ties(module, buffers)
    for name, view in views_of_masters(module.saved, module.masters).items():
        if name not in ties:
            entries[name] = replace(view, role=Role.BUFFER) if name in buffers else view
    for alias, first in ties.items():
        source = entries[first]
        entries[alias] = replace(source, tied_to=first) if isinstance(source, Tensor) else source

    for name, entry in unlisted.items():
        is_shapeless = isinstance(entry, Tensor) and entry.shape == UNKNOWN_SHAPE
        entries[name] = Absent("its values were saved, but its shape is in no file") if is_shapeless else entry
    if unlisted and module.saved and not module.masters_are_merged:
        message = f"the saved module lacks these parameters, which keep the optimizer's names: {folded_text(unlisted)}"
        module.warnings.append(Problem("not-in-module", message, str(module.path), tensors=tuple(unlisted)))
    return rekeyed({name: _consolidated(entry) for name, entry in entries.items()}, lambda name: name)


def _not_settled() -> str:
    return (
        "stage 3 saved only a placeholder, and parameters under names that the state dict lacks may hold the values; "
        f"if so, drop these keys with {hints.arguments('--exclude', 'GLOB')}, "
        f"and give those their names with {hints.arguments('--rename', 'OLD=NEW')}"
    )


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
    """Give everything that DeepSpeed named the key that the state dict has for it."""
    owned = module.frozen | module.masters
    names = chain(owned, module.buffers, module.aliases, module.aliases.values())
    if not all(name in module.saved for name in names):
        _rename(module, _keys_by_name(module, {name: getattr(each, "shape", None) for name, each in owned.items()}))
    if module.placeholder is None:
        _rename(module, _keys_by_values(module, module.masters))
        _rename(module, _keys_by_values(module, module.frozen))


def _rename(module: Module, keys: Mapping[str, str]) -> None:
    if not keys:
        return
    module.masters = {keys.get(name, name): each for name, each in module.masters.items()}
    module.frozen = {keys.get(name, name): each for name, each in module.frozen.items()}
    module.buffers = [keys.get(name, name) for name in module.buffers]
    module.aliases = {keys.get(alias, alias): keys.get(first, first) for alias, first in module.aliases.items()}


def _keys_by_name(module: Module, shapes: Mapping[str, Shape | None]) -> dict[str, str]:
    """`shapes` has the parameters. Below stage 3 the module holds their values too, which must agree."""
    owned = {} if module.masters_are_merged else module.frozen | module.masters

    def fits(keys: Mapping[str, str]) -> bool:
        rounded, copies = [], []
        for name, key in keys.items():
            value, own = module.saved[key], owned.get(name)
            if _is_placeholder(value, module) or module.masters_are_merged:
                continue
            if not isinstance(value, TorchTensor) or shapes.get(name) not in (None, UNKNOWN_SHAPE, value.shape):
                return False
            if isinstance(own, Tensor):
                can_round = own.dtype.is_floating and value.dtype.is_floating and value.dtype.itemsize > 1
                rounded.append(cast(own.data, value.dtype) if can_round else own.data)
                copies.append(value.data)
        return samples(rounded) == samples(copies)

    names = dict.fromkeys([*shapes, *module.buffers, *module.aliases, *module.aliases.values()])
    return find_keys(names, dict.fromkeys(key for key in module.saved if not is_extra_state(key)), fits)


def _keys_by_values(module: Module, owned: Mapping[str, Tensor | Absent]) -> dict[str, str]:
    strays = {
        name: each.data
        for name, each in owned.items()
        if name not in module.saved and isinstance(each, Tensor) and each.dtype.is_floating
    }
    copies = copies_of(strays, _unowned(module)) if strays else {}
    claims = Counter(key for keys in copies.values() for key in keys)
    return {name: keys[0] for name, keys in copies.items() if len(keys) == 1 and claims[keys[0]] == 1}


def _unowned(module: Module) -> dict[str, TorchTensor]:
    return possible_parameters(module.saved, [*module.buffers, *module.masters, *module.frozen])


def _ties(module: Module, buffers: set[str]) -> dict[str, str]:
    """Each name that has no data of its own, and the name whose tensor it is."""
    saved = module.saved

    def is_owned(name: str) -> bool:
        return name in module.masters or name in module.frozen

    families: defaultdict[tuple[object, ...], list[str]] = defaultdict(list)
    users = Counter(value.storage for value in saved.values() if isinstance(value, TorchTensor))
    for name, value in saved.items():
        if isinstance(value, TorchTensor) and users[value.storage] > 1 and not is_extra_state(name):
            families[value.identity].append(name)
    ties = {}
    for names in families.values():
        if len(names) > 1:
            owners = [name for name in names if is_owned(name)] or [name for name in names if name in buffers][:1]
            if len(owners) <= 1:  # else the storage is shared by chance, and says nothing
                first = (owners or names)[0]
                ties.update({name: first for name in names if name != first})
    for alias, first in module.aliases.items():
        one, other = saved.get(alias), saved.get(first)
        # DeepSpeed also lists any two empty parameters here, because their addresses are equal.
        if isinstance(one, TorchTensor) and isinstance(other, TorchTensor) and not is_owned(alias):
            is_real = _is_placeholder(one, module) or (one.numel and is_same_tensor(one, other))
            if is_real and ties.get(first) != alias:
                ties[alias] = ties.get(first, first)
    if module.cloned:
        ties.update(_cloned_ties(module, ties))
    return ties


def unlisted_ties(module: Module, entries: Mapping[str, Entry], state_dict: Any) -> list[Problem]:
    """At stage 3, a transpose or slice of a placeholder is that placeholder again, and so looks like a tie."""
    modules = (getattr(state_dict, "state", None) or {}).get("_metadata") or ()
    owners = {*module.masters, *module.frozen, *module.aliases}
    if owners.issuperset(entries):
        return []
    families = defaultdict(list)
    for name, entry in entries.items():
        if isinstance(entry, Tensor) and entry.numel and _is_placeholder(module.saved.get(name), module):
            families[entry.tied_to or name].append(name)
    doubtful = [
        name
        for names in families.values()
        for name in names
        if name not in owners and not any(is_reused_module(name, other, module.saved, modules) for other in names)
    ]
    if not doubtful:
        return []
    message = f"were taken as tied, since they share another key's placeholder: {folded_text(doubtful)}"
    hint = "If state_dict() makes them by transposing or slicing, stage 3 kept no trace of how: --exclude them."
    return [Problem("assumed-tie", f"these keys {message}", str(module.path), hint, tuple(doubtful))]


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
