"""`ckpt restore`."""

from __future__ import annotations

from typing import Annotated

import typer

import ckpt_cli
from ckpt_cli.commands.document import Detail, Document
from ckpt_cli.commands.help import examples
from ckpt_cli.commands.options import Flags, command
from ckpt_cli.commands.output import DONE, NO, Output
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.options.flag import SHOWING
from ckpt_cli.core.options.runs import RestoreOptions

EXAMPLES = examples(
    "ckpt restore runs/a",
    "ckpt restore runs/a --apply",
    'train.py --resume_from_checkpoint "$(ckpt restore runs/a --print-path)"',
    "ckpt restore runs/a --to runs/b --world-size 16",
    exit_codes="0 something usable was found, 1 --args has other keys, 2 nothing was, or it could not be done.",
)


@command(RestoreOptions, output_flag="to")
def restore(
    output: Output,
    flags: Flags,
    run: Annotated[str, typer.Argument(metavar="RUN", help="The folder that a run saves to, as a path or a URL.")],
    print_path: Annotated[
        bool, typer.Option("--print-path", help="Print only the path to resume from.", rich_help_panel=SHOWING)
    ] = False,
) -> int:
    """Get a crashed run back to the best state that it can resume from."""
    from ckpt_cli.commands.views import restore as view
    from ckpt_cli.core.operations.restore import require_path_to_suffice

    if print_path and output.as_json:
        raise CkptError("usage", "--print-path and --json both want stdout", hint="The JSON has a field `path`.")
    if print_path and flags["at_least"] is None:  # a path alone cannot say that less than everything is left
        flags["at_least"] = "full"
    result = ckpt_cli.restore(run, **flags)
    if print_path and result.arguments_fit:
        require_path_to_suffice(result)

    def document(detail: Detail) -> Document:
        if detail.is_report or not print_path:
            yield from view.restoration_view(result, is_dry_run=not flags["apply"] and flags["to"] is None)

    checkpoint = result.choice.health.checkpoint
    output.present("ckpt restore", result, document, checkpoint.files if checkpoint else ())
    if print_path:
        output.notes(view.aside(result))
        output.line(result.path)
    output.warnings(view.argument_warnings(result, in_full=print_path))
    return DONE if result.arguments_fit else NO
