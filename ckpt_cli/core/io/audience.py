"""Who may read a file besides its owner. What is made from a private file is no more readable than that file."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ckpt_cli.core.io.location import Location


@dataclass(frozen=True)
class Audience:
    is_public: bool
    group: int | None = None
    """Unless it is public: the one group that may read it, if any."""

    @classmethod
    def of(cls, status: os.stat_result) -> Audience:
        # Whoever may enter a folder can read the files in it by name.
        bit = stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else stat.S_IROTH
        if not status.st_mode & bit << 3:
            return OWNER
        return PUBLIC if status.st_mode & bit else cls(False, status.st_gid)

    def __and__(self, other: Audience) -> Audience:
        return other if self.is_public else self if other.is_public or other == self else OWNER

    def mode_mask(self, group: int) -> int:
        """The permissions that a file of `group` may have. Another group than the source's is other people."""
        return 0o777 if self.is_public else 0o770 if group == self.group else 0o700


PUBLIC = Audience(True)
OWNER = Audience(False)


def audience_of(locations: Iterable[Location], folders: int = 0) -> Audience:
    """Of all these files, and of so many `folders` above each. A store's objects have no modes."""
    places = {each for each in locations if not each.is_remote}
    for _ in range(folders):
        places |= {each.parent for each in places}
    audience = PUBLIC
    for place in places:
        try:
            audience &= Audience.of(os.stat(place.path))
        except OSError:  # it has gone, which whoever reads it will report
            return OWNER
    return audience


def restrict(path: Path, audience: Audience) -> None:
    """Changes nothing unless it must, since some mounts refuse every `chmod`."""
    status = path.stat()
    if excess := status.st_mode & 0o777 & ~audience.mode_mask(status.st_gid):
        path.chmod(stat.S_IMODE(status.st_mode) & ~excess)
