"""Megatron's `integrity.json`, which has the SHA-256 of each file beside it."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

from ckpt_cli.core.containers.settings import read_settings
from ckpt_cli.core.errors import Problem
from ckpt_cli.core.io.location import COPY_AGAIN, Location
from ckpt_cli.core.stream.threads import map_in_threads
from ckpt_cli.core.table.checkpoint import Checkpoint

_MANIFEST = "integrity.json"
_BLOCK_NBYTES = 4 << 20
_FILES_AT_ONCE = 4


@dataclass(frozen=True)
class Integrity:
    checked: list[Location]
    problems: list[Problem]


def check_integrity(checkpoint: Checkpoint) -> Integrity:
    """SHA-256 cannot be joined from parts, so this is a read of its own."""
    folders = dict.fromkeys(file.location.parent for file in checkpoint.files if file.location.name == ".metadata")
    digests: dict[Location, object] = {}
    problems = []
    for manifest in (folder / _MANIFEST for folder in folders if (folder / _MANIFEST).is_file()):
        saved = read_settings(manifest)
        is_known = isinstance(saved, dict) and saved.get("algorithm", "sha256") == "sha256"
        if is_known and isinstance(saved.get("files"), dict):
            digests |= {manifest.parent.inside(name, manifest): each for name, each in saved["files"].items()}
        else:
            problems.append(Problem("corrupt", "does not list files with their SHA-256", str(manifest), COPY_AGAIN))
    found = map_in_threads(lambda file: _mismatch(file, digests[file]), list(digests), _FILES_AT_ONCE)
    return Integrity(list(digests), [*problems, *filter(None, found)])


def _mismatch(location: Location, wanted: object) -> Problem | None:
    if not location.is_file():
        return Problem("missing-file", f"is missing; {_MANIFEST} names it", str(location), COPY_AGAIN)
    file, digest = location.open(), hashlib.sha256()
    for start in range(0, file.nbytes, _BLOCK_NBYTES):
        digest.update(file.read(start, min(_BLOCK_NBYTES, file.nbytes - start)))
    if digest.hexdigest() == wanted:
        return None
    message = f"is corrupt: {_MANIFEST} gives it the SHA-256 {wanted!s:.16}..., found {digest.hexdigest():.16}..."
    return Problem("crc-mismatch", message, str(location), f"Its bytes changed after it was saved. {COPY_AGAIN}")
