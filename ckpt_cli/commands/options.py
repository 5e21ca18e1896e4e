"""Flags that several commands share, so that each means the same everywhere."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Annotated

import typer

from ckpt_cli.core.errors import CkptError

if TYPE_CHECKING:
    from ckpt_cli.core.keys import KeyRules
    from ckpt_cli.core.layouts.options import ReadOptions

Tag = Annotated[
    str | None, typer.Option("--tag", "-t", metavar="TAG", help="Read this tag, not the one that `latest` names.")
]
Key = Annotated[str | None, typer.Option("--key", metavar="A.B", help="Where the weights are inside a nested file.")]
Also = Annotated[
    list[str] | None,
    typer.Option("--also", metavar="FOLDER", help="Another node's folder with more ranks of the same tag. Repeatable."),
]
TpRules = Annotated[
    str | None,
    typer.Option("--tp-rules", metavar="FILE", help="YAML or JSON rules for merging tensor-parallel slices."),
]
WithoutMasters = Annotated[
    bool, typer.Option("--without-masters", help="Stages 0-2: take the model file's own weights, and open no shard.")
]

Include = Annotated[
    list[str] | None, typer.Option("--include", metavar="GLOB", help="Keep only keys that match. Repeatable.")
]
Exclude = Annotated[
    list[str] | None, typer.Option("--exclude", metavar="GLOB", help="Leave out keys that match. Repeatable.")
]
StripPrefix = Annotated[
    list[str] | None,
    typer.Option("--strip-prefix", metavar="PREFIX", help="Remove this from the start of keys. Repeatable."),
]
Rename = Annotated[
    list[str] | None,
    typer.Option("--rename", metavar="REGEX=REPLACEMENT", help="Rewrite keys, in the order given. Repeatable."),
]

Jobs = Annotated[
    int | None,
    typer.Option("--jobs", "-j", min=1, metavar="N", help="Threads. By default, the CPUs that this process may use."),
]
Force = Annotated[bool, typer.Option("--force", help="Replace an existing output, once the new one is whole.")]
NoFsync = Annotated[bool, typer.Option("--no-fsync", help="Do not wait for the output to reach the disk.")]
ShowAll = Annotated[bool, typer.Option("--all", help="Show every row: fold nothing and shorten nothing.")]
Report = Annotated[
    list[str] | None,
    typer.Option("--report", metavar="FILE", help="Also write a report, as FILE.md or FILE.html. Repeatable."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="No notes or progress. Warnings and errors still show.")]
Debug = Annotated[bool, typer.Option("--debug", "-d", help="Show the traceback of an error.")]


def examples(*lines: str, exit_codes: str) -> str:
    """The end of a command's help. The backspace tells the formatter to leave the lines as they are."""
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines) + f"\n\nExit codes: {exit_codes}"


def one_of(flag: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise CkptError("usage", f"{flag} {value} is not known", hint=f"Choose from: {', '.join(choices)}.")
    return value


def read_options(
    tag: str | None,
    key: str | None,
    also: list[str] | None = None,
    tp_rules: str | None = None,
    without_masters: bool = False,
) -> ReadOptions:
    from ckpt_cli.core.io.remote import location_of
    from ckpt_cli.core.layouts.options import ReadOptions

    rules = None if tp_rules is None else location_of(tp_rules)
    return ReadOptions(tag, key, [location_of(folder) for folder in also or ()], rules, without_masters)


def key_rules(
    include: list[str] | None, exclude: list[str] | None, strip_prefix: list[str] | None, rename: list[str] | None
) -> KeyRules:
    from ckpt_cli.core.keys import KeyRules

    return KeyRules(include or (), exclude or (), strip_prefix or (), rename or ())
