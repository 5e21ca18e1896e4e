"""A drop-in for `deepspeed.utils.zero_to_fp32`, with the signatures, results and exceptions of 0.20.3."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ckpt_cli.api import open_checkpoint
from ckpt_cli.core.checkpoint import Checkpoint, Role, Tensor
from ckpt_cli.core.dtypes import FLOAT32
from ckpt_cli.core.errors import CkptError, Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.formatting import parse_size
from ckpt_cli.core.gate import Gate
from ckpt_cli.core.io.remote import location_of
from ckpt_cli.core.io.retry import retrying
from ckpt_cli.core.operations.export import Export, Output
from ckpt_cli.core.publish.formats import OutputKind
from ckpt_cli.core.publish.write import WriteOptions
from ckpt_cli.core.runs.opening import PathLike
from ckpt_cli.core.transforms.cast import in_dtype
from ckpt_cli.core.transforms.select import without_frozen
from ckpt_cli.live.lazy import LazyTensor, lazy_state_dict
from ckpt_cli.live.loading import read_state_dict, warn
from ckpt_cli.live.masters import is_engine
from ckpt_cli.live.usage import require_flags, require_having

__all__ = [
    "LazyTensor",
    "convert_zero_checkpoint_to_fp32_state_dict",
    "get_fp32_state_dict_from_zero_checkpoint",
    "load_state_dict_from_zero_checkpoint",
]

_NOT_THERE = ("not-found", "no-checkpoint", "bad-latest")
_TURNS = 1000  # up to 10 s apart


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: PathLike, tag: str | None = None, exclude_frozen_parameters: bool = False, lazy_mode: bool = False
) -> dict[str, Any]:
    """The consolidated state dict on the CPU, in which tied names are one object.

    With `lazy_mode`, the trained parameters of a stage 3 checkpoint are read only when `.contiguous()` is called.
    """
    require_flags(lazy_mode=lazy_mode)
    checkpoint = _weights_of(checkpoint_dir, tag, exclude_frozen_parameters)
    if not lazy_mode:
        return dict(read_state_dict(checkpoint, None, trusted=False))
    # Below stage 3, DeepSpeed returns real tensors even in this mode, and callers may use them as such.
    is_stage_3 = checkpoint.training is not None and checkpoint.training.zero_stage == 3
    trained = {name for name, tensor in checkpoint.tensors.items() if tensor.role is Role.TRAINABLE}
    return lazy_state_dict(checkpoint, trained if is_stage_3 else ())


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: PathLike,
    output_dir: PathLike,
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Write `pytorch_model.bin` or `model.safetensors`, or shards and their index, into `output_dir`. Needs no torch.

    An earlier output in either format is replaced once the new one is whole, and other files stay.
    """
    require_flags("tag", safe_serialization=safe_serialization)
    limit = 2**63 if max_shard_size is None else parse_size(str(max_shard_size))
    checkpoint, out = _weights_of(checkpoint_dir, tag, exclude_frozen_parameters), location_of(output_dir)
    kind = OutputKind("safetensors" if safe_serialization else "torch", is_folder=True)
    export = Export(checkpoint, Output(out, kind, FLOAT32, {}, limit), WriteOptions(force=True))
    # Training scripts often call this on every rank, with one folder. The ranks then take turns.
    _, remarks = retrying(
        lambda: export.publish(Gate()), lambda error: getattr(error, "kind", None) == "target-busy", _TURNS
    )
    warn(remarks.warnings)


def load_state_dict_from_zero_checkpoint(model: Any, checkpoint_dir: PathLike, tag: str | None = None) -> Any:
    """Move `model` to the CPU, load the consolidated weights into it, and return it.

    At stage 3, call it inside `GatheredParameters`. To go on training with an engine, use `ckpt_cli.load_into`.
    """
    require_having("model", model, "load_state_dict")
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag)
    module = model.module if is_engine(model) else model  # an engine's own keys begin with `module.`
    found = module.cpu().load_state_dict(state, strict=False)
    if len(found.unexpected_keys) == len(state):
        message = f"has no key of this {type(module).__name__}; it holds {folded_text(state)}"
        raise CkptError("nothing-matched", message, checkpoint_dir, "`ckpt_cli.load_into` can rename keys.")
    if found.missing_keys:
        message = f"has no values for these keys of the model, which keep their own: {folded_text(found.missing_keys)}."
        warn([Problem("missing-weights", message, str(checkpoint_dir))])
    return model


def _weights_of(checkpoint_dir: PathLike, tag: str | None, exclude_frozen: bool) -> Checkpoint:
    """Only the tensors, in DeepSpeed's order. What it would leave out without a word is named in a warning."""
    require_flags(exclude_frozen_parameters=exclude_frozen)
    checkpoint = _open_tag(checkpoint_dir, tag)
    path, warnings = str(checkpoint.location), [*checkpoint.warnings, *checkpoint.problems]
    checkpoint = in_dtype(without_frozen(checkpoint) if exclude_frozen else checkpoint, FLOAT32)
    tensors = {name: each for name, each in checkpoint.tensors.items() if each.role is not Role.EXTRA_STATE}
    if extra := [name for name in checkpoint.entries if name not in tensors and name not in checkpoint.absent]:
        message = f"holds extra state, which is left out, as DeepSpeed leaves it out: {folded_text(extra)}."
        warnings.append(Problem("extra-state-dropped", message, path, "`ckpt_cli.load_state_dict` keeps it."))
    if absent := list(checkpoint.absent):
        message = f"has no values for {folded_text(absent)} ({checkpoint.absent[absent[0]].reason})."
        warnings.append(Problem("missing-weights", message, path))
    if checkpoint.training is not None and checkpoint.training.excludes_frozen and not exclude_frozen:
        warnings.append(Problem("frozen-not-saved", "was saved without its frozen parameters.", path))
    warn(warnings)
    entries = dict(sorted(tensors.items(), key=lambda item: _place(item[1])))
    return replace(checkpoint, entries=entries, module_versions=None, warnings=(), problems=())


def _place(tensor: Tensor) -> tuple[bool, bool, bool, int]:
    """Buffers, frozen parameters, each parameter group, and then the second names of ties."""
    return bool(tensor.tied_to), tensor.role is not Role.BUFFER, tensor.role is not Role.FROZEN, tensor.group or 0


def _open_tag(checkpoint_dir: PathLike, tag: str | None) -> Checkpoint:
    """Callers catch DeepSpeed's exceptions to learn that there is no checkpoint yet, so the same ones are raised."""
    folder = location_of(checkpoint_dir)
    if tag is None and not (folder / "latest").is_file():
        raise ValueError(f"{folder} has no `latest` file. Give the tag, or tag='' if this is the tag's own folder.")
    if isinstance(tag, bool):
        raise CkptError("usage", f"tag must be the name of a folder, and is {tag}")
    try:
        checkpoint = open_checkpoint(folder / str(tag) if tag not in (None, "") else folder)
    except CkptError as error:
        if error.kind in _NOT_THERE:
            raise FileNotFoundError(str(error)) from error
        raise
    if checkpoint.training is None:
        raise FileNotFoundError(f"{checkpoint.location} is not a DeepSpeed tag. `ckpt_cli.load_state_dict` reads it.")
    return checkpoint
