"""Ids of models on the Hugging Face hub, in the place of a path that is read."""

from __future__ import annotations

import os
import re
from pathlib import Path

from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.remote import location_of
from ckpt_cli.core.io.text import text_of

_ID = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)(?:@(\w[\w.-]*))?")


def input_location(path: str | os.PathLike[str] | Location) -> Location:
    """A path or URL; or, if nothing has that path, the copy of `org/name[@revision]` in the local cache."""
    location = location_of(path)
    match = None if isinstance(path, Location) else as_id(location)
    if match is None or os.path.lexists(location.path):
        return location
    model, revision = _cache() / f"models--{match[1]}--{match[2]}", match[3] or "main"
    reference = Location(str(model / "refs" / revision))
    commit = text_of(reference.read_whole(), reference, "corrupt").strip() if reference.is_file() else revision
    snapshot = Location(str(model / "snapshots")).inside(commit, reference)
    return snapshot if snapshot.is_folder() else location


def as_id(location: Location) -> re.Match[str] | None:
    """The organisation, name and revision, if the path has the form of an id."""
    return None if location.is_remote else _ID.fullmatch(location.path)


def _cache() -> Path:
    """Where huggingface_hub keeps it. That package is an extra, and takes longer to import than most commands run."""
    variable = os.environ.get
    home = variable("HF_HOME") or os.path.join(variable("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = variable("HF_HUB_CACHE") or variable("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expandvars(os.path.expanduser(cache)))
