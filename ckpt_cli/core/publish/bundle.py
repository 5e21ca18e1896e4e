"""What is to be published, and who writes it."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from ckpt_cli.core.stream.output import OutputFile

T = TypeVar("T")


@dataclass(frozen=True)
class Bundle:
    """One file; or, for a folder, weight files with their index and side files."""

    weights: Sequence[OutputFile]
    replaces: re.Pattern[str] | None = None
    """For a folder: the names in it that make up an earlier output. None for one file."""
    index_name: str | None = None
    index: dict[str, Any] = field(default_factory=dict)
    side_files: Sequence[OutputFile] = ()

    def index_text(self, renamed: Mapping[str, str]) -> bytes:
        """The index, with the shards that are in `renamed` under their other names."""
        weight_map = {key: renamed.get(name, name) for key, name in self.index["weight_map"].items()}
        return (json.dumps({**self.index, "weight_map": weight_map}, indent=2) + "\n").encode()

    @property
    def small_files(self) -> list[OutputFile]:
        if self.index_name is None:
            return list(self.side_files)
        return [*self.side_files, OutputFile.of(self.index_name, self.index_text({}))]

    @property
    def files(self) -> list[OutputFile]:
        return [*self.weights, *self.small_files]

    @property
    def entry_point(self) -> str:
        """The file that a loader opens first. It is published last."""
        return self.index_name or self.weights[0].name

    @property
    def shards(self) -> list[str]:
        """The weight files that a loader finds through the entry point."""
        return [file.name for file in self.weights if file.name != self.entry_point]


def is_entry_point(name: str) -> bool:
    return "-of-" not in name


class Workers(Protocol):
    """The processes that share one job. Rank 0 leads."""

    rank: int
    size: int

    def together(self, step: Callable[[], T]) -> list[T]:
        """Every member calls this. Returns each one's result, or raises on all if any fails or dies."""

    def check(self) -> None:
        """Raises, in the middle of a step, if another member has failed."""


class OneWorker:
    rank = 0
    size = 1

    def together(self, step: Callable[[], T]) -> list[T]:
        return [step()]

    def check(self) -> None:
        pass


def by_leader(workers: Workers, step: Callable[[], T]) -> T:
    return workers.together(lambda: [step()] if workers.rank == 0 else [])[0][0]


def share_of(files: Sequence[OutputFile], workers: Workers) -> list[OutputFile]:
    """This member's files: each goes to whoever has the fewest bytes so far."""
    loads, own = [0] * workers.size, []
    for file in files:
        rank = loads.index(min(loads))
        loads[rank] += file.nbytes
        if rank == workers.rank:
            own.append(file)
    return own
