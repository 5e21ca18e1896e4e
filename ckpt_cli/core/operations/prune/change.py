"""What pruning one checkpoint writes and removes."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.location import File, Location
from ckpt_cli.core.layouts import registry
from ckpt_cli.core.layouts.dcp.stored import METADATA
from ckpt_cli.core.layouts.layout import Source
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.runs.save import Save
from ckpt_cli.core.stream.output import OutputFile
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.trainers.trainer import FileRole

EXACTLY = ReadOptions(thorough=True, without_averages=True)


@dataclass(frozen=True)
class Rewrite:
    """One file of weights, to be written, read back and compared with `table`, and then put at `place`."""

    place: Location
    content: OutputFile
    table: Checkpoint
    source: Source | None
    """None for a plain file, which takes the place of the old."""


@dataclass
class Change:
    rewrites: list[Rewrite] = field(default_factory=list)
    notes: dict[Location, bytes] = field(default_factory=dict)
    """Small files that must be there before anything goes."""
    removals: list[File] = field(default_factory=list)
    to_verify: list[Checkpoint] = field(default_factory=list)
    """What must verify before anything goes: masters against their copies, and what a killed prune had slimmed."""
    is_begun: bool = False
    """A killed prune began it, so it is finished whatever that frees."""
    takes_all: bool = False
    """Nothing else lies in the checkpoint's folder."""

    @property
    def freed_nbytes(self) -> int:
        """A file that has another name elsewhere frees nothing."""
        replaced = [place for place in self.written if place.is_file()]
        found = [os.lstat(each.path) for each in (*(file.location for file in self.removals), *replaced)]
        names = Counter(status.st_ino for status in found)
        freed = {status.st_ino: status.st_size for status in found if names[status.st_ino] >= status.st_nlink}
        return sum(freed.values()) - self.needed_nbytes

    @property
    def needed_nbytes(self) -> int:
        return sum(each.content.nbytes for each in self.rewrites) + sum(map(len, self.notes.values()))

    @property
    def written(self) -> list[Location]:
        return [*self.notes, *(each.place for each in self.rewrites)]


def optimizers_of(save: Save) -> Iterator[tuple[Location, list[Location]]]:
    """Each file or folder beside the weights that is named as an optimizer's, and the files that make it up."""
    if save.shares_folder:
        return
    for name in save.holding(FileRole.OPTIMIZER):
        place = save.path / name
        if place.is_file():
            yield place, [place]
        elif layout := registry.layout_at(place, place.listing()) or registry.layout_in(place.files()):
            # The index goes first and the data last, so that what a killed prune leaves is still found.
            paths = sorted(place.files(), key=lambda path: (path != METADATA, layout.owns(path)))
            yield place, [place / path for path in paths if layout.owns_below(path)]


def own_files(locations: Iterable[Location], save: Save) -> list[File]:
    """Raises if one is reached through a link, since what lies there may be anyone's."""
    top, files = save.path.parent.real_path() / save.path.name, []
    for each in locations:
        # No real path has ".." in it, so this also stops one that leads out of the checkpoint.
        if each.real_path() != top / os.path.relpath(each.path, save.path.path):
            raise CkptError("unsafe-path", "is reached through a link, and prune follows none", each)
        files.append(each.open())
    return files


def entries_below(top: Location) -> set[str]:
    """The path from a folder to each thing below it, other than a folder. Unlike a listing, it has broken links."""
    paths = (Path(folder, name) for folder, folders, files in os.walk(top.path) for name in (*folders, *files))
    return {path.relative_to(top.path).as_posix() for path in paths if path.is_symlink() or not path.is_dir()}


def path_from(top: Location, file: File) -> str:
    return Path(os.path.relpath(file.location.path, top.path)).as_posix()
