"""A small file that names the save from which a trainer resumes."""

from __future__ import annotations

from dataclasses import dataclass

from ckpt_cli.core.errors import DamagedError, Problem
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.text import text_of

LONGEST_POINTER_NBYTES = 4096


@dataclass(frozen=True)
class Pointer:
    file: Location
    target: str
    """The name of the folder that it leads to; or its own text, if there is a `problem`."""
    problem: Problem | None = None
    """Why it leads to no folder."""


def pointer_content(file: Location) -> bytes:
    opened = file.open()
    return opened.read(0, min(opened.nbytes, LONGEST_POINTER_NBYTES))


def read_pointer(file: Location) -> Pointer:
    try:
        return Pointer(file, text_of(pointer_content(file), file, "bad-latest").strip().rstrip("/"))
    except DamagedError as error:
        return Pointer(file, "", error.problems[0])
