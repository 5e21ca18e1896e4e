"""`ckpt inspect`."""

from __future__ import annotations

from functools import partial
from typing import Annotated

import typer

from ckpt_cli.commands import options as shared
from ckpt_cli.commands.help import examples
from ckpt_cli.commands.output import DONE, NO, Output

EXAMPLES = examples(
    "ckpt inspect runs/a",
    "ckpt inspect runs/a --tag global_step500 --tensors --optimizer",
    "ckpt inspect runs/a --verify --json",
    "ckpt inspect runs/a --history --report history.html",
    exit_codes="0 healthy, 1 damaged or --strict met a warning, 2 could not be read.",
)


def inspect(
    context: typer.Context,
    path: Annotated[str, typer.Argument(metavar="PATH", help="Any checkpoint, as a path or a URL.")],
    tag: shared.Tag = None,
    tensors: Annotated[bool, typer.Option("--tensors", help="Show the tensors as a tree.")] = False,
    optimizer: Annotated[
        bool, typer.Option("--optimizer", help="Show the parameter groups, scheduler and loss scale.")
    ] = False,
    stats: Annotated[
        bool, typer.Option("--stats", help="Read the weights: min, max, mean, std, zeros, NaN and Inf.")
    ] = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Read everything: check CRCs, and masters against their copies.")
    ] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 on warnings too.")] = False,
    history: Annotated[
        bool, typer.Option("--history", help="Read every checkpoint of the run: how each layer's weights moved.")
    ] = False,
    show_all: shared.ShowAll = False,
    key: shared.Key = None,
    also: shared.Also = None,
    tp_rules: shared.TpRules = None,
    without_masters: shared.WithoutMasters = False,
    include: shared.Include = None,
    exclude: shared.Exclude = None,
    strip_prefix: shared.StripPrefix = None,
    rename: shared.Rename = None,
    report: shared.Report = None,
    force: shared.Force = False,
    no_fsync: shared.NoFsync = False,
    jobs: shared.Jobs = None,
    readers: shared.Readers = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
    debug: shared.Debug = False,
) -> None:
    """Show what a checkpoint holds, and whether it is whole."""

    def command(output: Output) -> int:
        from ckpt_cli import api
        from ckpt_cli.commands.views.inspect import inspect_view

        flags = shared.keywords(context, "tensors", "optimizer", "strict", "force", "no_fsync")
        inspection = api.inspect(**flags, progress=output.progress)
        view = partial(inspect_view, inspection, tensors=tensors, optimizer=optimizer)
        inputs = inspection.checkpoint.files if inspection.checkpoint else ()
        output.present("ckpt inspect", inspection, view, inputs)
        return NO if inspection.problems or (strict and inspection.warnings) else DONE

    Output(context.params, writes=False).run(command)
