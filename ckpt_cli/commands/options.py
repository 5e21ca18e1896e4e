"""A command's flags: those of its record in `core/options/`, and the few that only a shell has."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from ckpt_cli.commands.output import Output
from ckpt_cli.core.options.flag import GENERAL, SHOWING, WRITING, Flag, Options, Switch, Texts

Flags = dict[str, Any]
"""The values of a record's flags as they were typed, which are the keywords of the command's function."""


class ShownFlags(Options):
    report: Texts = Texts("Also write a report, as FILE.md or FILE.html. Repeatable.", "FILE", SHOWING)
    json: Switch = Switch("Print one JSON object on stdout.", group=SHOWING)
    quiet: Switch = Switch("No notes or progress. Warnings and errors still show.", group=SHOWING, aliases=["-q"])
    debug: Switch = Switch("Show the traceback of an error.", group=GENERAL, aliases=["-d"])


class ReportFlags(Options):
    """For a command whose only output is a report."""

    force: Switch = Switch("For --report: replace an existing one.", group=WRITING)
    no_fsync: Switch = Switch("For --report: do not wait for it to reach the disk.", group=WRITING)


class TableFlags(Options):
    all: Switch = Switch("Show every row: fold nothing and shorten nothing.", group=SHOWING)


def command(
    record: type[Options], *more: type[Options], output_flag: str | None = None
) -> Callable[[Callable[..., int]], Callable[..., None]]:
    """Makes a Typer command of `function(output, flags, ...)`, whose further parameters are its arguments and flags.

    `more` are records of flags that only `Output` reads. With an `output_flag`, the command writes only if it is given.
    """

    def declare(function: Callable[..., int]) -> Callable[..., None]:
        _, _, *own = inspect.signature(function, eval_str=True).parameters.values()
        records: tuple[type[Options], ...] = (record, *more, ShownFlags)
        parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in own]
        parameters += (_parameter(flag) for each in records for flag in each.flags() if flag.shell_type)

        def run(**typed: Any) -> None:
            flags = {flag.name: typed[flag.name] for flag in record.flags() if flag.shell_type}
            writes = ReportFlags not in more and (output_flag is None or typed[output_flag] is not None)
            if output_flag and not writes:  # they are the report's
                flags |= {flag.name: flag.default for flag in ReportFlags.flags()}
            arguments = {each.name: typed[each.name] for each in own}
            Output(typed, writes).run(lambda shown: function(shown, {**flags, "progress": shown.progress}, **arguments))

        run.__doc__, run.__annotations__ = function.__doc__, {each.name: each.annotation for each in parameters}
        vars(run)["__signature__"] = inspect.Signature(parameters)
        return run

    return declare


def _parameter(flag: Flag[Any, Any]) -> inspect.Parameter:
    option = typer.Option(
        flag.spelling, *flag.aliases, metavar=flag.metavar, help=flag.help, rich_help_panel=flag.group
    )
    default = inspect.Parameter.empty if flag.is_required else False if isinstance(flag, Switch) else None
    annotation = Annotated[flag.shell_type, option]  # type: ignore[name-defined]
    return inspect.Parameter(flag.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
