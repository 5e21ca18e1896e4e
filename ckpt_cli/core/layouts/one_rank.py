"""Tells a file that holds a part of a model from one that holds all of it. Their keys often look the same."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ckpt_cli.core.containers.nodes import Instance
from ckpt_cli.core.containers.plain import integer
from ckpt_cli.core.errors import Problem, if_readable
from ckpt_cli.core.io.location import Location

# As DeepSpeed, Megatron, GPT-NeoX and NeMo record how a model is cut.
_SIZES = re.compile(
    r"mp_world_size|((tensor|pipeline|expert)_)?model[-_]parallel[-_]size|pipe[-_]parallel[-_]size|(tensor|pipeline)_parallel_size"
)
_SETTINGS = ("args", "config", "cfg", "hyper_parameters")
_WORLD_SIZE = re.compile(r"world_size_(\d{1,9})_rank_\d+")
_PIPELINE_OR_EXPERT = re.compile(r"(layer_\d+-(model_\d+-)?|(layer_\d+_)?expert_\d+_mp_rank_\d+_)model_states\.pt")
_RANK = re.compile(
    r"(?:rank|consolidated|(?<![a-z])(?:[tpme]p|part|shard))[-_=.]?(\d{1,9})((?:_\d{1,9})*)", re.IGNORECASE
)
_WHOLE = (
    "Give the folder that holds the files of all ranks. If that is not read either, merge them with the trainer's tool."
)


def one_rank_warnings(saved: Mapping[Any, Any], location: Location) -> list[Problem]:
    """`saved` is what the file holds beside its weights. `one-rank` is certain; `one-shard` goes by names alone."""
    if evidence := _recorded(saved, location.name):
        return [Problem("one-rank", f"holds one rank's part of a model, as {evidence}", str(location), _WHOLE)]
    if other := _other_rank(location) or _other_rank(location.parent):
        message = f"may hold only one rank's part of a model, since {other} lies beside it"
        return [Problem("one-shard", message, str(location), f"If each rank saved a whole copy, all is well. {_WHOLE}")]
    return []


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


def _other_rank(location: Location) -> str | None:
    """The name of a neighbour that differs only in its rank. Ranks count from 0 or 1, unlike LoRA's."""
    if not _RANK.search(location.name):
        return None

    def pattern(name: str) -> list[str]:
        return _RANK.split(name)[::3]

    with if_readable():  # a folder that we may not list
        alike = [name for name in location.parent.listing() if pattern(name) == pattern(location.name)]
        if any(int(rank) <= 1 for name in alike for rank, _ in _RANK.findall(name)):
            return next((name for name in alike if name != location.name), None)
    return None
