"""Tells a save that is still being written from one that died."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping

from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.location import Listed, Location
from ckpt_cli.core.runs.scan import Candidate
from ckpt_cli.core.runs.state_files import lacks_closing_file
from ckpt_cli.core.trainers.names import CLOSING_FILES, step_in_name

LOOKS_APART_S = 2.0
_FRESH_S = 600
"""Ranks wait for each other, so a live save may pause for minutes."""

_Look = frozenset[tuple[str, int, int]]


def last_change(files: Mapping[str, Listed]) -> float | None:
    return max((listed.modified for listed in files.values() if listed.modified is not None), default=None)


def is_fresh(files: Mapping[str, Listed]) -> bool:
    return time.time() - (last_change(files) or 0) < _FRESH_S


def looks_unfinished(candidate: Candidate, is_damaged: bool, run: Mapping[Candidate, Mapping[str, Listed]]) -> bool:
    """At one look: it lacks what its trainer writes last, it is fresh, and no later step was saved."""
    is_unclosed = lacks_closing_file(candidate)
    is_closed = not is_unclosed and (candidate.is_latest or not candidate.names.isdisjoint(CLOSING_FILES))
    if is_closed or not (is_damaged or is_unclosed):
        return False
    folder = candidate.own_path.describe()
    if not is_fresh(run[candidate] or ({"": folder} if folder else {})):
        return False
    own = step_in_name(candidate.name)
    if own is None:
        return (last_change(run[candidate]) or math.inf) >= max(last_change(files) or 0 for files in run.values())
    return all((step_in_name(other.name) or 0) <= own for other in run)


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
