"""`ckpt prune`."""

from __future__ import annotations

from functools import partial
from typing import Annotated

import typer

import ckpt_cli
from ckpt_cli.commands.help import examples
from ckpt_cli.commands.options import Flags, ReportFlags, TableFlags, command
from ckpt_cli.commands.output import DONE, NO, Output
from ckpt_cli.core.options.runs import PruneOptions

EXAMPLES = examples(
    "ckpt prune runs/a --keep-last 2",
    "ckpt prune runs/a --keep-last 2 --keep-every 10000 --dtype bf16 --apply",
    "ckpt prune runs/a --keep-last 3 --delete --apply",
    exit_codes="0 planned or done, 1 some checkpoint was left alone, 2 could not go on.",
)


@command(PruneOptions, TableFlags, ReportFlags)
def prune(
    output: Output,
    flags: Flags,
    run: Annotated[str, typer.Argument(metavar="RUN", help="The folder that the run saves to.")],
) -> int:
    """Free a run's disk: slim its older checkpoints to their weights."""
    from ckpt_cli.commands.views.prune import prune_view

    pruning = ckpt_cli.prune(run, **flags)
    output.present("ckpt prune", pruning, partial(prune_view, pruning), ())
    return DONE if pruning.is_whole else NO
