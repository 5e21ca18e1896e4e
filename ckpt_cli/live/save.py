"""`torch.save` that a kill, a full disk or a flaky mount cannot turn into a lost checkpoint."""

from __future__ import annotations

import contextlib
import copy
import errno
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ckpt_cli.core.containers.nodes import Instance, TorchTensor, descendants
from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.dtypes import precision_named
from ckpt_cli.core.errors import CkptError, DamagedError, Problem, if_readable, some_of
from ckpt_cli.core.health.finite import damaged_at_ends
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.remote import location_of
from ckpt_cli.core.io.retry import retrying
from ckpt_cli.core.models import quantized
from ckpt_cli.core.publish.transaction import Transaction
from ckpt_cli.core.runs.opening import open_checkpoint
from ckpt_cli.core.runs.state_files import check_file
from ckpt_cli.core.stream.engine import Stream
from ckpt_cli.core.table.checkpoint import is_extra_state
from ckpt_cli.core.table.optimizer_state import is_named_as_training_state, is_optimizer
from ckpt_cli.core.trainers.restorer import backup_name
from ckpt_cli.live.divergence import diverged_in
from ckpt_cli.live.gating import Kinds, gate_of, pass_gate
from ckpt_cli.live.objects import revive
from ckpt_cli.live.tables import table_of_state_dict
from ckpt_cli.live.tensors import import_torch, overflowed_in
from ckpt_cli.live.usage import require_count, require_flags, require_having

_LASTING_ERRNOS = {
    *(errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EEXIST),
    *(errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EINVAL, errno.ELOOP, errno.EXDEV),
}


def save(
    state: Any,
    path: str | os.PathLike[str],
    keep_backup: bool = True,
    retries: int = 10,
    dtype: Any = None,
    *,
    accept: Kinds = (),
) -> Path:
    """Write `state` to `path`, which holds the old file or the new one at every moment.

    The previous `restore.pt` becomes `restore_backup.pt`. Weights that are not finite are refused. `dtype` casts the
    weights, and never an optimizer's state. Transient I/O errors are retried with back-off; the last one is raised.
    """
    require_flags("dtype", keep_backup=keep_backup)
    require_count("retries", retries, 0)
    gate, target = gate_of(accept), local_path(path)
    if target.is_dir():
        raise CkptError("exists", "is a folder, and `save` writes a file", target, "Give the path of a file.")
    if target.suffix.lower() == ".safetensors":
        raise CkptError("usage", "names a safetensors file, and `save` writes torch's format", target, "End it in .pt.")
    findings = []
    if diverged := diverged_in(state):
        message, hint = f"NaN or Inf is in {some_of(diverged)}", "Nothing was saved. The earlier saves are untouched."
        findings.append(Problem("non-finite", message, str(target), hint, tuple(diverged)))
    if dtype is not None:
        state, overflows = with_weights_as(state, precision_of(dtype))
        findings += overflows
    pass_gate(gate, findings)
    # The backup stays the last sound save, whatever was accepted since, or written by others.
    is_suspect = keep_backup and target.is_file() and (findings or _shows_nan(target))
    return replace_file(state, target, keep_backup and not (is_suspect and _has_diverged(target)), retries)


def replace_file(state: Any, target: Path, keep_backup: bool, retries: int) -> Path:
    with transaction_for(target, retries) as transaction:
        new, previous = transaction.work / "new", transaction.work / "previous"
        write_pickle(state, new, retries)
        # A damaged file must not displace a sound backup.
        has_previous = keep_backup and target.is_file() and _looks_whole(target)
        if has_previous:
            transaction.link(target, previous)
        transaction.move(new, target)
        if has_previous:
            transaction.move(previous, target.with_name(backup_name(target.name)))
    return target


@contextlib.contextmanager
def transaction_for(target: Path, retries: int) -> Iterator[Transaction]:
    """One that is patient from its first step on: a training run has much to lose by giving up."""
    retry = partial(retrying, transient=_is_worth_retrying, retries=retries)
    with contextlib.ExitStack() as stack:
        yield retry(lambda: stack.enter_context(Transaction(target, retry=retry)))


def local_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | Location):
        require_having("the path", path, "__fspath__")
    location = location_of(path)
    if location.is_remote:
        hint = "Save to a mounted folder, and copy from there."
        raise CkptError("usage", "is a URL, where a file cannot be replaced in one step", location, hint)
    return Path(location.path)


def write_pickle(state: Any, path: Path, retries: int) -> None:
    """A retry writes it all again: after a failed sync, the kernel may have dropped the pages."""

    def write() -> None:
        try:
            with open(path, "wb") as file:
                import_torch("save").save(state, file)
                file.flush()
                os.fsync(file.fileno())
        except RuntimeError as error:  # torch's writer hides the OSError behind a complaint of its own
            raise next((each for each in _causes(error) if isinstance(each, OSError)), error) from None

    retrying(write, _is_worth_retrying, retries)


def _is_worth_retrying(error: Exception) -> bool:
    cause = next((each for each in _causes(error) if isinstance(each, OSError)), None)
    if cause is not None:
        return cause.errno not in _LASTING_ERRNOS and not isinstance(cause, PermissionError)
    return isinstance(error, RuntimeError) and bool(re.search("PytorchStreamWriter failed|unexpected pos", str(error)))


def _causes(error: BaseException) -> Iterator[BaseException]:
    """`error`, and the one that it was raised over."""
    yield error
    if isinstance(error, RuntimeError | CkptError) and (cause := error.__cause__ or error.__context__):
        yield cause


def _looks_whole(path: Path) -> bool:
    try:
        check_file(Location(str(path)))
    except DamagedError:
        return False
    except CkptError:  # it cannot be told, so it is kept
        pass
    return True


def _shows_nan(path: Path) -> bool:
    """At a glance, which every save can afford."""
    with if_readable():
        return bool(damaged_at_ends(open_checkpoint(path).tensors))
    return False


def _has_diverged(path: Path) -> bool:
    """Reads all of it."""
    with if_readable(), Stream() as stream:
        nodes = list(descendants(saved := read_torch(Location(str(path)).open())))
        # Objects stay inert and parameters come back as plain tensors, so both are laid out beside the state.
        objects = [each.attributes for each in nodes if isinstance(each, Instance)]
        parameters = [{"weight": each} for each in nodes if isinstance(each, TorchTensor) and each.is_parameter]
        return bool(diverged_in(revive([saved, objects, parameters], stream, trusted=False)))
    return False


def precision_of(dtype: Any) -> Any:
    return getattr(import_torch("save"), precision_named(dtype).name)


def with_weights_as(state: Any, dtype: Any) -> tuple[Any, list[Problem]]:
    """A copy of `state`, and a finding if it overflowed. Adam's second moments would underflow, so they stay."""
    torch = import_torch("save")
    cast: dict[tuple[object, ...], Any] = {}
    overflowing: list[str] = []

    def convert(value: Any, name: str) -> Any:
        if isinstance(value, torch.Tensor):
            is_wide = value.is_floating_point() and value.itemsize > 1 and value.layout == torch.strided
            if not is_wide or value.dtype == dtype or not value.ndim:
                return value
            view = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride())
            if view not in cast:  # tied weights stay tied
                cast[view] = value.detach().to(dtype).cpu()
                overflowing.extend([name] if overflowed_in(value, dtype).numel() else [])
            return cast[view]
        if isinstance(value, torch.nn.Module):
            message = f"dtype cannot cast a whole {type(value).__name__}"
            raise CkptError("usage", message, hint="Save its `state_dict()`, or leave out `dtype`.")
        if isinstance(value, dict) and not is_optimizer(value):
            converted = copy.copy(value)  # which keeps a state dict's `_metadata`
            kept = _quantized_among(value)
            for key, member in value.items():
                is_other_state = is_extra_state(str(key)) or ("." not in str(key) and is_named_as_training_state(key))
                converted[key] = member if is_other_state or str(key) in kept else convert(member, str(key))
            return converted
        return type(value)(convert(member, name) for member in value) if type(value) in (list, tuple) else value

    converted = convert(state, "the tensor")
    message = f"{some_of(overflowing)} overflows to Inf as {dtype}"
    hint = "Nothing was saved. float16 ends at 65,504; bfloat16 has nearly the range of float32."
    return converted, [Problem("overflow", message, None, hint, tuple(overflowing))] if overflowing else []


def _quantized_among(state: dict[Any, Any]) -> set[str]:
    """Codes that are packed into a floating dtype, and their scales, must keep every bit."""
    table = quantized.recognise(table_of_state_dict(state, "the state"))
    return {name for name, tensor in table.tensors.items() if tensor.is_quantized}
