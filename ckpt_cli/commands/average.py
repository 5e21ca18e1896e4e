"""`ckpt average`."""

from __future__ import annotations

import time
from typing import Annotated

import typer

import ckpt_cli
from ckpt_cli.commands.document import Detail, Document
from ckpt_cli.commands.help import examples
from ckpt_cli.commands.options import Flags, command
from ckpt_cli.commands.output import DONE, Output
from ckpt_cli.core.options.exporting import AverageOptions

EXAMPLES = examples(
    "ckpt average runs/a --last 5 --output averaged/",
    "ckpt average a.pt b.pt c.pt --weights 1,1,2 --output mean.safetensors",
    exit_codes="0 written, 1 --strict met a warning, 2 nothing was written.",
)


@command(AverageOptions)
def average(
    output: Output,
    flags: Flags,
    src: Annotated[list[str], typer.Argument(metavar="SRC...", help="The checkpoints; or with --last, their run.")],
) -> int:
    """Write the mean of several checkpoints' weights."""
    from ckpt_cli.commands.views.convert_zero import averaging_view

    started = time.monotonic()
    averaging = ckpt_cli.average(src, **flags)

    def view(detail: Detail) -> Document:
        if averaging.dry_run or detail.is_report or not output.quiet:
            yield from averaging_view(averaging, time.monotonic() - started)

    output.present("ckpt average", averaging, view, averaging.checkpoint.files)
    return DONE
