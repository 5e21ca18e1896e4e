"""Flags that several commands share, so that each means the same everywhere."""

from __future__ import annotations

from functools import partial
from typing import Annotated, Any

import typer

from ckpt_cli.commands.help import GENERAL, KEYS, READING, SHOWING, WRITING

reading = partial(typer.Option, rich_help_panel=READING)
keys = partial(typer.Option, rich_help_panel=KEYS)
writing = partial(typer.Option, rich_help_panel=WRITING)
showing = partial(typer.Option, rich_help_panel=SHOWING)
general = partial(typer.Option, rich_help_panel=GENERAL)

Tag = Annotated[
    str | None, reading("--tag", "-t", metavar="TAG", help="Read this tag, not the one that `latest` names.")
]
Key = Annotated[str | None, reading("--key", metavar="A.B", help="Where the weights are inside a nested file.")]
Also = Annotated[
    list[str] | None,
    reading("--also", metavar="FOLDER", help="Another node's folder with more ranks of the same tag. Repeatable."),
]
TpRules = Annotated[
    str | None,
    reading("--tp-rules", metavar="FILE", help="YAML or JSON rules for merging tensor-parallel slices."),
]
WithoutMasters = Annotated[
    bool, reading("--without-masters", help="Stages 0-2: take the model file's own weights, and open no shard.")
]

Include = Annotated[list[str] | None, keys("--include", metavar="GLOB", help="Keep only keys that match. Repeatable.")]
Exclude = Annotated[list[str] | None, keys("--exclude", metavar="GLOB", help="Leave out keys that match. Repeatable.")]
StripPrefix = Annotated[
    list[str] | None,
    keys("--strip-prefix", metavar="PREFIX", help="Remove this from the start of keys. Repeatable."),
]
Rename = Annotated[
    list[str] | None,
    keys("--rename", metavar="REGEX=REPLACEMENT", help="Rewrite keys, in the order given. Repeatable."),
]

Format = Annotated[
    str | None,
    typer.Option(
        "--format",
        metavar="FORMAT",
        help="safetensors, torch, lightning or peft. By default, what OUT's name says.",
    ),
]
MaxShardSize = Annotated[
    str | None,
    typer.Option(
        "--max-shard-size", "--max_shard_size", metavar="SIZE", help="Of each file in a folder. By default 5GB."
    ),
]
Names = Annotated[
    str | None,
    keys(
        metavar="hub|state-dict",
        help="As save_pretrained writes them, or as the run held them. A safetensors model folder gets hub names.",
    ),
]
Tied = Annotated[
    str | None,
    keys(metavar="copy|drop", help="Write a tied weight under every name, or only its first. Hub names choose one."),
]
Base = Annotated[
    str | None,
    reading(metavar="MODEL", help="Supplies weights that were never saved, and the config and tokenizer."),
]
NewKeys = Annotated[
    list[str] | None,
    reading(metavar="GLOB", help="With --base: trained keys that the base lacks, such as a head. Repeatable."),
]
SideFile = Annotated[
    list[str] | None,
    writing("--side-file", metavar="GLOB", help="Also copy these files into a model's folder. Repeatable."),
]
AllowMissing = Annotated[bool, reading("--allow-missing", help="Write the rest when some keys have no values.")]
Accept = Annotated[
    list[str] | None,
    general("--accept", metavar="KIND", help="Go on despite this kind of refusal, which prints its kind. Repeatable."),
]
Strict = Annotated[bool, writing("--strict", help="On any warning, write nothing and exit 1.")]
DryRun = Annotated[bool, writing("--dry-run", help="Show the files, their sizes and the free space.")]

Jobs = Annotated[
    int | None,
    general("--jobs", "-j", min=1, metavar="N", help="Threads that compute. By default, one for each usable CPU."),
]
Readers = Annotated[
    int | None,
    general("--readers", min=1, metavar="N", help="Reads and writes in flight. By default 8, or 64 for URLs."),
]
Force = Annotated[bool, writing("--force", help="Replace an existing output, once the new one is whole.")]
NoFsync = Annotated[bool, writing("--no-fsync", help="Do not wait for the output to reach the disk.")]
ShowAll = Annotated[bool, showing("--all", help="Show every row: fold nothing and shorten nothing.")]
Report = Annotated[
    list[str] | None,
    showing("--report", metavar="FILE", help="Also write a report, as FILE.md or FILE.html. Repeatable."),
]
Json = Annotated[bool, showing("--json", help="Print one JSON object on stdout.")]
Quiet = Annotated[bool, showing("--quiet", "-q", help="No notes or progress. Warnings and errors still show.")]
Debug = Annotated[bool, general("--debug", "-d", help="Show the traceback of an error.")]


def keywords(context: typer.Context, *own: str) -> dict[str, Any]:
    """A command's flags as the arguments of its function: all but those that only shape what is shown, and `own`."""
    shown = ("show_all", "report", "as_json", "quiet", "debug")
    return {name: value for name, value in context.params.items() if name not in (*shown, *own)}
