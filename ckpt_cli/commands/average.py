"""`ckpt average`."""

from __future__ import annotations

import time
from typing import Annotated

import typer

from ckpt_cli.commands import options as shared
from ckpt_cli.commands.document import Detail, Document
from ckpt_cli.commands.help import examples
from ckpt_cli.commands.output import DONE, Output

EXAMPLES = examples(
    "ckpt average runs/a --last 5 --output averaged/",
    "ckpt average a.pt b.pt c.pt --weights 1,1,2 --output mean.safetensors",
    exit_codes="0 written, 1 --strict met a warning, 2 nothing was written.",
)


def average(
    context: typer.Context,
    src: Annotated[list[str], typer.Argument(metavar="SRC...", help="The checkpoints; or with --last, their run.")],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="OUT", help="A file or a folder, as for convert-zero.")
    ],
    last: Annotated[int | None, typer.Option(metavar="N", help="Take the run's newest N checkpoints.")] = None,
    weights: Annotated[
        str | None, typer.Option(metavar="1,1,2", help="One for each checkpoint. They are divided by their sum.")
    ] = None,
    dtype: Annotated[str, typer.Option(metavar="fp32|bf16|fp16", help="Of floating parameters and buffers.")] = "fp32",
    format: shared.Format = None,
    max_shard_size: shared.MaxShardSize = None,
    names: shared.Names = None,
    tied: shared.Tied = None,
    base: shared.Base = None,
    new_keys: shared.NewKeys = None,
    side_file: shared.SideFile = None,
    allow_missing: shared.AllowMissing = False,
    tag: shared.Tag = None,
    key: shared.Key = None,
    tp_rules: shared.TpRules = None,
    without_masters: shared.WithoutMasters = False,
    include: shared.Include = None,
    exclude: shared.Exclude = None,
    strip_prefix: shared.StripPrefix = None,
    rename: shared.Rename = None,
    accept: shared.Accept = None,
    strict: shared.Strict = False,
    dry_run: shared.DryRun = False,
    force: shared.Force = False,
    no_fsync: shared.NoFsync = False,
    jobs: shared.Jobs = None,
    readers: shared.Readers = None,
    report: shared.Report = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
    debug: shared.Debug = False,
) -> None:
    """Write the mean of several checkpoints' weights."""

    def command(shown: Output) -> int:
        from ckpt_cli import api
        from ckpt_cli.commands.views.convert_zero import averaging_view

        started = time.monotonic()
        averaging = api.average(**shared.keywords(context), progress=shown.progress)

        def view(detail: Detail) -> Document:
            if dry_run or detail.is_report or not quiet:
                yield from averaging_view(averaging, time.monotonic() - started)

        shown.present("ckpt average", averaging, view, averaging.checkpoint.files)
        return DONE

    Output(context.params).run(command)
