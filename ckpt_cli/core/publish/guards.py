"""What an output must not touch, and what it needs, checked before anything is written."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from ckpt_cli.core.errors import CkptError, if_readable, some_of
from ckpt_cli.core.formatting import size_text
from ckpt_cli.core.io.location import File, Location
from ckpt_cli.core.layouts import registry


def exists_error(target: object, names: Iterable[str] = ()) -> CkptError:
    listed = some_of(names, 3)
    message = f"already holds {listed}" if listed else "already exists"
    return CkptError("exists", message, target, "Pass --force to replace it, or choose another output.")


def require_same_kind(target: Location, is_folder: bool, output_is_folder: bool) -> None:
    """A file never replaces a folder, nor a folder a file."""
    if is_folder != output_is_folder:
        message = "is a folder, and the output is a file" if is_folder else "is a file, and the output is a folder"
        raise CkptError("exists", message, target, "Choose another output.")


def refuse_tag_folder(folder: Location) -> None:
    """Nothing is written into a tag: its files may be the only copy, and a later save may clear it."""
    current = folder if folder.is_remote else Location(str(folder.real_path()))
    for _ in range(4):  # a tag's own folders go no deeper
        with if_readable():
            if current.is_folder() and _is_tag(current):
                break
        current = current.parent
    else:
        return
    raise CkptError(
        "inside-tag", "is a tag folder, and outputs may not lie in one", current, "Write beside it instead."
    )


def _is_tag(folder: Location) -> bool:
    """One model file that was copied in among other things does not make a tag."""
    listing = folder.listing()
    count = sum(map(registry.TAGS.owns, listing))
    return count > 1 or (count == 1 and (len(listing) == 1 or (folder.parent / "latest").is_file()))


def refuse_inputs(doomed: Iterable[Location], inputs: Iterable[File]) -> None:
    """`doomed` are the files, or whole folders, that publishing may replace or remove."""

    def paths(location: Location) -> set[PurePosixPath | Path]:
        """A link is as much an input as the file that it leads to."""
        if location.is_remote:
            return {PurePosixPath(str(location))}
        return {location.real_path(), location.parent.real_path() / location.name}

    existing = {path: location for location in doomed if location.describe() for path in paths(location)}
    for file in inputs if existing else ():
        for path in paths(file.location):
            if hit := next((each for each in (path, *path.parents) if each in existing), None):
                message = "is being read" if hit == path else f"holds {file}, which is being read"
                message += ", so the output may not replace it"
                raise CkptError("output-is-input", message, existing[hit], "Choose another output.")


def nearest_folder(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.isdir(each))


def require_room(target: Path, nbytes: int) -> int:
    """The free bytes on the target's disk. An old output stays until the new one is whole, so frees none."""
    folder = nearest_folder(target.absolute())
    if not os.access(folder, os.W_OK | os.X_OK):
        raise CkptError(
            "permission", "cannot write there: permission denied", folder, "Choose a folder that you may write to."
        )
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < nbytes:  # some network mounts report no size at all
        raise CkptError(
            "disk-full",
            f"not enough disk space: the output needs {size_text(nbytes)}, and {size_text(usage.free)} are free",
            target,
            "Free some space, or write to another disk.",
        )
    return usage.free
