"""Reads what `torch.save` wrote, in its zip or its legacy format. Tensors stay on disk."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

from ckpt_cli.core import dtypes, limits
from ckpt_cli.core.containers.nodes import Global, Storage
from ckpt_cli.core.containers.phrases import torch_phrases
from ckpt_cli.core.containers.sniff import Container, found_instead, sniff
from ckpt_cli.core.containers.unpickle import CutShortError, unpickle, unpickle_whole
from ckpt_cli.core.containers.zip_reader import ZipDirectory, read_directory
from ckpt_cli.core.data.blob import Blob
from ckpt_cli.core.data.pieces import Piece
from ckpt_cli.core.errors import CkptError, DamagedError, UnsupportedError
from ckpt_cli.core.io.location import File, corrupt, truncated
from ckpt_cli.core.stream.checksums import read_blob

_FIRST_LEGACY_READ_NBYTES = 1 << 16
_LEGACY_PICKLES = 5
_COUNT_NBYTES = 8


def read_torch(file: File) -> Any:
    container = sniff(file)
    if container is Container.TORCH_ZIP:
        return read_archive(read_directory(file))
    if container is Container.TORCH_LEGACY:
        return _read_legacy(file)
    raise corrupt(file, f"expected a file written by torch.save, found {found_instead(file)}")


def is_torch_file(file: File) -> bool:
    with suppress(DamagedError):  # a layout's raw data may well be empty, or begin with zeros
        return sniff(file) in (Container.TORCH_ZIP, Container.TORCH_LEGACY)
    return False


def read_archive(directory: ZipDirectory) -> Any:
    file = directory.file
    if "constants.pkl" in directory.records:
        raise UnsupportedError(
            "torchscript", "is a TorchScript program", file, "Save `torch.jit.load(path).state_dict()` first."
        )
    if not directory.records.keys() & {"data.pkl", "version", ".data/version"}:
        hint = "If it is an archive of a checkpoint, unpack it first."
        raise CkptError("not-a-checkpoint", "is a zip archive that torch.save did not write", file, hint)
    if "byteorder" in directory.records and directory.records["byteorder"][1] == len("big"):
        raise _big_endian(file)
    storages: dict[str, Storage] = {}
    empty: dict[dtypes.DType, Piece] = {}  # stage 3 saves one for each parameter

    def storage_of(reference: Any) -> Storage:
        key, dtype, numel, untyped = _parse_reference(reference, file)
        storage = storages.get(key)
        if storage is None:
            if not numel and dtype in empty and directory.is_empty(f"data/{key}"):
                return storages.setdefault(key, Storage(empty[dtype], key, untyped))
            entry = directory.entry(f"data/{key}")
            if entry.nbytes != numel * dtype.itemsize:
                raise corrupt(
                    file, f"entry {entry.label} should have {numel * dtype.itemsize:,} bytes, not {entry.nbytes:,}"
                )
            data = Piece(entry, 0, dtype, numel)
            storage = storages[key] = Storage(data if numel else empty.setdefault(dtype, data), key, untyped)
        if storage.data.dtype is not dtype and not numel:  # empty storages may share a key
            return Storage(Piece(directory.entry(f"data/{key}"), 0, dtype, 0), key, untyped)
        return storage

    entry = directory.entry("data.pkl")
    limits.enforce(entry.nbytes, limits.PICKLE_NBYTES, "the size of its pickle in bytes", file)
    return unpickle_whole(read_blob(entry), file, storage_of, phrases=partial(torch_phrases, storage_of))


def _parse_reference(reference: Any, file: File) -> tuple[str, dtypes.DType, int, bool]:
    """The key, dtype, element count and untypedness in a persistent id."""
    label, storage_class, key, _device, numel, *view = reference
    if label != "storage" or type(storage_class) is not Global or type(key) is not str:
        raise ValueError("a reference to a storage is malformed")
    if type(numel) is not int or numel < 0:
        raise ValueError("a storage's size is not a count")
    if any(view):
        raise UnsupportedError("old-torch", "holds views of storages, as torch before 0.4 saved them", file)
    if storage_class.name.startswith(("QInt", "QUInt")):
        raise UnsupportedError(
            "quantized", "holds torch's quantized tensors", file, "Save them again after `.dequantize()`."
        )
    if storage_class.name == "UntypedStorage":
        return key, dtypes.UINT8, numel, True
    if storage_class.name not in dtypes.BY_STORAGE_CLASS:
        raise ValueError(f"{storage_class.name[:60]} is not a kind of storage")
    return key, dtypes.BY_STORAGE_CLASS[storage_class.name], numel, False


def _big_endian(file: File) -> UnsupportedError:
    return UnsupportedError(
        "big-endian", "was saved on a big-endian machine", file, "Load it and save it again with torch."
    )


def _read_legacy(file: File) -> Any:
    """Five pickles, then each storage after its element count. Nothing says how long the pickles are."""
    nbytes = _FIRST_LEGACY_READ_NBYTES
    while True:
        nbytes = min(nbytes, file.nbytes, limits.PICKLE_NBYTES)
        try:
            return _parse_legacy(file, file.read(0, nbytes))
        except CutShortError:
            if nbytes == file.nbytes:
                raise truncated(file, f"it ends after {nbytes:,} bytes, inside its pickle") from None
            limits.enforce(nbytes + 1, limits.PICKLE_NBYTES, "the size of its pickle in bytes", file)
        nbytes *= 8


def _parse_legacy(file: File, head: bytes) -> Any:
    storages: dict[str, Storage] = {}
    blobs: dict[str, Blob] = {}

    def storage_of(reference: Any) -> Any:
        if type(reference) is tuple and len(reference) > 1 and reference[0] == "module":
            return reference[1]  # a class, followed by its source
        key, dtype, numel, untyped = _parse_reference(reference, file)
        if key not in storages:
            blobs[key] = Blob(file, 0, numel * dtype.itemsize)
            storages[key] = Storage(Piece(blobs[key], 0, dtype, numel), key, untyped)
        return storages[key]

    pickles, position = [], 0
    for _ in range(_LEGACY_PICKLES):
        value, position = unpickle(head, file, storage_of, position, phrases=partial(torch_phrases, storage_of))
        pickles.append(value)
    _magic, _protocol, system, value, keys = pickles
    if isinstance(system, dict) and system.get("little_endian") is False:
        raise _big_endian(file)
    if type(keys) is not list or not all(type(key) is str for key in keys) or sorted(keys) != sorted(blobs):
        raise corrupt(file, "its list of storages does not match its tensors")
    for key in keys:
        blobs[key].position = position + _COUNT_NBYTES
        position = blobs[key].position + blobs[key].nbytes
    if position > file.nbytes:
        raise truncated(file, f"expected {position:,} bytes, found {file.nbytes:,}")
    for key in keys:
        count = file.read(blobs[key].position - _COUNT_NBYTES, _COUNT_NBYTES)
        if int.from_bytes(count, "little") != storages[key].data.numel:
            raise corrupt(file, f"storage {key[:40]} does not have the size that its pickle gives")
    return value
