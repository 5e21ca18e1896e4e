"""Entries of the saved module that share memory: which are one tensor, and which only look into another."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ckpt_cli.core.containers.nodes import TorchTensor
from ckpt_cli.core.data.tiles import is_row_major, reach
from ckpt_cli.core.layouts.unnamed_masters import digest
from ckpt_cli.core.stream.samples import samples
from ckpt_cli.core.table import cutting
from ckpt_cli.core.table.checkpoint import Tensor, is_extra_state


def is_same_tensor(one: TorchTensor, other: TorchTensor) -> bool:
    """For two that DeepSpeed lists as shared. Below stage 3 that means only that they start at one address."""
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if one.storage is other.storage:
        steps = zip(one.shape, one.strides, other.strides, strict=True)
        return one.offset == other.offset and all(size == 1 or step == same for size, step, same in steps)
    # These are copies, so values decide. A transpose keeps the shape of a square, and may keep both its ends.
    is_square = len(set(one.shape)) < len(one.shape)
    return len(set(samples([one.data, other.data]))) == 1 and (not is_square or digest(one.data) == digest(other.data))


def views_of_masters(saved: Mapping[str, Any], masters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each entry that is a slice or transpose of one trained parameter, as that same view of its master."""
    others = {
        name: view
        for name, view in saved.items()
        if name not in masters and isinstance(view, TorchTensor) and view.numel and not is_extra_state(name)
    }
    if not others:
        return {}
    owners: defaultdict[tuple[int, object], dict[int, Tensor]] = defaultdict(dict)
    for name, master in masters.items():
        own = saved.get(name)
        if isinstance(own, TorchTensor) and 0 < own.numel == master.numel and is_row_major(own.shape, own.strides):
            owners[id(own.storage), own.dtype][own.offset] = master
    found = {}
    for name, view in others.items():
        in_storage = owners.get((id(view.storage), view.dtype), {})
        starts = sorted(in_storage)
        if index := bisect_right(starts, view.offset):
            master, offset = in_storage[starts[index - 1]], view.offset - starts[index - 1]
            if offset + reach(view.shape, view.strides) <= master.numel:
                # The optimizer's states stay with the parameter, so that they count once.
                weights = replace(master, states={}, group=None)
                found[name] = cutting.view(weights, offset, view.shape, view.strides)
    return found


def is_reused_module(alias: str, first: str, saved: Mapping[str, Any], modules: Collection[str]) -> bool:
    """Whether one parent holds the module of `first` a second time, a tie that DeepSpeed does not list."""
    own, other = alias.split("."), first.split(".")
    differing = [depth for depth, (part, same) in enumerate(zip(own, other, strict=False), 1) if part != same]
    if len(own) != len(other) or len(differing) != 1 or differing[0] == len(own):
        return False
    paths = [".".join(parts[: differing[0]]) for parts in (own, other)]

    def below(path: str) -> dict[str, object]:
        names = (name for name in saved if name.startswith(f"{path}."))
        return {name.removeprefix(path): getattr(saved[name], "identity", None) for name in names}

    return (paths[0] in modules or paths[1] not in modules) and below(paths[0]) == below(paths[1])
