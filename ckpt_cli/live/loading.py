"""Any checkpoint as torch's tensors, in memory."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from ckpt_cli.core.checkpoint import Checkpoint, Entry, Role, Tensor, Value
from ckpt_cli.core.data.computed import cast
from ckpt_cli.core.dtypes import DType, precision_named
from ckpt_cli.core.errors import CkptError, Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.runs.missing import diagnose_hollow
from ckpt_cli.core.runs.opening import PathLike, open_checkpoint
from ckpt_cli.core.stream.engine import Stream
from ckpt_cli.live.objects import revive
from ckpt_cli.live.tables import Live
from ckpt_cli.live.tensors import import_torch, read_tensor


def load_state_dict(
    path: PathLike | Checkpoint,
    tag: str | None = None,
    *,
    key: str | None = None,
    dtype: Any = None,
    allow_missing: bool = False,
    trusted: bool = False,
) -> OrderedDict[str, Any]:
    """The whole state dict on the CPU, with CRCs checked. Tied names share one tensor."""
    checkpoint = opened(path, tag, key)
    _require_whole(checkpoint, allow_missing)
    return read_state_dict(checkpoint, dtype and precision_named(dtype), trusted)


def load_checkpoint(
    path: PathLike | Checkpoint,
    tag: str | None = None,
    *,
    key: str | None = None,
    dtype: Any = None,
    allow_missing: bool = False,
    trusted: bool = False,
) -> dict[Any, Any]:
    """The client state, with the weights under `state_dict`, as Lightning has it."""
    checkpoint = opened(path, tag, key)
    _require_whole(checkpoint, allow_missing)
    client_state = read_client_state(checkpoint, trusted)
    return {**client_state, "state_dict": read_state_dict(checkpoint, dtype and precision_named(dtype), trusted)}


def opened(path: PathLike | Checkpoint, tag: str | None, key: str | None) -> Checkpoint:
    import_torch("Loading a checkpoint")
    checkpoint = path if isinstance(path, Checkpoint) else open_checkpoint(path, ReadOptions(tag, key))
    warn([*checkpoint.warnings, *checkpoint.problems])
    return checkpoint


def warn(problems: Iterable[Problem]) -> None:
    for problem in problems:
        warnings.warn(f"{problem} {problem.hint or ''}".strip(), stacklevel=4)


def read_client_state(checkpoint: Checkpoint, trusted: bool) -> dict[Any, Any]:
    with Stream(remote=checkpoint.is_remote) as stream:
        return dict(revive(dict(checkpoint.client_state), stream, trusted))


def read_state_dict(checkpoint: Checkpoint, dtype: DType | None, trusted: bool) -> OrderedDict[str, Any]:
    state: OrderedDict[str, Any] = OrderedDict()
    with Stream(remote=checkpoint.is_remote) as stream:
        for name, entry in checkpoint.entries.items():
            if isinstance(entry, Tensor) and entry.tied_to and entry.tied_to in state:
                state[name] = state[entry.tied_to]
            elif isinstance(entry, Tensor | Value):
                state[name] = read_entry(entry, stream, trusted, dtype)
        versions = checkpoint.module_versions
        if isinstance(versions, dict) and "_metadata" in versions:
            vars(state)["_metadata"] = revive(versions["_metadata"], stream, trusted=False)
    return state


def read_entry(entry: Entry, stream: Stream, trusted: bool, dtype: DType | None = None) -> Any:
    if isinstance(entry, Value):
        return entry.node.value if isinstance(entry.node, Live) else revive(entry.node, stream, trusted)
    assert isinstance(entry, Tensor)
    is_weight = entry.dtype.is_floating and entry.role is not Role.EXTRA_STATE
    return read_tensor(stream, cast(entry.data, dtype) if dtype and is_weight else entry.data, entry.shape)


def _require_whole(checkpoint: Checkpoint, allow_missing: bool) -> None:
    path = str(checkpoint.location)
    if checkpoint.training is not None and checkpoint.training.excludes_frozen:
        warn([Problem("frozen-not-saved", "was saved with exclude_frozen_parameters, so lacks frozen weights.", path)])
    if checkpoint.absent and not allow_missing:
        reason = next(iter(checkpoint.absent.values())).reason
        message = f"no values for {folded_text(checkpoint.absent)} ({reason})"
        hint = "allow_missing=True loads the rest."
        missing = Problem("missing-weights", message, path, hint, tuple(checkpoint.absent))
        raise CkptError.of([diagnose_hollow(checkpoint) or missing])
