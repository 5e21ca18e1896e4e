"""Arguments that landed in the wrong place. Python takes any text for True, and would go on without a word."""

from __future__ import annotations

from typing import Any

from ckpt_cli.core.errors import CkptError

_BY_KEYWORD = "Check the order of the arguments, or give them by name"


def require_flags(meant: str | None = None, **flags: Any) -> None:
    """`meant` is the argument that callers are apt to give in the place of one of `flags`."""
    for name, value in flags.items():
        if value not in (True, False, None):
            hint = f"{_BY_KEYWORD}, as in {meant}={value!r}." if meant else f"{_BY_KEYWORD}."
            raise CkptError("usage", f"{name} must be True or False, and is {value!r}", hint=hint)


def require_count(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        message = f"{name} must be a whole number, {least} or more, and is {value!r}"
        raise CkptError("usage", message, hint=f"{_BY_KEYWORD}.")


def require_having(name: str, value: Any, *attributes: str) -> None:
    if lacking := [each for each in attributes if not hasattr(value, each)]:
        message = f"{name} is of the type {type(value).__name__}, which has no `{lacking[0]}`"
        raise CkptError("usage", message, hint=f"{_BY_KEYWORD}.")
