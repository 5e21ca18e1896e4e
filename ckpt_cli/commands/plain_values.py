"""Lets values that need no converting past Typer's checks.

Recent releases of Typer import pydantic for those, even to find that text is text. That is a fifth of our start-up.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, get_args


def pass_plain_values(command: Any, ctx: Any) -> None:
    """Text stays text. A flag that was not given is None, on which no callback of ours or of Typer's acts."""
    annotations = getattr(command.callback, "__annotations__", {})
    for parameter in command.get_params(ctx):  # `--help` is only among these
        if "process_value" not in vars(parameter):  # a command may be run again in one process
            is_text = get_args(annotations.get(parameter.name))[:1] in ((str,), (str | None,))
            parameter.process_value = _unless_plain(parameter, is_text and not parameter.callback)


def _unless_plain(parameter: Any, is_text: bool) -> Callable[[Any, Any], Any]:
    process = parameter.process_value

    def process_value(ctx: Any, value: Any) -> Any:
        is_plain = (value is None and not parameter.required) or (is_text and type(value) is str)
        return value if is_plain else process(ctx, value)

    return process_value
