"""`ckpt restore`."""

from __future__ import annotations

from functools import partial
from typing import Annotated

import typer

from ckpt_cli.commands import options as shared
from ckpt_cli.commands.document import Detail, Document
from ckpt_cli.commands.help import examples
from ckpt_cli.commands.output import DONE, NO, Output
from ckpt_cli.core.errors import CkptError

EXAMPLES = examples(
    "ckpt restore runs/a",
    "ckpt restore runs/a --apply",
    'train.py --resume_from_checkpoint "$(ckpt restore runs/a --print-path)"',
    "ckpt restore runs/a --to runs/b --world-size 16",
    exit_codes="0 something usable was found, 1 --args has other keys, 2 nothing was, or it could not be done.",
)
_copying = partial(typer.Option, rich_help_panel="Copying and resizing")


def restore(
    context: typer.Context,
    run: Annotated[str, typer.Argument(metavar="RUN", help="The folder that a run saves to, as a path or a URL.")],
    tag: Annotated[
        str | None, shared.reading("--tag", "-t", metavar="TAG", help="Consider only this tag, folder or file.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option("--model", metavar="MODEL", help="The model to resume into, as load-mismatch takes it."),
    ] = None,
    args: Annotated[
        str | None, typer.Option("--args", metavar="FILE", help="The new run's arguments, to compare with the saved.")
    ] = None,
    ignore_arg: Annotated[
        list[str] | None, typer.Option("--ignore-arg", metavar="GLOB", help="Leave it out of --args. Repeatable.")
    ] = None,
    print_path: Annotated[bool, shared.showing("--print-path", help="Print only the path to resume from.")] = False,
    at_least: Annotated[
        str | None,
        typer.Option(
            "--at-least",
            metavar="LEVEL",
            help="Fail below this: full, no-scheduler, no-optimizer, weights or partial. --print-path wants full.",
        ),
    ] = None,
    apply: Annotated[
        bool, typer.Option("--apply", help="Make the framework's own resume work. Nothing is deleted.")
    ] = False,
    to: Annotated[str | None, _copying("--to", metavar="DIR", help="Write a verified copy there instead.")] = None,
    world_size: Annotated[
        int | None, _copying("--world-size", min=1, metavar="M", help="With --to: partition it for M ranks.")
    ] = None,
    stage: Annotated[
        int | None,
        _copying("--stage", min=0, max=3, metavar="S", help="With --to: partition it for ZeRO stage S, 0 to 3."),
    ] = None,
    sub_group_size: Annotated[
        int | None, _copying("--sub-group-size", min=1, metavar="N", help="The new run's sub_group_size (stage 3).")
    ] = None,
    round_robin: Annotated[
        bool | None,
        _copying("--round-robin/--no-round-robin", help="The new run's round_robin_gradients (stages 1 and 2)."),
    ] = None,
    fix_progress: Annotated[
        bool, _copying("--fix-progress", help="With --to: correct Lightning's batch progress.")
    ] = False,
    accumulate_grad_batches: Annotated[
        int | None,
        _copying("--accumulate-grad-batches", min=1, metavar="N", help="For --fix-progress, if it was not saved."),
    ] = None,
    also: shared.Also = None,
    accept: shared.Accept = None,
    force: shared.Force = False,
    no_fsync: shared.NoFsync = False,
    jobs: shared.Jobs = None,
    readers: shared.Readers = None,
    report: shared.Report = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
    debug: shared.Debug = False,
) -> None:
    """Get a crashed run back to the best state that it can resume from."""

    def command(output: Output) -> int:
        from ckpt_cli import api
        from ckpt_cli.commands.views import restore as view
        from ckpt_cli.core.operations.restore import require_path_to_suffice

        if print_path and as_json:
            raise CkptError("usage", "--print-path and --json both want stdout", hint="The JSON has a field `path`.")
        flags = shared.keywords(context, "print_path")
        # A path alone cannot say that less than everything is left.
        flags["at_least"] = "full" if print_path and at_least is None else at_least
        flags |= {} if to else {"force": False, "no_fsync": False}  # they are the report's
        result = api.restore(**flags, progress=output.progress)
        if print_path and result.arguments_fit:
            require_path_to_suffice(result)

        def document(detail: Detail) -> Document:
            if detail.is_report or not print_path:
                yield from view.restoration_view(result, is_dry_run=not apply and to is None)

        checkpoint = result.choice.finding.checkpoint
        output.present("ckpt restore", result, document, checkpoint.files if checkpoint else ())
        if print_path:
            output.notes(view.aside(result))
            output.line(result.path)
        output.warnings(view.argument_warnings(result, in_full=print_path))
        return DONE if result.arguments_fit else NO

    Output(context.params, writes=to is not None).run(command)
