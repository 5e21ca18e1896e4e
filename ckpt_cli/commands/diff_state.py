"""`ckpt diff-state`."""

from __future__ import annotations

from functools import partial
from typing import Annotated

import typer

import ckpt_cli
from ckpt_cli.commands.help import examples
from ckpt_cli.commands.options import Flags, ReportFlags, TableFlags, command
from ckpt_cli.commands.output import DONE, NO, Output
from ckpt_cli.core.options.reading import DiffOptions

EXAMPLES = examples(
    "ckpt diff-state runs/a export/model.safetensors",
    "ckpt diff-state runs/a runs/a --tag-a global_step100 --optimizer",
    "ckpt diff-state old.yaml new.yaml --keys-only --exclude local_rank",
    exit_codes="0 the same, 1 different, 2 refused, unreadable or nothing to compare.",
)
_SIDE = "Any checkpoint, or a JSON, YAML or training_args.bin file of arguments."


@command(DiffOptions, TableFlags, ReportFlags)
def diff_state(
    output: Output,
    flags: Flags,
    a: Annotated[str, typer.Argument(metavar="A", help=_SIDE)],
    b: Annotated[str, typer.Argument(metavar="B", help="The same, to compare it with.")],
) -> int:
    """Compare two checkpoints, or two files of arguments."""
    from ckpt_cli.commands.views.diff_state import diff_view

    found = ckpt_cli.diff(a, b, **flags)
    output.present("ckpt diff-state", found, partial(diff_view, found), found.files)
    return DONE if found.equal else NO
