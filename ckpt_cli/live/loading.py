"""Any checkpoint as torch's tensors, in memory."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ckpt_cli.core.adapters.keys import is_adapter_key
from ckpt_cli.core.data.computed import cast
from ckpt_cli.core.dtypes import DType, precision_named
from ckpt_cli.core.errors import Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.health.finite import damaged_among, not_finite
from ckpt_cli.core.kinds import INCOMPLETE
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.runs import opening
from ckpt_cli.core.runs.missing import frozen_not_saved, missing_weights, with_frozen_noted
from ckpt_cli.core.runs.opening import PathLike
from ckpt_cli.core.stream.engine import Stream
from ckpt_cli.core.table.checkpoint import Checkpoint, Entry, Tensor, Value, is_extra_state
from ckpt_cli.core.table.gate import Gate
from ckpt_cli.live.gating import Kinds, gate_of, pass_gate
from ckpt_cli.live.objects import holds_inert, revive
from ckpt_cli.live.tables import Live
from ckpt_cli.live.tensors import import_torch, non_finite_in, read_tensor
from ckpt_cli.live.usage import require_flags


def load_state_dict(
    path: PathLike | Checkpoint,
    tag: str | None = None,
    *,
    key: str | None = None,
    dtype: Any = None,
    allow_missing: bool = False,
    trusted: bool = False,
    accept: Kinds = (),
) -> OrderedDict[str, Any]:
    """The whole state dict on the CPU, with CRCs checked. Tied names share one tensor."""
    return _loaded(path, tag, key, dtype, gate_of(accept, allow_missing), trusted)[1]


def load_checkpoint(
    path: PathLike | Checkpoint,
    tag: str | None = None,
    *,
    key: str | None = None,
    dtype: Any = None,
    allow_missing: bool = False,
    trusted: bool = False,
    accept: Kinds = (),
) -> dict[Any, Any]:
    """The client state, with the weights under `state_dict`, as Lightning has it."""
    checkpoint, state = _loaded(path, tag, key, dtype, gate_of(accept, allow_missing), trusted)
    return {**read_client_state(checkpoint, trusted), "state_dict": state}


def _loaded(
    path: PathLike | Checkpoint, tag: str | None, key: str | None, dtype: Any, gate: Gate, trusted: bool
) -> tuple[Checkpoint, OrderedDict[str, Any]]:
    require_flags(trusted=trusted)
    precision = None if dtype is None else precision_named(dtype)
    checkpoint = opened(path, tag, key)
    require_whole(checkpoint, gate)
    return checkpoint, read_sound_state_dict(checkpoint, precision, trusted, gate)


def opened(path: PathLike | Checkpoint, tag: str | None, key: str | None) -> Checkpoint:
    """Its findings have not passed the gate yet."""
    import_torch("Loading a checkpoint")
    tag = None if tag is None else str(tag)  # as `save_checkpoint` does with a number
    return opening.opened(path, ReadOptions(tag, key))


def require_whole(checkpoint: Checkpoint, gate: Gate, wants_frozen: bool = True) -> None:
    """Passes the gate with all that is known before any value is read."""
    frozen = frozen_not_saved(checkpoint)
    if not wants_frozen or any(map(is_adapter_key, checkpoint.entries)):  # an adapter is whole without its base
        checkpoint, frozen = with_frozen_noted(checkpoint), []
    findings = [
        replace(each, hint=f"{each.hint or ''} allow_missing=True takes what there is.".strip())
        if each.kind in INCOMPLETE
        else each
        for each in [*checkpoint.warnings, *missing_weights(checkpoint), *frozen]
    ]
    pass_gate(gate, findings, checkpoint.problems)


def read_sound_state_dict(
    checkpoint: Checkpoint, dtype: DType | None, trusted: bool, gate: Gate
) -> OrderedDict[str, Any]:
    state = read_state_dict(checkpoint, dtype, trusted)
    pass_gate(gate, [*_non_finite_findings(checkpoint, state), *left_inert(state, checkpoint)])
    return state


def left_inert(state: Mapping[str, Any], checkpoint: Checkpoint) -> list[Problem]:
    """Only extra state goes to a module. What else a file has beside its weights is the caller's to look at."""
    if not (names := [name for name, value in state.items() if is_extra_state(name) and holds_inert(value)]):
        return []
    message = f"the extra state {folded_text(names)} holds objects, in whose place a module would get inert records"
    hint = "If you trust the file, pass trusted=True."
    return [Problem("inert", message, str(checkpoint.location), hint, tuple(names))]


def _non_finite_findings(checkpoint: Checkpoint, state: Mapping[str, Any]) -> Iterator[Problem]:
    """A tensor that was cast and holds Inf is read again, to tell whether the cast made it."""
    tensors, torch = checkpoint.tensors, import_torch("Loading tensors")
    numbers = (name for name, each in tensors.items() if each.holds_numbers and not each.tied_to)
    found, overflowing = {name: non_finite_in(state[name]) for name in numbers}, []
    with Stream(remote=checkpoint.is_remote) as stream:
        for name, counts in found.items():
            if counts.inf and state[name].dtype != getattr(torch, tensors[name].dtype.name):
                found[name] = non_finite_in(read_entry(tensors[name], stream, trusted=False))
                overflowing += [name] if found[name].inf < counts.inf else []
    if damaged := damaged_among(found, tensors):
        yield not_finite(damaged, checkpoint.location)
    if overflowing:
        message = f"has values that overflow to Inf in the cast, in {folded_text(overflowing)}"
        hint = "float16 ends at 65,504. bfloat16 has nearly the range of float32."
        yield Problem("overflow", message, str(checkpoint.location), hint, tuple(overflowing))


def read_client_state(checkpoint: Checkpoint, trusted: bool) -> dict[Any, Any]:
    with Stream(remote=checkpoint.is_remote) as stream:
        return dict(revive(dict(checkpoint.client_state), stream, trusted))


def read_state_dict(checkpoint: Checkpoint, dtype: DType | None, trusted: bool) -> OrderedDict[str, Any]:
    state: OrderedDict[str, Any] = OrderedDict()
    by_first_name: dict[str, Any] = {}
    with Stream(remote=checkpoint.is_remote) as stream:
        for name, entry in checkpoint.entries.items():
            if isinstance(entry, Tensor | Value):
                first = getattr(entry, "tied_to", None) or name
                if first not in by_first_name:
                    by_first_name[first] = read_entry(entry, stream, trusted, dtype)
                state[name] = by_first_name[first]
        versions = checkpoint.module_versions
        if isinstance(versions, dict) and "_metadata" in versions:
            vars(state)["_metadata"] = revive(versions["_metadata"], stream, trusted=False)
    return state


def read_entry(entry: Entry, stream: Stream, trusted: bool, dtype: DType | None = None) -> Any:
    if isinstance(entry, Value):
        return entry.node.value if isinstance(entry.node, Live) else revive(entry.node, stream, trusted)
    assert isinstance(entry, Tensor)
    return read_tensor(stream, cast(entry.data, dtype) if dtype and entry.holds_numbers else entry.data, entry.shape)
