"""Says what each entry of the saved module is, and writes the module as the new stage saves it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckpt_cli.core.containers.nodes import Ordered, Storage, TorchTensor
from ckpt_cli.core.data.computed import cast
from ckpt_cli.core.data.pieces import Data, Zeros
from ckpt_cli.core.data.tiles import row_major_strides
from ckpt_cli.core.layouts.deepspeed.read import moe
from ckpt_cli.core.layouts.deepspeed.read.module import Module, assemble
from ckpt_cli.core.layouts.deepspeed.read.rank_models import read_rank_models
from ckpt_cli.core.layouts.deepspeed.read.ranks import RankSet
from ckpt_cli.core.layouts.deepspeed.tag_files import TagFiles
from ckpt_cli.core.layouts.deepspeed.write.flats import Flat
from ckpt_cli.core.layouts.deepspeed.write.groups import SourceGroup, module_of
from ckpt_cli.core.table.checkpoint import Absent, Entry, Role, Tensor


@dataclass(frozen=True)
class ModuleKeys:
    """Parameters go by the optimizer's names, which can differ from the module's keys."""

    keys: Mapping[str, Sequence[str]]
    """Each parameter's keys in the module: its own, and then those tied to it."""
    frozen: Mapping[str, Tensor]
    """Those that the source lists as frozen."""
    unowned: Mapping[str, Tensor]
    """Saved whole, but neither trained, nor listed as frozen, nor a buffer."""
    lost: Mapping[str, Absent]
    """Entries whose values are in no file, or in no usable form."""
    has_lost_fragments: bool
    left_over: Collection[str]
    """`exclude_frozen_parameters` removes only the first name of a tie. The new run builds these weights itself."""


def keys_of_module(tag: TagFiles, ranks: RankSet, groups: Sequence[SourceGroup]) -> ModuleKeys:
    model, saved = ranks.model, module_of(ranks)
    trained = {name: tensor for group in groups for name, tensor in group.parameters.items()}
    listed: dict[str, Tensor | Absent]
    if ranks.is_stage_3:
        listed = read_rank_models(tag, ranks, thorough=False).frozen
    else:
        fragments = model.saved.get("frozen_param_fragments") or {}
        listed = {name: Tensor(each.shape, each.data, Role.FROZEN) for name, each in fragments.items()}
    module = Module(tag.folder, saved, dict(trained), dict(listed), model.buffer_names)
    module.aliases = model.saved.get("shared_params") or {}
    module.placeholder = ranks.placeholder
    entries = assemble(module)  # this renames the module's masters and frozen parameters to their keys
    names = {id(tensor): name for name, tensor in (*trained.items(), *listed.items())}
    owners = {key: names[id(tensor)] for key, tensor in (*module.masters.items(), *module.frozen.items())}
    left_over = () if listed else _left_over(module, entries, owners)
    entries = {key: entry for key, entry in entries.items() if key not in left_over}
    unowned = {
        key: Tensor(entry.shape, saved[key].data, Role.FROZEN)
        for key, entry in entries.items()
        if isinstance(entry, Tensor) and entry.role in (Role.FROZEN, Role.TRAINABLE)
        if not entry.tied_to and key not in owners
    }
    owners |= {key: key for key in unowned}
    keys = {name: [key] for key, name in owners.items() if key in saved}
    for key, entry in entries.items():
        if isinstance(entry, Tensor) and entry.tied_to in owners:
            keys.setdefault(owners[entry.tied_to], []).append(key)
    frozen = {name: each for name, each in listed.items() if isinstance(each, Tensor)}
    aliases = moe.router_aliases(model, saved) if ranks.is_stage_3 else []
    lost = {key: entry for key, entry in entries.items() if isinstance(entry, Absent) and key not in aliases}
    return ModuleKeys(keys, frozen, unowned, lost, len(frozen) < len(listed), left_over)


def _left_over(module: Module, entries: Mapping[str, Entry], owned: Collection[str]) -> list[str]:
    orphans = [key for key, first in module.aliases.items() if first not in entries and key in entries]
    # One that shares its storage with any other key is tied to that, whatever DeepSpeed calls it.
    roots = {key: entry.tied_to or key if isinstance(entry := entries[key], Tensor) else key for key in orphans}
    return [key for key, root in roots.items() if root in roots and root not in owned]


def placeholders(saved: Mapping[str, Any], module_keys: ModuleKeys) -> dict[str, TorchTensor]:
    """What stage 3 saves for each parameter. Each has a storage of its own, since a shared one means a tie."""
    return {name: TorchTensor.of(Zeros(saved[keys[0]].dtype, 0)) for name, keys in module_keys.keys.items()}


def flat_views(
    saved: Mapping[str, Any], module_keys: ModuleKeys, flat: Flat, from_masters: bool
) -> dict[str, TorchTensor]:
    """The model's own copy of a group's parameters: views of one storage, at the offsets of their masters."""
    tensors = {name: flat.group.parameters[name] for name in flat.names if name in module_keys.keys}
    copies: dict[str, Data] = {}
    for name, tensor in tensors.items():
        own = saved[module_keys.keys[name][0]]
        copies[name] = cast(tensor.data, own.dtype) if from_masters else own.data
    if len(copies) < len(flat.names) or len({copy.dtype for copy in copies.values()}) > 1:
        return {name: TorchTensor.of(copies[name], tensors[name].shape) for name in copies}
    whole = flat.join(list(copies.values()))
    storage = Storage(whole)
    return {
        name: TorchTensor(storage, offset, tensor.shape, row_major_strides(tensor.shape), whole)
        for (name, tensor), offset in zip(tensors.items(), flat.offsets, strict=False)
    }


def with_parameters(
    ranks: RankSet, module_keys: ModuleKeys, parameters: Mapping[str, TorchTensor], without: Collection[str]
) -> Any:
    """The saved module, nested or not, with `parameters` under all their keys."""
    saved = module_of(ranks)
    new = {id(saved[key]): tensor for name, tensor in parameters.items() for key in module_keys.keys.get(name, ())}

    def rebuilt(value: Any) -> Any:
        if not isinstance(value, dict):
            return new.get(id(value), value)
        items = {key: rebuilt(member) for key, member in value.items()}
        return Ordered(items, state=value.state) if isinstance(value, Ordered) else items

    module = rebuilt(ranks.model.saved["module"])
    for key in without:
        module.pop(key, None)
    return module
