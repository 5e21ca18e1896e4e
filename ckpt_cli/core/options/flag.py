"""What a flag is: its help, its default, and how the value that a user gives becomes the value that is held."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar, cast

from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.remote import location_of

if TYPE_CHECKING:
    from typing_extensions import Self, dataclass_transform
else:

    def dataclass_transform(**_: object) -> Callable[[type], type]:
        """Only type checkers need it, and `typing` has it only from Python 3.11."""
        return lambda record: record


READING = "Finding the weights"
KEYS = "Choosing and renaming keys"
WRITING = "Writing files"
COPYING = "Copying and resizing"
SHOWING = "Showing the result"
GENERAL = "General"

Given = TypeVar("Given")
Held = TypeVar("Held")
PathLike = str | os.PathLike[str] | Location
SeveralPaths = PathLike | Sequence[PathLike]


class Flag(Generic[Given, Held]):
    """One attribute of an `Options`. Its name is the keyword in Python and, with dashes, the flag."""

    shell_type: ClassVar[Any] = str | None
    default: ClassVar[Any] = None

    def __init__(
        self,
        help: str,
        metavar: str | None = None,
        group: str | None = None,
        *,
        aliases: Sequence[str] = (),
        is_required: bool = False,
    ) -> None:
        self.help, self.metavar, self.group, self.aliases, self.is_required = help, metavar, group, aliases, is_required

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.spelling = name, "--" + name.replace("_", "-")

    def __get__(self, options: object, owner: object = None) -> Held:
        return cast(Held, vars(options)[self.name])

    def __set__(self, options: object, value: Given) -> None:
        raise AttributeError(f"{self.name} cannot be changed")

    def parse(self, value: Any) -> Any:
        return value


class Switch(Flag[bool, bool]):
    shell_type, default = bool, False


class Toggle(Flag[bool | None, bool | None]):
    """`--name` or `--no-name`, where neither has a meaning of its own."""

    shell_type = bool | None

    def __set_name__(self, owner: type, name: str) -> None:
        super().__set_name__(owner, name)
        self.spelling += f"/--no-{self.spelling[2:]}"


class Text(Flag[str | None, str | None]):
    pass


class Texts(Flag[Sequence[str] | None, Sequence[str]]):
    """It may be repeated. In Python it takes one value or a list."""

    shell_type, default = list[str] | None, ()

    def parse(self, value: Any) -> list[str]:
        return [value] if isinstance(value, str) else list(value or ())


class Number(Flag[float | None, float | None]):
    shell_type = float | None


class WholeNumber(Flag[int | None, int | None]):
    shell_type = int | None

    def __init__(self, help: str, metavar: str, group: str | None = None, *, least: int = 1, **more: Any) -> None:
        super().__init__(help, metavar, group, **more)
        self.least = least

    def parse(self, value: Any) -> Any:
        if (value is not None or self.is_required) and (type(value) is not int or value < self.least):
            raise CkptError("usage", f"{self.spelling} {value!r} is not a whole number of {self.least} or more")
        return value


class Parsed(Flag[Given | None, Held | None]):
    """A value that `parser` checks and converts."""

    def __init__(self, parser: Callable[[Any], Held], help: str, metavar: str, group: str | None = None, **more: Any):
        super().__init__(help, metavar, group, **more)
        self._parser = parser

    def parse(self, value: Any) -> Held | None:
        return None if value is None else self._parser(value)


class OneOf(Text):
    """One of the words that its `metavar` lists."""

    def parse(self, value: Any) -> str | None:
        words = str(self.metavar).split("|")
        word = None if value is None else str(value).lower().replace("_", "-")
        if word not in (None, *words):
            raise CkptError("usage", f"{self.spelling} {word} is not known", hint=f"Choose from: {', '.join(words)}.")
        return word


class Path(Flag[PathLike | None, Location | None]):
    def parse(self, value: Any) -> Location | None:
        return None if value is None else location_of(value)


class Paths(Flag[SeveralPaths | None, Sequence[Location]]):
    shell_type, default = list[str] | None, ()

    def parse(self, value: Any) -> tuple[Location, ...]:
        return tuple(map(location_of, several_paths(value)))


class InPython(Flag[Given | None, Given | None]):
    """An object that no shell can give."""

    shell_type = None


def several_paths(paths: SeveralPaths | None) -> Sequence[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike | Location) else paths or ()


@dataclass_transform(kw_only_default=True)
class Options:
    """A record of flags. It is made from the values as users give them, and holds them parsed."""

    def __init__(self, **given: Any) -> None:
        for flag in self.flags():
            vars(self)[flag.name] = flag.parse(given.pop(flag.name, flag.default))
        if given:
            raise TypeError(f"{type(self).__name__} has no flag named {next(iter(given))}")

    @classmethod
    def flags(cls) -> Iterator[Flag[Any, Any]]:
        """The record's own, and then those that it inherits."""
        seen = set()
        for each in cls.__mro__:
            for name, flag in vars(each).items():
                if isinstance(flag, Flag) and name not in seen:
                    seen.add(name)
                    yield flag

    @classmethod
    def taken_from(cls, other: Options) -> Self:
        """With the values of all flags that both records have."""
        return cls().changed(**{flag.name: vars(other)[flag.name] for flag in cls.flags() if flag.name in vars(other)})

    def changed(self, **held: Any) -> Self:
        """A copy with these values, which are parsed already."""
        changed = copy.copy(self)
        vars(changed).update(held)
        return changed
