"""Tells what kind of file something is from its first bytes, never from its name."""

from __future__ import annotations

from enum import Enum

from ckpt_cli.core.containers.zip_reader import LOCAL_MAGIC
from ckpt_cli.core.errors import CkptError, DamagedError
from ckpt_cli.core.io.location import COPY_AGAIN, File, truncated

_LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
_LFS_MAGIC = b"version https://git-lfs"
_GGUF_MAGIC = b"GGUF"
_HEAD_NBYTES = 64
_OTHER_FORMATS = {
    _GGUF_MAGIC: "a GGUF file",
    b"\x89HDF": "an HDF5 file",
    b"\x93NUMPY": "a numpy array",
    b"\x1f\x8b": "a gzip archive",
    b"\x28\xb5\x2f\xfd": "a zstd archive",
    b"<!DOCTYPE": "a web page, as a failed download leaves",
    b"<html": "a web page, as a failed download leaves",
}


class Container(Enum):
    TORCH_ZIP = "torch zip"
    TORCH_LEGACY = "torch legacy"
    SAFETENSORS = "safetensors"
    JSON = "JSON"
    OTHER = "other"


def sniff(file: File) -> Container:
    """Raises for the files that stand where data should be: empty ones, zeros, and Git LFS pointers."""
    head = file.read(0, min(file.nbytes, _HEAD_NBYTES))
    if head.startswith(LOCAL_MAGIC):
        return Container.TORCH_ZIP
    if head.startswith(b"\x80") and _LEGACY_MAGIC in head[:24]:
        return Container.TORCH_LEGACY
    if not head:
        raise DamagedError("empty", "is empty (0 bytes)", file, f"A save or a copy was cut short. {COPY_AGAIN}")
    if head.startswith(_LFS_MAGIC):
        raise DamagedError(
            "lfs-pointer",
            "is a Git LFS pointer, not the data that it stands for",
            file,
            "Run `git lfs install && git lfs pull` in that repository.",
        )
    if not any(head):
        raise DamagedError("corrupt", "begins with zeros, as a file does that was never written", file, COPY_AGAIN)
    if head[8:9] == b"{" and head[7] == 0 and not head.startswith(_GGUF_MAGIC):  # there, "{" is 123 tensors
        return Container.SAFETENSORS
    if LOCAL_MAGIC.startswith(head) or (b"\x80\x02" + _LEGACY_MAGIC).startswith(head):
        raise truncated(file, f"it has only {len(head)} bytes")
    return Container.JSON if head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{") else Container.OTHER


def is_gguf(file: File) -> bool:
    return file.read(0, min(file.nbytes, len(_GGUF_MAGIC))) == _GGUF_MAGIC


def found_instead(file: File) -> str:
    head = file.read(0, min(file.nbytes, 16))
    known = [name for magic, name in _OTHER_FORMATS.items() if head.startswith(magic)]
    return known[0] if known else f"a file that begins with {head[:8]!r}"


def not_a_checkpoint(file: File) -> CkptError:
    return CkptError(
        "not-a-checkpoint",
        f"expected a torch or safetensors file, found {found_instead(file)}",
        file,
        "Give a DeepSpeed save folder, a Trainer or Lightning checkpoint, or a .pt or .safetensors file.",
    )
