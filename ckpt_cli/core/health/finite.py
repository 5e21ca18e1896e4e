"""The one rule for NaN and Inf: which of them are damage."""

from __future__ import annotations

import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from ckpt_cli.core.data.pieces import Data
from ckpt_cli.core.errors import Problem, some_of
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.stream.engine import Stream
from ckpt_cli.core.stream.output import NonFinite
from ckpt_cli.core.stream.samples import samples
from ckpt_cli.core.table.checkpoint import Entry, Role, Tensor

_WEIGHT = re.compile(r"weight|_embedding_[AB]$|(?<![^.])lora_")
_MOST_SAMPLED = 128
_TENSORS_AT_ONCE = 50_000
_BOUND = re.compile(r"(?<![a-z])(mask|best|min|max)(?![a-z])")


def is_damage(name: str, role: Role, numel: int, found: NonFinite) -> bool:
    """NaN always is. Inf is, except in a buffer: a mask holds -inf, and a best loss or an observer starts at inf.

    Plain files do not say what is a buffer, so there the name and the values must look like one's.
    """
    if role is Role.EXTRA_STATE or not (found.nan or found.inf):
        return False
    if found.nan or role in (Role.TRAINABLE, Role.FROZEN):
        return True
    leaf = name.rpartition(".")[2].lower()
    if role is Role.BUFFER or _BOUND.search(leaf):
        return False
    is_mask, is_unset = found.negative_inf == found.inf, found.inf == numel and "bias" not in leaf
    return bool(_WEIGHT.search(leaf)) or not (is_mask or is_unset)


def damaged_among(found: Mapping[str, NonFinite], entries: Mapping[str, Entry]) -> list[str]:
    """In the order of `entries`."""
    return [
        name
        for name, entry in (entries if found else {}).items()
        if name in found and isinstance(entry, Tensor) and is_damage(name, entry.role, entry.numel, found[name])
    ]


class NonFiniteCounter:
    """Counts for a `Stream.scan`, from any thread."""

    def __init__(self) -> None:
        self.found: defaultdict[str, NonFinite] = defaultdict(NonFinite)
        self._lock = threading.Lock()

    def add(self, name: str, tensor: Tensor, raw: memoryview) -> None:
        if tensor.holds_numbers and (counts := NonFinite.of(raw, tensor.dtype)):
            with self._lock:
                self.found[name] += counts


def damaged_in(tensors: Mapping[str, Tensor], stream: Stream) -> list[str]:
    """Reads them to see."""
    rows, counter = (
        [item for item in tensors.items() if item[1].holds_numbers and not item[1].tied_to],
        NonFiniteCounter(),
    )

    def visit(row: int, _: int, buffers: Sequence[memoryview]) -> None:
        counter.add(*rows[row], buffers[0])

    stream.scan("Reading weights", [[tensor.data] for _, tensor in rows], visit)
    return damaged_among(counter.found, tensors)


def damaged_at_ends(tensors: Mapping[str, Tensor]) -> list[str]:
    """From a few values of a few tensors. Once training diverges, NaN is everywhere."""
    names = [name for name, each in tensors.items() if each.holds_numbers and each.numel]
    names = names[:: 1 + len(names) // _MOST_SAMPLED]
    ends = zip(names, samples([tensors[name].data for name in names]), strict=True)
    return [name for name, raw in ends if (found := NonFinite.of(memoryview(raw), tensors[name].dtype)) and found.nan]


def holds_nan(state: Iterable[Data], stream: Stream) -> bool:
    """For an optimizer's state, where only NaN counts: it reaches the weights at the first step after a resume."""
    found: list[NonFinite] = []
    rows: list[list[Data]] = []

    def visit(row: int, _: int, buffers: Sequence[memoryview]) -> None:
        if not found and (counts := NonFinite.of(buffers[0], rows[row][0].dtype)) and counts.nan:
            found.append(counts)

    pending = iter(state)
    while rows := [[data] for data in islice(pending, _TENSORS_AT_ONCE)]:
        stream.scan("Reading the optimizer", rows, visit)
    return bool(found)


def nan_in_optimizer(path: object) -> Problem:
    message = "the optimizer's state holds NaN, which would reach the weights at the next step"
    return Problem("optimizer-nan", message, str(path), "Resume from an earlier checkpoint, or without the optimizer.")


def not_finite(names: Sequence[str], path: object) -> Problem:
    message = f"its weights are not finite (NaN or Inf) in {folded_text(names)}"
    return Problem("non-finite", message, str(path), "If training diverged, use an earlier checkpoint.", tuple(names))


def written_findings(found: Mapping[str, NonFinite], entries: Mapping[str, Entry]) -> list[Problem]:
    """For what was counted while `entries` were written."""
    warnings = []
    if bad := damaged_among(found, entries):
        described = (f"{name} ({found[name].nan:,} NaN, {found[name].inf:,} Inf)" for name in bad)
        hint = "They are in the checkpoint itself. If training diverged, use an earlier one."
        message = f"some values are not finite: {some_of(described, 8)}"
        warnings.append(Problem("non-finite", message, hint=hint, tensors=tuple(bad)))
    if over := [name for name in (entries if found else ()) if name in found and found[name].overflowed]:
        described = (f"{name} ({found[name].overflowed:,})" for name in over)
        hint = "fp16 ends at 65,504. --dtype bf16 has nearly the range of fp32."
        message = f"values overflow to Inf in the cast: {some_of(described, 8)}"
        warnings.append(Problem("overflow", message, hint=hint, tensors=tuple(over)))
    return warnings
