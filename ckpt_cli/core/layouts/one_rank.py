"""Tells a file that holds a part of a model from one that holds all of it. Their keys often look the same."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from ckpt_cli.core.containers.nodes import Instance
from ckpt_cli.core.containers.plain import integer
from ckpt_cli.core.errors import Problem, if_readable
from ckpt_cli.core.formatting import by_numbers
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.table.likeness import differing

# As DeepSpeed, Megatron, GPT-NeoX and NeMo record how a model is cut.
_SIZES = re.compile(
    r"mp_world_size|((tensor|pipeline|expert)_)?model[-_]parallel[-_]size|pipe[-_]parallel[-_]size|(tensor|pipeline)_parallel_size"
)
_SETTINGS = ("args", "config", "cfg", "hyper_parameters")
_WORLD_SIZE = re.compile(r"world_size_(\d{1,9})_rank_\d+")
_PIPELINE_OR_EXPERT = re.compile(r"(layer_\d+-(model_\d+-)?|(layer_\d+_)?expert_\d+_mp_rank_\d+_)model_states\.pt")
_RANK, _RANK_OR_EXPERTS = (
    re.compile(rf"(?:rank|consolidated|(?<![a-z])(?:[{axes}]p|part|shard))[-_=.]?(\d{{1,9}})((?:_\d{{1,9}})*)", re.I)
    for axes in ("tpm", "tpme")
)
_EXPERT = re.compile(r"expert|moe", re.IGNORECASE)
_COUNTERS = ("epoch", "step", "global_step", "global_steps", "iteration")
_WHOLE = (
    "Give the folder that holds the files of all ranks. If that is not read either, merge them with the trainer's tool."
)


def one_rank_warnings(
    table: Checkpoint, saved: Mapping[Any, Any], read: Callable[[Location], Checkpoint]
) -> list[Problem]:
    """`saved` is what the file holds beside its weights. `one-rank` is recorded; `one-shard` goes by its neighbours."""
    location = table.location
    if evidence := _recorded(saved, location.name):
        return [Problem("one-rank", f"holds one rank's part of a model, as {evidence}", str(location), _WHOLE)]
    has_experts = any(map(_EXPERT.search, table.entries))
    others = _other_ranks(location, has_experts)
    others += [folder / location.name for folder in _other_ranks(location.parent, has_experts)]
    if other := next((each for each in others if _may_be_another_part(table, each, read)), None):
        name = str(other).removeprefix(f"{location.parent}/").removeprefix(f"{location.parent.parent}/")
        message = f"may hold only one rank's part of a model, since {name} lies beside it and is no copy of it"
        return [Problem("one-shard", message, str(location), _WHOLE)]
    return []


def _may_be_another_part(table: Checkpoint, location: Location, read: Callable[[Location], Checkpoint]) -> bool:
    """It is none if it is a replica, or of another step."""
    with if_readable():
        other = read(location)
        counts = ([integer(each.client_state.get(key)) for each in (table, other)] for key in _COUNTERS)
        if any(None not in pair and pair[0] != pair[1] for pair in counts):
            return False
        # Each replica's BatchNorm has seen other batches.
        own, theirs = (
            {name: tensor for name, tensor in each.tensors.items() if ".running_" not in f".{name}"}
            for each in (table, other)
        )
        is_alike = own.keys() == theirs.keys() and all(each.shape == theirs[name].shape for name, each in own.items())
        return not is_alike or bool(differing({name: (each, theirs[name]) for name, each in own.items()}))
    return True


def _recorded(saved: Mapping[Any, Any], name: str) -> str | None:
    if (match := _WORLD_SIZE.search(name)) and int(match[1]) > 1:
        return f"its name says that there are {match[1]}"
    if _PIPELINE_OR_EXPERT.fullmatch(name):
        return "its name says that it is one layer's or one expert's"
    if saved.get("num_experts") and "mp_world_size" in saved:
        return "DeepSpeed saves the experts in files of their own"
    for holder in (saved, *map(saved.get, _SETTINGS)):
        settings = holder.attributes if isinstance(holder, Instance) else holder
        for key, value in settings.items() if isinstance(settings, Mapping) else ():
            if _SIZES.fullmatch(str(key)) and (integer(value) or 0) > 1 and _is_in_force(key, saved, name):
                return f"its `{key}` is {integer(value)}"
    return None


def _is_in_force(key: str, saved: Mapping[Any, Any], name: str) -> bool:
    """A merged file may keep the settings of the run that it came from, but not a rank's name or optimizer."""
    return key in saved or name in ("model_optim_rng.pt", "model_rng.pt") or "rank" in name


def _other_ranks(location: Location, has_experts: bool) -> list[Location]:
    """Neighbours whose names differ only in the rank. Ranks count from 0 or 1, unlike LoRA's.

    Along each axis of a mesh, a rank differs from the first or from the last, so those two are enough.
    """
    rank = _RANK_OR_EXPERTS if has_experts else _RANK  # otherwise `ep` counts epochs
    if not rank.search(location.name):
        return []

    def pattern(name: str) -> list[str]:
        return rank.split(name)[::3]

    with if_readable():  # a folder that we may not list
        alike = [name for name in location.parent.listing() if pattern(name) == pattern(location.name)]
        if any(int(number) <= 1 for name in alike for number, _ in rank.findall(name)):
            others = sorted((name for name in alike if name != location.name), key=by_numbers)
            return [location.parent / name for name in dict.fromkeys(others[:1] + others[-1:])]
    return []
