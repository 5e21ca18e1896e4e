"""Sorts an optimizer's state into what is cut like the masters and what is copied. Anything else is refused."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ckpt_cli.core.containers.nodes import Storage, TorchTensor, descendants
from ckpt_cli.core.containers.plain import plain
from ckpt_cli.core.errors import some_of
from ckpt_cli.core.layouts.deepspeed.read.ranks import RankSet
from ckpt_cli.core.layouts.deepspeed.write.options import ResizeRemarks

PER_ELEMENT = object()
"""Stands for a state that has one value for each element of the masters."""

# By the names that bitsandbytes, torch and transformers give their states.
_FAMILIES = (
    (r"qmap\d|absmax\d|(new_)?max\d|__bnb_.*", "an 8-bit optimizer", "its values are quantized in blocks"),
    (r"RMS|variance|(row|col)_var|exp_avg_sq_(row|col)", "a factored optimizer", "it scales each partition as a whole"),
)


def refuse_by_name(ranks: RankSet, remarks: ResizeRemarks) -> None:
    shard, kind = ranks.shards[0], ranks.model.setting("optimizer", "type")
    if str(kind).lower() == "muon" or any(group.get("use_muon") is True for group in shard.param_groups):
        message = "was trained with Muon, whose momentum is not partitioned like the weights"
        raise remarks.refusal("optimizer-state", message)
    keys = sorted({str(key) for state in shard.states for key in state})
    for pattern, family, reason in _FAMILIES:
        if found := [key for key in keys if re.fullmatch(pattern, key)]:
            message = f"holds the state of {family} ({some_of(found)}), which cannot be cut again: {reason}"
            raise remarks.refusal("optimizer-state", message)


def shared_state(
    states: Sequence[Mapping[Any, Any]], per_element: Collection[str], group: int, remarks: ResizeRemarks
) -> dict[Any, Any]:
    """The one state that all `states` of a group have, on every rank and in every sub-group."""
    keys = list(dict.fromkeys(key for state in states for key in state))
    for key in keys:
        values = [state.get(key) for state in states]
        if not all(key in state for state in states):
            reason = "only some ranks or sub-groups saved it"
        elif key in per_element:
            continue
        elif not all(map(_is_scalar, values)):
            reason = "it is neither a single number nor a floating value for each element"
        elif len({repr(plain(value)) for value in values}) > 1:
            reason = "it differs between ranks or sub-groups"
        else:
            continue
        message = f"the optimizer state `{key}` of parameter group {group} cannot be cut again: {reason}"
        raise remarks.refusal("optimizer-state", message)
    return {key: PER_ELEMENT if key in per_element else states[0][key] for key in keys}


def _is_scalar(value: Any) -> bool:
    return value.numel == 1 if isinstance(value, TorchTensor) else not holds_arrays(value)


def holds_arrays(value: Any) -> bool:
    """Whether a tensor of more than one element is anywhere inside."""
    return any(
        isinstance(each, Storage) or (isinstance(each, TorchTensor) and each.numel > 1) for each in descendants(value)
    )


def own_copy(value: Any) -> Any:
    """torch adds to `step` in place, so sub-groups that shared one tensor would count every step many times."""
    return TorchTensor.of(value.data, value.shape) if isinstance(value, TorchTensor) else value
