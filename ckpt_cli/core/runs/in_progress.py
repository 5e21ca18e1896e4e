"""Tells a save that is still being written from one that died: only the first changes between two looks."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable, Iterator

from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.location import Location

LOOKS_APART_S = 2.0

_Look = frozenset[tuple[str, int, int]]


class Watch:
    """Takes the first look when made. Do that before judging the files, so that no change in between is missed."""

    def __init__(self, paths: Iterable[Location]) -> None:
        self._first = {path: _look(path) for path in dict.fromkeys(paths)}
        self._taken = time.monotonic()

    def require_still(self, paths: Iterable[Location]) -> None:
        """A path that the first look did not cover must still be absent."""
        time.sleep(max(0.0, self._taken + LOOKS_APART_S - time.monotonic()))
        for path in dict.fromkeys(paths):
            if _look(path) != self._first.get(path, frozenset()):
                raise CkptError(
                    "still-growing",
                    "is still being written (its sizes or times changed between two looks), so nothing was changed",
                    path,
                    "A job is probably saving there. Wait until it has ended, then run this again.",
                )


def _look(path: Location) -> _Look:
    return frozenset(_stamps(path.path))


def _stamps(top: str) -> Iterator[tuple[str, int, int]]:
    inner = (os.path.join(folder, name) for folder, folders, files in os.walk(top) for name in (*folders, *files))
    for path in (top, *inner):
        with contextlib.suppress(OSError):
            status = os.stat(path)
            yield path, status.st_size, status.st_mtime_ns
