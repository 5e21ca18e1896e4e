"""Stored values win: keys that are filled from elsewhere may be trained ones that go unused under other names."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence

from ckpt_cli.core.errors import Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.models.hub_names.fitting import is_old_buffer
from ckpt_cli.core.names import is_head
from ckpt_cli.core.table.checkpoint import Absent, Entry, Role, Tensor


def trained_among(unused: Mapping[str, Entry], filled: Mapping[str, Entry]) -> list[str]:
    """Those of `unused` that could be the true values of something in `filled`.

    One task's head in the place of another's is the usual warm start, if their shapes show them to differ.
    """
    heads = {tuple(sorted(each.shape)) for name, each in filled.items() if isinstance(each, Tensor) and is_head(name)}
    ordered = sorted(filled)

    def is_other_head(name: str, tensor: Tensor) -> bool:
        module = name.rpartition(".")[0] + "."
        first = bisect_left(ordered, module)  # both sides may have 100,000 keys
        is_apart = name in filled or first == len(ordered) or not ordered[first].startswith(module)
        return is_head(name) and is_apart and tuple(sorted(tensor.shape)) not in heads

    def may_be_trained(name: str, entry: Entry) -> bool:
        if not isinstance(entry, Tensor):
            return isinstance(entry, Absent) and not entry.is_untrained
        is_weight = entry.role in (Role.TRAINABLE, Role.UNKNOWN) and (entry.holds_numbers or entry.is_quantized)
        return is_weight and not is_old_buffer(name, entry) and not is_other_head(name, entry)

    return [name for name, entry in unused.items() if may_be_trained(name, entry)] if filled else []


def trained_unused(unused: Sequence[str], filled: Sequence[str], source: object, path: object, hint: str) -> Problem:
    message = (
        f"holds trained weights that would go unused, while others would be taken from {source}. "
        f"They may be the same weights under other names.\nUnused: {folded_text(unused)}\nTaken: {folded_text(filled)}"
    )
    return Problem("trained-unused", message, str(path), hint, (*unused, *filled))
