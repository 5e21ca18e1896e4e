"""What ckpt notes in a weights file of its own, where loaders do not look: how it was made, and from what."""

from __future__ import annotations

import contextlib
import json

from ckpt_cli.core import limits
from ckpt_cli.core.containers.sniff import Container, sniff
from ckpt_cli.core.containers.torch_writer import METADATA_ENTRY
from ckpt_cli.core.containers.zip_reader import read_directory
from ckpt_cli.core.io.location import File

SLIMMED = "ckpt_slimmed"
"""The version of the slimmed form."""
ROUNDED_TO = "ckpt_rounded_to"
ORIGINAL = "ckpt_original"
"""Identifies the save that a slimmed checkpoint once was."""
MADE_FROM = "ckpt_made_from"
"""Identifies the save and the flags that `--all-tags` made an output from."""
AVERAGE_OF = "ckpt_average_of"
TRAINED_WITH = "ckpt_trained_with"
"""For weights under a trainer's own names: the run's settings that decide what they compute."""

_LONGEST_NBYTES = 1 << 20
_ENDING_NBYTES = 512
_OPENING = b'{"__metadata__":'


def read_metadata(file: File) -> dict[str, str]:
    """Empty for a file that others wrote. We put it first in a safetensors header, whose rest is not parsed."""
    container, raw = sniff(file), b""
    if container is Container.SAFETENSORS:
        header_nbytes = min(int.from_bytes(file.read(0, 8), "little"), file.nbytes - 8)
        raw = file.read(8, min(header_nbytes, _LONGEST_NBYTES))
        if SLIMMED.encode() in raw:  # a slimmed file keeps its trainer's metadata, which may be long
            raw = file.read(8, min(header_nbytes, limits.HEADER_NBYTES))
        raw = raw.removeprefix(_OPENING) if raw.startswith(_OPENING) else b""
    elif (
        container is Container.TORCH_ZIP
        and _lists_it(file)
        and METADATA_ENTRY in (directory := read_directory(file)).records
    ):
        entry = directory.entry(METADATA_ENTRY)
        raw = file.read(entry.start(), min(entry.nbytes, _LONGEST_NBYTES))
    with contextlib.suppress(ValueError, RecursionError, AttributeError):
        found = json.JSONDecoder().raw_decode(raw.decode("latin-1"))[0]  # ours is ASCII
        return {key: str(value) for key, value in found.items() if key.startswith("ckpt_")}
    return {}


def _lists_it(file: File) -> bool:
    """Our entry is the last, so most files' directories need not be parsed again."""
    nbytes = min(file.nbytes, _ENDING_NBYTES)
    return METADATA_ENTRY.encode() in file.read(file.nbytes - nbytes, nbytes)
