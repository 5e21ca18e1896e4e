"""Lays out a state dict as one file or as a folder of shards, in any of the output formats."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from glob import escape
from typing import Any

from ckpt_cli.core import hints
from ckpt_cli.core.adapters.config import ADAPTER_WEIGHTS
from ckpt_cli.core.containers.nodes import Ordered, Storage, TorchTensor
from ckpt_cli.core.containers.safetensors_file import safetensors_file
from ckpt_cli.core.containers.torch_writer import torch_file
from ckpt_cli.core.errors import CkptError, Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.remote import require_writable
from ckpt_cli.core.publish.bundle import Bundle
from ckpt_cli.core.stream.output import OutputFile
from ckpt_cli.core.table.checkpoint import Entry, Tensor, Value, count_parameters, is_extra_state
from ckpt_cli.core.trainers.lightning import lightning_content
from ckpt_cli.core.trainers.names import ADAPTER_FILES, MODEL_FILES

FORMATS = ("safetensors", "torch", "lightning", "peft")
DEFAULT_SHARD_NBYTES = 5 * 10**9
_BY_SUFFIX = {"safetensors": "safetensors", "pt": "torch", "pth": "torch", "bin": "torch", "ckpt": "lightning"}
_OTHER_SUFFIXES = {
    *("gguf", "ggml", "llamafile", "onnx", "ort", "engine", "plan", "trt", "tflite", "pb", "pte", "pt2", "ptl", "jit"),
    *("h5", "hdf5", "keras", "msgpack", "npz", "npy", "pkl", "pickle", "joblib", "nemo", "distcp", "zarr", "mlmodel"),
    *("mlpackage", "pdparams", "torchscript", "tar", "gz", "tgz", "zip", "zst", "xz", "bz2", "json", "yaml", "yml"),
    *("safetensor", "savetensors", "pytorch", "torch", "cpkt"),
}
"""Of formats that are not written, and slips for those that are. A folder's name may have dots too, as in `v1.5`."""
_FOLDER_NAMES = {"safetensors": ("model", "safetensors"), "torch": ("pytorch_model", "bin")}


@dataclass(frozen=True)
class OutputKind:
    format: str
    is_folder: bool
    stem: str | None = None
    """Of the weights' files in a folder, where it is not the one that transformers looks for."""

    @classmethod
    def of(cls, out: Location, asked: str | None = None) -> OutputKind:
        """A known suffix means one file of that kind, and anything else a folder."""
        require_writable(out)
        _, dot, suffix = out.name.rpartition(".")
        implied = _BY_SUFFIX.get(suffix.lower()) if dot else None
        if dot and suffix.lower() in _OTHER_SUFFIXES and not out.is_folder():
            hint = f"End its name with {', '.join(f'.{each}' for each in _BY_SUFFIX)}, or with no suffix for a folder."
            raise CkptError("usage", f"its name asks for a .{suffix} file, which is not written", out, hint)
        if asked is not None and asked not in FORMATS:
            raise CkptError("usage", f"--format {asked} is not known", hint=f"Choose from: {', '.join(FORMATS)}.")
        kind = cls(asked or implied or "safetensors", implied is None)
        if kind.format == "lightning" and kind.is_folder:
            raise CkptError("usage", "a Lightning checkpoint is one file", out, "End the output's name with .ckpt.")
        if kind.format == "peft" and not kind.is_folder:
            raise CkptError("usage", "an adapter is a folder, with its config", out, "Give a folder's name.")
        if implied is not None and (implied == "safetensors") != (kind.format == "safetensors"):
            raise CkptError(
                "usage", f"its name says {implied}, but the format asked for is {asked}", out, "Change one."
            )
        return kind

    @property
    def holds_objects(self) -> bool:
        return self.format in ("torch", "lightning")


@dataclass(frozen=True)
class Content:
    entries: Mapping[str, Entry]
    """Absent ones are not written."""
    client_state: Mapping[Any, Any] = field(default_factory=dict)
    module_versions: Any = None
    side_files: Sequence[OutputFile] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)


def bundle_of(
    content: Content, kind: OutputKind, out: Location, max_shard_nbytes: int = DEFAULT_SHARD_NBYTES
) -> tuple[Bundle, list[Problem]]:
    entries = {name: entry for name, entry in content.entries.items() if isinstance(entry, Tensor | Value)}
    warnings = []
    if not kind.holds_objects and (objects := [name for name, entry in entries.items() if isinstance(entry, Value)]):
        entries = {name: entry for name, entry in entries.items() if isinstance(entry, Tensor)}
        message = f"safetensors holds only tensors, and has no place for this extra state: {folded_text(objects)}"
        globs = dict.fromkeys("*_extra_state" if is_extra_state(name) else escape(name) for name in objects)
        flags = hints.arguments(*(word for glob in list(globs)[:8] for word in ("--exclude", glob)))
        hint = f"A torch output (.pt) keeps it. If the model does without it, add {flags}"
        warnings.append(Problem("extra-state-dropped", message, hint=hint, tensors=tuple(objects)))
    if not any(isinstance(entry, Tensor) for entry in entries.values()):
        raise CkptError("no-tensors", "no tensor is left to write")

    if not kind.is_folder:
        return Bundle([_file(out.name, entries, kind, content)]), warnings
    if kind.format == "peft":
        return Bundle(
            [_file(ADAPTER_WEIGHTS, entries, kind, content)], ADAPTER_FILES, side_files=content.side_files
        ), warnings
    stem, suffix = _FOLDER_NAMES[kind.format]
    stem = kind.stem or stem
    shards = _split(entries, max_shard_nbytes, shares_ties=kind.holds_objects)
    if len(shards) == 1:
        return Bundle(
            [_file(f"{stem}.{suffix}", entries, kind, content)], MODEL_FILES, side_files=content.side_files
        ), warnings
    named = {f"{stem}-{number:05d}-of-{len(shards):05d}.{suffix}": shard for number, shard in enumerate(shards, 1)}
    homes = {key: name for name, shard in named.items() for key in shard}
    total = sum(_nbytes(entry, kind.holds_objects) for entry in entries.values())
    index = {
        "metadata": {"total_parameters": count_parameters(entries), "total_size": total},
        "weight_map": {key: homes[key] for key in entries},
    }
    files = [_file(name, shard, kind, Content(shard, metadata=content.metadata)) for name, shard in named.items()]
    return Bundle(files, MODEL_FILES, f"{stem}.{suffix}.index.json", index, content.side_files), warnings


def _nbytes(entry: Tensor | Value, shares_ties: bool) -> int:
    return 0 if isinstance(entry, Value) or (shares_ties and entry.tied_to) else entry.data.nbytes


def _split(entries: Mapping[str, Tensor | Value], limit: int, shares_ties: bool) -> list[dict[str, Tensor | Value]]:
    """In order, a new shard whenever the next tensor would pass `limit`. Shared storage stays together."""
    shards: list[dict[str, Tensor | Value]] = [{}]
    homes: dict[str, int] = {}
    used = 0
    for name, entry in entries.items():
        if shares_ties and isinstance(entry, Tensor) and entry.tied_to in homes:
            shards[homes[entry.tied_to or name]][name] = entry
            continue
        nbytes = _nbytes(entry, shares_ties)
        if used and nbytes and used + nbytes > limit:
            shards.append({})
            used = 0
        shards[-1][name], homes[name], used = entry, len(shards) - 1, used + nbytes
    return shards


def _file(name: str, entries: Mapping[str, Tensor | Value], kind: OutputKind, content: Content) -> OutputFile:
    tensors = {key: entry for key, entry in entries.items() if isinstance(entry, Tensor)}
    watched = {key for key, tensor in tensors.items() if tensor.holds_numbers}
    if not kind.holds_objects:
        described = {key: (tensor.shape, tensor.data) for key, tensor in tensors.items()}
        return safetensors_file(name, described, watched, content.metadata)
    state_dict = Ordered(state=content.module_versions)
    labels: dict[Storage, str] = {}
    for key, entry in entries.items():
        if isinstance(entry, Value):
            state_dict[key] = entry.node
        elif entry.tied_to in state_dict:
            state_dict[key] = state_dict[entry.tied_to]
        else:
            state_dict[key] = TorchTensor.of(entry.data, entry.shape)
            labels.update({state_dict[key].storage: key} if key in watched else {})
    root = lightning_content(content.client_state, state_dict) if kind.format == "lightning" else state_dict
    return torch_file(name, root, labels, metadata=content.metadata)
