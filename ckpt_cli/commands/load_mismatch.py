"""`ckpt load-mismatch`."""

from __future__ import annotations

from functools import partial
from typing import Annotated

import typer

import ckpt_cli
from ckpt_cli.commands.help import examples
from ckpt_cli.commands.options import Flags, TableFlags, command
from ckpt_cli.commands.output import DONE, NO, Output
from ckpt_cli.core.options.exporting import MismatchOptions

EXAMPLES = examples(
    "ckpt load-mismatch runs/a base/config.json",
    "ckpt load-mismatch last.ckpt models.py:build --auto-rename --min-coverage 0.95",
    "ckpt load-mismatch runs/a fresh/ --resize --fill --output start.safetensors",
    exit_codes="0 it loads, 1 it does not, 2 refused, or could not be read.",
)


@command(MismatchOptions, TableFlags, output_flag="output")
def load_mismatch(
    output: Output,
    flags: Flags,
    checkpoint: Annotated[str, typer.Argument(metavar="CHECKPOINT", help="Any checkpoint, as a path or a URL.")],
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="Any weights, a config.json, or package.module:factory or file.py:factory (run)."
        ),
    ],
) -> int:
    """Show what of a checkpoint loads into a model, why the rest does not, and the fix."""
    from ckpt_cli.commands.views.load_mismatch import mismatch_view

    mismatch = ckpt_cli.load_mismatch(checkpoint, model, **flags)
    inputs = [*mismatch.match.checkpoint.files, *mismatch.match.model.files]
    output.present("ckpt load-mismatch", mismatch, partial(mismatch_view, mismatch), inputs)
    return DONE if mismatch.passed else NO
