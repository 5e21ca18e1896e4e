"""The changes that repair a run, as plain data. Each is one rename, and nothing is deleted or overwritten."""

from __future__ import annotations

import os
from dataclasses import dataclass
from enum import Enum
from itertools import count

from ckpt_cli.core.io.location import Location
from ckpt_cli.core.records import json_fields
from ckpt_cli.core.trainers.pointers import pointer_content

SET_ASIDE = ".ckpt-set-aside"


class Verb(Enum):
    SET_ASIDE = "set-aside"
    PROMOTE = "promote"
    REPOINT = "repoint"
    COPY = "copy"
    REPARTITION = "repartition"


@json_fields("kind", "path", "to", "tag", "description", "done")
@dataclass(frozen=True)
class Action:
    verb: Verb
    path: Location
    to: Location | None
    """Where `path` goes. For REPOINT, where its old content is kept, if it had any."""
    tag: str | None = None
    done: bool = False

    @property
    def kind(self) -> str:
        return self.verb.value

    @property
    def description(self) -> str:
        return str(self)

    def __str__(self) -> str:
        if self.verb is Verb.REPOINT:
            return f"point {self.path} at {self.tag}" + (f", keeping the old one as {self.to}" if self.to else "")
        verbs = {Verb.SET_ASIDE: "move", Verb.PROMOTE: "rename", Verb.COPY: "copy", Verb.REPARTITION: "re-partition"}
        return f"{verbs[self.verb]} {self.path} to {self.to}"


def exists(path: Location) -> bool:
    """A link that leads nowhere takes up its name too."""
    return path.describe() is not None if path.is_remote else os.path.lexists(path.path)


def set_aside(path: Location) -> Action:
    return Action(Verb.SET_ASIDE, path, _free_place(path))


def pointing(pointer: Location, text: str) -> list[Action]:
    """Empty if the pointer holds `text` already."""
    # As the trainers read it: they strip whitespace, but not a byte order mark.
    if pointer.is_file() and pointer_content(pointer).strip().rstrip(b"/") == os.fsencode(text):
        return []
    return [Action(Verb.REPOINT, pointer, _free_place(pointer) if exists(pointer) else None, text)]


def _free_place(path: Location) -> Location:
    names = (path.name if number == 1 else f"{path.name}.{number}" for number in count(1))
    return next(place for name in names if not exists(place := path.parent / SET_ASIDE / name))
