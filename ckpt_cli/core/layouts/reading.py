"""Opens the files of one checkpoint: many at once, going on past damaged ones, and none twice."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from ckpt_cli.core.errors import DamagedError, Problem
from ckpt_cli.core.io.location import File, Location
from ckpt_cli.core.stream.threads import REQUESTS_IN_FLIGHT, map_in_threads

K = TypeVar("K")
T = TypeVar("T")

_last_read: ContextVar[dict[object, Any] | None] = ContextVar("last_read", default=None)


@contextmanager
def keeping_last_read() -> Iterator[None]:
    """Around a job that asks for a save's step, then its table, then its partitions, all of which one pickle holds."""
    token = _last_read.set({})
    try:
        yield
    finally:
        _last_read.reset(token)


def read_or_kept(file: File, read: Callable[[File], T]) -> T:
    """Callers share the result, so none may change it."""
    kept, key = _last_read.get(), (str(file), file.location.path, file.nbytes, file.stamp, read)
    if kept is None or file.location.is_remote:  # not every store gives a version
        return read(file)
    if key not in kept:
        kept.clear()
        kept[key] = read(file)
    return cast(T, kept[key])


def read_each(locations: Mapping[K, Location], read: Callable[[K, Location], T]) -> tuple[dict[K, T], list[Problem]]:
    """What could be read, and what is wrong with the rest, so that all damage is reported at once."""

    def attempt(key: K) -> T | DamagedError:
        try:
            return read(key, locations[key])
        except DamagedError as error:
            return error

    threads = REQUESTS_IN_FLIGHT if any(location.is_remote for location in locations.values()) else 1
    results = dict(zip(locations, map_in_threads(attempt, list(locations), threads), strict=True))
    problems = [each for result in results.values() if isinstance(result, DamagedError) for each in result.problems]
    return {key: result for key, result in results.items() if not isinstance(result, DamagedError)}, problems
