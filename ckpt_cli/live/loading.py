"""Any checkpoint as torch's tensors, in memory."""

from __future__ import annotations

import inspect
import traceback
import warnings
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from ckpt_cli.core.checkpoint import Checkpoint, Entry, Tensor, Value
from ckpt_cli.core.data.computed import cast
from ckpt_cli.core.dtypes import DType, precision_named
from ckpt_cli.core.errors import CkptError, Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.runs.missing import diagnose_hollow
from ckpt_cli.core.runs.opening import PathLike, open_checkpoint
from ckpt_cli.core.stream.engine import Stream
from ckpt_cli.live.objects import revive
from ckpt_cli.live.tables import IN_MEMORY, Live
from ckpt_cli.live.tensors import import_torch, read_tensor
from ckpt_cli.live.usage import require_flags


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
    require_flags(allow_missing=allow_missing, trusted=trusted)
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
    require_flags(allow_missing=allow_missing, trusted=trusted)
    checkpoint = opened(path, tag, key)
    _require_whole(checkpoint, allow_missing)
    client_state = read_client_state(checkpoint, trusted)
    return {**client_state, "state_dict": read_state_dict(checkpoint, dtype and precision_named(dtype), trusted)}


def opened(path: PathLike | Checkpoint, tag: str | None, key: str | None) -> Checkpoint:
    import_torch("Loading a checkpoint")
    tag = None if tag is None else str(tag)  # as `save_checkpoint` does with a number
    if isinstance(path, Checkpoint):
        require_chosen(path, tag, key)
    checkpoint = path if isinstance(path, Checkpoint) else open_checkpoint(path, ReadOptions(tag, key))
    warn([*checkpoint.warnings, *checkpoint.problems])
    return checkpoint


def require_chosen(checkpoint: Checkpoint, tag: str | None, key: str | None) -> None:
    """What is open already cannot be chosen from again, and must not pass for what was asked."""
    save_folder = checkpoint.save_folder and checkpoint.save_folder.name
    for name, asked, own in (("tag", tag, (checkpoint.tag, save_folder)), ("key", key, (checkpoint.key,))):
        if asked and asked not in own:
            message = f"is open already, so {name}={asked!r} cannot choose in it"
            raise CkptError("usage", message, checkpoint.location, f"Give a path, or leave out `{name}`.")


def warn(problems: Iterable[Problem]) -> None:
    """Each warning points at the user's own line, however deep the call."""
    depth = next(
        depth
        for depth, (frame, _) in enumerate(traceback.walk_stack(inspect.currentframe()), 1)
        if frame.f_globals.get("__name__", "").partition(".")[0] != "ckpt_cli" or frame.f_back is None
    )
    for problem in problems:
        warnings.warn(f"{problem} {problem.hint or ''}".strip(), stacklevel=depth)


def check_crcs(checkpoint: Checkpoint, tensors: Iterable[Tensor]) -> None:
    """A pass of its own, for callers that must know before they use the first tensor."""
    names = (file.location.name for file in checkpoint.files)
    if checkpoint.layout != IN_MEMORY and not all(name.endswith((".safetensors", ".json")) for name in names):
        with Stream(remote=checkpoint.is_remote) as stream:
            stream.scan("Checking", [[tensor.data] for tensor in tensors], lambda *_: None)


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
