"""`--side-file`: the files that the user adds to a model's folder."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase

from ckpt_cli.core import limits
from ckpt_cli.core.errors import if_readable
from ckpt_cli.core.io.location import Location

MayTake = Callable[[str, Location, bool], bool]
"""Is given a name in the output, where that lies, and whether it is a folder."""


def files_matching(glob: str, folders: Sequence[Location], may_take: MayTake) -> dict[str, Location]:
    """As a shell would match it in each folder, of which the first wins. A folder stands for all that is in it."""
    found: dict[str, Location] = {}
    for folder in folders:
        parts = posixpath.normpath(glob.replace(os.sep, "/")).split("/")
        # A shell completes and expands paths from where the user stands.
        for spelling in (parts, *_from_folder(glob, folder)):
            for name, location in _matches(spelling, folder, "", may_take):
                found.setdefault(name, location)
    return found


def _from_folder(glob: str, folder: Location) -> Iterator[Sequence[str]]:
    typed = Location(os.path.abspath(os.path.expanduser(glob)))
    path = typed.parent.real_path() / typed.name
    if not folder.is_remote and path.parent.is_relative_to(folder.real_path()):
        yield path.relative_to(folder.real_path()).parts


def _matches(parts: Sequence[str], folder: Location, prefix: str, may_take: MayTake) -> Iterator[tuple[str, Location]]:
    limits.enforce(prefix.count("/"), limits.DIMENSIONS, "the depth of its folders", folder)  # links may go round
    first, *rest = parts
    if first == "**" and rest:
        yield from _matches(rest, folder, prefix, may_take)
    listing = {}
    with if_readable():
        listing = folder.listing()
    for name, listed in listing.items():
        is_match = name == first or (fnmatchcase(name, first) and name.startswith(".") == first.startswith("."))
        if not is_match or not may_take(prefix + name, folder / name, listed.is_folder):
            continue
        if listed.is_folder:
            yield from _matches(parts if first == "**" else rest or ["**"], folder / name, f"{prefix}{name}/", may_take)
        elif not rest:
            yield prefix + name, folder / name
