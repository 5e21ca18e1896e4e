"""Retries with back-off, for faults that pass."""

from __future__ import annotations

import errno
import time
from collections.abc import Callable
from typing import TypeVar

from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.secrets import scrub_foreign
from ckpt_cli.core.kinds import ProblemKind

T = TypeVar("T")

RETRIES = 5
FIRST_DELAY_S = 0.1
LONGEST_DELAY_S = 10.0

_TRANSIENT_ERRNOS = {
    errno.EAGAIN,
    errno.EBUSY,
    errno.ECONNABORTED,
    errno.ECONNRESET,
    errno.EHOSTUNREACH,
    errno.EINTR,
    errno.EIO,
    errno.ENETDOWN,
    errno.ENETRESET,
    errno.ENETUNREACH,
    errno.ESTALE,
    errno.ETIMEDOUT,
}
_HINTS = {
    errno.EACCES: "Check the permissions of it and of its folder.",
    errno.EPERM: "Check the permissions of it and of its folder.",
    errno.EROFS: "Choose a place that can be written to.",
    errno.ENOSPC: "Free some space, or write to another disk.",
    errno.EDQUOT: "Free some of your quota, or write to another disk.",
    errno.ENOLCK: "Start the NFS lock service, mount with local_lock=flock, or write to another disk.",
    errno.EMFILE: "Lower --jobs and --readers, or raise `ulimit -n`.",
}


def is_transient(error: Exception) -> bool:
    """Whether a mounted file system may well succeed if asked again."""
    return isinstance(error, TimeoutError | ConnectionError) or (
        isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS
    )


def retrying(
    action: Callable[[], T], transient: Callable[[Exception], bool] = is_transient, retries: int = RETRIES
) -> T:
    """The result of `action`. Its last failure, or its first lasting one, is raised."""
    for attempt in range(retries):
        try:
            return action()
        except Exception as error:
            if not transient(error):
                raise
        time.sleep(min(FIRST_DELAY_S * 2**attempt, LONGEST_DELAY_S))
    return action()


def io_error(error: Exception, verb: str, path: object) -> CkptError:
    number = getattr(error, "errno", None)
    reason = scrub_foreign(str(getattr(error, "strerror", None) or error) or type(error).__name__)
    if isinstance(error, PermissionError):
        return CkptError("permission", f"cannot {verb} it: {reason}", path, _HINTS[errno.EACCES])
    kind: ProblemKind = "disk-full" if number in (errno.ENOSPC, errno.EDQUOT) else "io"
    return CkptError(kind, f"cannot {verb} it: {reason}", path, _HINTS.get(number or 0))


def attempt(action: Callable[[], T], verb: str, path: object) -> T:
    """`retrying`, with a failure put in our own words."""
    try:
        return retrying(action)
    except OSError as error:
        raise io_error(error, verb, path) from error
