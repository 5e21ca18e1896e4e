"""Accounts for all that a file holds before it goes: as the weights, as the optimizer's state, or as the rest."""

from __future__ import annotations

import hashlib
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ckpt_cli.core.containers.nodes import Storage, TorchTensor, descendants
from ckpt_cli.core.containers.repickle import repickle
from ckpt_cli.core.containers.safetensors_file import read_with_metadata
from ckpt_cli.core.containers.sniff import Container, sniff
from ckpt_cli.core.containers.torch_reader import read_torch
from ckpt_cli.core.containers.torch_writer import METADATA_ENTRY
from ckpt_cli.core.containers.zip_reader import is_one_archive, read_directory
from ckpt_cli.core.data.blob import Blob
from ckpt_cli.core.data.pieces import Data, Piece
from ckpt_cli.core.errors import CkptError, some_of
from ckpt_cli.core.io.location import File, Location
from ckpt_cli.core.layouts import registry
from ckpt_cli.core.layouts.slimmed import Rest
from ckpt_cli.core.layouts.state_dict import unread_tensor
from ckpt_cli.core.runs.optimizers import without_optimizers
from ckpt_cli.core.stream.engine import Stream, StreamOptions
from ckpt_cli.core.table.checkpoint import Checkpoint

_TORCHS_ENTRY = re.compile(r"data\.pkl|data/.+|byteorder|version|\.data/.+|\.format_version|\.storage_alignment|.*/|")
_DEEPEST = 8
_GONE = object()
_HINT = "Move that elsewhere, or keep this checkpoint whole with --keep."


def rest_in(checkpoint: Checkpoint, files: Mapping[str, File]) -> Rest:
    """What would be lost with these files, given the table and its client state. `files` go by their paths.

    A value is left out where the first file that has its key has the same, as most ranks do.
    """
    layout, weights = registry.layout_of(checkpoint), _WeightBytes(checkpoint)
    client_state = without_optimizers(dict(checkpoint.client_state))
    firsts: dict[Any, bytes] = {}
    rest = {}
    for path, file in files.items():
        held = layout.left_out_of(checkpoint, path)
        if held is None:
            held = {key: each for key, each in _beside_optimizers(file).items() if key not in layout.optimizer_keys}
        kept = {}
        for key, value in held.items():
            if key in client_state and key not in firsts:
                firsts[key] = _fingerprint(client_state[key])
            other = value if key in client_state else weights.removed_from(value, key)
            if other is _GONE or (mark := _fingerprint(other)) == firsts.get(key):
                continue
            firsts.setdefault(key, mark)
            kept[key] = other
        if sharded := [key for key, value in kept.items() if any(map(unread_tensor, descendants(value)))]:
            message = f"holds sharded or special tensors that are not the model's, under {some_of(sharded)}"
            raise CkptError("would-lose", message, file, _HINT)
        if kept:
            rest[path] = kept
    return rest


def require_only_optimizer(place: Location) -> None:
    """Its name does not show that: an optimizer's wrapper may keep averaged weights there."""
    if place.is_folder():
        others = (registry.layout_at(place, place.listing()) or registry.FILES).beside_optimizer(place)
    else:
        others = list(_beside_optimizers(place.open()))
    if others:
        raise CkptError("would-lose", f"holds more than an optimizer's state: {some_of(others)}", place, _HINT)


def read_all_of(file: File) -> Any:
    """What `torch.load` gives. Raises if the file holds more than that."""
    root = read_torch(file)
    if is_one_archive(file):
        names = read_directory(file).records
        if more := [name for name in names if name != METADATA_ENTRY and not _TORCHS_ENTRY.fullmatch(name)]:
            raise CkptError("would-lose", f"has entries that torch did not write: {some_of(more)}", file, _HINT)
        return root
    storages = (each.storage if isinstance(each, TorchTensor) else each for each in descendants(root))
    blobs = [piece.blob for piece in _pieces(each.data for each in storages if isinstance(each, Storage))]
    if max((blob.position + blob.nbytes for blob in blobs), default=file.nbytes) < file.nbytes:
        raise CkptError("would-lose", "goes on after what torch.load reads", file, _HINT)
    return root


def _beside_optimizers(file: File) -> Mapping[Any, Any]:
    container = sniff(file)
    if container is Container.SAFETENSORS:
        tensors, metadata = read_with_metadata(file)
        return {**tensors, "__metadata__": metadata}
    if container is Container.JSON:
        return {"text": file.location.read_whole().decode(errors="surrogateescape")}
    if container is Container.OTHER or (container is Container.TORCH_ZIP and not is_one_archive(file)):
        message = "has the name of one of the checkpoint's files, but what it holds is not known"
        raise CkptError("would-lose", message, file, _HINT)
    rest: dict[str, Any] = without_optimizers({"value": read_all_of(file)})
    return rest["value"] if isinstance(rest.get("value"), dict) else rest


class _WeightBytes:
    """The stored bytes that a table gives."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        tensors = [each for each in checkpoint.tensors.values() if not each.tied_to]
        inner = [each.data for each in descendants(checkpoint.values) if isinstance(each, TorchTensor)]
        spans: defaultdict[object, list[tuple[int, int]]] = defaultdict(list)
        for piece in _pieces([*(each.data for each in tensors), *(each.copy for each in tensors if each.copy), *inner]):
            spans[_place(piece.blob)].append((piece.offset, piece.offset + piece.nbytes))
        self._spans = {place: _joined(each) for place, each in spans.items()}
        self._given: set[object] = set()
        self._firsts: dict[Any, TorchTensor] = {}

    def removed_from(self, value: Any, key: Any, depth: int = _DEEPEST) -> Any:
        """`_GONE` if it holds nothing else."""
        if isinstance(value, TorchTensor):
            return _GONE if self._has(value, key) else _by_itself(value)
        if unread_tensor(value):  # a rank's slice, beside which lie the ranks of its mesh
            inner = [each for each in descendants(value) if isinstance(each, TorchTensor)]
            return _GONE if not inner or any(self._has(each, key) for each in inner) else value
        if not isinstance(value, dict) or not value or not depth:
            return value
        members = {name: self.removed_from(each, name, depth - 1) for name, each in value.items()}
        if all(members[name] is each for name, each in value.items()):
            return value
        return {name: each for name, each in members.items() if each is not _GONE} or _GONE

    def _has(self, tensor: TorchTensor, key: Any) -> bool:
        """Also true of a copy of such a tensor under the same key, as other ranks have."""
        if not tensor.numel:
            return True
        (piece,) = _pieces([tensor.data])
        spans = self._spans.get(_place(piece.blob), [])
        index = bisect_right(spans, piece.offset, key=lambda span: span[0])
        mark = (key, _identity(piece), tensor.dtype, tensor.shape, tensor.strides)
        if index and spans[index - 1][1] >= piece.offset + piece.nbytes:
            self._given.add(mark)
            self._firsts.setdefault(key, tensor)
        return mark in self._given or (key in self._firsts and _are_equal(tensor, self._firsts[key]))


def _by_itself(tensor: TorchTensor) -> TorchTensor:
    """A view would bring all of its storage along, which may hold a whole group of parameters."""
    return TorchTensor.of(tensor.data, tensor.shape) if tensor.numel < tensor.typed.numel else tensor


def _are_equal(one: TorchTensor, other: TorchTensor) -> bool:
    from ckpt_cli.core.data.casts import same_bytes  # numpy is slow to import

    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    found: set[bool] = set()
    with Stream(StreamOptions(jobs=1, readers=1, check_crc=False)) as stream:
        stream.scan("Comparing", [[one.data, other.data]], lambda _, __, buffers: found.add(same_bytes(*buffers)))
    return found == {True}


def _pieces(data: Iterable[Data]) -> Iterator[Piece]:
    """A stage 3 group's parameters all name the same list of ranks, which is followed once."""
    pending, seen = list(data), dict[int, Sequence[Data]]()
    while pending:
        each = pending.pop()
        if isinstance(each, Piece):
            yield each
        elif id(sources := each.sources) not in seen:
            seen[id(sources)] = sources
            pending += sources


def _joined(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        else:
            joined.append((start, stop))
    return joined


def _place(blob: Blob) -> object:
    return blob.file.location.path, blob.position


def _identity(piece: Piece) -> object:
    """Equal for two that hold the same bytes, as far as can be told without reading them."""
    blob = piece.blob
    return _place(blob) if blob.crc is None else (blob.crc, blob.nbytes), piece.offset, piece.nbytes


def _fingerprint(value: Any) -> bytes:
    pickled, storages = repickle(value)
    stored = [_identity(each.data) if isinstance(each.data, Piece) else id(each) for each in storages]
    return hashlib.sha256(pickled + repr(stored).encode()).digest()
