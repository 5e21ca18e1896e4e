"""Turns the bytes of a user's file into text."""

from __future__ import annotations

from ckpt_cli.core.errors import DamagedError
from ckpt_cli.core.kinds import ProblemKind


def text_of(raw: bytes, path: object, kind: ProblemKind) -> str:
    """Only UTF-8. A guess at another encoding could make two different files read the same."""
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        message = f"is not UTF-8 text: line {line} has the byte 0x{error.object[error.start]:02x}"
        hint = "If it is not damaged, save it again as UTF-8. Windows PowerShell's `>` writes UTF-16."
        raise DamagedError(kind, message, path, hint) from None
