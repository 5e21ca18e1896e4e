"""Tells a save that is still being written from one that died."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping

from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.numbering import step_in_name
from ckpt_cli.core.runs.health import State
from ckpt_cli.core.runs.save import Files, Save
from ckpt_cli.core.trainers.trainer import FileRole

LOOKS_APART_S = 2.0
_FRESH_S = 600
"""Ranks wait for each other, so a live save may pause for minutes."""

_Look = frozenset[tuple[str, int, int]]


def last_change(files: Files) -> float | None:
    return max((listed.modified for listed in files.values() if listed.modified is not None), default=None)


def is_fresh(files: Files) -> bool:
    return time.time() - (last_change(files) or 0) < _FRESH_S


def may_be_open(save: Save, run: Mapping[Save, Files]) -> bool:
    """By the listings: nothing shows that its trainer has finished it, it is fresh, and no later step was saved."""
    if not save.lacking(FileRole.CLOSING) and (save.is_latest or save.holding(FileRole.CLOSING)):
        return False
    folder = save.own_path.describe()
    if not is_fresh(run[save] or ({"": folder} if folder else {})):
        return False
    own = step_in_name(save.name)  # its files may not tell yet
    if own is None:
        return (last_change(run[save]) or math.inf) >= max(last_change(files) or 0 for files in run.values())
    return all((step_in_name(other.name) or 0) <= own for other in run)


def is_being_written(save: Save, state: State, run: Mapping[Save, Files]) -> bool:
    """At one look. `state` is the judge's."""
    return (state is State.DAMAGED or bool(save.lacking(FileRole.CLOSING))) and may_be_open(save, run)


class Watch:
    """Takes the first look when made. Do that before judging the files, so that no change in between is missed."""

    def __init__(self, paths: Iterable[Location]) -> None:
        self._first = {path: _look(path) for path in dict.fromkeys(paths)}
        self._taken = time.monotonic()

    def changed(self, paths: Iterable[Location]) -> list[Location]:
        """Takes the second look. A path that the first did not cover must still be absent."""
        time.sleep(max(0.0, self._taken + LOOKS_APART_S - time.monotonic()))
        return [path for path in dict.fromkeys(paths) if _look(path) != self._first.get(path, frozenset())]

    def require_still(self, paths: Iterable[Location]) -> None:
        if changed := self.changed(paths):
            raise CkptError(
                "still-growing",
                "is still being written (its sizes or times changed between two looks), so nothing was changed",
                changed[0],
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
