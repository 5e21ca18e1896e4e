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
    LINK = "link"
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
        if self.verb is Verb.LINK:
            return f"link {self.path} to {self.tag}"
        verbs = {Verb.SET_ASIDE: "move", Verb.PROMOTE: "rename", Verb.COPY: "copy", Verb.REPARTITION: "re-partition"}
        return f"{verbs[self.verb]} {self.path} to {self.to}"


def exists(path: Location) -> bool:
    """A link that leads nowhere takes up its name too."""
    return path.describe() is not None if path.is_remote else os.path.lexists(path.path)


def set_aside(path: Location, home: Location | None = None) -> Action:
    """Into a hidden folder in `home`, which is beside `path` by default."""
    return Action(Verb.SET_ASIDE, path, _free_place(path, home))


def replacing_by_copy(path: Location, original: Location) -> list[Action]:
    """The copy is whole before the old content goes. A link would let the next save overwrite the original."""
    staged = staged_for(path)
    return [Action(Verb.COPY, original, staged), set_aside(path), Action(Verb.PROMOTE, staged, path)]


def staged_for(path: Location) -> Location:
    return path.parent / f"{path.name}.tmp"


def linking(link: Location, name: str) -> list[Action]:
    """Empty if it leads to that neighbour already. A copy of the run may have turned the link into a save."""
    if link.is_remote or link.real_path() == (link.parent / name).real_path():
        return []
    action = Action(Verb.LINK, link, None, name)
    return [set_aside(link), action] if exists(link) and not os.path.islink(link.path) else [action]


def pointing(pointer: Location, text: str) -> list[Action]:
    """Empty if the pointer holds `text` already."""
    # As the trainers read it: they strip whitespace, but not a byte order mark.
    if pointer.is_file() and pointer_content(pointer).strip().rstrip(b"/") == os.fsencode(text):
        return []
    return [Action(Verb.REPOINT, pointer, _free_place(pointer) if exists(pointer) else None, text)]


def _free_place(path: Location, home: Location | None = None) -> Location:
    names = (path.name if number == 1 else f"{path.name}.{number}" for number in count(1))
    return next(place for name in names if not exists(place := (home or path.parent) / SET_ASIDE / name))
