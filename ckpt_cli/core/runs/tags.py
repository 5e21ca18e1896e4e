"""The tags in a save folder, and its `latest` file."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ckpt_cli.core.errors import CkptError, DamagedError, Problem, if_readable
from ckpt_cli.core.formatting import by_numbers
from ckpt_cli.core.io.location import Listed, Location
from ckpt_cli.core.io.text import text_of
from ckpt_cli.core.layouts import registry
from ckpt_cli.core.layouts.layout import Source
from ckpt_cli.core.trainers.names import LATEST_FILES, TRACKERS, tracked_as

_LONGEST_POINTER_NBYTES = 4096
_LONGEST_TAG = 255


@dataclass(frozen=True)
class Latest:
    file: Location
    tag: str
    problem: Problem | None = None
    """Why it leads to no folder."""


def pointer_content(file: Location) -> bytes:
    opened = file.open()
    return opened.read(0, min(opened.nbytes, _LONGEST_POINTER_NBYTES))


def tags_in(folder: Location, listing: Mapping[str, Listed]) -> tuple[list[Source], Latest | None]:
    """In the order of their numbers."""
    name = next((name for name in LATEST_FILES if name in listing and not listing[name].is_folder), None)
    latest = None if name is None else _read_latest(folder / name)
    wanted = latest.tag if latest else None
    names = []
    for name, listed in listing.items():
        with if_readable():  # such as lost+found
            if listed.is_folder and (name == wanted or _is_tag(folder / name)):
                names.append(name)
    names.sort(key=by_numbers)
    tags = [Source(registry.TAGS, folder / name, name, folder, name == wanted) for name in names]
    if latest is None or latest.problem is not None or wanted in names:
        return tags, latest
    try:
        if latest.tag and (deeper := _below(folder, latest.tag, latest.file)):
            return [*tags, replace(deeper, is_latest=True)], latest
        message = f"names the tag '{latest.tag[:200]}', but there is no such folder"
        problem = Problem("bad-latest", message if wanted else "is empty; expected the name of a tag", str(latest.file))
    except DamagedError as error:
        problem = error.problems[0]
    return tags, replace(latest, problem=problem)


def tracker_in(folder: Location, listing: Mapping[str, Listed]) -> Latest:
    """Its tag is the name of the step's folder. It has neither a tag nor a problem if the file is absent."""
    name = next((name for name in TRACKERS.values() if name in listing and not listing[name].is_folder), None)
    if name is None:
        return Latest(folder, "")
    tracker = _read_latest(folder / name)
    wanted = tracked_as(f"iter_{tracker.tag}") or tracker.tag
    steps = (each for each, listed in listing.items() if listed.is_folder and tracked_as(each) == wanted)
    if tracker.problem is not None or (step := next(steps, None)):
        return tracker if tracker.problem else replace(tracker, tag=step or "")
    message = (
        f"names the step '{wanted[:200]}', but there is no folder of it" if wanted else "is empty; expected a step"
    )
    return replace(tracker, problem=Problem("bad-latest", message, str(tracker.file)))


def named_tag(folder: Location, name: str) -> Source | None:
    """One that no listing shows: a tag may have slashes in it."""
    try:
        return _below(folder, name, folder)
    except DamagedError:
        raise CkptError("usage", f"--tag {name} is not the name of a folder inside it", folder) from None


def _below(folder: Location, name: str, named_by: Location) -> Source | None:
    place = folder.inside(name, named_by)
    return Source(registry.TAGS, place, name, folder) if len(name) < _LONGEST_TAG and place.is_folder() else None


def _is_tag(folder: Location) -> bool:
    name = folder.name
    # A save that died at once leaves its folder empty.
    return name[0] != "." and (bool(re.fullmatch(r"global_step\d+", name)) or registry.TAGS.holds(folder.listing()))


def _read_latest(file: Location) -> Latest:
    try:
        return Latest(file, text_of(pointer_content(file), file, "bad-latest").strip().rstrip("/"))
    except DamagedError as error:
        return Latest(file, "", error.problems[0])
