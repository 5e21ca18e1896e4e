"""`ckpt diff-state`."""

from __future__ import annotations

from functools import partial
from typing import Annotated

import typer

from ckpt_cli.commands import options as shared
from ckpt_cli.commands.help import examples
from ckpt_cli.commands.output import DONE, NO, Output

EXAMPLES = examples(
    "ckpt diff-state runs/a export/model.safetensors",
    "ckpt diff-state runs/a runs/a --tag-a global_step100 --optimizer",
    "ckpt diff-state old.yaml new.yaml --keys-only --exclude local_rank",
    exit_codes="0 the same, 1 different, 2 refused, unreadable or nothing to compare.",
)
_SIDE = "Any checkpoint, or a JSON, YAML or training_args.bin file of arguments."


def diff_state(
    context: typer.Context,
    a: Annotated[str, typer.Argument(metavar="A", help=_SIDE)],
    b: Annotated[str, typer.Argument(metavar="B", help="The same, to compare it with.")],
    tag_a: Annotated[str | None, shared.reading(metavar="TAG", help="Read this tag of A.")] = None,
    tag_b: Annotated[str | None, shared.reading(metavar="TAG", help="Read this tag of B.")] = None,
    tag: Annotated[str | None, shared.reading("--tag", "-t", metavar="TAG", help="Read this tag of both.")] = None,
    key_a: Annotated[str | None, shared.reading(metavar="A.B", help="Where the weights are inside A.")] = None,
    key_b: Annotated[str | None, shared.reading(metavar="A.B", help="Where the weights are inside B.")] = None,
    key: shared.Key = None,
    atol: Annotated[float, typer.Option(metavar="X", help="Allow |a - b| up to atol + rtol * |b|.")] = 0.0,
    rtol: Annotated[float, typer.Option(metavar="X", help="See --atol.")] = 0.0,
    ignore_dtype: Annotated[bool, typer.Option("--ignore-dtype", help="Equal values are equal in any dtype.")] = False,
    allow_rounding: Annotated[
        bool, typer.Option("--allow-rounding", help="Pass if one side is the other, rounded to bf16 or fp16.")
    ] = False,
    keys_only: Annotated[
        bool, typer.Option("--keys-only", help="Read no tensor's values. Changed settings are shown, but do not fail.")
    ] = False,
    optimizer: Annotated[bool, typer.Option("--optimizer", help="Also compare Adam's moments, by name.")] = False,
    metadata: Annotated[
        bool, typer.Option("--metadata", help="Also compare ds_config, hyperparameters and counters.")
    ] = False,
    auto_rename: Annotated[
        bool, typer.Option("--auto-rename", help="Do not count unambiguous renames as differences.")
    ] = False,
    include: shared.Include = None,
    exclude: shared.Exclude = None,
    strip_prefix: shared.StripPrefix = None,
    rename: shared.Rename = None,
    also_a: Annotated[
        list[str] | None, shared.reading(metavar="FOLDER", help="Another node's folder with more ranks of A.")
    ] = None,
    also_b: Annotated[list[str] | None, shared.reading(metavar="FOLDER", help="The same for B.")] = None,
    tp_rules: shared.TpRules = None,
    without_masters: shared.WithoutMasters = False,
    accept: shared.Accept = None,
    show_all: shared.ShowAll = False,
    report: shared.Report = None,
    force: shared.Force = False,
    no_fsync: shared.NoFsync = False,
    jobs: shared.Jobs = None,
    readers: shared.Readers = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
    debug: shared.Debug = False,
) -> None:
    """Compare two checkpoints, or two files of arguments."""

    def command(output: Output) -> int:
        from ckpt_cli import api
        from ckpt_cli.commands.views.diff_state import diff_view

        found = api.diff(**shared.keywords(context, "force", "no_fsync"), progress=output.progress)
        output.present("ckpt diff-state", found, partial(diff_view, found), found.files)
        return DONE if found.equal else NO

    Output(context.params, writes=False).run(command)
