"""`ckpt inspect`."""

from __future__ import annotations

from typing import Annotated

import typer

from ckpt_cli.commands import options as shared
from ckpt_cli.commands.output import DONE, NO, Output

EXAMPLES = shared.examples(
    "ckpt inspect runs/a",
    "ckpt inspect runs/a --tag global_step500 --tensors --optimizer",
    "ckpt inspect runs/a --verify --json",
    exit_codes="0 healthy, 1 damaged, 2 could not be read.",
)


def inspect(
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
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
    debug: shared.Debug = False,
) -> None:
    """Show what a checkpoint holds, and whether it is whole."""
    output = Output(as_json, quiet, debug)

    def command() -> int:
        from ckpt_cli.core.operations.inspect import operation
        from ckpt_cli.core.stream.engine import StreamOptions

        options = operation.InspectOptions(
            shared.read_options(tag, key, also, tp_rules, without_masters),
            shared.key_rules(include, exclude, strip_prefix, rename),
            StreamOptions(jobs, progress=output.progress),
            statistics=stats,
            verify=verify,
        )
        if report:  # the writing machinery would slow down every other run's start
            from ckpt_cli.commands.inspect_report import write_inspection
            from ckpt_cli.commands.report.files import Reports

            reports = Reports(report, force, not no_fsync)
        inspection = operation.inspect(path, options)
        if report:
            write_inspection(reports, inspection, show_all)
        output.notes(inspection.notes)
        if as_json:
            from ckpt_cli.commands.inspect_json import inspection_json

            output.json(inspection_json(inspection))
        else:
            from ckpt_cli.commands.inspect_view import inspection_view

            output.show(*inspection_view(inspection, tensors, optimizer, show_all))
        output.warnings(inspection.warnings)
        return NO if inspection.problems else DONE

    output.run(command)
