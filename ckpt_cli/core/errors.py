"""The one family of errors that a user can act on, and the record of a single finding."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from ckpt_cli.core.kinds import ProblemKind
from ckpt_cli.core.records import json_fields, named

E = TypeVar("E", bound="CkptError")


@json_fields("kind", "path", "message", "hint", tensors=lambda problem: named(problem.tensors))
@dataclass(frozen=True)
class Problem:
    """One finding. `kind` is stable, for scripts; `message` and `hint` are for people."""

    kind: ProblemKind
    message: str
    path: str | None = None
    hint: str | None = None
    tensors: tuple[str, ...] = ()
    """Every name concerned, where the message gives only the first few."""
    is_accepted: bool = False
    """It is a refusal that the user has passed."""

    def __str__(self) -> str:
        return f"{self.path}: {self.message}" if self.path else self.message


class CkptError(Exception):
    """The job cannot be done. `problems` holds every cause found; the first names the error."""

    def __init__(
        self,
        kind: ProblemKind,
        message: str,
        path: object = None,
        hint: str | None = None,
        more: Sequence[Problem] = (),
        tensors: Iterable[str] = (),
    ) -> None:
        self.kind = kind
        self.message = message
        self.path = None if path is None else str(path)
        self.hint = hint
        self.problems = (Problem(kind, message, self.path, hint, tuple(tensors)), *more)
        super().__init__("\n".join([*map(str, self.problems), *([hint] if hint else [])]))

    def __reduce__(self) -> tuple[object, ...]:
        return type(self).of, (self.problems,)

    @classmethod
    def of(cls: type[E], problems: Sequence[Problem]) -> E:
        first = problems[0]
        return cls(first.kind, first.message, first.path, first.hint, problems[1:], first.tensors)


class DamagedError(CkptError):
    """A recognised checkpoint is incomplete, corrupt or inconsistent."""


class UnsupportedError(CkptError):
    """The input may be healthy, but we cannot read it exactly."""


class UnreachableError(CkptError):
    """A store kept failing to answer, so nothing is known about what it holds."""


class RefusedError(CkptError):
    """The result would be wrong, or may well be. Each problem's kind can be accepted."""


class StrictError(CkptError):
    """A warning was met, and the caller asked for none."""


@contextmanager
def if_readable() -> Iterator[None]:
    """Gives up a look at what is absent, forbidden or damaged. A busy store must not pass for an empty one."""
    try:
        yield
    except UnreachableError:
        raise
    except CkptError:
        pass


def missing_extra(extra: str, purpose: str) -> CkptError:
    return CkptError(
        "missing-extra",
        f"{purpose} needs the '{extra}' extra, which is not installed",
        hint=f'In a clone of ckpt, run: pip install ".[{extra}]"',
    )


def some_of(names: Iterable[object], limit: int = 5) -> str:
    """The first few names, and how many more there are."""
    listed = [str(name) for name in names]
    rest = len(listed) - limit
    return ", ".join(listed[:limit]) + (f" and {rest:,} more" if rest > 0 else "")
