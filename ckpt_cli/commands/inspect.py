"""`ckpt inspect`."""

from __future__ import annotations

from functools import partial
from typing import Annotated

import typer

import ckpt_cli
from ckpt_cli.commands.help import examples
from ckpt_cli.commands.options import Flags, ReportFlags, TableFlags, command
from ckpt_cli.commands.output import DONE, NO, Output
from ckpt_cli.core.options.reading import InspectOptions

EXAMPLES = examples(
    "ckpt inspect runs/a",
    "ckpt inspect runs/a --tag global_step500 --tensors --optimizer",
    "ckpt inspect runs/a --verify --json",
    "ckpt inspect runs/a --history --report history.html",
    exit_codes="0 healthy, 1 damaged or --strict met a warning, 2 could not be read.",
)


@command(InspectOptions, TableFlags, ReportFlags)
def inspect(
    output: Output,
    flags: Flags,
    path: Annotated[str, typer.Argument(metavar="PATH", help="Any checkpoint, as a path or a URL.")],
    tensors: Annotated[bool, typer.Option("--tensors", help="Show the tensors as a tree.")] = False,
    optimizer: Annotated[
        bool, typer.Option("--optimizer", help="Show the parameter groups, scheduler and loss scale.")
    ] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 on warnings too.")] = False,
) -> int:
    """Show what a checkpoint holds, and whether it is whole."""
    from ckpt_cli.commands.views.inspect import inspect_view

    inspection = ckpt_cli.inspect(path, **flags)
    view = partial(inspect_view, inspection, tensors=tensors, optimizer=optimizer)
    inputs = inspection.checkpoint.files if inspection.checkpoint else ()
    output.present("ckpt inspect", inspection, view, inputs)
    return NO if inspection.problems or (strict and inspection.warnings) else DONE
