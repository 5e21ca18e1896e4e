"""Turns a function that takes a record of flags into one that takes each flag as a keyword."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from ckpt_cli.core.options.flag import Options

Flags = ParamSpec("Flags")
Record = TypeVar("Record", bound=Options)
First = TypeVar("First")
Second = TypeVar("Second")
Result = TypeVar("Result")


class keywords_of(Generic[Flags, Record]):
    """A decorator. The function's last parameter, `options`, is the record. Type checkers see the keywords too."""

    def __init__(self, record: Callable[Flags, Record]) -> None:
        self._record: Any = record

    @overload
    def __call__(self, function: Callable[[First, Record], Result]) -> Callable[Concatenate[First, Flags], Result]: ...

    @overload
    def __call__(
        self, function: Callable[[First, Second, Record], Result]
    ) -> Callable[Concatenate[First, Second, Flags], Result]: ...

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        own = inspect.signature(function)
        *arguments, _ = own.parameters.values()
        keywords = [
            inspect.Parameter(
                flag.name,
                inspect.Parameter.KEYWORD_ONLY,
                default=inspect.Parameter.empty if flag.is_required else flag.default,
            )
            for flag in self._record.flags()
        ]
        signature = own.replace(parameters=[*arguments, *keywords])

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs).arguments
            return function(*[given.pop(each.name) for each in arguments], self._record(**given))

        vars(call)["__signature__"] = signature
        return call
