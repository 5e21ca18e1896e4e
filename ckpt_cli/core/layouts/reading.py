"""Opens many files of one checkpoint, going on past damaged ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

from ckpt_cli.core.errors import DamagedError, Problem
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.stream.threads import REQUESTS_IN_FLIGHT, map_in_threads

K = TypeVar("K")
T = TypeVar("T")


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
