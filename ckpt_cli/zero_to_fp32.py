"""A drop-in for `deepspeed.utils.zero_to_fp32`, with the arguments, results and exceptions of 0.20.3."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ckpt_cli.core.dtypes import FLOAT32
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.formatting import parse_size
from ckpt_cli.core.io.remote import location_of
from ckpt_cli.core.io.retry import retrying
from ckpt_cli.core.options.exporting import ConvertOptions
from ckpt_cli.core.pipeline.draft import Draft
from ckpt_cli.core.pipeline.export import Export
from ckpt_cli.core.runs.opening import PathLike, open_checkpoint
from ckpt_cli.core.table.checkpoint import Checkpoint, Entry, Role, Tensor
from ckpt_cli.core.table.gate import Gate
from ckpt_cli.core.table.select import without_frozen
from ckpt_cli.core.transforms.cast import in_dtype
from ckpt_cli.core.writers.registry import writer_named
from ckpt_cli.core.writers.writer import Destination
from ckpt_cli.live.gating import Kinds, gate_of, tell
from ckpt_cli.live.lazy import LazyTensor, lazy_state_dict
from ckpt_cli.live.loading import read_sound_state_dict, read_state_dict, require_whole
from ckpt_cli.live.masters import is_engine
from ckpt_cli.live.planning import LoadOptions, plan_load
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
    checkpoint_dir: PathLike,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
    *,
    allow_missing: bool = False,
    trusted: bool = False,
    accept: Kinds = (),
) -> dict[str, Any]:
    """The consolidated state dict on the CPU, in which tied names are one object.

    With `lazy_mode`, the trained parameters of a stage 3 checkpoint are read only when `.contiguous()` is called.
    """
    require_flags(lazy_mode=lazy_mode, trusted=trusted)
    gate = gate_of(accept, allow_missing)
    checkpoint = _weights_of(checkpoint_dir, tag, exclude_frozen_parameters, gate)
    if not lazy_mode:
        return dict(read_sound_state_dict(checkpoint, None, trusted, gate))
    # Below stage 3, DeepSpeed returns real tensors even in this mode, and callers may use them as such.
    is_stage_3 = checkpoint.run.zero_stage == 3
    trained = {name for name, tensor in checkpoint.tensors.items() if tensor.role is Role.TRAINABLE}
    return lazy_state_dict(checkpoint, trained if is_stage_3 else (), trusted, gate)


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: PathLike,
    output_dir: PathLike,
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
    *,
    allow_missing: bool = False,
    accept: Kinds = (),
) -> None:
    """Write `pytorch_model.bin` or `model.safetensors`, or shards and their index, into `output_dir`. Needs no torch.

    An earlier output in either format is replaced once the new one is whole, and other files stay.
    """
    require_flags("tag", safe_serialization=safe_serialization)
    limit = 2**63 if max_shard_size is None else parse_size(str(max_shard_size))
    gate = gate_of(accept, allow_missing)
    checkpoint, out = _weights_of(checkpoint_dir, tag, exclude_frozen_parameters, gate), location_of(output_dir)
    destination = Destination(out, writer_named("safetensors" if safe_serialization else "torch"), is_folder=True)
    # DeepSpeed's function keeps the names and writes no side file, so this takes only the pipeline's last step.
    export = Export(
        Draft(checkpoint, destination, ConvertOptions(max_shard_size=limit, force=True), FLOAT32, checkpoint)
    )
    # Training scripts often call this on every rank, with one folder. The ranks then take turns.
    _, remarks = retrying(
        lambda: export.publish(gate), lambda error: getattr(error, "kind", None) == "target-busy", _TURNS
    )
    tell(remarks)


def load_state_dict_from_zero_checkpoint(
    model: Any,
    checkpoint_dir: PathLike,
    tag: str | None = None,
    *,
    strict: bool = True,
    allow_missing: bool = False,
    trusted: bool = False,
    accept: Kinds = (),
) -> Any:
    """Move `model` to the CPU, load the whole of it, and return it. With `strict=False`, load what fits.

    At stage 3, call it inside `GatheredParameters`. To go on training with an engine, use `ckpt_cli.load_into`.
    """
    require_having("model", model, "load_state_dict")
    require_flags(strict=strict, trusted=trusted)
    hint = "To load only what fits, pass strict=False. `ckpt_cli.load_into` can rename keys."
    options = LoadOptions(gate_of(accept, allow_missing), trusted, strict=strict, partial_hint=hint)
    module = model.module if is_engine(model) else model  # an engine's own keys begin with `module.`
    load = plan_load(module, _open_tag(checkpoint_dir, tag), options)
    report, saved = load.report, load.report.checkpoint
    if empty := [name for name in report.loaded if _is_not_gathered(load.state[name])]:
        message = f"the model's {empty[0]} is partitioned by ZeRO-3, and has no room for its values"
        raise CkptError("usage", message, hint="Call this inside `GatheredParameters`, or use `ckpt_cli.load_into`.")
    state = read_state_dict(saved, None, trusted)  # the module's hooks may have a use for keys that it does not list
    state.update({name: state[report.sources[name]] for name in report.loaded})
    for key in report.shape_mismatch:
        state.pop(key.name, None)
    module.cpu().load_state_dict(state, strict=False)
    return model


def _is_not_gathered(tensor: Any) -> bool:
    return hasattr(tensor, "ds_shape") and tensor.numel() != tensor.ds_numel


def _weights_of(checkpoint_dir: PathLike, tag: str | None, exclude_frozen: bool, gate: Gate) -> Checkpoint:
    """In DeepSpeed's order, and then the extra state, which it drops. What opening found has passed the gate."""
    require_flags(exclude_frozen_parameters=exclude_frozen)
    checkpoint = _open_tag(checkpoint_dir, tag)
    checkpoint = in_dtype(without_frozen(checkpoint) if exclude_frozen else checkpoint, FLOAT32)
    require_whole(checkpoint, gate, wants_frozen=not exclude_frozen)
    present = (item for item in checkpoint.entries.items() if item[0] not in checkpoint.absent)
    entries = dict(sorted(present, key=lambda item: _place(item[1])))
    return replace(checkpoint, entries=entries, module_versions=None, warnings=(), problems=())


def _place(entry: Entry) -> tuple[int, ...]:
    """Buffers, frozen parameters, each parameter group, the second names of ties, and then extra state."""
    if not isinstance(entry, Tensor) or entry.role is Role.EXTRA_STATE:
        return (2,)
    return bool(entry.tied_to), entry.role is not Role.BUFFER, entry.role is not Role.FROZEN, entry.group or 0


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
    if not checkpoint.run.is_deepspeed:
        raise FileNotFoundError(f"{checkpoint.location} is not a DeepSpeed tag. `ckpt_cli.load_state_dict` reads it.")
    return checkpoint
