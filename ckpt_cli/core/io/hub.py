"""Ids of models on the Hugging Face hub, in the place of a path that is read."""

from __future__ import annotations

import os
import re

from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.remote import location_of

_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w.-]*))?")
_IN_CACHE = re.compile(r"models--([\w.-]+?)--([\w.-]+)/snapshots/\w+(?:/|$)")


def cached_id(path: object) -> str | None:
    """The id of the repository in whose local copy the path lies."""
    match = _IN_CACHE.search(str(path))
    return match and f"{match[1]}/{match[2]}"


def shown(location: Location) -> str:
    """For a note: a model in the hub's cache goes by its id."""
    return cached_id(location) or str(location)


def input_location(path: str | os.PathLike[str] | Location) -> Location:
    """A path or URL; or, if nothing has that path, the copy of `org/name[@revision]` in the local cache."""
    location = location_of(path)
    match = None if isinstance(path, Location) else as_id(location)
    if match is None or os.path.lexists(location.path):
        return location
    # Imported only here, since that takes longer than most commands run.
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError

    try:
        # No file is asked for, since `from_pretrained` fetches only a part of a repository.
        return Location(snapshot_download(match[1], revision=match[2], local_files_only=True, ignore_patterns="*"))
    except (HFValidationError, LocalEntryNotFoundError):
        return location


def as_id(location: Location) -> re.Match[str] | None:
    """The repository and its revision, if the path has the form of an id."""
    return None if location.is_remote else _ID.fullmatch(location.path)
