"""`ckpt prune`."""

from __future__ import annotations

from functools import partial
from typing import Annotated

import typer

from ckpt_cli.commands import options as shared
from ckpt_cli.commands.help import examples
from ckpt_cli.commands.output import DONE, NO, Output

EXAMPLES = examples(
    "ckpt prune runs/a --keep-last 2",
    "ckpt prune runs/a --keep-last 2 --keep-every 10000 --dtype bf16 --apply",
    "ckpt prune runs/a --keep-last 3 --delete --apply",
    exit_codes="0 planned or done, 1 some checkpoint was left alone, 2 could not go on.",
)


def prune(
    context: typer.Context,
    run: Annotated[str, typer.Argument(metavar="RUN", help="The folder that the run saves to.")],
    keep_last: Annotated[int, typer.Option(metavar="N", help="Keep the newest N checkpoints that verify.")],
    keep_every: Annotated[
        int | None, typer.Option(metavar="STEPS", help="Also keep those whose step is a multiple of this.")
    ] = None,
    keep: Annotated[list[str] | None, typer.Option(metavar="TAG", help="Also keep this one. Repeatable.")] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="fp32|bf16|fp16", help="Round the slimmed weights to this.")
    ] = None,
    delete: Annotated[bool, typer.Option("--delete", help="Delete the earlier steps, weights and all.")] = False,
    apply: Annotated[bool, typer.Option("--apply", help="Do it. Without this, only the plan is shown.")] = False,
    show_all: Annotated[bool, shared.showing("--all", help="List every file that goes, or is written.")] = False,
    report: shared.Report = None,
    force: Annotated[bool, shared.writing("--force", help="For --report: replace an existing one.")] = False,
    no_fsync: Annotated[bool, shared.writing("--no-fsync", help="For --report. Weights are always synced.")] = False,
    jobs: shared.Jobs = None,
    readers: shared.Readers = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
    debug: shared.Debug = False,
) -> None:
    """Free a run's disk: slim its older checkpoints to their weights."""

    def command(output: Output) -> int:
        from ckpt_cli import api
        from ckpt_cli.commands.views.prune import prune_view

        pruning = api.prune(**shared.keywords(context, "force", "no_fsync"), progress=output.progress)
        output.present("ckpt prune", pruning, partial(prune_view, pruning), ())
        return DONE if pruning.is_whole else NO

    Output(context.params, writes=False).run(command)
